"""Each way of averaging a per-token loss over a step, as one weight for each sequence's tokens."""

from typing import Literal, assert_never

import numpy as np
from numpy.typing import NDArray

from burnish.sequence import FloatArray, IntArray

Reduction = Literal["token", "sequence", "constant"]


def token_weights(
    lengths: IntArray, reduction: Reduction, *, num_tokens: NDArray[np.float64] | None = None, max_length: int = 1
) -> FloatArray:
    """[B] numbers of targets, masked rows included as 0 -> [B] weights.

    "token" is the mean over the step's targets, or over [B] `num_tokens` if given (DAPO, arXiv:2503.14476).
    "sequence" is the mean of each sequence's mean (GRPO, arXiv:2402.03300).
    "constant" divides each sequence's sum by `max_length` instead (Dr. GRPO, arXiv:2503.20783).
    """
    if reduction == "token":
        divisors = np.full(len(lengths), lengths.sum()) if num_tokens is None else num_tokens
    elif reduction == "sequence":
        divisors = len(lengths) * lengths
    elif reduction == "constant":
        divisors = np.full(len(lengths), len(lengths) * max_length)
    else:
        assert_never(reduction)
    return (1 / np.where(divisors, divisors, 1)).astype(np.float32)
