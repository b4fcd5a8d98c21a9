"""Policy terms that keep entropy from collapsing (arXiv:2505.22617).

Entropy falls with the covariance of logprob and advantage, so they restrain the few tokens of a unit that add most.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from burnish.objectives.loss import upload
from burnish.objectives.metrics import Mean, Metrics
from burnish.objectives.ratios import Samples, Surrogate
from burnish.objectives.surrogates import Clip


@dataclass(frozen=True)
class ClipCov(Surrogate):
    """`clip`, without a `share` of the tokens, drawn among the unclipped whose covariance lies within the bounds."""

    clip: Clip = field(default_factory=Clip)
    share: float = 0.0002
    lower: float = 1.0
    upper: float = 5.0
    compares_tokens = True

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        losses, metrics = self.clip(samples)
        covariance, (low, high) = _covariance(samples), self.clip.clipped(samples)
        eligible = samples.counted & ~(low | high) & (self.lower < covariance) & (covariance < self.upper)
        # A unit's tokens seed its draw, so neither the split of a step nor any other use of randomness changes it.
        targets = samples.batch.targets
        draws = [
            np.random.default_rng(targets[s]).random(s.stop - s.start, np.float32) for s in samples.batch.unit_targets
        ]
        dropped = _highest(upload(np.concatenate(draws), losses.device), eligible, self.share, samples)
        return losses.where(~dropped, 0), {**metrics, "clip_cov_ratio": Mean(dropped, samples.counted)}


@dataclass(frozen=True)
class KLCov(Surrogate):
    """Importance sampling, with the `share` of tokens of highest covariance tied to their old logprobs."""

    share: float = 0.2
    coefficient: float = 1.0
    compares_tokens = True
    proportional = False

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        tied = _highest(_covariance(samples), samples.counted, self.share, samples)
        moved = samples.log_ratio.abs()
        # Before any update the log ratio is rounding alone, whose sign would give a gradient of full size.
        penalty = moved * (tied & (moved > 1e-4))
        losses = -samples.ratio * samples.advantages + self.coefficient * penalty
        return losses, {"kl_cov_penalty": Mean(penalty, samples.counted)}


def _covariance(samples: Samples) -> Tensor:
    """[N], each token's term in its unit's covariance."""
    logprobs, advantages = samples.scores.logprobs.detach(), samples.advantages
    centred = [values - samples.per_unit(torch.nanmean, values) for values in (logprobs, advantages)]
    return centred[0] * centred[1]


def _highest(priority: Tensor, eligible: Tensor, share: float, samples: Samples) -> Tensor:
    """[N], the eligible tokens that come first in their unit: a `share` of its counted ones, and at least one."""
    priority = priority.where(eligible, -torch.inf)
    chosen = []
    for span in samples.batch.unit_targets:
        ranks = priority[span].argsort(descending=True, stable=True).argsort()
        # The slack keeps a product that is whole on paper from rounding down to one less.
        chosen.append(ranks < (samples.counted[span].sum() * (share * (1 + 1e-6))).floor().clamp(min=1))
    return torch.cat(chosen) & eligible
