"""The parts of a policy-gradient method that learn beside the policy: a KL penalty, an entropy bonus and a critic."""

from dataclasses import dataclass

import numpy as np

from burnish.algorithms.weighting import BatchPart, as_units, weigh
from burnish.learner import Learner
from burnish.objectives import Scores
from burnish.objectives.policy_gradient import ValueLoss
from burnish.objectives.ratios import Estimator, kl_estimate
from burnish.objectives.reductions import Reduction
from burnish.sequence import FloatArray, Sequence


@dataclass
class KLPenalty:
    """Subtracts KL from the reward. The coefficient adapts if there is a `target` (arXiv:1909.08593, section 2.2)."""

    coefficient: float
    estimator: Estimator = "k1"
    target: float | None = None  # for the mean over tokens
    horizon: int = 10_000  # completions

    def apply(self, batch: list[Sequence], scores: list[Scores]) -> tuple[list[Sequence], dict[str, float]]:
        """Add the column `penalties`, from scores under the weights that sampled, and adapt the coefficient."""
        penalised, counted = [], []
        for sequence, scored in zip(batch, scores, strict=True):
            assert scored.reference is not None
            kl = kl_estimate(scored.logprobs - scored.reference, self.estimator).numpy()
            penalised.append(sequence.with_columns(penalties=self.coefficient * kl))
            counted.append(kl[np.broadcast_to(sequence.columns["mask"] != 0, kl.shape)])
        if not len(every := np.concatenate(counted)):
            return penalised, {}
        metrics = {"kl": float(every.mean())}
        if self.target is not None:
            metrics["kl_coef"] = self.coefficient
            error = min(max(metrics["kl"] / self.target - 1, -0.2), 0.2)
            self.coefficient *= 1 + error * min(len(batch) / self.horizon, 1)
        return penalised, metrics


@dataclass
class EntropyController:
    """Applies a bonus only while entropy is at or below `target`, and more the longer that lasts (arXiv:2505.22312)."""

    coefficient: float
    target: float
    delta: float
    lowest: float
    highest: float

    def next_bonus(self, entropy: float) -> float:
        """Return the weight of the bonus in the step that follows one with this mean entropy."""
        if entropy > self.target:
            self.coefficient = max(self.coefficient - self.delta, self.lowest)
            return 0.0
        self.coefficient = min(self.coefficient + self.delta, self.highest)
        return self.coefficient


@dataclass
class Critic:
    """A second learner that values each token for GAE, and is trained to predict the returns."""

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
