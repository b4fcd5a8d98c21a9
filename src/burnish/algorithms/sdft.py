"""SDFT (arXiv:2601.19897): match what the model itself says once it has been shown a demonstration."""

from dataclasses import replace

import numpy as np

from burnish.algorithms.self_distillation import SelfDistillation, SelfTeaching, after
from burnish.sequence import Sequence


class SDFT(SelfDistillation):
    """Each of the prompts' examples holds the student's prompt, then the teacher's."""

    name = "sdft"

    def __init__(self, setup: SelfTeaching, *, generate_from_teacher: bool, num_skipped: int) -> None:
        super().__init__(setup)
        self._from_teacher, self._num_skipped = generate_from_teacher, num_skipped

    def generate(self, rows: list[int]) -> list[Sequence]:
        prompts = [self.setup.prompts[row] for row in rows]
        shown = [self.setup.prompts.examples[row][1].tokens for row in rows]
        asked = [replace(p, tokens=t) if self._from_teacher else p for p, t in zip(prompts, shown, strict=True)]
        batch = [
            self.taught(after(prompt.tokens, episode.sequence), teacher_prompt).with_columns(
                distillation_mask=np.arange(len(episode.sequence.at)) >= self._num_skipped
            )
            for prompt, teacher_prompt, group in zip(
                prompts, shown, self.sample(self.setup.collect, asked), strict=True
            )
            for episode in group
        ]
        return batch if self._from_teacher else self.with_old_logprobs(batch)
