"""Gives rows to a data collator in the form that TRL gives them, and reads the batches that it returns."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from burnish.data import Examples, Rows
from burnish.data.collators import DataCollatorForLanguageModeling
from burnish.data.formats.tokenized import shown_labels
from burnish.data.readers.rows import Row
from burnish.data.report import Report
from burnish.data.store.examples import Block, StoreWriter
from burnish.errors import InputError, UserCodeError
from burnish.model.padded import PaddedBatch
from burnish.runtime.randomness import preserve_rng
from burnish.sequence import IntArray, Sequence, Unit

Collator = Callable[[list[Row]], Mapping[str, Any]]
_SURVEYED_ROWS = 32
_TOKEN_COLUMNS = ("input_ids", "attention_mask", "labels", "seq_lengths")


class SurveyedExamples(Examples):
    """Stands for rows that a collator tokenizes step by step. Only the first rows' tokens are stored."""

    by_row = False  # whether the collator gives a row alone the tokens and the images that it gives it in a batch

    def __len__(self) -> int:
        return self.report.num_rows

    @property
    def row_numbers(self) -> IntArray:
        return np.arange(len(self))


@dataclass(frozen=True)
class Collation:
    """A collator, and the rows that it is given: as they are, unless there are `examples` that were made of them."""

    collator: Collator
    rows: Rows  # which must be readable by number, if they are given or their columns are kept
    examples: Examples | None = None
    keeps_columns: bool = False
    joins_packs: bool = False  # whether an example is one row with `seq_lengths`, and not a row for each sequence

    def __call__(self, indices: list[int]) -> PaddedBatch:
        features = [feature for index in indices for feature in self._features(index)]
        try:
            inputs = self.collator(features)
        except Exception as error:
            raise UserCodeError(f"{self._place(indices)}: data_collator raised {error!r}") from error
        if not isinstance(inputs, Mapping):
            raise InputError(f"data_collator returned a {type(inputs).__name__}. Return a dict of tensors.")
        try:
            return PaddedBatch(inputs)
        except InputError as error:
            raise InputError(f"{self._place(indices)}: {error}") from error

    @property
    def is_users(self) -> bool:
        return type(self.collator) is not DataCollatorForLanguageModeling

    def label(self, index: int) -> str:
        return self.rows.label(index if self.examples is None else int(self.examples.row_numbers[index]))

    def unit(self, indices: list[int], batch: PaddedBatch) -> Unit:
        """Return the sequences of a batch. Where prepared rows have images, those are not in the batch yet."""
        if self.examples is not None and self.examples.media_rows:
            return tuple(sequence for index in indices for sequence in self.examples[index])
        return tuple(batch.sequences())

    def survey(self, batch_size: int, stop_tokens: dict[str, int]) -> SurveyedExamples:
        """Collate the first rows, so that a collator's faults show before the weights load."""
        count, owners, sequences, by_row = min(len(self.rows), _SURVEYED_ROWS), list[int](), list[Sequence](), None
        for start in range(0, count, batch_size):
            indices = list(range(start, min(start + batch_size, count)))
            with preserve_rng(torch.device("cpu")):
                batch = self(indices)
            found = batch.sequences()
            owners += indices if len(found) == len(indices) else [start] * len(found)
            sequences += found
            if by_row is None and batch.has_pixels:
                by_row = self._is_same_by_row(indices, batch)
        source = "data_collator" if count == len(self.rows) else f"data_collator; the figures are of the first {count}"
        with tempfile.TemporaryFile() as file:
            writer = StoreWriter(file, ())
            writer.append(Block.pack(owners, sequences, ()))
            writer.finish(Report(source, None, stop_tokens, len(self.rows), len(self.rows)), ["data_collator"], [])
            examples = SurveyedExamples(file)
        examples.by_row = bool(by_row)
        return examples

    def _is_same_by_row(self, indices: list[int], batch: PaddedBatch) -> bool:
        with preserve_rng(torch.device("cpu")), suppress(InputError):
            return batch.holds([self([index]) for index in indices])
        return False

    def _features(self, index: int) -> list[Row]:
        if self.examples is None:
            row = self.rows.as_given(index)
            if self.keeps_columns or "input_ids" not in row:
                return [row]
            return [{name: row[name] for name in _TOKEN_COLUMNS if name in row}]
        sequences = self.examples[index]
        features: list[Row] = [{"input_ids": s.tokens.tolist(), "labels": shown_labels(s).tolist()} for s in sequences]
        if self.joins_packs:
            pack = {name: [value for feature in features for value in feature[name]] for name in features[0]}
            return [pack | {"seq_lengths": [len(sequence.tokens) for sequence in sequences]}]
        if not self.keeps_columns:
            return features
        row = self.rows.as_given(int(self.examples.row_numbers[index]))
        return [_cut_like(row, sequence.tokens) | own for sequence, own in zip(sequences, features, strict=True)]

    def _place(self, indices: list[int]) -> str:
        return f"In {self.label(indices[0])}" + (f" or one of the {len(indices) - 1} with it" * (len(indices) > 1))


def _cut_like(row: Row, tokens: IntArray) -> Row:
    """Cut the columns that have a value for each of the row's own `input_ids` to the `tokens` that are left of them."""
    if row.get("input_ids") is None or len(whole := np.asarray(row["input_ids"], dtype=np.int64)) == len(tokens):
        return row
    windows = np.lib.stride_tricks.sliding_window_view(whole, len(tokens))
    start = next((start for start, window in enumerate(windows) if np.array_equal(window, tokens)), 0)
    aligned = [name for name, value in row.items() if np.ndim(value) and len(value) == len(whole)]
    return row | {name: row[name][start : start + len(tokens)] for name in aligned}
