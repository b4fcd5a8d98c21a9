"""DPPO (arXiv:2602.04879): a trust region on how far the distribution has moved, instead of on one token's ratio."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from burnish.objectives.loss import Scores
from burnish.objectives.metrics import Max, Mean, Metrics, Min
from burnish.objectives.ratios import Samples, Surrogate
from burnish.sequence import Sequence

Divergence = Literal["binary_tv", "binary_kl", "topk_tv", "topk_kl"]


@dataclass(frozen=True)
class TrustRegion(Surrogate):
    """Drops a token that is moving away from the sampler and has passed `low` (downwards) or `high` (upwards).

    The binary divergences set the sampled token against all others. The top-k ones need `with_candidates`.
    """

    divergence: Divergence = "binary_tv"
    low: float = 0.15
    high: float = 0.15
    cap: float = 20.0  # on the importance weight
    top_k: int = 20
    from_sampler = True
    has_levels = False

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


def with_candidates(sequence: Sequence, scores: Scores) -> Sequence:
    """Record the likeliest tokens and the sampled one, from `Head(top_k=)` under the weights that sampled."""
    assert scores.top_tokens is not None and scores.top_logprobs is not None
    tokens, logprobs = scores.top_tokens.numpy().copy(), scores.top_logprobs.numpy().copy()
    absent = (tokens != sequence.targets[:, None]).all(-1)
    tokens[absent, -1], logprobs[absent, -1] = sequence.targets[absent], scores.logprobs.numpy()[absent]
    return replace(sequence, candidates=tokens).with_columns(sampler_candidate_logprobs=logprobs)


def _with_rest(logprobs: Tensor, floor: float) -> Tensor:
    """[N, K] -> [N, K + 1], the last for all other tokens together."""
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=floor)
    return torch.cat([logprobs, rest.log()], -1)
