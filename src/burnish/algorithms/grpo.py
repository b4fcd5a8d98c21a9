"""GRPO (arXiv:2402.03300): sample a group for each prompt, and move towards those that beat their group."""

from dataclasses import dataclass

import torch

from burnish.algorithms.groups import SignalWatch, reward_metrics, scores_of
from burnish.algorithms.online import Online, Schedule
from burnish.algorithms.parts import Part, as_units, weigh
from burnish.data import Prompts
from burnish.learner import Learner
from burnish.objectives import Head, Loss, Scores
from burnish.objectives.advantages import Scale, flat_groups, group_advantages, weighted_sum
from burnish.objectives.reductions import Reduction
from burnish.rollouts.episodes import Collector
from burnish.sequence import Sequence, Unit


@dataclass(frozen=True, kw_only=True)
class GRPOSettings:
    schedule: Schedule
    loss: Loss
    reduction: Reduction
    scale_rewards: Scale
    mask_truncated_completions: bool


class GRPO(Online):
    """With a KL term, the learner must hold weights named "reference"."""

    headline = "reward"

    def __init__(self, prompts: Prompts, learner: Learner, collect: Collector, settings: GRPOSettings) -> None:
        super().__init__(len(prompts), settings.schedule)
        self._prompts, self._learner, self._collect, self._settings = prompts, learner, collect, settings
        self.loss = settings.loss
        self._watch = SignalWatch()

    def generate(self, rows: list[int]) -> list[Sequence]:
        settings, head, functions = self._settings, self.loss.head, self._collect.rewards
        assert functions is not None
        groups = self.sample(self._collect, [self._prompts[row] for row in rows])
        scores = scores_of(groups)
        rewards = weighted_sum(scores, torch.from_numpy(functions.weights))
        self.record(reward_metrics(scores, rewards, functions.names))
        advantages, flat = group_advantages(rewards, settings.scale_rewards), flat_groups(rewards)
        masks = [[not (settings.mask_truncated_completions and e.finish_reason == "length") for e in g] for g in groups]
        self._watch.see(bool(is_flat) or not any(mask) for is_flat, mask in zip(flat, masks, strict=True))
        batch = [
            episode.sequence.with_columns(advantages=advantage, mask=kept, idle=is_flat and not head.reference)
            for group, row, mask, is_flat in zip(groups, advantages.tolist(), masks, flat.tolist(), strict=True)
            for episode, advantage, kept in zip(group, row, mask, strict=True)
        ]
        if self.cadence.on_policy:
            return batch
        return list(
            map(_remember, batch, self._learner.forward(batch, Head(head.temperature, reference=head.reference)))
        )

    def units(self, parts: list[Part]) -> list[Unit]:
        return as_units(weigh(parts, self._settings.reduction, max_length=self._collect.params.max_tokens or 1))

    def finish(self) -> None:
        self._watch.finish()


def _remember(sequence: Sequence, scores: Scores) -> Sequence:
    sequence = sequence.with_columns(old_logprobs=scores.logprobs.numpy())
    return sequence if scores.reference is None else sequence.with_columns(reference_logprobs=scores.reference.numpy())
