"""Weights and masks for tokens that a sampler drew with other probabilities than the learner gives them.

All of them read one ratio for each token, c = exp(learner's logprob - sampler's), and none has a gradient.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from burnish.objectives.metrics import Max, Mean, Metrics, Min
from burnish.objectives.ratios import MAX_LOG_RATIO, Level, Samples

Scope = Literal["token", "product", "geometric", "every_token", "prefix", "context", "unit"]
Support = Literal["vocabulary", "candidates", "unknown"]  # what a sampler's logprobs are normalised over
_SUPPRESSED = 0.1  # a token with less weight than this hardly counts


@dataclass(frozen=True)
class Bounds:
    """A range for each token's own c, for its sequence's product or geometric mean, or for every c in its sequence.

    Three scopes are other products: "prefix" up to and with the token, "context" up to it, and "unit" over its unit.
    """

    scope: Scope
    low: float = 0.0
    high: float = math.inf

    def ratio(self, log_c: Tensor, samples: Samples) -> Tensor:
        """[N] log c -> [N], the ratio that is bounded at this scope."""
        if self.scope in ("product", "geometric"):
            pool = samples.batch.sum if self.scope == "product" else samples.sequence_mean
            log_c = pool(log_c)[samples.batch.owner]
        elif self.scope in ("prefix", "context"):
            prefix = torch.cat([own.cumsum(0) for own in log_c.split(samples.batch.lengths.tolist())])
            log_c = prefix if self.scope == "prefix" else prefix - log_c
        elif self.scope == "unit":
            log_c = samples.per_unit(torch.nansum, log_c)
        return log_c.clamp(max=MAX_LOG_RATIO).exp()

    def broken(self, log_c: Tensor, samples: Samples) -> Tensor:
        """[N] -> [N], true for the tokens that a mask drops."""
        ratio = self.ratio(log_c, samples)
        outside = (ratio < self.low) | (ratio > self.high)
        return samples.sequence_mean(outside)[samples.batch.owner] > 0 if self.scope == "every_token" else outside


@dataclass(frozen=True)
class Correction:
    """Truncated importance sampling: a factor clipped to `weight`, or 1 without it, and 0 outside any of `masks`."""

    weight: Bounds | None = None
    masks: tuple[Bounds, ...] = ()

    def __call__(self, log_c: Tensor, samples: Samples) -> tuple[Tensor, Metrics]:
        """[N], 0 where a token is not counted -> [N] factors, and their metrics."""
        weight = self.weight
        raw = (weight or Bounds("token")).ratio(log_c, samples)
        whole = raw if weight else torch.ones_like(raw)
        factors = whole.clamp(weight.low, weight.high) if weight else whole
        for mask in self.masks:
            factors = factors.where(~mask.broken(log_c, samples), 0)

        def spread(values: Tensor) -> tuple[Tensor, Tensor]:
            """Return the values by token or by sequence, whichever has a weight of its own, and which count."""
            if weight is None or weight.scope in ("token", "prefix", "context"):
                return values, samples.counted
            return samples.sequence_mean(values), samples.lengths > 0

        return factors, {
            **_summary("sampling/importance_sampling_ratio", *spread(factors)),
            **_summary("sampling/raw_importance_sampling_ratio", *spread(raw)),
            "sampling/frac_modified_importance_sampling_ratio": Mean(*spread(factors != whole)),
            "sampling/frac_suppressed_tokens": Mean(factors < _SUPPRESSED, samples.counted),
        }


def stale_scope(level: Level) -> Scope:
    """Return how a clipped loss weighs a stale sample. A product would let a few long ones carry the update."""
    return "token" if level == "token" else "geometric"


def gap_metrics(log_c: Tensor, counted: Tensor) -> Metrics:
    name, gap = "sampling/sampling_logp_difference", log_c.abs()
    return {f"{name}/mean": Mean(gap, counted), f"{name}/max": Max(gap, counted)}


def _summary(name: str, values: Tensor, where: Tensor) -> Metrics:
    return {f"{name}/min": Min(values, where), f"{name}/mean": Mean(values, where), f"{name}/max": Max(values, where)}
