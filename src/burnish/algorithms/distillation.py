"""Distillation (GKD, arXiv:2306.13649): match a teacher at each token of completions from a chosen source."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from burnish.algorithms.base import Algorithm, Step
from burnish.algorithms.old_logprobs import StaleCorrection
from burnish.algorithms.weighting import BatchPart, as_units, weigh
from burnish.data import Order, PromptRow
from burnish.objectives.distillation import DistillationLoss
from burnish.rollouts.collector import Collector
from burnish.rollouts.prefetch import BatchRequest, BatchSchedule, RolloutPrefetcher
from burnish.sequence import Episode, Teacher, Unit


@dataclass(frozen=True)
class DistillationRow:
    prompt: PromptRow
    teacher: str  # the name of a model that is attached to the learner
    given: Unit = ()  # the dataset's own completion


@dataclass
class Distillation(Algorithm):
    """Each step takes a batch of rows, gets a completion for each, and matches its teacher at every token.

    The student writes the completions in `student_fraction` of the steps. In the rest, `other` or the dataset does.
    """

    row_at: Callable[[int], DistillationRow]
    order: Order
    loss: DistillationLoss
    student: Collector | None
    student_fraction: float = 1.0
    other: Collector | None = None
    seed: int = 0
    max_staleness: int = 0
    correct: StaleCorrection | None = None  # for the student's samples. The others do not age
    prefetcher: RolloutPrefetcher = field(init=False)

    def __post_init__(self) -> None:
        self.steps_per_epoch = self.order.batches_per_epoch
        self.prefetcher = RolloutPrefetcher(
            self.max_staleness, BatchSchedule(), lambda step: self._request(step, self._rows(step))
        )

    def draw(self, step: int) -> Collector | None:
        return self.student if np.random.default_rng([self.seed, step]).random() < self.student_fraction else self.other

    def step(self, number: int) -> Step:
        rows = self._rows(number)
        completions, metrics, seconds = [row.given for row in rows], dict[str, float](), dict[str, float]()
        groups: list[list[Episode]] = []
        if request := self._request(number, rows):
            collected = self.prefetcher.take(number, request)
            completions = [(episode.sequence,) for [episode] in collected.groups]
            metrics, seconds, groups = collected.metrics, collected.seconds, collected.groups
        # A teacher that has no row in this step has no divergence either, rather than one of 0.
        present = sorted({row.teacher for row in rows})
        sequences = [
            replace(sequence, teacher=Teacher(row.teacher)).with_columns(teacher=present.index(row.teacher))
            for row, unit in zip(rows, completions, strict=True)
            for sequence in unit
        ]
        targets = Counter[str]()
        for sequence in sequences:
            targets[sequence.teacher.weights] += len(sequence.at)
        units = as_units(weigh([BatchPart(sequences, sequences)], "token"))
        if request and request.collect is self.student and self.correct:
            # A divergence covers the whole vocabulary, so it depends on the tokens before it and not on the one drawn.
            units, corrections = self.correct(units, "context")
            metrics = metrics | corrections
        return Step(
            units=units,
            loss=replace(self.loss, teachers=tuple(present)) if self.loss.teachers else self.loss,
            epoch=self.order.epoch(number),
            num_tokens=sum(len(sequence.tokens) for sequence in sequences),
            metrics=metrics | {f"{name}/token_frac": targets[name] / targets.total() for name in self.loss.teachers},
            seconds=seconds,
            groups=groups,
            num_rows=len(rows),
            divisor=targets.total(),
        )

    def _rows(self, step: int) -> list[DistillationRow]:
        return list(map(self.row_at, self.order.batch(step)))

    def _request(self, step: int, rows: list[DistillationRow]) -> BatchRequest | None:
        collect = self.draw(step)
        return BatchRequest(collect, [row.prompt for row in rows], 1) if collect else None
