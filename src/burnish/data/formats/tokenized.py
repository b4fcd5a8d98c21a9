"""Reads rows that already hold token ids, with their labels and masks."""

from typing import Any

import numpy as np

from burnish.data.readers.rows import Row
from burnish.data.schema.columns import ASSISTANT_MASKS, LOSS_MASKS, from_json
from burnish.errors import InputError
from burnish.sequence import IGNORED, IntArray, Sequence


def from_labels(tokens: IntArray, labels: IntArray) -> Sequence:
    """Make a sequence from transformers' labels: `labels[i]` follows the tokens before `i`, unless it is -100."""
    at = Sequence.from_mask(tokens, labels != IGNORED).at
    return Sequence(tokens, at, labels[at + 1])


def labels_of(sequence: Sequence) -> IntArray:
    labels = np.full(len(sequence.tokens), IGNORED)
    labels[sequence.trained] = sequence.targets
    return labels


def shown_labels(sequence: Sequence) -> IntArray:
    """Return TRL's labels, in which a text that is trained whole has its first token too."""
    labels = labels_of(sequence)
    if len(labels) > 1 and labels[1] != IGNORED and len(sequence.at) == len(labels) - 1:
        labels[0] = sequence.tokens[0]
    return labels


def tokenized_documents(
    row: Row, vocab_size: int, completion_only: bool | None, assistant_only: bool
) -> list[tuple[IntArray, IntArray]]:
    """Return the tokens and labels of a row, or of each document that its `seq_lengths` or `position_ids` mark.

    A token is trained where `labels` and every mask agree. Padding, by `attention_mask`, is removed.
    """
    tokens = _integers(row["input_ids"], "input_ids")
    labels, attended = _aligned(row, "labels", tokens), _mask(row, "attention_mask", tokens)
    completion, assistant = _masks(row, ("completion_mask",), tokens), _masks(row, ASSISTANT_MASKS, tokens)
    loss = _masks(row, LOSS_MASKS, tokens)
    if labels is None and completion_only and not (completion or loss):
        raise InputError("completion_only_loss=True needs `completion_mask` or `labels` beside `input_ids`.")
    if labels is None and assistant_only and not (assistant or loss):
        raise InputError("assistant_only_loss=True needs `assistant_masks` or `labels` beside `input_ids`.")

    labels = tokens if labels is None else labels
    trained, positions = labels != IGNORED, _aligned(row, "position_ids", tokens)
    for mask in (*loss, *assistant, *([] if completion_only is False else completion)):
        trained &= mask
    if attended is not None:
        tokens, labels, trained = tokens[attended], labels[attended], trained[attended]
        positions = None if positions is None else positions[attended]
    _check_range(tokens, "input_ids", vocab_size)
    _check_range(labels[trained], "labels", vocab_size)
    cuts = _boundaries(row, len(tokens))
    if positions is not None:
        cuts = sorted({*cuts, *_restarts(positions)})
    return list(zip(np.split(tokens, cuts), np.split(np.where(trained, labels, IGNORED), cuts), strict=True))


def tokenized_side(row: Row, name: str, mask_name: str | None, vocab_size: int) -> Sequence:
    """Return one side of a pair that is scored whole, without the padding that its attention mask hides."""
    tokens = _integers(row[name], name)
    if mask_name:
        tokens = tokens[_mask(row, mask_name, tokens, beside=name)]
    if not len(tokens):
        raise InputError(f"{name!r} has no token to score. Fill it in or remove the row.")
    _check_range(tokens, name, vocab_size)
    return Sequence.from_mask(tokens, np.ones_like(tokens))


def _check_range(ids: IntArray, name: str, vocab_size: int) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise InputError(
            f"{name!r} holds {outside[0]}, outside the vocabulary of {vocab_size} tokens. "
            "Tokenize the data with this model's tokenizer."
        )


def _boundaries(row: Row, num_tokens: int) -> list[int]:
    if (value := from_json(row.get("seq_lengths"), "seq_lengths")) is None:
        return []
    lengths = _integers(value, "seq_lengths")
    if lengths.sum() != num_tokens or (lengths < 1).any():
        raise InputError(
            f"'seq_lengths' must be positive and add up to the row's {num_tokens} tokens, without padding."
        )
    return lengths.cumsum()[:-1].tolist()


def _restarts(positions: IntArray) -> list[int]:
    breaks = np.flatnonzero(np.diff(positions) != 1) + 1
    if (positions[breaks] != positions[:1]).any():
        raise InputError("'position_ids' must count up by one, and start again only where a document does.")
    return breaks.tolist()


def _integers(value: Any, name: str) -> IntArray:
    value = from_json(value, name)
    try:
        values = np.asarray(value)
    except ValueError:  # lists of unequal lengths
        values = np.asarray(None)
    is_mask = values.dtype.kind == "f" and "mask" in name and np.isin(values, (0, 1)).all()
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "iub" and not is_mask):
        raise InputError(f"{name!r} must be a flat list of integers.")
    return values.astype(np.int64)


def _aligned(row: Row, name: str, tokens: IntArray, beside: str = "input_ids") -> IntArray | None:
    if (value := from_json(row.get(name), name)) is None:
        return None
    values = _integers(value, name)
    if len(values) != len(tokens):
        raise InputError(f"{name!r} has {len(values)} entries and {beside!r} has {len(tokens)}. They must match.")
    return values


def _masks(row: Row, names: tuple[str, ...], tokens: IntArray) -> list[np.ndarray]:
    return [mask for name in names if (mask := _mask(row, name, tokens)) is not None]


def _mask(row: Row, name: str, tokens: IntArray, beside: str = "input_ids") -> np.ndarray | None:
    if (values := _aligned(row, name, tokens, beside)) is None:
        return None
    if ((values != 0) & (values != 1)).any():
        raise InputError(f"{name!r} must hold only 0 and 1.")
    return values == 1
