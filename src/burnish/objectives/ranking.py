"""The loss of a reward model, on pairs of sequences with one scored position each: chosen, then rejected."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Max, Mean, Metrics, Min


@dataclass(frozen=True)
class RankingLoss:
    """sum(weights * -log sigmoid(chosen - rejected - margin)) over pairs (Bradley-Terry, arXiv:2203.02155, eq. 1).

    `centring` weighs the square of each pair's sum (arXiv:2312.09244). Both sequences hold `weights` and `margin`.
    """

    centring: float = 0.0
    head = Head()

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        rewards = scores.values
        assert rewards is not None
        chosen, rejected = rewards.view(-1, 2).T
        losses = -torch.nn.functional.logsigmoid(chosen - rejected - batch.per_sequence("margin")[0::2])
        losses = losses + self.centring * (chosen + rejected) ** 2
        metrics = {
            "accuracy": Mean(chosen > rejected),
            "margin": Mean(chosen - rejected),
            "min_reward": Min(rewards),
            "mean_reward": Mean(rewards),
            "max_reward": Max(rewards),
        }
        return (batch.per_sequence("weights")[0::2] * losses).sum(), metrics
