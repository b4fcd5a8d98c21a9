"""Samples and scores a batch of episodes on all ranks. The loss gets the sampled ids, and rewards get text."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from burnish.chat import Chat
from burnish.data import PromptRow
from burnish.distributed.collectives import user_code
from burnish.distributed.world import World, world
from burnish.errors import SamplerLostError
from burnish.rollouts import completions_log
from burnish.rollouts.main_thread import MainThreadQueue
from burnish.rollouts.rewards import Rewards, RewardScores
from burnish.rollouts.rollout import (
    Render,
    Rollout,
    RolloutRequest,
    RolloutSource,
    SerializedEpisodes,
    partition,
    single_turns,
)
from burnish.runtime.progress import phase
from burnish.runtime.records import Json
from burnish.sampling import SamplingParams
from burnish.sampling.base import BaseSampler
from burnish.sequence import Episode, FinishReason

_USUAL_LENGTH = 512  # of a completion that has no limit, for dividing the prompts among the ranks


@dataclass(frozen=True)
class Collected:
    """A whole batch of scored episodes, which every rank has."""

    groups: list[list[Episode]]  # one group for each prompt
    versions: list[int]  # for each episode, of the oldest weights that wrote a token
    metrics: dict[str, float]
    seconds: dict[str, float]


@dataclass(frozen=True)
class RankResult:
    """What one rank has collected, as it is sent to the others."""

    serialized: SerializedEpisodes
    versions: list[int]
    counts: Counter[str]
    logged: dict[str, float]  # by reward functions
    lines: list[Json]  # for the completions log
    seconds: dict[str, float]

    @property
    def size(self) -> int:
        return len(self.serialized.episodes)


@dataclass(frozen=True)
class Collector:
    """Call it with prompts to get a group of scored episodes for each, or use `start_for` to sample ahead."""

    chat: Chat
    sampler: BaseSampler
    rewards: Rewards | None
    params: SamplingParams
    source: RolloutSource | None = None  # None: an episode is one sampled turn
    render: Render | None = None  # for a prompt that an environment adds to, if it is not to be served as it is
    world: World = field(default_factory=world)

    def __call__(self, rows: list[PromptRow], n: int) -> Collected:
        """Collect `n` episodes for each row. All ranks pass the same rows, and each samples its own shard."""
        return self.gather(self._start(rows, n, None), rows, n)

    def start_for(
        self, step: int, main_thread: MainThreadQueue, rows: list[PromptRow], n: int
    ) -> Callable[[], RankResult]:
        """Begin the batch of a later step. Another thread calls the result, and `gather` ends the batch."""
        rewards = self.rewards and self.rewards.for_step(step, main_thread)
        return replace(self, rewards=rewards)._start(rows, n, main_thread)

    def _start(self, rows: list[PromptRow], n: int, main_thread: MainThreadQueue | None) -> Callable[[], RankResult]:
        started = time.perf_counter()
        self.sampler.update()
        shard = partition(rows, n * (self.params.max_tokens or _USUAL_LENGTH), self.world.size)[self.world.rank]
        request = RolloutRequest(shard, n, self.sampler, self.params, self.render, main_thread)
        with user_code(self.world), phase("sampling"):
            sampling = self.source.start(request) if self.source else single_turns(self.chat, request)
        return partial(self._finish, sampling, _repeated(shard.rows, n), started)

    def _finish(
        self, sampling: AbstractContextManager[list[Rollout]], rows: list[PromptRow], started: float
    ) -> RankResult:
        """Wait for this rank's rollouts and score them. It may run on any thread, so it makes no collective call."""
        with ExitStack() as stack:
            with phase("sampling"):
                rollouts = stack.enter_context(sampling)
            sampled_at = time.perf_counter()
            scored = self._score(rows, rollouts)
        return RankResult(
            serialized=SerializedEpisodes.pack(list(map(_episode, rollouts, scored.values, scored.feedback)), rows),
            versions=[rollout.version for rollout in rollouts],
            counts=sum((rollout.counts for rollout in rollouts), Counter[str]()),
            logged=scored.metrics,
            lines=scored.lines,
            seconds={"sampling": sampled_at - started, "rewards": time.perf_counter() - sampled_at},
        )

    def gather(self, finish: Callable[[], RankResult], rows: list[PromptRow], n: int) -> Collected:
        """Join all ranks' results for the batch `rows`. The first rank writes them to the completions log."""
        results, repeated, episodes = self._gather_results(finish), _repeated(rows, n), list[Episode]()
        for result in results:
            episodes += result.serialized.unpack(repeated[len(episodes) : len(episodes) + result.size])
        if self.world.is_first and self.rewards and self.rewards.completions_path:
            completions_log.append(self.rewards.completions_path, [line for result in results for line in result.lines])
        counts = sum((result.counts for result in results), Counter[str]())
        own_metrics = self.source.metrics(rows, episodes, counts) if self.source else {}
        return Collected(
            groups=[episodes[start : start + n] for start in range(0, len(episodes), n)],
            versions=[version for result in results for version in result.versions],
            metrics=length_metrics(episodes) | own_metrics | _logged_metrics(results),
            seconds=max((result.seconds for result in results), key=lambda seconds: sum(seconds.values())),
        )

    def _gather_results(self, finish: Callable[[], RankResult]) -> list[RankResult]:
        """Return every rank's result, or raise on all ranks if one has lost its sampler.

        `user_code` shares an error only while there is work to save. A lost sampler is shared always, since the other
        ranks may have been served just in time and would go on alone.
        """
        own: RankResult | str
        try:
            with user_code(self.world):
                own = finish()
        except SamplerLostError as error:
            own = str(error)
        results: list[Any] = self.world.gather(own)
        if losses := [result for result in results if isinstance(result, str)]:
            raise SamplerLostError(losses[0])
        return results

    def _score(self, rows: list[PromptRow], rollouts: list[Rollout]) -> RewardScores:
        if self.rewards is None or not rows:
            return RewardScores(np.empty((len(rows), 0)), {}, {}, [None] * len(rows))
        values = [row.columns | rollout.fields for row, rollout in zip(rows, rollouts, strict=True)]
        return self.rewards.score(
            prompts=[rollout.prompt or row.prompt for row, rollout in zip(rows, rollouts, strict=True)],
            completions=[rollout.completion for rollout in rollouts],
            completion_ids=[rollout.completion_ids.tolist() for rollout in rollouts],
            columns={name: [each[name] for each in values] for name in values[0]},
            labels=[row.label for row in rows],
            environment_rewards=[rollout.environment_rewards for rollout in rollouts],
        )


def length_metrics(episodes: list[Episode]) -> dict[str, float]:
    lengths = [len(episode.sequence.at) for episode in episodes]
    terminated = [len(episode.sequence.at) for episode in episodes if episode.finish_reason == "stop"]
    metrics = {"completions/clipped_ratio": 1 - len(terminated) / len(episodes)}
    for kind, values in (("length", lengths), ("terminated_length", terminated or [0])):
        for name, statistic in (("mean", np.mean), ("min", min), ("max", max)):
            metrics[f"completions/{name}_{kind}"] = float(statistic(values))
    return metrics


def _repeated(rows: list[PromptRow], n: int) -> list[PromptRow]:
    return [row for row in rows for _ in range(n)]


def _logged_metrics(results: list[RankResult]) -> dict[str, float]:
    """Average what reward functions logged over the ranks, weighted by their numbers of episodes."""
    metrics = {}
    for name in dict.fromkeys(name for result in results for name in result.logged):
        with_metric = [result for result in results if name in result.logged]
        total = sum(result.size for result in with_metric)
        metrics[name] = sum(result.logged[name] * (result.size / total) for result in with_metric)
    return metrics


def _episode(rollout: Rollout, rewards: np.ndarray, feedback: str | None) -> Episode:
    reason: FinishReason = "length" if rollout.ending in ("length", "no_room") else "stop"
    return Episode(rollout.sequence, reason, rewards, rollout.completion, rollout.ending, rollout.prompt, feedback)
