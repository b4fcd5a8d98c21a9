"""GRPO (arXiv:2402.03300): sample a group for each prompt, and move towards those that beat their group."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from burnish.algorithms.cadence import Cadence
from burnish.algorithms.step import Step
from burnish.chat import Chat
from burnish.data import Prompts
from burnish.learner import Learner
from burnish.notices import warn_once
from burnish.objectives import ClippedPolicyLoss, Head, Scores
from burnish.objectives.advantages import Scale, deviation, flat_groups, group_advantages, weighted_sum
from burnish.objectives.reductions import Reduction, token_weights
from burnish.rollouts.episodes import Collector
from burnish.rollouts.rewards import Rewards
from burnish.sampling import Sampler, SamplingParams
from burnish.sequence import Episode, Sequence, Unit

REDUCTIONS: dict[str, Reduction] = {"dapo": "token", "grpo": "sequence", "dr_grpo": "constant"}
_PATIENCE = 32  # groups in a row without a learning signal, before a warning


@dataclass(frozen=True, kw_only=True)
class GRPOSettings:
    sampling: SamplingParams
    num_generations: int
    batch_size: int
    accumulation_steps: int
    steps_per_generation: int
    num_iterations: int
    loss_type: str
    beta: float
    epsilon: float
    epsilon_high: float | None
    delta: float | None
    use_bias_correction_kl: bool
    scale_rewards: Scale
    mask_truncated_completions: bool
    shuffle: bool
    seed: int


class GRPO:
    """With a KL term, the learner must hold weights named "reference"."""

    headline = "reward"

    def __init__(
        self, prompts: Prompts, chat: Chat, learner: Learner, sampler: Sampler, rewards: Rewards, settings: GRPOSettings
    ) -> None:
        self._prompts, self._learner, self._rewards, self._settings = prompts, learner, rewards, settings
        self._collect = Collector(chat, sampler, rewards, settings.sampling)
        self._cadence = Cadence(
            len(prompts),
            settings.batch_size * settings.steps_per_generation // settings.num_generations,
            parts=settings.steps_per_generation,
            iterations=settings.num_iterations,
            accumulation=settings.accumulation_steps,
            shuffle=settings.shuffle,
            seed=settings.seed,
        )
        self.steps_per_epoch = self._cadence.steps_per_epoch
        self._loss = ClippedPolicyLoss(
            epsilon_low=settings.epsilon,
            epsilon_high=settings.epsilon if settings.epsilon_high is None else settings.epsilon_high,
            delta=settings.delta,
            beta=settings.beta,
            bias_correction=settings.use_bias_correction_kl,
            temperature=settings.sampling.temperature,
        )
        self._batch: list[Sequence] = []
        self._lengths = np.zeros(0, dtype=np.int64)  # of the batch's completions, 0 where masked
        self._num_groups = self._silent_streak = 0

    def step(self, number: int) -> Step:
        settings = self._settings
        sequences, lengths, fresh, seconds = list[Sequence](), list[int](), list[dict[str, float]](), Counter[str]()
        num_tokens, mean_tokens = 0, list[float]()
        for share in self._cadence.shares(number):
            if share.prompts is not None:
                collected = self._collect([self._prompts[row] for row in share.prompts], settings.num_generations)
                fresh.append(collected.metrics | self._prepare(collected.groups))
                seconds.update(collected.seconds)
                num_tokens += sum(len(sequence.tokens) for sequence in self._batch)
            cut = share.cut(len(self._batch))
            sequences += self._batch[cut]
            lengths += self._lengths[cut].tolist()
            mean_tokens += [self._lengths.mean()] * len(self._batch[cut])
        # Dividing by an average step's tokens weighs all tokens of a generation batch alike, however it is cut.
        weights = token_weights(
            np.array(lengths, dtype=np.int64),
            REDUCTIONS[settings.loss_type],
            num_tokens=np.array(mean_tokens) * len(sequences),
            max_length=settings.sampling.max_tokens or 1,
        )
        units: list[Unit] = [
            (s.with_columns(weights=w),) for s, w, n in zip(sequences, weights, lengths, strict=True) if n
        ]
        return Step(
            units=units or [(self._batch[0].with_columns(weights=0),)],  # the optimizer still takes its step
            loss=self._loss,
            epoch=self._cadence.epoch(number),
            num_tokens=num_tokens,
            metrics={name: fmean(m[name] for m in fresh if name in m) for part in fresh for name in part},
            seconds=seconds,
        )

    def finish(self) -> None:
        if 0 < self._num_groups == self._silent_streak < _PATIENCE:
            _warn_of_no_signal()

    def _prepare(self, groups: list[list[Episode]]) -> dict[str, float]:
        """Make the groups the current generation batch, and return their reward metrics."""
        settings = self._settings
        scores = torch.from_numpy(np.array([[episode.rewards for episode in group] for group in groups]))
        rewards = weighted_sum(scores, torch.from_numpy(self._rewards.weights))
        advantages, flat = group_advantages(rewards, settings.scale_rewards), flat_groups(rewards)
        self._batch = [
            episode.sequence.with_columns(advantages=advantage, idle=is_flat and not settings.beta)
            for group, row, is_flat in zip(groups, advantages.tolist(), flat.tolist(), strict=True)
            for episode, advantage in zip(group, row, strict=True)
        ]
        masked = [settings.mask_truncated_completions and e.finish_reason == "length" for g in groups for e in g]
        self._lengths = np.where(masked, 0, [len(sequence.at) for sequence in self._batch])
        if not self._cadence.on_policy:
            old = self._learner.forward(self._batch, Head(self._loss.temperature, reference=bool(settings.beta)))
            self._batch = list(map(_remember, self._batch, old))
        self._watch(flat.numpy() | ~self._lengths.reshape(len(groups), -1).any(-1))

        metrics = {"reward": rewards.nanmean(), "reward_std": deviation(rewards.flatten())}
        metrics["frac_reward_zero_std"] = flat.double().mean()
        for name, values in zip(self._rewards.names, scores.flatten(0, 1).T, strict=True):
            metrics |= {f"rewards/{name}/mean": values.nanmean(), f"rewards/{name}/std": deviation(values)}
        return {name: float(value) for name, value in metrics.items() if not value.isnan()}

    def _watch(self, silent: np.ndarray) -> None:
        for is_silent in silent:
            self._num_groups += 1
            self._silent_streak = self._silent_streak + 1 if is_silent else 0
            if self._silent_streak == _PATIENCE:
                _warn_of_no_signal()


def _remember(sequence: Sequence, scores: Scores) -> Sequence:
    sequence = sequence.with_columns(old_logprobs=scores.logprobs.numpy())
    return sequence if scores.reference is None else sequence.with_columns(reference_logprobs=scores.reference.numpy())


def _warn_of_no_signal() -> None:
    warn_once(
        "Nothing is being learned from the rewards: every recent group was flat (all its rewards equal) or wholly "
        "masked. Unless the task is solved, check the reward function, or raise num_generations, temperature or "
        "max_completion_length."
    )
