"""Policy-gradient losses on sampled tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.objectives.loss import Batch, Head, Scores
from burnish.objectives.metrics import Max, Mean, Metrics, Min, Statistic


def clipped_surrogate(ratio: Tensor, advantages: Tensor, low: float, high: float, cap: float | None) -> Tensor:
    """[N], PPO's pessimistic bound (arXiv:1707.06347, eq. 7), with the ratio capped as in arXiv:2505.07291."""
    capped = ratio if cap is None else ratio.clamp(max=cap)
    return -torch.minimum(capped * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """[N] reference minus policy logprobs -> [N] estimates of KL(policy, reference) (arXiv:2402.03300, eq. 4)."""
    return log_ratio.expm1() - log_ratio


@dataclass(frozen=True)
class ClippedPolicyLoss:
    """sum(weights * (clipped surrogate + beta * KL)).

    Reads the columns `weights` and `advantages`, and `old_logprobs` if the weights have changed since sampling.
    `sampler_logprobs`, if present, only feeds a metric.
    """

    epsilon_low: float = 0.2
    epsilon_high: float = 0.2
    delta: float | None = None
    beta: float = 0.0
    bias_correction: bool = True  # weigh the KL by the ratio, so that its gradient is the KL's (arXiv:2512.02556)
    temperature: float = 1.0

    @property
    def head(self) -> Head:
        return Head(self.temperature, entropy=True, reference=bool(self.beta))

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.entropy is not None
        logprobs, weights, advantages = scores.logprobs, batch["weights"], batch["advantages"]
        old = batch["old_logprobs"] if "old_logprobs" in batch else logprobs.detach()
        # Select before exp: a token without weight may overflow, and 0 * inf would poison the gradient.
        ignored = weights == 0
        ratio = (logprobs - old).masked_fill(ignored, 0).exp()
        losses = clipped_surrogate(ratio, advantages, self.epsilon_low, self.epsilon_high, self.delta)
        metrics = {"entropy": Mean(scores.entropy), **self._clipping(ratio, advantages, batch)}
        if scores.reference is not None:
            kl = kl_estimate((scores.reference - logprobs).masked_fill(ignored, 0))
            if self.bias_correction:
                kl = kl * ratio
            losses = losses + self.beta * kl
            metrics["kl"] = Mean(kl)
        if "sampler_logprobs" in batch:
            gap = (old - batch["sampler_logprobs"]).abs()
            metrics["sampling/sampling_logp_difference/mean"] = Mean(gap)
            metrics["sampling/sampling_logp_difference/max"] = Max(gap)
        return (weights * losses).sum(), metrics

    def _clipping(self, ratio: Tensor, advantages: Tensor, batch: Batch) -> dict[str, Statistic]:
        low = ((ratio < 1 - self.epsilon_low) & (advantages < 0)).float()
        high = ((ratio > 1 + self.epsilon_high) & (advantages > 0)).float()
        lengths = batch.lengths.clamp(min=1)
        return {
            "clip_ratio/low_mean": Mean(low),
            "clip_ratio/low_min": Min(batch.sum(low) / lengths),
            "clip_ratio/high_mean": Mean(high),
            "clip_ratio/high_max": Max(batch.sum(high) / lengths),
            "clip_ratio/region_mean": Mean(low + high),
        }
