"""Losses on pairs of sequences: the chosen one, then the rejected one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Mean, Metrics


@dataclass(frozen=True)
class PreferenceLoss:
    """sum(weights * -log sigmoid(beta * margin)) over pairs (DPO, arXiv:2305.18290, eq. 7).

    Both sequences of a pair hold its weight, as one number, in the column `weights`.
    """

    beta: float = 0.1
    head = Head(entropy=True, correct=True, mean_logit=True, reference=True)

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.reference is not None and scores.entropy is not None
        assert scores.correct is not None and scores.mean_logit is not None
        # Subtract before adding up: a long sequence's two sums are large and nearly equal.
        chosen, rejected = (self.beta * batch.sum(scores.logprobs - scores.reference)).view(-1, 2).T
        losses = -torch.nn.functional.logsigmoid(chosen - rejected)

        logprobs, is_chosen = batch.sum(scores.logprobs), batch.owner % 2 == 0
        metrics = {
            "entropy": Mean(scores.entropy),
            "mean_token_accuracy": Mean(scores.correct, is_chosen),
            "logits/chosen": Mean(scores.mean_logit, is_chosen),
            "logits/rejected": Mean(scores.mean_logit, ~is_chosen),
            "logps/chosen": Mean(logprobs[0::2]),
            "logps/rejected": Mean(logprobs[1::2]),
            "rewards/chosen": Mean(chosen),
            "rewards/rejected": Mean(rejected),
            "rewards/margins": Mean(chosen - rejected),
            "rewards/accuracies": Mean(chosen > rejected),
        }
        return (batch.per_sequence("weights")[0::2] * losses).sum(), metrics
