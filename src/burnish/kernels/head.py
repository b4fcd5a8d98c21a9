"""Scores targets a chunk at a time, so that only one chunk's logits ever exist."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, starmap

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from burnish.objectives.loss import Head, Scores


@dataclass(frozen=True)
class Projection:
    """Turns hidden states into logits: the model's head, then whatever scale or soft cap the model applies."""

    module: nn.Module
    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, V], in fp32."""
        return self.finish(self.module(hidden).float())

    def finish(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


Scorer = Callable[[Projection, Tensor, Tensor, Head, Tensor | None, Tensor | None], Scores]


@dataclass(frozen=True)
class TeacherStates:
    """A teacher's hidden states, and the head that turns a chunk of them into logits."""

    hidden: Tensor  # [N, H]
    project: Callable[[Tensor], Tensor]


def score(
    project: Projection,
    hidden: Tensor,
    targets: Tensor,
    head: Head,
    candidates: Tensor | None,
    teacher_logits: Tensor | None,
) -> Scores:
    """[N, H] hidden states and [N] targets -> every statistic that `head` asks for, from one set of logits.

    `candidates` are [N, K] ids, and `teacher_logits` the teacher's [N, V] logits.
    """
    logits = _tempered(project(hidden), head)
    logprobs = logits.log_softmax(-1)
    correct = (logits.argmax(-1) == targets).float() if head.correct else None
    mean_logit = logits.detach().mean(-1) if head.mean_logit else None
    del logits  # as large as the logprobs
    fixed = logprobs.detach()
    top_logprobs, top_tokens = fixed.topk(min(head.top_k, fixed.shape[-1])) if head.top_k else (None, None)
    divergence = None
    if head.divergence is not None and teacher_logits is not None:
        divergence = head.divergence(logprobs, _tempered(teacher_logits, head).log_softmax(-1))
    own = _picked(logprobs, targets[:, None])
    listed = None if candidates is None else _picked(logprobs, candidates)
    if head.within_candidates:
        assert candidates is not None and listed is not None
        others = listed.masked_fill(candidates == targets[:, None], -torch.inf)
        own = torch.cat([own, others], -1).log_softmax(-1)
    return Scores(
        logprobs=own[:, 0],
        entropy=_entropy(logprobs, head),
        correct=correct,
        mean_logit=mean_logit,
        collision=(2 * fixed).logsumexp(-1) if head.collision else None,
        top_tokens=top_tokens,
        top_logprobs=top_logprobs,
        candidate_logprobs=listed if head.candidates else None,
        divergence=divergence,
        mean_logprob=logprobs.mean(-1) if head.mean_logprob else None,
    )


def score_in_chunks(
    project: Projection,
    hidden: Tensor,
    targets: Tensor,
    head: Head,
    *,
    rows: int,
    scorer: Scorer = score,
    candidates: Tensor | None = None,
    teacher: TeacherStates | None = None,
) -> Scores:
    """Apply `score` to `rows` at a time. The backward pass starts at the last chunk, and recomputes the others."""

    def chunk(part: Tensor, span: slice) -> Scores:
        with torch.no_grad():
            teacher_logits = None if teacher is None else teacher.project(teacher.hidden[span])
        return scorer(
            project, part, targets[span], head, None if candidates is None else candidates[span], teacher_logits
        )

    cuts = list(range(len(targets) % rows or rows, len(targets), rows))
    spans = [slice(*ends) for ends in pairwise([0, *cuts, len(targets)])]
    # One split for all chunks: the backward pass of a slice each would fill [N, H] each time.
    *earlier, last = zip(hidden.split([span.stop - span.start for span in spans]), spans, strict=True)
    run = partial(checkpoint, chunk, use_reentrant=False) if torch.is_grad_enabled() else chunk
    return Scores.concatenate([*starmap(run, earlier), chunk(*last)])


def _picked(logprobs: Tensor, tokens: Tensor) -> Tensor:
    """[N, V] and [N, K] -> [N, K]. `gather` saves its input, so a loss that never read this would keep every chunk."""
    starts = torch.arange(len(logprobs), device=tokens.device)[:, None] * logprobs.shape[1]
    return logprobs.flatten().index_select(0, (starts + tokens).flatten()).view(tokens.shape)


def _tempered(logits: Tensor, head: Head) -> Tensor:
    return logits if head.temperature == 1 else logits / head.temperature


def _entropy(logprobs: Tensor, head: Head) -> Tensor | None:
    if head.entropy_gradient:
        return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)  # a token that is ruled out would give 0 * inf
    if not head.entropy:
        return None
    fixed = logprobs.detach()
    # nansum passes over tokens that are ruled out. Broken logits make a whole row NaN, and its entropy must say so.
    return -fixed.exp().mul_(fixed).nansum(-1).masked_fill(fixed[..., 0].isnan(), torch.nan)
