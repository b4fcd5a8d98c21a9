"""The cross-entropy loss of supervised fine-tuning."""

from dataclasses import dataclass

from torch import Tensor

from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Mean, Metrics


@dataclass(frozen=True, kw_only=True)
class CrossEntropy:
    """-sum(weights * logprobs). With `dynamic`, each token also weighs its own probability (DFT, arXiv:2508.05629)."""

    dynamic: bool = False
    head = Head(entropy=True, correct=True)

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.entropy is not None and scores.correct is not None
        weights = batch["weights"] * scores.logprobs.detach().exp() if self.dynamic else batch["weights"]
        loss = -(weights * scores.logprobs).sum()
        return loss, {"entropy": Mean(scores.entropy), "mean_token_accuracy": Mean(scores.correct)}
