"""The algorithms in which the model is its own teacher: SDFT, SSD, and what SDFT shares with SDPO."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import ClassVar

import numpy as np

from burnish.algorithms.old_logprobs import require_sampler_logprobs
from burnish.algorithms.online import Online
from burnish.algorithms.weighting import BatchPart, as_units, weigh
from burnish.data import PromptRow
from burnish.data.formats.prompts import encode_reworded, privileged_context
from burnish.objectives import Head
from burnish.objectives.distillation import SelfDistillationLoss
from burnish.objectives.mismatch import Scope
from burnish.rollouts.prefetch import BatchRequest
from burnish.runtime.logs import warn_once
from burnish.sequence import Episode, Prompt, Sequence, Teacher, Unit

_SHORTEST_LINE = 10  # characters


@dataclass(kw_only=True)
class SelfDistillation(Online):
    """The base of SDFT and SDPO, whose `make_batch` gives each sequence a teacher and a `distillation_mask`."""

    loss: SelfDistillationLoss
    teacher: str  # "policy", or the name of one of the learner's snapshots
    name: ClassVar[str]

    def with_teacher(self, sequence: Sequence, teacher_prompt: Prompt | None) -> Sequence:
        view = None if teacher_prompt is None else sequence.after(teacher_prompt)
        return replace(sequence, teacher=Teacher(self.teacher, view))

    def with_old_logprobs(self, batch: list[Sequence]) -> list[Sequence]:
        if self.loss.stale:
            require_sampler_logprobs(batch)
        is_read = self.loss.policy is not None or (self.loss.ratio_cap is not None and not self.loss.stale)
        if self.schedule.on_policy or not is_read:
            return batch
        return self._with_logprobs("old_logprobs", batch, batch, "policy")

    def as_sampled(self, sequence: Sequence) -> Sequence:
        """Return the sequence after the prompt that it was sampled from."""
        return sequence

    def weighed(self, parts: list[BatchPart]) -> list[BatchPart]:
        return weigh(parts, "sequence", mask="distillation_mask", into="distillation_weights")

    def units(self, parts: list[BatchPart]) -> list[Unit]:
        weights = ("distillation_weights", "weights") if self.loss.policy else ("distillation_weights",)
        sequences = [sequence for (sequence,) in as_units(self.weighed(parts), weights=weights)]
        if self.loss.divergence is None and self.loss.fraction:  # at every use, since the teacher may move
            views = [sequence.teacher.view or sequence for sequence in sequences]
            sequences = self._with_logprobs("teacher_logprobs", sequences, views, self.teacher)
        units: list[Unit] = [(sequence,) for sequence in sequences]
        if self.setup.correct and self.loss.ratio_cap is None and self.loss.fraction:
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


@dataclass(kw_only=True)
class SDFT(SelfDistillation):
    """Matches what the model says after a demonstration. Examples hold the student's prompt, then the teacher's."""

    template: str
    generate_from_teacher: bool
    num_skipped: int  # the first targets of a completion, which are not distilled
    name = "sdft"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.generate_from_teacher:  # the student's logprobs are after another prompt than the sampler's
            self.loss = replace(self.loss, ratio_cap=None)

    def request(self, rows: list[int]) -> BatchRequest:
        request = super().request(rows)
        if not self.generate_from_teacher:
            return request
        pairs = zip(request.rows, map(self._teacher_prompt, rows), strict=True)
        sampled_rows = [replace(row, tokens=prompt.tokens, media=prompt.media) for row, prompt in pairs]
        return BatchRequest(replace(request.collect, render=self._for_teacher), sampled_rows, request.n)

    def make_batch(self, rows: list[int], episodes: list[list[Episode]]) -> list[Sequence]:
        prompts = [self.setup.prompts[row] for row in rows]
        batch = [
            self._distilled(row, teacher_prompt, episode)
            for row, teacher_prompt, group in zip(prompts, map(self._teacher_prompt, rows), episodes, strict=True)
            for episode in group
        ]
        return self.with_old_logprobs(batch)

    def as_sampled(self, sequence: Sequence) -> Sequence:
        return (sequence.teacher.view or sequence) if self.generate_from_teacher else sequence

    def _teacher_prompt(self, row: int) -> Prompt:
        return self.setup.prompts.examples[row][1].prompt

    def _distilled(self, row: PromptRow, teacher_prompt: Prompt, episode: Episode) -> Sequence:
        sequence, chat, opened = episode.sequence, self.setup.collect.chat, episode.prompt
        if opened is not None:  # an environment has added to the prompt, and both must read that
            teacher_prompt = self._for_teacher(replace(row, prompt=opened))
        if self.generate_from_teacher:
            served = row.served if opened is None else chat.prompt(opened, **row.options)
            sequence = sequence.after(served).with_columns(**sequence.columns)
        return self.with_teacher(sequence, teacher_prompt).with_columns(
            distillation_mask=np.arange(len(sequence.at)) >= self.num_skipped
        )

    def _for_teacher(self, row: PromptRow) -> Prompt:
        fields = {"privileged_context": privileged_context(row.columns) or ""}
        return encode_reworded(self.setup.collect.chat, row.prompt, row.options, self.template, fields)


@dataclass(kw_only=True)
class SSD(Online):
    """Fine-tunes the model on its own samples, with no reward."""

    filter_empty: bool

    def make_batch(self, rows: list[int], episodes: list[list[Episode]]) -> list[Sequence]:
        batch = [episode.sequence for group in episodes for episode in group]
        kept = [not (self.filter_empty and _is_stub(self.setup.collect.chat.decode(s.targets))) for s in batch]
        self.record({"ssd/active_sample_ratio": fmean(kept)})
        if not any(kept):
            warn_once(
                f"A whole batch was left out, since every sample was empty or one line of under {_SHORTEST_LINE} "
                "characters. If answers are meant to be that short, set filter_empty=False."
            )
        return [sequence.with_columns(mask=mask) for sequence, mask in zip(batch, kept, strict=True)]

    def units(self, parts: list[BatchPart]) -> list[Unit]:
        units = as_units(weigh(parts, self.reduction))
        if self.setup.correct:
            units, metrics = self.setup.correct(units, "prefix")
            self.record(metrics)
        return units

    def derive(self, metrics: Mapping[str, float]) -> dict[str, float]:
        return {"ssd/cross_entropy_loss": metrics["loss"]}


def _is_stub(text: str) -> bool:
    text = text.strip()
    return "\n" not in text and len(text) < _SHORTEST_LINE
