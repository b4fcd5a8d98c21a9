"""The surrogate objectives of policy-gradient methods. Each bounds or reshapes the importance ratio in its own way."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from burnish.objectives.loss import Scores, upload
from burnish.objectives.metrics import Max, Mean, Metrics, Min
from burnish.objectives.ratios import MAX_LOG_RATIO, Samples, Surrogate
from burnish.sequence import Sequence

Divergence = Literal["binary_tv", "binary_kl", "topk_tv", "topk_kl"]


class ProportionalSurrogate(Surrogate):
    """A surrogate whose gradient is 0 where the advantage is."""

    proportional = True


@dataclass(frozen=True)
class Clip(ProportionalSurrogate):
    """-min(ratio * A, clip(ratio, 1 - low, 1 + high) * A), as in PPO (arXiv:1707.06347, eq. 7) and GRPO.

    `cap` bounds the ratio under a negative advantage too: dual clipping (arXiv:1912.09729, arXiv:2505.07291).
    """

    low: float = 0.2
    high: float = 0.2
    cap: float | None = None
    from_sampler: bool = False

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        ratio, advantages = samples.ratio, samples.advantages
        capped = ratio if self.cap is None else ratio.clamp(max=self.cap)
        losses = -torch.minimum(capped * advantages, ratio.clamp(1 - self.low, 1 + self.high) * advantages)
        low, high = self.clipped(samples)
        return losses, {
            "clip_ratio/low_mean": samples.fraction(low),
            "clip_ratio/low_min": Min(samples.sequence_mean(low), samples.lengths > 0),
            "clip_ratio/high_mean": samples.fraction(high),
            "clip_ratio/high_max": Max(samples.sequence_mean(high)),
            "clip_ratio/region_mean": samples.fraction(low | high),
        }

    def clipped(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """Return two [N] masks: where the lower bound holds the ratio back, and where the upper one does."""
        ratio, advantages = samples.ratio, samples.advantages
        return (ratio < 1 - self.low) & (advantages < 0), (ratio > 1 + self.high) & (advantages > 0)


@dataclass(frozen=True)
class Cispo(ProportionalSurrogate):
    """Clips the importance weight instead of the update, so every token keeps a gradient (arXiv:2506.13585, eq. 4)."""

    cap: float = 5.0
    floor: float = 0.0
    from_sampler: bool = False

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        capped = (samples.ratio > self.cap) & (samples.advantages > 0)
        losses = samples.reinforce(samples.ratio.clamp(self.floor, self.cap))
        return losses, {"cispo_clip_ratio": samples.fraction(capped)}


@dataclass(frozen=True)
class Sapo(ProportionalSurrogate):
    """A sigmoid gate in place of the clip, with a temperature for each sign of the advantage (arXiv:2511.20347)."""

    temperature_pos: float = 1.0
    temperature_neg: float = 1.05

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        temperature = torch.where(samples.advantages > 0, self.temperature_pos, self.temperature_neg)
        return -4 / temperature * (temperature * (samples.ratio - 1)).sigmoid() * samples.advantages, {}


@dataclass(frozen=True)
class Vespo(ProportionalSurrogate):
    """Weighs a sequence by w^k exp(lambda (1 - w)), where w is the product of its ratios (arXiv:2602.10693).

    Corrections for the sampler enter that product. A token that one of them drops is left out of it, and has no loss.
    """

    k_pos: float = 2.0
    lambda_pos: float = 3.0
    k_neg: float = 3.0
    lambda_neg: float = 2.0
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
class RolloutIS(ProportionalSurrogate):
    """Weighs by the ratio to the sampler, and drops whatever lies outside its bounds, on either side."""

    low: float = 0.2
    high: float = 0.2
    from_sampler = True

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        inside = (1 - self.low < samples.ratio) & (samples.ratio < 1 + self.high)
        return samples.reinforce(samples.ratio * inside), {"clip_ratio/region_mean": samples.fraction(~inside)}


@dataclass(frozen=True)
class ImportanceSampling(ProportionalSurrogate):
    """-ratio * A, the unbiased estimate, with no bound."""

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        return -samples.ratio * samples.advantages, {}


@dataclass(frozen=True)
class Imitation(Surrogate):
    """Cross-entropy on the samples, whatever their advantages."""

    reads_ratio = False

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        return -samples.scores.logprobs, {}


@dataclass(frozen=True)
class ClipCov(ProportionalSurrogate):
    """`clip`, without a `fraction` of the tokens, drawn among the unclipped whose covariance lies within the bounds."""

    clip: Clip = field(default_factory=Clip)
    fraction: float = 0.0002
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
        dropped = _highest(upload(np.concatenate(draws), losses.device), eligible, self.fraction, samples)
        return losses.where(~dropped, 0), {**metrics, "clip_cov_ratio": Mean(dropped, samples.counted)}


@dataclass(frozen=True)
class KLCov(Surrogate):
    """Importance sampling, with the `fraction` of tokens of highest covariance tied to their old logprobs."""

    fraction: float = 0.2
    coefficient: float = 1.0
    compares_tokens = True

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        tied = _highest(_covariance(samples), samples.counted, self.fraction, samples)
        moved = samples.log_ratio.abs()
        # Before any update the log ratio is rounding alone, whose sign would give a gradient of full size.
        penalty = moved * (tied & (moved > 1e-4))
        losses = -samples.ratio * samples.advantages + self.coefficient * penalty
        return losses, {"kl_cov_penalty": Mean(penalty, samples.counted)}


@dataclass(frozen=True)
class TrustRegion(ProportionalSurrogate):
    """Drops a token that is moving away from the sampler and has passed `low` (downwards) or `high` (upwards).

    The binary divergences set the sampled token against all others. The top-k ones need `with_candidates`.
    """

    divergence: Divergence = "binary_tv"
    low: float = 0.15
    high: float = 0.15
    cap: float = 20.0  # on the importance weight
    top_k: int = 20
    from_sampler = True

    @property
    def num_candidates(self) -> int:
        return self.top_k if self.divergence.startswith("topk") else 0

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        moved = samples.scores.logprobs.detach().exp() - samples.old_logprobs.exp()
        distance, rising, counted = self._distance(samples), samples.advantages > 0, samples.counted
        blocked = torch.where(rising, (moved > 0) & (distance > self.high), (moved < 0) & (distance > self.low))
        return samples.reinforce(samples.token_ratio.clamp(max=self.cap) * ~blocked), {
            "prob_diff/mean": Mean(moved.abs(), counted),
            "prob_diff/min": Min(moved.abs(), counted),
            "prob_diff/max": Max(moved.abs(), counted),
            "mask_ratio/overall_mean": Mean(blocked, counted),
            "mask_ratio/positive_adv_mean": Mean(blocked & rising, counted),
            "mask_ratio/negative_adv_mean": Mean(blocked & (samples.advantages < 0), counted),
        }

    def _distance(self, samples: Samples) -> Tensor:
        """[N], from the sampler's distribution to the policy's, over some tokens and one bucket for the others."""
        if self.num_candidates:
            assert samples.scores.candidate_logprobs is not None
            now, then, floor = samples.scores.candidate_logprobs, samples.batch["sampler_candidate_logprobs"], 1e-12
        else:
            now, then, floor = samples.scores.logprobs[:, None], samples.old_logprobs[:, None], 1e-7
        now, then = _with_rest(now.detach(), floor), _with_rest(then, floor)
        if self.divergence.endswith("tv"):
            return (now.exp() - then.exp()).abs().sum(-1) / 2
        return (then.exp() * (then - now)).nansum(-1)  # a token that both rule out gives 0 * NaN


@dataclass(frozen=True)
class ScoreCentering(ProportionalSurrogate):
    """Masked importance sampling, less its expectation under the sampler (arXiv:2609.20807, appendix A.2).

    An advantage that all tokens share then pulls the policy nowhere. The expectation is exact over the candidates, and
    takes all other tokens to have one ratio. `low` and `high` must be the bounds of the mask that makes the factors.
    """

    low: float = 0.5
    high: float = 5.0
    top_k: int = 8
    from_sampler = takes_factors = True

    @property
    def num_candidates(self) -> int:
        return self.top_k

    def __call__(self, samples: Samples) -> tuple[Tensor, Metrics]:
        logprobs = samples.scores.candidate_logprobs
        assert logprobs is not None and samples.factors is not None
        now, then = logprobs.detach().exp(), samples.batch["sampler_candidate_logprobs"].exp()
        # The scores of all tokens sum to 0 under the policy, so the other tokens' part is minus the candidates'.
        others = self._is_kept((1 - now.sum(-1, keepdim=True)).clamp(min=0), 1 - then.sum(-1, keepdim=True))
        expected = (now * (self._is_kept(now, then) - others) * logprobs.where(now > 0, 0)).sum(-1)
        losses = samples.reinforce(samples.token_ratio * samples.factors) + samples.advantages * expected
        return losses, {"sampling/sampler_mass": Mean(then.sum(-1), samples.counted)}

    def _is_kept(self, now: Tensor, then: Tensor) -> Tensor:
        """Return 1 where the ratio of two probabilities is within the bounds, and else 0."""
        return ((then > 0) & (self.low * then <= now) & (now <= self.high * then)).float()


def with_candidates(sequence: Sequence, scores: Scores) -> Sequence:
    """Record the likeliest tokens and the sampled one, from `Head(top_k=)` under the weights that sampled."""
    assert scores.top_tokens is not None and scores.top_logprobs is not None
    tokens, logprobs = scores.top_tokens.numpy().copy(), scores.top_logprobs.numpy().copy()
    absent = (tokens != sequence.targets[:, None]).all(-1)
    tokens[absent, -1], logprobs[absent, -1] = sequence.targets[absent], scores.logprobs.numpy()[absent]
    return replace(sequence, candidates=tokens).with_columns(sampler_candidate_logprobs=logprobs)


def _covariance(samples: Samples) -> Tensor:
    """[N], each token's term in its unit's covariance."""
    logprobs, advantages = samples.scores.logprobs.detach(), samples.advantages
    centred = [values - samples.per_unit(torch.nanmean, values) for values in (logprobs, advantages)]
    return centred[0] * centred[1]


def _highest(priority: Tensor, eligible: Tensor, fraction: float, samples: Samples) -> Tensor:
    """[N], the eligible tokens that come first in their unit: a `fraction` of its counted ones, and at least one."""
    priority = priority.where(eligible, -torch.inf)
    chosen = []
    for span in samples.batch.unit_targets:
        ranks = priority[span].argsort(descending=True, stable=True).argsort()
        # The slack keeps a product that is whole on paper from rounding down to one less.
        chosen.append(ranks < (samples.counted[span].sum() * (fraction * (1 + 1e-6))).floor().clamp(min=1))
    return torch.cat(chosen) & eligible


def _with_rest(logprobs: Tensor, floor: float) -> Tensor:
    """[N, K] -> [N, K + 1], the last for all other tokens together."""
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=floor)
    return torch.cat([logprobs, rest.log()], -1)
