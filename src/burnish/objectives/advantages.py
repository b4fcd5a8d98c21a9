"""From rewards to advantages. NaN marks a reward that does not apply; statistics skip it."""

from typing import Literal

import torch
from torch import Tensor

Scale = Literal["group", "batch", "none"]
_EPSILON = 1e-4


def weighted_sum(rewards: Tensor, weights: Tensor) -> Tensor:
    """[N, F], [F] -> [N]. A row that no function scored stays NaN."""
    return (rewards * weights).nansum(-1).masked_fill(rewards.isnan().all(-1), torch.nan)


def deviation(values: Tensor) -> Tensor:
    """[..., N] -> [...], the standard deviation with divisor n - 1. It is 0 for fewer than two values."""
    squares = (values - values.nanmean(-1, keepdim=True)).square().nansum(-1)
    return (squares / (values.isnan().logical_not().sum(-1) - 1).clamp(min=1)).sqrt()


def flat_groups(rewards: Tensor) -> Tensor:
    """[groups, G] -> [groups], true where no sample beats another."""
    return rewards.nan_to_num(-torch.inf).amax(-1) <= rewards.nan_to_num(torch.inf).amin(-1)


def group_advantages(rewards: Tensor, scale: Scale = "group") -> Tensor:
    """[groups, G] -> [groups, G], each reward against its group's mean (GRPO, arXiv:2402.03300, section 4.1.2)."""
    advantages = rewards - rewards.nanmean(-1, keepdim=True)
    if scale != "none":
        spread = deviation(rewards)[:, None] if scale == "group" else deviation(rewards.flatten())
        advantages = advantages / (spread + _EPSILON)
    # The mean of equal numbers can be off by one rounding, which the division would turn into a signal.
    return advantages.nan_to_num(0.0).masked_fill(flat_groups(rewards)[:, None], 0.0)
