"""The loss on completions that are each labelled desirable or undesirable."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Mean, Metrics


@dataclass(frozen=True)
class UnpairedLoss:
    """sum(weights * sigmoid(∓beta * (log ratio - baseline))), minus where `label` is 1 (KTO, arXiv:2402.01306, eq. 8).

    The columns `weights`, `label` and `baseline` hold one number for each sequence. The baseline is KTO's estimate of
    the KL divergence; at 0 this is unpaired APO-zero (arXiv:2408.06266).
    """

    beta: float = 0.1
    measured: tuple[str, ...] = ("chosen", "rejected")  # the classes to give metrics for
    head = Head(entropy=True, mean_logit=True, reference=True)

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.reference is not None and scores.entropy is not None and scores.mean_logit is not None
        desirable = batch.per_sequence("label") > 0
        log_ratios = batch.sum(scores.logprobs - scores.reference)
        gains = self.beta * (log_ratios - batch.per_sequence("baseline"))
        losses = torch.sigmoid(torch.where(desirable, -gains, gains))

        metrics, logprobs = {"entropy": Mean(scores.entropy)}, batch.sum(scores.logprobs)
        for name in self.measured:
            rows = desirable if name == "chosen" else ~desirable
            metrics[f"rewards/{name}"] = Mean(self.beta * log_ratios, rows)
            metrics[f"logps/{name}"] = Mean(logprobs, rows)
            metrics[f"logits/{name}"] = Mean(scores.mean_logit, rows[batch.owner])
        return (batch.per_sequence("weights") * losses).sum(), metrics
