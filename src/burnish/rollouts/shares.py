"""Which of a batch's prompts a rank samples for. It knows nothing of how ranks talk."""

from dataclasses import dataclass

import numpy as np

from burnish.data import PromptRow


@dataclass(frozen=True)
class RankShare:
    """A run of a batch's rows, which may be empty. Random numbers are drawn for the whole batch, as by one process."""

    batch: list[PromptRow]
    start: int
    stop: int

    @property
    def rows(self) -> list[PromptRow]:
        return self.batch[self.start : self.stop]


def partition(batch: list[PromptRow], written: int, count: int) -> list[RankShare]:
    """`count` shares of about as many tokens each, if `written` tokens follow every prompt."""
    sizes = np.array([len(row.tokens) + written for row in batch])
    middles = np.cumsum(sizes) - sizes / 2
    cuts = np.searchsorted(middles, np.linspace(0, sizes.sum(), count + 1), side="right").tolist()
    return [RankShare(batch, cuts[index], cuts[index + 1]) for index in range(count)]
