"""The policy-gradient algorithm: sample a group for each prompt, and move towards the episodes that did better.

With no pieces and the default credit it is GRPO (arXiv:2402.03300). RLOO, DPPO, GFPO and PPO are other choices of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch

from burnish.algorithms.controllers import EntropyController, KLPenalty
from burnish.algorithms.credit import Credit, Group, advantage_metrics, reward_metrics, scores_of, signal_metrics
from burnish.algorithms.critic import Critic
from burnish.algorithms.old_logprobs import add_old_logprobs
from burnish.algorithms.online import GenerationSettings, Online
from burnish.algorithms.selection import DynamicSampling, GroupFilter, ReplayBuffer
from burnish.algorithms.weighting import BatchPart, as_units, weigh
from burnish.data import Prompts
from burnish.learner import Learner
from burnish.objectives.advantages import weighted_sum
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.reductions import Reduction
from burnish.rollouts.collector import Collector
from burnish.runtime.serialization import State
from burnish.sequence import Episode, Sequence, Unit


@dataclass(frozen=True, kw_only=True)
class GRPOSettings:
    schedule: GenerationSettings
    loss: PolicyLoss
    reduction: Reduction
    credit: Credit = field(default_factory=Credit)
    mask_truncated_completions: bool = False
    mask_flat_groups: bool = False


@dataclass(frozen=True, kw_only=True)
class GRPOComponents:
    """What may be added, in the order in which it acts. Each piece keeps its own state."""

    group_filter: GroupFilter | None = None
    dynamic_sampling: DynamicSampling | None = None
    kl_penalty: KLPenalty | None = None
    critic: Critic | None = None
    replay: ReplayBuffer | None = None
    entropy: EntropyController | None = None


class GRPO(Online):
    """With a KL term or penalty, the learner must hold weights named "reference"."""

    headline = "reward"
    loss: PolicyLoss

    def __init__(
        self, prompts: Prompts, learner: Learner, collect: Collector, settings: GRPOSettings, pieces: GRPOComponents
    ) -> None:
        super().__init__(prompts, collect, settings.schedule)
        self._learner, self._settings, self._pieces = learner, settings, pieces
        self.loss = replace(settings.loss, stale=settings.schedule.max_staleness > 0)
        self.reduction = settings.reduction
        self._num_groups = 0  # made so far: it names the next one, and seeds its batch's draws
        self._parts: list[BatchPart] = []  # of the present step

    def generate(self, rows: list[int], episodes: list[list[Episode]]) -> list[Sequence]:
        pieces, random = self._pieces, np.random.default_rng([self._settings.schedule.seed, self._num_groups])
        groups = self._grouped(episodes)
        if pieces.dynamic_sampling:
            groups, metrics = pieces.dynamic_sampling.refill(
                groups, lambda n: self._grouped(self.sample(self.cadence.spare(n))), random
            )
            self.record(metrics)
        batch = self._remember([sequence for group in groups for sequence in self._masked(group)])
        credited = self._settings.credit.assign(batch, torch.stack([group.rewards for group in groups]))
        if pieces.replay:
            credited, metrics = pieces.replay.swap(groups, credited, random)
            self.record(metrics)
        return list(chain.from_iterable(map(self._labelled, credited)))

    def units(self, parts: list[BatchPart]) -> list[Unit]:
        self.record(advantage_metrics([sequence for part in parts for sequence in part.sequences]))
        self._parts, whole = parts, self.loss.needs_whole_parts
        parts = weigh(parts, self.reduction, max_length=self._collect.params.max_tokens or 1)
        if self.loss.entropy_coef is None:
            return as_units(parts, whole=whole)
        parts = weigh(parts, "token", into="entropy_weights")
        return as_units(parts, whole=whole, weights=("weights", "entropy_weights"))

    def after_step(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        more = dict(self._pieces.critic.learn(self._parts)) if self._pieces.critic else {}
        if controller := self._pieces.entropy:
            self.loss = replace(self.loss, entropy_coef=controller.next_bonus(metrics["entropy"]))
            more["entropy_coef"] = controller.coefficient
        return more

    def state_dict(self) -> State:
        pieces = self._pieces
        state = super().state_dict() | {"num_groups": self._num_groups}
        if pieces.dynamic_sampling:
            state["num_spares"] = pieces.dynamic_sampling.num_spares
        if pieces.kl_penalty and pieces.kl_penalty.target is not None:
            state["kl_coefficient"] = pieces.kl_penalty.coefficient
        if pieces.replay:
            state["replay"] = list(pieces.replay.stored)
        if pieces.entropy:
            state["entropy"] = {"coefficient": pieces.entropy.coefficient, "bonus": self.loss.entropy_coef}
        return state

    def load_state_dict(self, state: State) -> None:
        """A piece that the saved run did not have starts afresh."""
        super().load_state_dict(state)
        pieces, self._num_groups = self._pieces, state["num_groups"]
        if pieces.dynamic_sampling:
            pieces.dynamic_sampling.num_spares = state.get("num_spares", 0)
        if pieces.kl_penalty and pieces.kl_penalty.target is not None:
            pieces.kl_penalty.coefficient = state.get("kl_coefficient", pieces.kl_penalty.coefficient)
        if pieces.replay:
            pieces.replay.stored = state.get("replay", [])[-pieces.replay.size :]
        if pieces.entropy and "entropy" in state:
            pieces.entropy.coefficient = state["entropy"]["coefficient"]
            self.loss = replace(self.loss, entropy_coef=state["entropy"]["bonus"])

    def judge(self, groups: list[list[Episode]]) -> dict[str, float]:
        functions, scores = self._collect.rewards, scores_of(groups)
        assert functions is not None
        return reward_metrics(scores, weighted_sum(scores, torch.from_numpy(functions.weights)), functions.names)

    def _grouped(self, episodes: list[list[Episode]]) -> list[Group]:
        """Filter them, and total their rewards."""
        functions, credit = self._collect.rewards, self._settings.credit
        assert functions is not None
        weights = torch.from_numpy(functions.weights)
        if keep := self._pieces.group_filter:
            episodes = keep(episodes, weighted_sum(scores_of(episodes), weights))
        self.record(self.judge(episodes))
        groups = list(map(Group, episodes, credit.rewards(episodes, weights)))
        tied = zip(groups, credit.tied(groups), strict=True)
        self.record(signal_metrics([alike or not any(self._mask(group)) for group, alike in tied]))
        return groups

    def _mask(self, group: Group) -> list[bool]:
        """Which episodes are trained on. One with no reward has no return, but it can sit out a comparison."""
        settings = self._settings
        dropped = settings.mask_flat_groups and group.flat
        return [
            not dropped
            and not (settings.mask_truncated_completions and episode.finish_reason == "length")
            and (settings.credit.by_group or not unscored)
            for episode, unscored in zip(group.episodes, group.rewards.isnan().tolist(), strict=True)
        ]

    def _masked(self, group: Group) -> list[Sequence]:
        return [e.sequence.with_columns(mask=kept) for e, kept in zip(group.episodes, self._mask(group), strict=True)]

    def _remember(self, batch: list[Sequence]) -> list[Sequence]:
        """Add the columns that only the present weights can give."""
        pieces = self._pieces
        if pieces.critic:
            batch = [s.with_columns(old_values=v) for s, v in zip(batch, pieces.critic.values(batch), strict=True)]
        outlives = not self.cadence.on_policy or pieces.replay is not None
        batch, metrics = add_old_logprobs(batch, self._learner, self.loss, pieces.kl_penalty, outlives=outlives)
        self.record(metrics)
        return batch

    def _labelled(self, group: list[Sequence]) -> list[Sequence]:
        self._num_groups += 1
        can_idle = self.loss.idle_without_advantage and not (self._pieces.entropy or self._pieces.critic)
        idle = can_idle and not any(sequence.columns["advantages"].any() for sequence in group)
        return [sequence.with_columns(group=self._num_groups, idle=idle) for sequence in group]
