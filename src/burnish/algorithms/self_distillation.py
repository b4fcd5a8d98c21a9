"""What SDFT and SDPO share: the model is its own teacher, and as the teacher it reads a richer prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from burnish.algorithms.anchors import require_sampler_logprobs
from burnish.algorithms.online import GenerationSettings, Online
from burnish.algorithms.parts import BatchPart, as_units, weigh
from burnish.algorithms.staleness import StaleCorrection
from burnish.data import Prompts
from burnish.learner import Learner
from burnish.objectives import Head
from burnish.objectives.distillation import SelfDistillationLoss
from burnish.objectives.mismatch import Scope
from burnish.rollouts.episodes import Collector
from burnish.sequence import Prompt, Sequence, Teacher, Unit


@dataclass(frozen=True, kw_only=True)
class SelfDistillationSetup:
    prompts: Prompts
    learner: Learner
    collect: Collector
    schedule: GenerationSettings
    loss: SelfDistillationLoss
    teacher: str  # "policy", or the name of one of the learner's snapshots
    correct: StaleCorrection | None  # used if the loss has no ratio


class SelfDistillation(Online):
    """`generate` gives each sequence a teacher, and the column `distillation_mask`."""

    loss: SelfDistillationLoss
    name: ClassVar[str]

    def __init__(self, setup: SelfDistillationSetup) -> None:
        super().__init__(setup.prompts, setup.collect, setup.schedule)
        self.setup, self.loss = setup, setup.loss

    def taught(self, sequence: Sequence, teacher_prompt: Prompt | None) -> Sequence:
        view = None if teacher_prompt is None else sequence.after(teacher_prompt)
        return replace(sequence, teacher=Teacher(self.setup.teacher, view))

    def with_old_logprobs(self, batch: list[Sequence]) -> list[Sequence]:
        if self.loss.stale:
            require_sampler_logprobs(batch)
        is_read = self.loss.policy is not None or (self.loss.ratio_cap is not None and not self.loss.stale)
        if self.cadence.on_policy or not is_read:
            return batch
        return self._with_logprobs("old_logprobs", batch, batch, "policy")

    def as_sampled(self, sequence: Sequence) -> Sequence:
        return sequence

    def weighed(self, parts: list[BatchPart]) -> list[BatchPart]:
        return weigh(parts, "sequence", mask="distillation_mask", into="distillation_weights")

    def units(self, parts: list[BatchPart]) -> list[Unit]:
        weights = ("distillation_weights", "weights") if self.loss.policy else ("distillation_weights",)
        sequences = [sequence for (sequence,) in as_units(self.weighed(parts), weights=weights)]
        if self.loss.divergence is None and self.loss.share:  # at every use, since the teacher may move
            views = [sequence.teacher.view or sequence for sequence in sequences]
            sequences = self._with_logprobs("teacher_logprobs", sequences, views, self.setup.teacher)
        units: list[Unit] = [(sequence,) for sequence in sequences]
        if self.setup.correct and self.loss.ratio_cap is None and self.loss.share:
            scope: Scope = "context" if self.loss.divergence else "prefix"
            units, metrics = self.setup.correct(units, scope, into="distillation_weights", as_sampled=self.as_sampled)
            self.record(metrics)
        return units

    def derive(self, metrics: Mapping[str, float]) -> dict[str, float]:
        value = metrics.get("self_distillation/distillation_loss")
        return {} if value is None else {f"{self.name}/distillation_loss": value}

    def _with_logprobs(self, name: str, batch: list[Sequence], read: list[Sequence], weights: str) -> list[Sequence]:
        scores = self.setup.learner.forward(read, Head(self.loss.temperature), weights=weights)
        return [s.with_columns(**{name: found.logprobs.numpy()}) for s, found in zip(batch, scores, strict=True)]
