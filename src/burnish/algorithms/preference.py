"""The algorithms that learn from preferences in the data: DPO and its relatives, KTO and reward modelling."""

import mmap
import tempfile
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

import numpy as np

from burnish.algorithms.base import Algorithm, Step
from burnish.data import Examples, Order
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.objectives.preference import OfflinePairLoss, RankingLoss, UnpairedLoss
from burnish.runtime.logs import log
from burnish.runtime.progress import Progress
from burnish.sequence import Sequence, Unit

_CHUNK = 256  # units in memory at a time
_CHUNK_BYTES = 1 << 28  # of their pixels


class Units(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Unit: ...


class DPO(Algorithm):
    """Trains on pairs of a chosen and a rejected completion (arXiv:2305.18290). ORPO and CPO are other losses for it.

    For a loss with a reference, the learner must hold weights named "reference", unless the pairs carry their
    `reference_logprobs`. A cross-entropy divides by `chosen_length`, or else by the mean of each step's chosen sides.
    """

    def __init__(self, pairs: Units, order: Order, loss: OfflinePairLoss, chosen_length: float | None = None) -> None:
        self._pairs, self._order, self._loss, self._chosen_length = pairs, order, loss, chosen_length
        self.steps_per_epoch = order.batches_per_epoch

    def step(self, number: int) -> Step:
        pairs = [self._pairs[row] for row in self._order.batch(number)]
        chosen_length = self._chosen_length or fmean(len(chosen.at) for chosen, _ in pairs)
        columns = {"weights": 1 / len(pairs), "mean_chosen_length": chosen_length}
        sides = [side.with_columns(**columns) for pair in pairs for side in pair]
        size = 2 * (self._order.micro_batch_size if self._loss.compares_pairs else 1)
        return Step(
            units=[tuple(sides[start : start + size]) for start in range(0, len(sides), size)],
            loss=self._loss,
            epoch=self._order.epoch(number),
            num_tokens=sum(len(side.tokens) for side in sides),
            num_rows=len(pairs),
        )


@dataclass(kw_only=True)
class KTO(Algorithm):
    """Trains on completions that are each labelled good or bad (arXiv:2402.01306).

    Each of `rows` is a labelled sequence, and after it its mismatch if the KL is to be estimated. The learner must hold
    weights named "reference", unless the sequences have `reference_logprobs`.
    """

    rows: Units
    order: Order
    learner: Learner
    beta: float
    desirable_weight: float
    undesirable_weight: float
    block_size: int  # the rows that share a KL estimate

    def __post_init__(self) -> None:
        self.steps_per_epoch = self.order.batches_per_epoch

    def step(self, number: int) -> Step:
        rows = [self.rows[index] for index in self.order.batch(number)]
        baselines = [0.0] * len(rows)
        if len(rows[0]) > 1:
            rows = self._with_reference(rows)
            baselines = self._baselines(rows)
        units: list[Unit] = []
        for (row, *_), baseline in zip(rows, baselines, strict=True):
            weight = self.desirable_weight if row.columns["label"] else self.undesirable_weight
            units.append((row.with_columns(weights=weight / len(rows), baseline=baseline, idle=not weight),))
        present = {"chosen" if row.columns["label"] else "rejected" for (row,) in units}
        return Step(
            units=units,
            loss=UnpairedLoss(self.beta, tuple(sorted(present))),
            epoch=self.order.epoch(number),
            num_tokens=sum(len(row.tokens) for (row,) in units),
            metrics={"kl": fmean(baselines[:: self.block_size])},
            num_rows=len(rows),
        )

    def derive(self, metrics: Mapping[str, float]) -> dict[str, float]:
        if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
            return {"rewards/margins": metrics["rewards/chosen"] - metrics["rewards/rejected"]}
        return {}

    def _with_reference(self, rows: list[Unit]) -> list[Unit]:
        if "reference_logprobs" in rows[0][0].columns:
            return rows
        scores = iter(self.learner.forward([sequence for row in rows for sequence in row], weights="reference"))
        return [tuple(s.with_columns(reference_logprobs=next(scores).logprobs.numpy()) for s in row) for row in rows]

    def _baselines(self, rows: list[Unit]) -> list[float]:
        """Return, for each row, the mean log ratio of its block's mismatches, or 0 if that is negative."""
        mismatches, size = [mismatch for _, mismatch in rows], self.block_size
        log_ratios = [
            float(np.sum(scores.logprobs.numpy() - mismatch.columns["reference_logprobs"]))
            for mismatch, scores in zip(mismatches, self.learner.forward(mismatches), strict=True)
        ]
        estimates = [max(0.0, fmean(log_ratios[start : start + size])) for start in range(0, len(rows), size)]
        return [estimates[index // size] for index in range(len(rows))]


class RewardModelling(Algorithm):
    """Trains a learner with a scalar head to score each pair's chosen side above its rejected one."""

    headline = "accuracy"

    def __init__(self, pairs: Examples, order: Order, loss: RankingLoss, pad_token_id: int) -> None:
        self._pairs, self._order, self._loss, self._pad = pairs, order, loss, pad_token_id
        self.steps_per_epoch = order.batches_per_epoch

    def step(self, number: int) -> Step:
        pairs = [self._pairs[row] for row in self._order.batch(number)]
        return Step(
            units=[tuple(self._pooled(side).with_columns(weights=1 / len(pairs)) for side in pair) for pair in pairs],
            loss=self._loss,
            epoch=self._order.epoch(number),
            num_tokens=sum(len(side.tokens) for pair in pairs for side in pair),
            num_rows=len(pairs),
        )

    def _pooled(self, side: Sequence) -> Sequence:
        """Score a side where transformers will read the saved model: at the last token that is not the pad id."""
        at = np.flatnonzero(side.tokens != self._pad).max(initial=0, keepdims=True)
        return Sequence(side.tokens, at, side.tokens[at], side.columns)


class PrecomputedReference:
    """Adds the column `reference_logprobs` to `units`, from a temporary file, so that the reference can be freed."""

    def __init__(self, units: Units, learner: Learner, *, show_bar: bool = False) -> None:
        log.info("Running the reference over all of the data, once.")
        self._units, self._starts = units, array("q")
        with tempfile.TemporaryFile() as file, Progress(show_bar=show_bar) as progress:
            for chunk in _chunks(units):
                scores = iter(learner.forward([sequence for unit in chunk for sequence in unit], weights="reference"))
                for unit in chunk:
                    self._starts.append(file.tell() // 4)
                    file.writelines(next(scores).logprobs.numpy().tobytes() for _ in unit)
                progress.update(len(self._starts), len(self._starts) / len(units))
            file.flush()
            self._logprobs = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.float32)

    def __len__(self) -> int:
        return len(self._units)

    def __getitem__(self, index: int) -> Unit:
        unit = self._units[index]
        ends = self._starts[index] + np.cumsum([len(sequence.at) for sequence in unit])
        return tuple(
            sequence.with_columns(reference_logprobs=self._logprobs[end - len(sequence.at) : end])
            for sequence, end in zip(unit, ends, strict=True)
        )

    def covering(self, units: Units) -> "PrecomputedReference":
        """Return this for a later run, or refuse one whose `units` have been read further from a stream."""
        if len(units) > len(self):
            raise InputError(
                "This run reads more rows than precompute_ref_log_probs covered, and the reference has been freed. "
                "Set max_steps before the first run, or leave precompute_ref_log_probs out."
            )
        return self


def _chunks(units: Units) -> Iterator[list[Unit]]:
    chunk, size = [], 0
    for index in range(len(units)):
        chunk.append(unit := units[index])
        size += sum(array.nbytes for sequence in unit for media in sequence.media for array in media.inputs.values())
        if len(chunk) == _CHUNK or size > _CHUNK_BYTES or index == len(units) - 1:
            yield chunk
            chunk, size = [], 0
