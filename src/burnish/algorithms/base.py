"""The interface between a training method and the loop, and the schedule on which a reference or teacher is updated."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from burnish.learner import Learner
from burnish.learner.batch_losses import BatchLoss
from burnish.objectives.loss import Loss
from burnish.rollouts.prefetch import RolloutPrefetcher
from burnish.runtime.serialization import State
from burnish.sequence import Episode, Unit


@dataclass(frozen=True)
class Step:
    """The work of one optimizer step, with the method's normalisation already in each `weights` column."""

    units: list[Unit]
    loss: Loss | BatchLoss
    epoch: float  # passes over the data once this step is done
    num_tokens: int  # tokens read or sampled for this step, prompts included
    metrics: Mapping[str, float] = field(default_factory=dict)
    seconds: Mapping[str, float] = field(default_factory=dict)  # spent on "sampling" and "rewards"
    groups: list[list[Episode]] = field(default_factory=list)  # sampled for this step, with any `advantages`
    num_rows: int = 0  # of the dataset, read for this step
    divisor: int | None = None  # the targets that the loss is a mean over; None: it is a mean over rows


class Algorithm(ABC):
    """A training method. The loop asks for steps 0, 1, 2, ... and applies each before it asks for the next."""

    steps_per_epoch: int
    headline = "loss"  # the metric that the progress bar shows
    prefetcher: RolloutPrefetcher | None = None  # where a method that samples gets its batches

    @abstractmethod
    def step(self, number: int) -> Step: ...

    def after_step(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        """Take a step's metrics once the optimizer has applied it, and return further ones."""
        return self.derive(metrics)

    def derive(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return the metrics that follow from those of a step, or of a whole evaluation. It must change nothing."""
        return {}

    def measure_rewards(self, groups: list[list[Episode]]) -> dict[str, float]:
        """Return the metrics of these episodes' rewards. It must read no tokens, and change nothing."""
        return {}

    def state_dict(self) -> State:
        """Return all that later steps depend on, apart from their number, the learner and the samplers."""
        return {}

    def load_state_dict(self, state: State) -> None:  # noqa: B027
        """Go on from where `state_dict` was taken."""

    def finish(self) -> None:  # noqa: B027
        """Do whatever is left after the last step."""


@dataclass(frozen=True)
class WeightSync:
    """Moves a snapshot of the weights towards the trained ones by the fraction `mix`, at regular steps."""

    name: str  # of the learner's snapshot or attached model
    every: int  # optimizer steps
    mix: float

    def apply(self, learner: Learner, steps_taken: int) -> None:
        if steps_taken % self.every == 0:
            learner.snapshot(self.name, mix=self.mix)
