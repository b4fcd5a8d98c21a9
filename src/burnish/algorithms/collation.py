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
from burnish.distributed.collectives import together
from burnish.distributed.world import world
from burnish.errors import InputError, UserCodeError
from burnish.model.padded import PaddedBatch
from burnish.runtime.randomness import own_randomness, preserve_rng
from burnish.sequence import IGNORED, IntArray, Sequence, Unit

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
    rows: Rows  # readable by number, unless only the `examples` are read
    examples: Examples | None = None
    keeps_columns: bool = False
    tokenized_length: float | None = None  # if the rows came tokenized, how much of each may be given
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

    def each(self, groups: list[list[int]]) -> list[PaddedBatch]:
        """Collate each group on one rank, and give all ranks the results, which a random collator would vary."""
        ranks = world()
        if ranks.size == 1 or not self.is_users:
            return list(map(self, groups))
        seed = ranks.broadcast(int(torch.randint(2**31, ())))
        with together(ranks), own_randomness(seed + ranks.rank, torch.device("cpu")):
            own = list(map(self, groups[ranks.rank :: ranks.size]))
        shares = ranks.gather(own)
        return [shares[place % ranks.size][place // ranks.size] for place in range(len(groups))]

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
            return [self._chosen(row) if "input_ids" in row else row]
        sequences = self.examples[index]
        features: list[Row] = [{"input_ids": s.tokens.tolist(), "labels": shown_labels(s).tolist()} for s in sequences]
        if self.joins_packs:
            pack = {name: [value for feature in features for value in feature[name]] for name in features[0]}
            return [pack | {"seq_lengths": [len(sequence.tokens) for sequence in sequences]}]
        if not (self.keeps_columns or self.tokenized_length):
            return features
        row = self.rows.as_given(int(self.examples.row_numbers[index]))
        if not self.tokenized_length:
            return [row | feature for feature in features]
        length = self.tokenized_length if len(sequences) == 1 else 0
        return [self._chosen(_around(row, sequence, length)) for sequence in sequences]

    def _chosen(self, row: Row) -> Row:
        return row if self.keeps_columns else {name: row[name] for name in _TOKEN_COLUMNS if name in row}

    def _place(self, indices: list[int]) -> str:
        return f"In {self.label(indices[0])}" + (f" or one of the {len(indices) - 1} with it" * (len(indices) > 1))


def _around(row: Row, sequence: Sequence, length: float) -> Row:
    """Return the part of a tokenized row that holds `sequence`, with its labels, and in the row's own types.

    Up to `length` tokens of the row's own padding stay, since a collator that only stacks rows relies on it.
    """
    ids, count = row["input_ids"], len(sequence.tokens)
    windows = enumerate(np.lib.stride_tricks.sliding_window_view(np.asarray(ids), count))
    if (start := next((start for start, each in windows if np.array_equal(each, sequence.tokens)), None)) is None:
        return {"input_ids": sequence.tokens.tolist(), "labels": shown_labels(sequence).tolist()}  # its mask has gaps
    size = max(count, int(min(len(ids), length)))
    first = min(start, len(ids) - size)
    margins = start - first, first + size - start - count
    lists = [name for name, value in row.items() if isinstance(value, list) or getattr(value, "shape", None)]
    part = row | {name: row[name][first : first + size] for name in lists if len(row[name]) == len(ids)}
    part.pop("seq_lengths", None)
    return part | {"labels": _like(ids, np.pad(shown_labels(sequence), margins, constant_values=IGNORED))}


def _like(example: Any, values: IntArray) -> Any:
    if torch.is_tensor(example):
        return torch.from_numpy(values)
    return values.tolist() if isinstance(example, list) else values
