"""The formulas that turn rewards into advantages. NaN marks a reward that does not apply, and statistics skip it.

Shapes name the G episodes of a group, the F reward functions, and the T targets of one sequence.
"""

from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

Scale = Literal["group", "batch", "none"]
_EPSILON = 1e-4


def group_advantages(rewards: Tensor, scale: Scale = "group") -> Tensor:
    """[groups, G] -> [groups, G], (r - mean) / std within each group (GRPO, arXiv:2402.03300, section 4.1.2)."""
    advantages = rewards - rewards.nanmean(-1, keepdim=True)
    if scale != "none":
        spread = deviation(rewards)[:, None] if scale == "group" else deviation(rewards.flatten())
        advantages = advantages / (spread + _EPSILON)
    return _zero_flat_groups(advantages, rewards)


def standard_scores(rewards: Tensor) -> Tensor:
    """[groups, G] -> [groups, G], as `group_advantages`, but of variance exactly 1: the deviation's divisor is n."""
    centred = rewards - rewards.nanmean(-1, keepdim=True)
    return _zero_flat_groups(centred / (centred.square().nanmean(-1, keepdim=True).sqrt() + 1e-8), rewards)


def leave_one_out(rewards: Tensor, *, normalize: bool = False) -> Tensor:
    """[groups, G] -> [groups, G], each reward less the mean of its group's others (RLOO, arXiv:2402.14740)."""
    count = rewards.isnan().logical_not().sum(-1, keepdim=True)
    advantages = (rewards - rewards.nanmean(-1, keepdim=True)) * count / (count - 1)
    if normalize:  # each group's advantages add up to 0, so the batch has no mean to subtract
        advantages = advantages / (deviation(advantages.flatten()) + _EPSILON)
    return _zero_flat_groups(advantages, rewards)


def relative_to_mean(rewards: Tensor) -> Tensor:
    """[groups, G] -> [groups, G], (r - mean) / mean within each group (MaxRL). Rewards must not be negative."""
    mean = rewards.nanmean(-1, keepdim=True)
    return _zero_flat_groups((rewards - mean) / (mean + 1e-6), rewards)


def generalized_advantages(rewards: Tensor, values: Tensor, gamma: float, lambd: float) -> Tensor:
    """[T], [T] -> [T], with a value of 0 after the end (GAE, arXiv:1506.02438, eq. 16)."""
    following = torch.cat([values[1:], values.new_zeros(1)])
    return discounted(rewards + gamma * following - values, gamma * lambd)


def discounted(values: Tensor, factor: float) -> Tensor:
    """[T] -> [T], each value plus `factor` times the next result."""
    sums = accumulate(reversed(values.tolist()), lambda later, value: value + factor * later)
    return values.new_tensor(list(sums)[::-1])


def whiten(rows: list[Tensor], masks: list[Tensor], *, keep_mean: bool = False) -> list[Tensor]:
    """Give mean 0 and variance 1 to the values that `masks` select from all `rows` together. The others become 0."""
    selected = torch.cat([row[mask] for row, mask in zip(rows, masks, strict=True)])
    mean, spread = selected.mean(), (deviation(selected).square() + 1e-8).sqrt()
    return [((row - mean) / spread + keep_mean * mean).where(mask, 0) for row, mask in zip(rows, masks, strict=True)]


def weighted_sum(rewards: Tensor, weights: Tensor) -> Tensor:
    """[N, F], [F] -> [N]. A row that no function scored stays NaN."""
    return (rewards * weights).nansum(-1).masked_fill(rewards.isnan().all(-1), torch.nan)


def normalized_sum(scores: Tensor, weights: Tensor) -> Tensor:
    """[groups, G, F], [F] -> [groups, G], each function standardised in its group first (GDPO, arXiv:2601.05242)."""
    standardized = torch.stack([group_advantages(one) for one in scores.unbind(-1)], -1)
    return weighted_sum(standardized.masked_fill(scores.isnan(), torch.nan), weights)


def deviation(values: Tensor) -> Tensor:
    """[..., N] -> [...], the standard deviation with divisor n - 1. It is 0 for fewer than two values."""
    squares = (values - values.nanmean(-1, keepdim=True)).square().nansum(-1)
    return (squares / (values.isnan().logical_not().sum(-1) - 1).clamp(min=1)).sqrt()


def flat_groups(rewards: Tensor) -> Tensor:
    """[groups, G] -> [groups], true where no sample beats another."""
    return rewards.nan_to_num(-torch.inf).amax(-1) <= rewards.nan_to_num(torch.inf).amin(-1)


def _zero_flat_groups(advantages: Tensor, rewards: Tensor) -> Tensor:
    # The mean of equal numbers can be off by one rounding, which a division would turn into a signal.
    return advantages.nan_to_num(0.0).masked_fill(flat_groups(rewards)[:, None], 0.0)
