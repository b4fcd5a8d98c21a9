"""GRPO (arXiv:2402.03300): sample a group for each prompt, and move towards the episodes that did better.

The terms of the paper's objective (eq. 3) are in `objectives`:

    the advantage, (r - mean) / std in a group    advantages.group_advantages
    the clipped ratio times the advantage         surrogates.Clip
    the KL estimate (eq. 4)                       ratios.kl_estimate
    the means over tokens and episodes            reductions.token_weights
    their sum                                     policy_gradient.PolicyLoss

RLOO, DPPO, GFPO and PPO are this algorithm with other settings and components.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from burnish.algorithms.controllers import Critic, EntropyController, KLPenalty
from burnish.algorithms.credit import Credit, Group, advantage_metrics, reward_metrics, signal_metrics, weighted_rewards
from burnish.algorithms.old_logprobs import add_old_logprobs
from burnish.algorithms.online import Online
from burnish.algorithms.selection import DynamicSampling, GroupFilter, ReplayBuffer
from burnish.algorithms.weighting import BatchPart, as_units, weigh
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.runtime.serialization import State
from burnish.sequence import Episode, Sequence, Unit


@dataclass(kw_only=True)
class GRPO(Online):
    """Turns groups of scored episodes into steps. A KL term or penalty needs the learner's weights "reference"."""

    loss: PolicyLoss
    credit: Credit
    mask_truncated_completions: bool = False
    mask_flat_groups: bool = False
    # The optional components, in the order in which they act. Each keeps its own state.
    group_filter: GroupFilter | None = None
    dynamic_sampling: DynamicSampling | None = None
    kl_penalty: KLPenalty | None = None
    critic: Critic | None = None
    replay: ReplayBuffer | None = None
    entropy: EntropyController | None = None
    headline = "reward"

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.setup.collect.rewards is not None
        self._functions = self.setup.collect.rewards
        self.loss = replace(self.loss, stale=self.setup.generation.max_staleness > 0)
        self._num_groups = 0  # made so far: it names the next one, and seeds its batch's draws
        self._parts: list[BatchPart] = []  # of the present step

    def make_batch(self, rows: list[int], episodes: list[list[Episode]]) -> list[Sequence]:
        """Total each episode's rewards, record the old logprobs, and give every sequence its advantages."""
        random = np.random.default_rng([self.setup.generation.seed, self._num_groups])
        groups = self._rewarded_groups(episodes)
        if self.dynamic_sampling:
            groups, metrics = self.dynamic_sampling.refill(
                groups, lambda n: self._rewarded_groups(self.sample_spare(n)), random
            )
            self.record(metrics)
        batch = self._with_old_outputs([sequence for group in groups for sequence in self._masked(group)])
        credited = self.credit.assign(batch, torch.stack([group.rewards for group in groups]))
        if self.replay:
            credited, metrics = self.replay.swap(groups, credited, random)
            self.record(metrics)
        return list(chain.from_iterable(map(self._with_group_columns, credited)))

    def units(self, parts: list[BatchPart]) -> list[Unit]:
        """Give each target the weight that makes the summed loss the mean that `reduction` asks for."""
        self.record(advantage_metrics([sequence for part in parts for sequence in part.sequences]))
        self._parts, whole = parts, self.loss.needs_whole_parts
        parts = weigh(parts, self.reduction, max_length=self.setup.collect.params.max_tokens or 1)
        if self.loss.entropy_coef is None:
            return as_units(parts, whole=whole)
        parts = weigh(parts, "token", into="entropy_weights")
        return as_units(parts, whole=whole, weights=("weights", "entropy_weights"))

    def after_step(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        more = dict(self.critic.learn(self._parts)) if self.critic else {}
        if controller := self.entropy:
            self.loss = replace(self.loss, entropy_coef=controller.next_bonus(metrics["entropy"]))
            more["entropy_coef"] = controller.coefficient
        return more

    def measure_rewards(self, groups: list[list[Episode]]) -> dict[str, float]:
        return reward_metrics(groups, weighted_rewards(groups, self._functions.weights), self._functions.names)

    def state_dict(self) -> State:
        state = super().state_dict() | {"num_groups": self._num_groups}
        if self.dynamic_sampling:
            state["num_spares"] = self.dynamic_sampling.num_spares
        if self.kl_penalty and self.kl_penalty.target is not None:
            state["kl_coefficient"] = self.kl_penalty.coefficient
        if self.replay:
            state["replay"] = list(self.replay.stored)
        if self.entropy:
            state["entropy"] = {"coefficient": self.entropy.coefficient, "bonus": self.loss.entropy_coef}
        return state

    def load_state_dict(self, state: State) -> None:
        """Restore the state. A component that the saved run did not have starts afresh."""
        super().load_state_dict(state)
        self._num_groups = state["num_groups"]
        if self.dynamic_sampling:
            self.dynamic_sampling.num_spares = state.get("num_spares", 0)
        if self.kl_penalty and self.kl_penalty.target is not None:
            self.kl_penalty.coefficient = state.get("kl_coefficient", self.kl_penalty.coefficient)
        if self.replay:
            self.replay.stored = state.get("replay", [])[-self.replay.size :]
        if self.entropy and "entropy" in state:
            self.entropy.coefficient = state["entropy"]["coefficient"]
            self.loss = replace(self.loss, entropy_coef=state["entropy"]["bonus"])

    def _rewarded_groups(self, episodes: list[list[Episode]]) -> list[Group]:
        """Apply any group filter, and total each episode's rewards."""
        credit, weights = self.credit, torch.from_numpy(self._functions.weights)
        if keep := self.group_filter:
            episodes = keep(episodes, weighted_rewards(episodes, self._functions.weights))
        self.record(self.measure_rewards(episodes))
        groups = list(map(Group, episodes, credit.rewards(episodes, weights)))
        tied = zip(groups, credit.tied(groups), strict=True)
        self.record(signal_metrics([is_tied or not any(self._mask(group)) for group, is_tied in tied]))
        return groups

    def _mask(self, group: Group) -> list[bool]:
        """Return which episodes are trained on. One with no reward has no return, but it can sit out a comparison."""
        dropped = self.mask_flat_groups and group.flat
        return [
            not dropped
            and not (self.mask_truncated_completions and episode.finish_reason == "length")
            and (self.credit.by_group or not unscored)
            for episode, unscored in zip(group.episodes, group.rewards.isnan().tolist(), strict=True)
        ]

    def _masked(self, group: Group) -> list[Sequence]:
        return [e.sequence.with_columns(mask=kept) for e, kept in zip(group.episodes, self._mask(group), strict=True)]

    def _with_old_outputs(self, batch: list[Sequence]) -> list[Sequence]:
        """Add the columns that only the weights that sampled can give: old logprobs, values and KL penalties."""
        if self.critic:
            batch = [s.with_columns(old_values=v) for s, v in zip(batch, self.critic.values(batch), strict=True)]
        is_reused = not self.schedule.on_policy or self.replay is not None
        batch, metrics = add_old_logprobs(batch, self.setup.learner, self.loss, self.kl_penalty, is_reused=is_reused)
        self.record(metrics)
        return batch

    def _with_group_columns(self, group: list[Sequence]) -> list[Sequence]:
        """Number the group, and mark it `idle` if it gives no gradient, so that its backward pass can be skipped."""
        self._num_groups += 1
        can_idle = self.loss.idle_without_advantage and not (self.entropy or self.critic)
        idle = can_idle and not any(sequence.columns["advantages"].any() for sequence in group)
        return [sequence.with_columns(group=self._num_groups, idle=idle) for sequence in group]
