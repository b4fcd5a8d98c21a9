"""From prompts to scored episodes. The sampled ids go to the loss as they are; text is made only for the rewards."""

import time
from dataclasses import dataclass

import numpy as np

from burnish.chat import Chat
from burnish.data import PromptRow
from burnish.rollouts.rewards import Rewards, Scored
from burnish.rollouts.rollout import Render, Rollout, Writer, as_completion
from burnish.sampling import Sampler, SamplingParams
from burnish.sequence import Episode, FinishReason, Sequence


@dataclass(frozen=True)
class Collected:
    groups: list[list[Episode]]  # one group for each prompt
    metrics: dict[str, float]
    seconds: dict[str, float]


@dataclass(frozen=True)
class Collector:
    chat: Chat
    sampler: Sampler
    rewards: Rewards | None
    params: SamplingParams
    writer: Writer | None = None  # None: an episode is one sampled turn
    render: Render | None = None  # for a prompt that an environment adds to, if it is not to be served as it is

    def __call__(self, rows: list[PromptRow], n: int) -> Collected:
        started = time.perf_counter()
        if self.writer is None:
            rollouts, metrics = self._single_turns(rows, n), dict[str, float]()
        else:
            rollouts, metrics = self.writer(rows, n, self.sampler, self.params, self.render)
        sampled_at = time.perf_counter()
        scored = self._score([row for row in rows for _ in range(n)], rollouts)
        episodes = list(map(_episode, rollouts, scored.values, scored.feedback))
        return Collected(
            groups=[episodes[start : start + n] for start in range(0, len(episodes), n)],
            metrics=length_metrics(episodes) | metrics | scored.metrics,
            seconds={"sampling": sampled_at - started, "rewards": time.perf_counter() - sampled_at},
        )

    def _single_turns(self, rows: list[PromptRow], n: int) -> list[Rollout]:
        prompts = [row.served for row in rows]
        groups = self.sampler.generate(prompts, self.params, n)
        return [
            Rollout(
                Sequence.from_completion(prompt, turn.tokens).with_columns(sampler_logprobs=turn.logprobs),
                "answer" if turn.finish_reason == "stop" else "length",
                as_completion(self.chat, row, turn.tokens, prompt),
                turn.tokens,
            )
            for row, prompt, group in zip(rows, prompts, groups, strict=True)
            for turn in group
        ]

    def _score(self, rows: list[PromptRow], rollouts: list[Rollout]) -> Scored:
        if self.rewards is None:
            return Scored(np.empty((len(rows), 0)), {}, {}, [None] * len(rows))
        values = [row.columns | rollout.fields for row, rollout in zip(rows, rollouts, strict=True)]
        return self.rewards.score(
            prompts=[rollout.prompt or row.prompt for row, rollout in zip(rows, rollouts, strict=True)],
            completions=[rollout.completion for rollout in rollouts],
            completion_ids=[rollout.completion_ids.tolist() for rollout in rollouts],
            columns={name: [each[name] for each in values] for name in values[0]},
            labels=[row.label for row in rows],
            earned=[rollout.earned for rollout in rollouts],
        )


def _episode(rollout: Rollout, rewards: np.ndarray, feedback: str | None) -> Episode:
    reason: FinishReason = "length" if rollout.ending in ("length", "no_room") else "stop"
    return Episode(rollout.sequence, reason, rewards, rollout.completion, rollout.ending, rollout.prompt, feedback)


def length_metrics(episodes: list[Episode]) -> dict[str, float]:
    lengths = [len(episode.sequence.at) for episode in episodes]
    terminated = [len(episode.sequence.at) for episode in episodes if episode.finish_reason == "stop"]
    metrics = {"completions/clipped_ratio": 1 - len(terminated) / len(episodes)}
    for kind, values in (("length", lengths), ("terminated_length", terminated or [0])):
        for name, statistic in (("mean", np.mean), ("min", min), ("max", max)):
            metrics[f"completions/{name}_{kind}"] = float(statistic(values))
    return metrics
