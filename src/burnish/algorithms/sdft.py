"""SDFT (arXiv:2601.19897): match what the model itself says once it has been shown a demonstration."""

from dataclasses import replace

import numpy as np

from burnish.algorithms.self_distillation import SelfDistillation, SelfDistillationSetup
from burnish.data import PromptRow
from burnish.data.prompts import privileged_context, reworded
from burnish.rollouts.ahead import BatchRequest
from burnish.sequence import Episode, Prompt, Sequence


class SDFT(SelfDistillation):
    """Each of the prompts' examples holds the student's prompt, then the teacher's."""

    name = "sdft"

    def __init__(
        self, setup: SelfDistillationSetup, *, template: str, generate_from_teacher: bool, num_skipped: int
    ) -> None:
        super().__init__(setup)
        self._template, self._from_teacher, self._num_skipped = template, generate_from_teacher, num_skipped
        if generate_from_teacher:  # the student's logprobs are after another prompt than the sampler's
            self.loss = replace(self.loss, ratio_cap=None)

    def request(self, rows: list[int]) -> BatchRequest:
        request = super().request(rows)
        if not self._from_teacher:
            return request
        shown = zip(request.rows, map(self._shown, rows), strict=True)
        asked = [replace(row, tokens=prompt.tokens, media=prompt.media) for row, prompt in shown]
        return BatchRequest(replace(request.collect, render=self._for_teacher), asked, request.n)

    def generate(self, rows: list[int], episodes: list[list[Episode]]) -> list[Sequence]:
        prompts = [self.setup.prompts[row] for row in rows]
        batch = [
            self._lesson(row, teacher_prompt, episode)
            for row, teacher_prompt, group in zip(prompts, map(self._shown, rows), episodes, strict=True)
            for episode in group
        ]
        return self.with_old_logprobs(batch)

    def as_sampled(self, sequence: Sequence) -> Sequence:
        return (sequence.teacher.view or sequence) if self._from_teacher else sequence

    def _shown(self, row: int) -> Prompt:
        return self.setup.prompts.examples[row][1].prompt

    def _lesson(self, row: PromptRow, shown: Prompt, episode: Episode) -> Sequence:
        sequence, chat, opened = episode.sequence, self.setup.collect.chat, episode.prompt
        if opened is not None:  # an environment has added to the prompt, and both must read that
            shown = self._for_teacher(replace(row, prompt=opened))
        if self._from_teacher:
            served = row.served if opened is None else chat.prompt(opened, **row.options)
            sequence = sequence.after(served).with_columns(**sequence.columns)
        return self.taught(sequence, shown).with_columns(
            distillation_mask=np.arange(len(sequence.at)) >= self._num_skipped
        )

    def _for_teacher(self, row: PromptRow) -> Prompt:
        fields = {"privileged_context": privileged_context(row.columns) or ""}
        return reworded(self.setup.collect.chat, row.prompt, row.options, self._template, fields)
