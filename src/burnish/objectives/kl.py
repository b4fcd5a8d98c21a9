"""Estimates KL(policy, reference) from sampled tokens alone, for a loss or for a reward."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Estimator = Literal["k1", "abs", "k2", "k3"]
_ESTIMATORS: dict[Estimator, Callable[[Tensor], Tensor]] = {
    "k1": lambda x: x,
    "abs": torch.abs,
    "k2": lambda x: x.square() / 2,
    "k3": lambda x: (-x).expm1() + x,  # arXiv:2402.03300, eq. 4
}


def kl_estimate(log_ratio: Tensor, estimator: Estimator = "k3") -> Tensor:
    """[N] policy minus reference logprobs -> [N]. Only "k1" and "k3" are unbiased, and only "k1" can be negative."""
    return _ESTIMATORS[estimator](log_ratio)
