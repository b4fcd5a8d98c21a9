"""The loss of a critic: a scalar head that predicts the return from the state before each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Mean, Metrics, Sum


@dataclass(frozen=True)
class ValueLoss:
    """coefficient * sum(weights * squared error / 2). A move of over `clip` from `old_values` earns nothing more.

    Reads the columns `weights`, `returns` and `old_values`.
    """

    clip: float | None = 0.2
    coefficient: float = 1.0
    head = Head()

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.values is not None
        values, weights, returns, old = scores.values, batch["weights"], batch["returns"], batch["old_values"]
        error = bounded = (values - returns).square()
        if self.clip is not None:
            bounded = (values.clamp(old - self.clip, old + self.clip) - returns).square()
        loss, counted = (weights * torch.maximum(error, bounded)).sum() / 2, weights != 0
        return self.coefficient * loss, {
            "critic_loss": Sum(loss),
            "values_mean": Mean(values, counted),
            "values_clipfrac": Mean(bounded > error, counted),
        }
