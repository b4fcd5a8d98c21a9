"""The supervised loss."""

from dataclasses import dataclass

from torch import Tensor

from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Mean, Metrics


@dataclass(frozen=True)
class CrossEntropy:
    """-sum(weights * logprobs)."""

    head = Head(entropy=True, correct=True)

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.entropy is not None and scores.correct is not None
        loss = -(batch["weights"] * scores.logprobs).sum()
        return loss, {"entropy": Mean(scores.entropy), "mean_token_accuracy": Mean(scores.correct)}
