"""Scores targets a chunk at a time, so that only one chunk's logits ever exist."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from burnish.model.backbone import Projection
from burnish.objectives.loss import Head, Scores

Scorer = Callable[[Projection, Tensor, Tensor, Head], Scores]


def score(project: Projection, hidden: Tensor, targets: Tensor, head: Head) -> Scores:
    """[N, H] hidden states and [N] targets -> every statistic that `head` asks for, from one set of logits."""
    logits = project(hidden)
    if head.temperature != 1:
        logits = logits / head.temperature
    logprobs = logits.log_softmax(-1)
    everything = logprobs.detach()
    return Scores(
        logprobs=logprobs.gather(-1, targets[:, None])[:, 0],
        entropy=-everything.exp().mul_(everything).nansum(-1) if head.entropy else None,
        correct=(logits.argmax(-1) == targets).float() if head.correct else None,
        mean_logit=logits.detach().mean(-1) if head.mean_logit else None,
    )


def score_in_chunks(
    project: Projection, hidden: Tensor, targets: Tensor, head: Head, *, rows: int, scorer: Scorer = score
) -> Scores:
    """`score`, at most `rows` at a time. The backward pass starts at the last chunk, and recomputes the others."""
    cuts = list(range(len(targets) % rows or rows, len(targets), rows))
    *earlier, last = zip(hidden.tensor_split(cuts), targets.tensor_split(cuts), strict=True)
    if torch.is_grad_enabled():
        parts = [checkpoint(scorer, project, *chunk, head, use_reentrant=False) for chunk in earlier]
    else:
        parts = [scorer(project, *chunk, head) for chunk in earlier]
    return Scores.concatenate([*parts, scorer(project, *last, head)])
