"""Online DPO (arXiv:2402.04792): sample two completions of each prompt, and prefer the one with more reward."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from burnish.algorithms.base import Algorithm, Step
from burnish.algorithms.credit import Credit, reward_metrics, signal_metrics
from burnish.algorithms.old_logprobs import StaleCorrection
from burnish.data import Order, Prompts
from burnish.errors import InputError
from burnish.objectives.advantages import flat_groups
from burnish.objectives.preference import SampledPreferenceLoss
from burnish.rollouts.collector import Collector
from burnish.rollouts.prefetch import BatchRequest, BatchSchedule, RolloutPrefetcher
from burnish.sequence import Episode, Unit


@dataclass(kw_only=True)
class OnlineDPO(Algorithm):
    """Samples a pair for each prompt of a step. The learner must hold weights named "reference"."""

    prompts: Prompts
    order: Order
    collect: Collector
    betas: tuple[float, ...]  # one for each epoch; the last goes on
    loss_type: str
    missing_eos_penalty: float
    max_staleness: int
    correct: StaleCorrection | None
    prefetcher: RolloutPrefetcher = field(init=False)
    headline = "objective/scores"

    def __post_init__(self) -> None:
        assert self.collect.rewards is not None
        self._functions = self.collect.rewards
        self.steps_per_epoch = self.order.batches_per_epoch
        self.prefetcher = RolloutPrefetcher(self.max_staleness, BatchSchedule(), self._request)

    def step(self, number: int) -> Step:
        collected = self.prefetcher.take(number)
        groups = collected.groups
        _check_prompts(groups)
        rewards = self._rewards(groups)
        gaps, tied = rewards[:, 0] - rewards[:, 1], flat_groups(rewards).tolist()  # a side without a score ties
        units: list[Unit] = [
            tuple(
                episode.sequence.with_columns(weights=0 if is_tied else 1 / len(groups), idle=is_tied)
                for episode in (reversed(pair) if gap < 0 else pair)
            )
            for pair, gap, is_tied in zip(groups, gaps.tolist(), tied, strict=True)
        ]
        beta = self.betas[min(number // self.steps_per_epoch, len(self.betas) - 1)]
        metrics = collected.metrics | self.measure_rewards(groups) | signal_metrics(tied) | {"beta": beta}
        if self.correct:  # a pair is one sample of the loss
            units, corrections = self.correct(units, "unit")
            metrics |= corrections
        num_tokens = sum(len(side.tokens) for unit in units for side in unit)
        loss = SampledPreferenceLoss(beta, self.loss_type)
        return Step(units, loss, self.order.epoch(number), num_tokens, metrics, collected.seconds, groups, len(groups))

    def measure_rewards(self, groups: list[list[Episode]]) -> dict[str, float]:
        rewards = self._rewards(groups)
        metrics = reward_metrics(groups, rewards, self._functions.names) | {
            "objective/scores": float(rewards.nanmean()),
            "objective/scores_margin": float((rewards[:, 0] - rewards[:, 1]).abs().nanmean()),
            "val/contain_eos_token": 1 - fmean(e.finish_reason == "length" for pair in groups for e in pair),
        }
        return {name: value for name, value in metrics.items() if not math.isnan(value)}

    def derive(self, metrics: Mapping[str, float]) -> dict[str, float]:
        if "objective/scores" not in metrics:
            return {}
        return {"objective/rlhf_reward": metrics["objective/scores"] + metrics["objective/non_score_reward"]}

    def _request(self, step: int) -> BatchRequest:
        return BatchRequest(self.collect, [self.prompts[row] for row in self.order.batch(step)], 2)

    def _rewards(self, groups: list[list[Episode]]) -> Tensor:
        """Return the [pairs, 2] total rewards, less the penalty for being cut off."""
        credit = Credit(missing_eos_penalty=self.missing_eos_penalty)
        return credit.rewards(groups, torch.from_numpy(self._functions.weights))


def _check_prompts(groups: list[list[Episode]]) -> None:
    if not all(np.array_equal(one.sequence.prompt.tokens, other.sequence.prompt.tokens) for one, other in groups):
        raise InputError(
            "The two completions of a pair have different prompts, so neither can be preferred to the other. If an "
            "environment draws the task, give its reset a parameter named seed, which a pair shares."
        )
