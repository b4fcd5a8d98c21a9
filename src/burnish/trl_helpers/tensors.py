"""TRL's helpers for the tensors of a collator or a loss that a script writes itself."""

import torch
from torch import Tensor

from burnish.errors import InputError


def pad(
    tensors: list[Tensor], padding_value: int = 0, padding_side: str = "right", pad_to_multiple_of: int | None = None
) -> Tensor:
    """Stack tensors of unequal shapes. The side and the multiple apply to their first dimension."""
    if padding_side not in ("left", "right"):
        raise InputError(f'padding_side={padding_side!r} is unknown. Choose "left" or "right".')
    length, *rest = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
    length += -length % (pad_to_multiple_of or 1)
    padded = tensors[0].new_full((len(tensors), length, *rest), padding_value)
    for row, tensor in enumerate(tensors):
        start = length - len(tensor) if padding_side == "left" else 0
        padded[row, start:][tuple(map(slice, tensor.shape))] = tensor
    return padded


def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    """Return the logprobs of the ids `index` [...] or [..., K] under `logits` [..., V], and 0 where `row_mask` is 0."""
    ids = index if index.ndim == logits.ndim else index[..., None]
    # Row by row, so that no fp32 copy of all the logits is made at once.
    rows = zip(*(each if logits.ndim > 2 else each[None] for each in (logits, ids)), strict=True)
    chosen = torch.stack([_logprobs(row, temperature).gather(-1, row_ids) for row, row_ids in rows]).view_as(index)
    return chosen if row_mask is None else chosen.masked_fill(row_mask == 0, 0)


def entropy_from_logits(logits: Tensor, chunk_size: int = 128) -> Tensor:
    """Return the entropy in nats of each distribution in `logits` [..., V], computing `chunk_size` at a time."""
    chunks = map(_logprobs, logits.reshape(-1, logits.shape[-1]).split(chunk_size))
    return torch.cat([-(chunk.exp() * chunk.nan_to_num()).sum(-1) for chunk in chunks]).view(logits.shape[:-1])


def _logprobs(logits: Tensor, temperature: float = 1.0) -> Tensor:
    return (logits.float() / temperature).log_softmax(-1)
