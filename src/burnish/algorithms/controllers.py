"""The KL penalty on rewards and the entropy bonus, with coefficients that adapt to a target."""

from dataclasses import dataclass

import numpy as np

from burnish.objectives import Scores
from burnish.objectives.kl import Estimator, kl_estimate
from burnish.sequence import Sequence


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
