"""The cross-entropy loss of supervised fine-tuning."""

from dataclasses import dataclass

from torch import Tensor

from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Mean, Metrics


@dataclass(frozen=True, kw_only=True)
class CrossEntropy:
    """-sum(weights * logprobs). With `dynamic`, each token also weighs its own probability (DFT, arXiv:2508.05629).

    `smoothing` is the share of each label that is spread evenly over the vocabulary (arXiv:1512.00567, section 7).
    """

    dynamic: bool = False
    smoothing: float = 0.0

    @property
    def head(self) -> Head:
        return Head(entropy=True, correct=True, mean_logprob=bool(self.smoothing))

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.entropy is not None and scores.correct is not None
        weights = batch["weights"] * scores.logprobs.detach().exp() if self.dynamic else batch["weights"]
        logprobs = scores.logprobs
        if scores.mean_logprob is not None:
            logprobs = logprobs.lerp(scores.mean_logprob, self.smoothing)
        loss = -(weights * logprobs).sum()
        return loss, {"entropy": Mean(scores.entropy), "mean_token_accuracy": Mean(scores.correct)}
