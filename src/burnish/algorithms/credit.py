"""Turns a generation batch's rewards into an advantage for every target, by a formula of `objectives.advantages`."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from burnish.errors import InputError
from burnish.objectives.advantages import (
    Scale,
    deviation,
    discounted,
    flat_groups,
    generalized_advantages,
    group_advantages,
    leave_one_out,
    normalized_sum,
    relative_to_mean,
    standard_scores,
    weighted_sum,
    whiten,
)
from burnish.sequence import Episode, Sequence

Estimator = Literal["grpo", "rloo", "maxrl", "reinforce++", "gae"]


@dataclass(frozen=True, eq=False)
class Group:
    """The episodes of one prompt."""

    episodes: list[Episode]
    rewards: Tensor  # [G], one number for each episode, NaN where no function scored it

    @property
    def flat(self) -> bool:
        return bool(flat_groups(self.rewards))


@dataclass(frozen=True, kw_only=True)
class Credit:
    """Says how rewards become advantages. The defaults are GRPO's: each reward is standardised within its group."""

    estimator: Estimator = "grpo"
    scale: Scale = "group"  # "rloo" has no "group" scale, and takes it as "none"
    population_deviation: bool = False  # "grpo" divides by its group's, taken with the divisor n
    normalize_each_reward: bool = False
    reward_range: tuple[float, float] | None = None
    missing_eos_penalty: float = 0.0
    gamma: float = 1.0
    lambd: float = 1.0
    whiten_rewards: bool = False  # before the recursion of "reinforce++" or "gae"
    whiten_advantages: bool = False  # those two always do

    @property
    def by_group(self) -> bool:
        """Whether an episode is compared with its group, rather than with the whole batch."""
        return self.estimator not in ("reinforce++", "gae")

    def rewards(self, groups: list[list[Episode]], weights: Tensor) -> Tensor:
        """Return the [groups, G] total reward of each episode, after any penalty and clamping."""
        rewards = (normalized_sum if self.normalize_each_reward else weighted_sum)(scores_of(groups), weights)
        cut_off = rewards.new_tensor([[episode.finish_reason == "length" for episode in group] for group in groups])
        rewards = rewards - self.missing_eos_penalty * cut_off
        if self.reward_range is not None:
            rewards = rewards.clamp(*self.reward_range)
        if self.estimator == "maxrl" and (rewards < 0).any():
            raise InputError(
                f'advantage_estimator="maxrl" divides by the mean reward, and one is {rewards[rewards < 0][0]:g}. '
                "Give rewards of 0 or more, or choose another estimator."
            )
        return rewards

    def tied(self, groups: list[Group]) -> list[bool]:
        """Return, for each group, whether it has the same reward as all that it is compared with."""
        if self.by_group:
            return [group.flat for group in groups]
        rewards = torch.cat([group.rewards for group in groups])
        # A lone episode still has the critic to beat. Without one, whitening takes its whole reward away.
        return [(len(rewards) > 1 or self.estimator != "gae") and bool(flat_groups(rewards))] * len(groups)

    def assign(self, batch: list[Sequence], rewards: Tensor) -> list[list[Sequence]]:
        """Return the groups of `batch` with the column `advantages`, and for "gae" also `returns`.

        `rewards` is [groups, G]. It reads the columns `mask`, any `penalties`, and for "gae" `old_values`.
        """
        masks = [_column(sequence, "mask") != 0 for sequence in batch]
        penalties = [_column(sequence, "penalties").where(mask, 0) for sequence, mask in zip(batch, masks, strict=True)]
        if self.by_group:
            penalised = rewards - torch.stack([penalty.sum() for penalty in penalties]).view_as(rewards)
            advantages = list(self._against_group(penalised).flatten())
        else:
            batch, advantages = self._from_returns(batch, rewards.flatten(), penalties, masks)
        if self.whiten_advantages or not self.by_group:
            advantages = whiten([row.expand(len(mask)) for row, mask in zip(advantages, masks, strict=True)], masks)
        batch = [sequence.with_columns(advantages=row.numpy()) for sequence, row in zip(batch, advantages, strict=True)]
        return [batch[start : start + rewards.shape[1]] for start in range(0, len(batch), rewards.shape[1])]

    def _against_group(self, rewards: Tensor) -> Tensor:
        if self.estimator == "rloo":
            return leave_one_out(rewards, normalize=self.scale == "batch")
        if self.estimator == "maxrl":
            return relative_to_mean(rewards)
        return standard_scores(rewards) if self.population_deviation else group_advantages(rewards, self.scale)

    def _from_returns(
        self, batch: list[Sequence], rewards: Tensor, penalties: list[Tensor], masks: list[Tensor]
    ) -> tuple[list[Sequence], list[Tensor]]:
        """Run REINFORCE++'s or GAE's recursion over the targets alone, so that a tool's output takes no time step."""
        token_rewards = [-penalty for penalty in penalties]
        for row, reward in zip(token_rewards, rewards.nan_to_num(), strict=True):
            row[-1] += reward
        if self.whiten_rewards:
            token_rewards = whiten(token_rewards, masks, keep_mean=True)
        if self.estimator == "reinforce++":
            return batch, [discounted(row, self.gamma) for row in token_rewards]
        values = [_column(sequence, "old_values") for sequence in batch]
        advantages = [
            generalized_advantages(r, v, self.gamma, self.lambd) for r, v in zip(token_rewards, values, strict=True)
        ]
        returns = [(row + value).numpy() for row, value in zip(advantages, values, strict=True)]
        return [sequence.with_columns(returns=row) for sequence, row in zip(batch, returns, strict=True)], advantages


def scores_of(groups: list[list[Episode]]) -> Tensor:
    """Return the [groups, G, F] scores of F reward functions, with NaN where one does not apply."""
    return torch.from_numpy(np.array([[episode.rewards for episode in group] for group in groups]))


def weighted_rewards(groups: list[list[Episode]], weights: np.ndarray) -> Tensor:
    """Return the [groups, G] weighted sums of the scores, with one of the [F] `weights` for each function."""
    return weighted_sum(scores_of(groups), torch.from_numpy(weights))


def reward_metrics(groups: list[list[Episode]], rewards: Tensor, names: list[str]) -> dict[str, float]:
    """Measure each function's scores, and the episodes' [groups, G] total `rewards`."""
    metrics = {"reward": rewards.nanmean(), "reward_std": deviation(rewards.flatten())}
    metrics["frac_reward_zero_std"] = flat_groups(rewards).double().mean()
    return defined(metrics) | function_metrics(scores_of(groups), names)


def function_metrics(scores: Tensor, names: list[str]) -> dict[str, float]:
    """Measure each reward function, from [groups, G, F] scores. The health check reads these."""
    metrics: dict[str, Tensor] = {}
    for name, values in zip(names, scores.flatten(0, 1).T, strict=True):
        metrics |= {f"rewards/{name}/mean": values.nanmean(), f"rewards/{name}/std": deviation(values)}
    return defined(metrics)


def advantage_metrics(sequences: list[Sequence]) -> dict[str, float]:
    """Measure the advantages over sequences. One with an advantage for each target counts with their mean."""
    if not sequences:
        return {}
    values = torch.tensor([float(sequence.columns["advantages"].mean()) for sequence in sequences])
    return {"advantages/mean": float(values.mean()), "advantages/std": float(deviation(values))}


def signal_metrics(has_no_signal: Iterable[bool]) -> dict[str, float]:
    """Measure how many groups give no gradient, being flat or wholly masked. The health check reads this."""
    return {"frac_groups_without_signal": fmean(has_no_signal)}


def defined(metrics: dict[str, Tensor]) -> dict[str, float]:
    """Return the metrics that are not NaN, as plain numbers."""
    return {name: float(value) for name, value in metrics.items() if not value.isnan()}


def _column(sequence: Sequence, name: str) -> Tensor:
    """Return a column with one value for each target, or zeros if the sequence has no such column."""
    return torch.tensor(sequence.columns.get(name, 0), dtype=torch.float64).expand(len(sequence.at))
