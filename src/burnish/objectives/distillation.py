"""Divergences between next-token distributions, and the losses that pull a student towards a teacher."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from burnish.objectives.loss import Batch, Head, Loss, Scores
from burnish.objectives.metrics import Mean, Metrics, Sum

_FLOOR = -1e4  # stands in for the logprob of a token that is ruled out, which would give 0 * inf
_MOST_MASS = -1e-7  # the log of the likeliest tokens' total, so that the tail is never empty


@dataclass(frozen=True)
class Divergence:
    """The generalised Jensen-Shannon divergence (arXiv:2306.13649, eq. 1) of student p and teacher q.

    It is a KL(q, M) + (1 - a) KL(p, M) with M = a q + (1 - a) p, except that a = 0 is KL(q, p) and a = 1 is KL(p, q).
    With `top_k`, both sides keep the student's likeliest tokens, and are renormalised or given a `tail` for the rest.
    """

    a: float
    top_k: int | None = None
    tail: bool = False

    def __call__(self, student: Tensor, teacher: Tensor) -> Tensor:
        """[n, V] logprobs of each -> [n]."""
        if self.top_k is not None and self.top_k < student.shape[-1]:
            tokens = student.detach().topk(self.top_k, sorted=False).indices
            student, teacher = self._restricted(student, tokens), self._restricted(teacher, tokens)
        return _Divergence.apply(student, teacher, self.a)

    def _restricted(self, logprobs: Tensor, tokens: Tensor) -> Tensor:
        kept = logprobs.gather(-1, tokens).clamp(min=_FLOOR)
        if not self.tail:
            return kept.log_softmax(-1)
        mass = kept.logsumexp(-1, keepdim=True).clamp(max=_MOST_MASS)
        return torch.cat([kept, (-mass.expm1()).log()], -1)


class _Divergence(torch.autograd.Function):
    """The gradient is a by-product of the value, which saves autograd's several passes over the vocabulary.

    It leaves out any multiple of p: the student's probabilities sum to 1, so the softmax would cancel it.
    """

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, a: float) -> Tensor:
        if a == 0:
            slope, scale = teacher.exp(), -1.0
            value = _kl_terms(slope, teacher, student).sum(-1)
        elif a == 1:
            slope, scale = _kl_terms(student.exp(), student, teacher), 1.0
            value = slope.sum(-1)
        else:
            p, q = student.exp(), teacher.exp()
            mixture = p.lerp(q, a).clamp_(min=torch.finfo(p.dtype).tiny).log_()
            slope, scale = _kl_terms(p, student, mixture), 1 - a
            value = a * _kl_terms(q, teacher, mixture).sum(-1) + scale * slope.sum(-1)
        ctx.save_for_backward(slope)
        ctx.scale = scale
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (slope,) = ctx.saved_tensors
        return slope * (ctx.scale * gradient[:, None]), None, None


def _kl_terms(probabilities: Tensor, logprobs: Tensor, others: Tensor) -> Tensor:
    return logprobs.clamp(min=_FLOOR).sub_(others).clamp_(max=-_FLOOR).mul_(probabilities)


@dataclass(frozen=True)
class DistillationLoss:
    """sum(weights * divergence). Each of `teachers` is measured apart, where the column `teacher` is its index."""

    divergence: Divergence
    temperature: float = 1.0
    teachers: tuple[str, ...] = ()

    @property
    def head(self) -> Head:
        return Head(self.temperature, entropy=True, divergence=self.divergence)

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        assert scores.divergence is not None and scores.entropy is not None
        metrics = {"entropy": Mean(scores.entropy)}
        for index, name in enumerate(self.teachers):
            metrics[f"{name}/jsd"] = Mean(scores.divergence, batch["teacher"] == index)
        return (batch["weights"] * scores.divergence).sum(), metrics


@dataclass(frozen=True)
class SelfDistillationLoss:
    """fraction * sum(distillation_weights * divergence * capped ratio) + (1 - fraction) * policy (arXiv:2601.20802).

    Without a `divergence`, the column `teacher_logprobs` gives an estimate of the reverse KL's gradient from the
    sampled token alone. The ratio is to `sampler_logprobs` if samples are `stale`, or else to any `old_logprobs`.
    """

    divergence: Divergence | None
    temperature: float = 1.0
    ratio_cap: float | None = None
    policy: Loss | None = None
    fraction: float = 1.0
    stale: bool = False

    @property
    def head(self) -> Head:
        head = self.policy.head if self.policy else Head(self.temperature)
        return replace(head, divergence=self.divergence if self.fraction else None)

    def __call__(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        terms = []
        if self.fraction:
            terms.append((self.fraction, *self._distillation(scores, batch)))
        if self.policy:
            value, metrics = self.policy(scores, batch)
            terms.append((1 - self.fraction, value, {**metrics, "self_distillation/policy_loss": Sum(value)}))
        total = sum((fraction * value for fraction, value, _ in terms), scores.logprobs.new_zeros(()))
        return total, {name: statistic for *_, metrics in terms for name, statistic in metrics.items()}

    def _distillation(self, scores: Scores, batch: Batch) -> tuple[Tensor, Metrics]:
        logprobs, weights, losses = scores.logprobs, batch["distillation_weights"], scores.divergence
        if losses is None:
            losses = (logprobs.detach() - batch["teacher_logprobs"]).masked_fill(weights == 0, 0) * logprobs
        start = "sampler_logprobs" if self.stale else "old_logprobs"
        if self.ratio_cap is not None and start in batch:
            ratio = (logprobs.detach() - batch[start]).clamp(-20, 20).exp()
            losses = losses * ratio.clamp(max=self.ratio_cap)
        return (weights * losses).sum(), {"self_distillation/distillation_loss": Mean(losses, weights != 0)}
