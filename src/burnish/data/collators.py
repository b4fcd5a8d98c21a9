"""Pads tokenized rows into the batch that TRL's trainer would make, for programs that want to see one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from burnish.errors import InputError
from burnish.sequence import IGNORED, IntArray

_BOUNDARIES_AT_ONCE = 16  # `cu_seq_lens` grow by this many, so that a compiled kernel meets few shapes


@dataclass
class DataCollatorForLanguageModeling:
    """Pads `input_ids` and `labels` on the right. A row without `labels` is trained whole.

    Rows with `seq_lengths`, and all rows under `padding_free`, which joins them into one, get `position_ids` that start
    again with each document in place of an `attention_mask`.
    """

    pad_token_id: int
    padding_free: bool = False
    return_position_ids: bool = False
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def __call__(self, features: Sequence[Mapping[str, Any]], return_tensors: str | None = None) -> dict[str, Any]:
        if (return_tensors or self.return_tensors) != "pt":
            raise InputError('DataCollatorForLanguageModeling makes only torch tensors. Use return_tensors="pt".')
        tokens = [np.asarray(row["input_ids"], dtype=np.int64) for row in features]
        labels = [np.asarray(row.get("labels", row["input_ids"]), dtype=np.int64) for row in features]
        documents = [list(row.get("seq_lengths", [len(row["input_ids"])])) for row in features]
        if self.padding_free:
            tokens, labels = [np.concatenate(tokens)], [np.concatenate(labels)]
            documents = [[length for lengths in documents for length in lengths]]
        multiple = self.pad_to_multiple_of or 1
        width = -(-max(map(len, tokens)) // multiple) * multiple
        batch = {"input_ids": _padded(tokens, width, self.pad_token_id), "labels": _padded(labels, width, IGNORED)}
        if self.padding_free or "seq_lengths" in features[0]:
            batch |= _document_inputs(documents, width)
            batch["labels"][batch["position_ids"] == 0] = IGNORED
            return batch
        if self.return_position_ids:
            batch["position_ids"] = _padded([np.arange(len(row)) for row in tokens], width, 0)
        return batch | {"attention_mask": _padded(list(map(np.ones_like, tokens)), width, 0)}


def _padded(rows: list[IntArray], width: int, value: int) -> torch.Tensor:
    padded = np.full((len(rows), width), value)
    for line, row in zip(padded, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(padded)


def _document_inputs(documents: list[list[int]], width: int) -> dict[str, Any]:
    """Return what tells a model where documents start, given their lengths in each row. Padding is one more."""
    lengths = [int(length) for row in documents for length in (*row, width - sum(row)) if length]
    edges = np.cumsum([0, *lengths])
    owners = np.repeat(np.arange(len(lengths)), lengths)
    boundaries = torch.tensor(np.pad(edges, (0, -len(edges) % _BOUNDARIES_AT_ONCE), "edge"), dtype=torch.int32)
    return {
        "position_ids": torch.from_numpy(np.arange(len(owners)) - edges[owners]).view(-1, width),
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
        "seq_idx": torch.tensor(owners, dtype=torch.int32).view(-1, width),
    }
