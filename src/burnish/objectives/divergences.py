"""How far a student's next-token distribution is from a teacher's, as callables for `Head.divergence`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
