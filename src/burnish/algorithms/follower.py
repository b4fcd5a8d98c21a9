"""Weights that trail the trained ones: a synced reference (arXiv:2404.09656), or a teacher that is a moving average."""

from dataclasses import dataclass

from burnish.learner import Learner


@dataclass(frozen=True)
class WeightSync:
    name: str  # of the learner's snapshot or attached model
    every: int  # optimizer steps
    mix: float

    def apply(self, learner: Learner, steps_taken: int) -> None:
        if steps_taken % self.every == 0:
            learner.snapshot(self.name, mix=self.mix)
