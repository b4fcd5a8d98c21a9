"""From prompts to scored episodes. The sampled ids go to the loss as they are; text is made only for the rewards."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from burnish.chat import Chat
from burnish.data import PromptRow
from burnish.distributed.collectives import user_code
from burnish.distributed.world import World, world
from burnish.errors import SamplerLostError
from burnish.rollouts import journal
from burnish.rollouts.main_thread import MainThreadQueue
from burnish.rollouts.ranks import SerializedEpisodes, partition
from burnish.rollouts.rewards import Rewards, RewardScores
from burnish.rollouts.rollout import Render, Rollout, RolloutRequest, RolloutWriter, single_turns
from burnish.runtime.records import Json
from burnish.sampling import SamplingParams
from burnish.sampling.base import BaseSampler
from burnish.sequence import Episode, FinishReason

_USUAL_LENGTH = 512  # of a completion that has no limit, for dealing the prompts


@dataclass(frozen=True)
class Collected:
    groups: list[list[Episode]]  # one group for each prompt
    versions: list[int]  # for each episode, of the oldest weights that wrote a token
    metrics: dict[str, float]
    seconds: dict[str, float]


@dataclass(frozen=True)
class RankResult:
    """What one rank has collected, as it is sent to the others."""

    parcel: SerializedEpisodes
    versions: list[int]
    counts: Counter[str]
    logged: dict[str, float]  # by reward functions
    lines: list[Json]  # for the journal
    seconds: dict[str, float]

    @property
    def size(self) -> int:
        return len(self.parcel.episodes)


@dataclass(frozen=True)
class Collector:
    chat: Chat
    sampler: BaseSampler
    rewards: Rewards | None
    params: SamplingParams
    writer: RolloutWriter | None = None  # None: an episode is one sampled turn
    render: Render | None = None  # for a prompt that an environment adds to, if it is not to be served as it is
    world: World = field(default_factory=world)

    def __call__(self, rows: list[PromptRow], n: int) -> Collected:
        """All ranks call this with the same rows. Each works on its share, and all get the whole."""
        return self.gather(self._start(rows, n, None), rows, n)

    def start_for(self, step: int, desk: MainThreadQueue, rows: list[PromptRow], n: int) -> Callable[[], RankResult]:
        """Begin the batch of a later step, on all ranks. Another thread calls the result, and `gather` ends it."""
        return replace(self, rewards=self.rewards and self.rewards.for_step(step, desk))._start(rows, n, desk)

    def _start(self, rows: list[PromptRow], n: int, desk: MainThreadQueue | None) -> Callable[[], RankResult]:
        started = time.perf_counter()
        self.sampler.update()
        share = partition(rows, n * (self.params.max_tokens or _USUAL_LENGTH), self.world.size)[self.world.rank]
        commission = RolloutRequest(share, n, self.sampler, self.params, self.render, desk)
        with user_code(self.world):
            writing = self.writer.start(commission) if self.writer else single_turns(self.chat, commission)
        return partial(self._finish, writing, _repeated(share.rows, n), started)

    def _finish(
        self, writing: AbstractContextManager[list[Rollout]], rows: list[PromptRow], started: float
    ) -> RankResult:
        """It has no word with another rank."""
        with writing as rollouts:
            sampled_at = time.perf_counter()
            scored = self._score(rows, rollouts)
        return RankResult(
            parcel=SerializedEpisodes.of(list(map(_episode, rollouts, scored.values, scored.feedback)), rows),
            versions=[rollout.version for rollout in rollouts],
            counts=sum((rollout.counts for rollout in rollouts), Counter[str]()),
            logged=scored.metrics,
            lines=scored.lines,
            seconds={"sampling": sampled_at - started, "rewards": time.perf_counter() - sampled_at},
        )

    def gather(self, finish: Callable[[], RankResult], rows: list[PromptRow], n: int) -> Collected:
        """Join all ranks' parts of the batch `rows`. The first rank keeps the journal."""
        parts, repeated, episodes = self._all_parts(finish), _repeated(rows, n), list[Episode]()
        for part in parts:
            episodes += part.parcel.open(repeated[len(episodes) : len(episodes) + part.size])
        if self.world.is_first and self.rewards and self.rewards.journal:
            journal.append(self.rewards.journal, [line for part in parts for line in part.lines])
        counts = sum((part.counts for part in parts), Counter[str]())
        written = self.writer.metrics(rows, episodes, counts) if self.writer else {}
        return Collected(
            groups=[episodes[start : start + n] for start in range(0, len(episodes), n)],
            versions=[version for part in parts for version in part.versions],
            metrics=length_metrics(episodes) | written | _logged_metrics(parts),
            seconds=max((part.seconds for part in parts), key=lambda seconds: sum(seconds.values())),
        )

    def _all_parts(self, finish: Callable[[], RankResult]) -> list[RankResult]:
        """A rank that has lost its servers always tells the others, which may have been served just in time."""
        own: RankResult | str
        try:
            with user_code(self.world):
                own = finish()
        except SamplerLostError as error:
            own = str(error)
        parts: list[Any] = self.world.gather(own)
        if losses := [part for part in parts if isinstance(part, str)]:
            raise SamplerLostError(losses[0])
        return parts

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
            earned=[rollout.earned for rollout in rollouts],
        )


def _repeated(rows: list[PromptRow], n: int) -> list[PromptRow]:
    return [row for row in rows for _ in range(n)]


def _logged_metrics(parts: list[RankResult]) -> dict[str, float]:
    """Weighted by episodes, so that a function that logs the mean of what it is given logs that of the batch."""
    metrics = {}
    for name in dict.fromkeys(name for part in parts for name in part.logged):
        logging = [part for part in parts if name in part.logged]
        total = sum(part.size for part in logging)
        metrics[name] = sum(part.logged[name] * (part.size / total) for part in logging)
    return metrics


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
