"""Each way of averaging a per-token loss over a step, as one weight for each sequence's tokens."""

from typing import Literal, assert_never

import numpy as np
from numpy.typing import NDArray

from burnish.sequence import FloatArray, IntArray

Reduction = Literal["token", "generation", "sequence", "sum", "constant", "prompt"]


def token_weights(
    lengths: IntArray,
    reduction: Reduction,
    *,
    mean_lengths: NDArray[np.float64] | None = None,
    groups: IntArray | None = None,
    max_length: int = 1,
) -> FloatArray:
    """[B] numbers of targets, masked rows included as 0 -> [B] weights.

    "token" is the mean over the step's targets (DAPO, arXiv:2503.14476).
    "generation" divides by an average step's targets instead, going by the [B] `mean_lengths` of each sequence's
    generation batch. All tokens of that batch then weigh alike, however it is cut into steps.
    "sequence" is the mean of each sequence's mean (GRPO, arXiv:2402.03300), and "sum" the mean of their sums.
    "constant" divides each sequence's sum by `max_length` (Dr. GRPO, arXiv:2503.20783).
    "prompt" is the mean over [B] `groups` of the mean over each one's targets.
    """
    count = len(lengths)
    if reduction == "token":
        divisors = np.full(count, lengths.sum())
    elif reduction == "generation":
        assert mean_lengths is not None
        divisors = count * mean_lengths
    elif reduction == "sequence":
        divisors = count * lengths
    elif reduction in ("sum", "constant"):
        divisors = np.full(count, count * (max_length if reduction == "constant" else 1))
    elif reduction == "prompt":
        assert groups is not None
        distinct, owner = np.unique(groups, return_inverse=True)
        divisors = len(distinct) * np.bincount(owner, lengths)[owner]
    else:
        assert_never(reduction)
    return (1 / np.where(divisors, divisors, 1)).astype(np.float32)
