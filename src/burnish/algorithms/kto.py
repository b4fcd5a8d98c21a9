"""Kahneman-Tversky optimization (arXiv:2402.01306).

A row's gradient depends on the KL estimate of its whole block. That estimate is taken first and without gradient, so
rows stay free to go into any micro-batch, and no mismatched token costs a backward pass. The reference scores a row
and its mismatch together, and so computes their prompt once.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from burnish.algorithms.precomputed import Units
from burnish.algorithms.step import Algorithm, Step
from burnish.data import Order
from burnish.learner import Learner
from burnish.objectives.unpaired import UnpairedLoss
from burnish.sequence import Unit


@dataclass(frozen=True, kw_only=True)
class KTOSettings:
    beta: float
    desirable_weight: float
    undesirable_weight: float
    block_size: int  # the rows that share a KL estimate


class KTO(Algorithm):
    """Each of `rows` is a labelled sequence, and after it its mismatch if the KL is to be estimated.

    The learner must hold weights named "reference", unless the sequences have `reference_logprobs`.
    """

    def __init__(self, rows: Units, order: Order, learner: Learner, settings: KTOSettings) -> None:
        self._rows, self._order, self._learner, self._settings = rows, order, learner, settings
        self.steps_per_epoch = order.batches_per_epoch

    def step(self, number: int) -> Step:
        settings, rows = self._settings, [self._rows[index] for index in self._order.batch(number)]
        baselines = [0.0] * len(rows)
        if len(rows[0]) > 1:
            rows = self._with_reference(rows)
            baselines = self._baselines(rows)
        units: list[Unit] = []
        for (row, *_), baseline in zip(rows, baselines, strict=True):
            weight = settings.desirable_weight if row.columns["label"] else settings.undesirable_weight
            units.append((row.with_columns(weights=weight / len(rows), baseline=baseline, idle=not weight),))
        present = {"chosen" if row.columns["label"] else "rejected" for (row,) in units}
        return Step(
            units=units,
            loss=UnpairedLoss(settings.beta, tuple(sorted(present))),
            epoch=self._order.epoch(number),
            num_tokens=sum(len(row.tokens) for (row,) in units),
            metrics={"kl": fmean(baselines[:: settings.block_size])},
            num_rows=len(rows),
        )

    def derive(self, metrics: Mapping[str, float]) -> dict[str, float]:
        if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
            return {"rewards/margins": metrics["rewards/chosen"] - metrics["rewards/rejected"]}
        return {}

    def _with_reference(self, rows: list[Unit]) -> list[Unit]:
        if "reference_logprobs" in rows[0][0].columns:
            return rows
        scores = iter(self._learner.forward([sequence for row in rows for sequence in row], weights="reference"))
        return [tuple(s.with_columns(reference_logprobs=next(scores).logprobs.numpy()) for s in row) for row in rows]

    def _baselines(self, rows: list[Unit]) -> list[float]:
        """For each row, the mean log ratio of its block's mismatches, or 0 if that is negative."""
        mismatches, size = [mismatch for _, mismatch in rows], self._settings.block_size
        log_ratios = [
            float(np.sum(scores.logprobs.numpy() - mismatch.columns["reference_logprobs"]))
            for mismatch, scores in zip(mismatches, self._learner.forward(mismatches), strict=True)
        ]
        estimates = [max(0.0, fmean(log_ratios[start : start + size])) for start in range(0, len(rows), size)]
        return [estimates[index // size] for index in range(len(rows))]
