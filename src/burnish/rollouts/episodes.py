"""From prompts to scored episodes. The sampled ids go to the loss as they are; text is made only for the rewards."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.chat import Chat
from burnish.chat.response_template import stored_template
from burnish.data import PromptRow
from burnish.rollouts.rewards import Rewards, Scored
from burnish.sampling import Sampler, SamplingParams
from burnish.sequence import Completion, Episode, Sequence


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

    def __call__(self, rows: list[PromptRow], n: int) -> Collected:
        started = time.perf_counter()
        sampled = self.sampler.generate([row.tokens for row in rows], self.params, n)
        completions = [completion for group in sampled for completion in group]
        repeated = [row for row in rows for _ in range(n)]
        sampled_at = time.perf_counter()
        texts = list(map(self._for_rewards, repeated, completions))
        scored = self._score(repeated, completions, texts)
        episodes = list(map(_episode, repeated, completions, scored.values, texts))
        return Collected(
            groups=[episodes[start : start + n] for start in range(0, len(episodes), n)],
            metrics=_length_metrics(episodes) | scored.metrics,
            seconds={"sampling": sampled_at - started, "rewards": time.perf_counter() - sampled_at},
        )

    def _score(self, rows: list[PromptRow], completions: list[Completion], texts: list[Any]) -> Scored:
        if self.rewards is None:
            return Scored(np.empty((len(rows), 0)), {}, {})
        return self.rewards.score(
            prompts=[row.prompt for row in rows],
            completions=texts,
            completion_ids=[completion.tokens.tolist() for completion in completions],
            columns={name: [row.columns[name] for row in rows] for name in rows[0].columns},
            labels=[row.label for row in rows],
        )

    def _for_rewards(self, row: PromptRow, completion: Completion) -> str | list[dict[str, Any]]:
        if isinstance(row.prompt, str):
            return self.chat.decode(completion.tokens)
        # Format rewards look for the reasoning tags in the content, so only `add_response_schema` moves them out.
        if stored_template(self.chat.processing_class):
            return [self.chat.parse(completion.tokens, prompt=row.tokens)]
        return [{"role": "assistant", "content": self.chat.decode(completion.tokens)}]


def _episode(row: PromptRow, completion: Completion, rewards: np.ndarray, text: Any) -> Episode:
    sequence = Sequence.from_completion(row.tokens, completion.tokens).with_columns(
        sampler_logprobs=completion.logprobs
    )
    return Episode(sequence, completion.finish_reason, rewards, text)


def _length_metrics(episodes: list[Episode]) -> dict[str, float]:
    lengths = [len(episode.sequence.at) for episode in episodes]
    terminated = [len(episode.sequence.at) for episode in episodes if episode.finish_reason == "stop"]
    metrics = {"completions/clipped_ratio": 1 - len(terminated) / len(episodes)}
    for kind, values in (("length", lengths), ("terminated_length", terminated or [0])):
        for name, statistic in (("mean", np.mean), ("min", min), ("max", max)):
            metrics[f"completions/{name}_{kind}"] = float(statistic(values))
    return metrics
