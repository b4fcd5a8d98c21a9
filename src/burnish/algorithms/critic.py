"""The critic of PPO: a second learner that values each token for GAE, and is trained to predict the returns."""

from dataclasses import dataclass

from burnish.algorithms.weighting import BatchPart, as_units, weigh
from burnish.learner import Learner
from burnish.objectives.policy_gradient import ValueLoss
from burnish.objectives.reductions import Reduction
from burnish.sequence import FloatArray, Sequence


@dataclass
class Critic:
    learner: Learner  # with a scalar head
    loss: ValueLoss
    reduction: Reduction
    max_grad_norm: float | None = None

    def values(self, sequences: list[Sequence]) -> list[FloatArray]:
        """Return, for each target, the value of the state in which it was chosen."""
        scored = self.learner.forward(sequences)
        return [scores.values.numpy() for scores in scored if scores.values is not None]

    def learn(self, parts: list[BatchPart]) -> dict[str, float]:
        """Take one optimizer step towards the column `returns`, clipped around `old_values`."""
        result = self.learner.forward_backward(as_units(weigh(parts, self.reduction)), self.loss)
        update = self.learner.optim_step(max_grad_norm=self.max_grad_norm)
        own = {name: value for name, value in result.metrics.items() if name.startswith(("critic", "values"))}
        return own | {"critic_grad_norm": update["grad_norm"]}
