"""Policy terms that bound or reshape the importance ratio, a token or a sequence at a time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.objectives.metrics import Max, Mean, Metrics, Min
from burnish.objectives.ratios import MAX_LOG_RATIO, Samples, Surrogate


@dataclass(frozen=True)
class Clip(Surrogate):
    """PPO's pessimistic bound (arXiv:1707.06347, eq. 7).

    `cap` bounds the ratio under a negative advantage too: dual clipping (arXiv:1912.09729, arXiv:2505.07291).
    """

    low: float = 0.2
    high: float = 0.2
    cap: float | None = None

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        ratio, advantages = samples.ratio, samples.advantages
        capped = ratio if self.cap is None else ratio.clamp(max=self.cap)
        losses = -torch.minimum(capped * advantages, ratio.clamp(1 - self.low, 1 + self.high) * advantages)
        low, high = self.clipped(samples)
        return losses, {
            "clip_ratio/low_mean": samples.share(low),
            "clip_ratio/low_min": Min(samples.sequence_mean(low), samples.lengths > 0),
            "clip_ratio/high_mean": samples.share(high),
            "clip_ratio/high_max": Max(samples.sequence_mean(high)),
            "clip_ratio/region_mean": samples.share(low | high),
        }

    def clipped(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """Two [N] masks: where the lower bound holds the ratio back, and where the upper one does."""
        ratio, advantages = samples.ratio, samples.advantages
        return (ratio < 1 - self.low) & (advantages < 0), (ratio > 1 + self.high) & (advantages > 0)


@dataclass(frozen=True)
class Cispo(Surrogate):
    """Clips the importance weight instead of the update, so every token keeps a gradient (arXiv:2506.13585, eq. 4)."""

    cap: float = 5.0
    floor: float = 0.0
    from_sampler: bool = False

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        capped = (samples.ratio > self.cap) & (samples.advantages > 0)
        return samples.reinforce(samples.ratio.clamp(self.floor, self.cap)), {"cispo_clip_ratio": samples.share(capped)}


@dataclass(frozen=True)
class Sapo(Surrogate):
    """A sigmoid gate in place of the clip, with a temperature for each sign of the advantage (arXiv:2511.20347)."""

    temperature_pos: float = 1.0
    temperature_neg: float = 1.05

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        temperature = torch.where(samples.advantages > 0, self.temperature_pos, self.temperature_neg)
        return -4 / temperature * (temperature * (samples.ratio - 1)).sigmoid() * samples.advantages, {}


@dataclass(frozen=True)
class Vespo(Surrogate):
    """Weighs a sequence by w^k exp(lambda (1 - w)), where w is the product of its ratios (arXiv:2602.10693).

    Corrections for the sampler enter that product. A token that one of them drops is left out of it, and has no loss.
    """

    k_pos: float = 2.0
    lambda_pos: float = 3.0
    k_neg: float = 3.0
    lambda_neg: float = 2.0
    has_levels = False
    takes_factors = True

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        batch, positive = samples.batch, samples.advantages >= 0
        terms, kept = samples.log_ratio.detach().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO), samples.counted
        if samples.factors is not None:
            kept = kept & (samples.factors > 0)
            terms = (terms + samples.factors.log()).where(kept, 0)
        log_w = batch.sum(terms).clamp(math.log(1e-8), MAX_LOG_RATIO)[batch.owner]
        k = torch.where(positive, self.k_pos, self.k_neg)
        decay = torch.where(positive, self.lambda_pos, self.lambda_neg).clamp(min=1e-4)
        phi = (k * log_w - decay * log_w.expm1()).exp()
        metrics = {"vespo/phi_seq_mean": Mean(samples.sequence_mean(phi), samples.lengths > 0)}
        return samples.reinforce(phi.where(kept, 0)), metrics


@dataclass(frozen=True)
class RolloutIS(Surrogate):
    """Weighs by the ratio to the sampler, and drops whatever lies outside its bounds, on either side."""

    low: float = 0.2
    high: float = 0.2
    from_sampler = True

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        inside = (1 - self.low < samples.ratio) & (samples.ratio < 1 + self.high)
        return samples.reinforce(samples.ratio * inside), {"clip_ratio/region_mean": samples.share(~inside)}


@dataclass(frozen=True)
class ImportanceSampling(Surrogate):
    """The unbiased estimate, with no bound."""

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        return -samples.ratio * samples.advantages, {}


@dataclass(frozen=True)
class Imitation(Surrogate):
    """Cross-entropy on the samples, whatever their advantages."""

    proportional = reads_ratio = has_levels = False

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        return -samples.scores.logprobs, {}
