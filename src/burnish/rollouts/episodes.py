"""From prompts to scored episodes. The sampled ids go to the loss as they are; text is made only for the rewards."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from burnish.chat import Chat
from burnish.data import PromptRow
from burnish.records import Json
from burnish.rollouts import journal
from burnish.rollouts.parcel import Parcel
from burnish.rollouts.rewards import Rewards, Scored
from burnish.rollouts.rollout import Render, Rollout, Writer, as_completion
from burnish.rollouts.shares import Share, deal
from burnish.sampling import Sampler, SamplingParams
from burnish.sequence import Episode, FinishReason, Sequence
from burnish.world import World, world

_USUAL_LENGTH = 512  # of a completion that has no limit, for dealing the prompts


@dataclass(frozen=True)
class Collected:
    groups: list[list[Episode]]  # one group for each prompt
    metrics: dict[str, float]
    seconds: dict[str, float]


@dataclass(frozen=True)
class Part:
    """What one rank has collected, as it is sent to the others."""

    parcel: Parcel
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
    sampler: Sampler
    rewards: Rewards | None
    params: SamplingParams
    writer: Writer | None = None  # None: an episode is one sampled turn
    render: Render | None = None  # for a prompt that an environment adds to, if it is not to be served as it is
    world: World = field(default_factory=world)

    def __call__(self, rows: list[PromptRow], n: int) -> Collected:
        """All ranks call this with the same rows. Each works on its share, and all get the whole."""
        started = time.perf_counter()
        self.sampler.update()
        updating = time.perf_counter() - started
        share = deal(rows, n * (self.params.max_tokens or _USUAL_LENGTH), self.world.size)[self.world.rank]
        collected = self.gather(self.collect(share, n), rows, n)
        return replace(collected, seconds=collected.seconds | {"sampling": collected.seconds["sampling"] + updating})

    def collect(self, share: Share, n: int) -> Part:
        """Sample and score, with no word to another rank. The sampler must be up to date."""
        started = time.perf_counter()
        if self.writer is None:
            rollouts = self._single_turns(share, n)
        else:
            rollouts = self.writer(share, n, self.sampler, self.params, self.render)
        sampled_at, rows = time.perf_counter(), _repeated(share.rows, n)
        scored = self._score(rows, rollouts)
        return Part(
            parcel=Parcel.of(list(map(_episode, rollouts, scored.values, scored.feedback)), rows),
            counts=sum((rollout.counts for rollout in rollouts), Counter[str]()),
            logged=scored.metrics,
            lines=scored.lines,
            seconds={"sampling": sampled_at - started, "rewards": time.perf_counter() - sampled_at},
        )

    def gather(self, own: Part, rows: list[PromptRow], n: int) -> Collected:
        """Join all ranks' parts of the batch `rows`. The first rank keeps the journal."""
        parts, repeated, episodes = self.world.gather(own), _repeated(rows, n), list[Episode]()
        for part in parts:
            episodes += part.parcel.open(repeated[len(episodes) : len(episodes) + part.size])
        if self.world.is_first and self.rewards and self.rewards.journal:
            journal.append(self.rewards.journal, [line for part in parts for line in part.lines])
        counts = sum((part.counts for part in parts), Counter[str]())
        written = self.writer.metrics(rows, episodes, counts) if self.writer else {}
        return Collected(
            groups=[episodes[start : start + n] for start in range(0, len(episodes), n)],
            metrics=length_metrics(episodes) | written | _logged_metrics(parts),
            seconds=max((part.seconds for part in parts), key=lambda seconds: sum(seconds.values())),
        )

    def _single_turns(self, share: Share, n: int) -> list[Rollout]:
        rows, prompts = share.rows, [row.served for row in share.rows]
        self.sampler._skip(share.start)
        groups = self.sampler.generate(prompts, self.params, n)
        self.sampler._skip(len(share.batch) - share.stop)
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
        if self.rewards is None or not rows:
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


def _repeated(rows: list[PromptRow], n: int) -> list[PromptRow]:
    return [row for row in rows for _ in range(n)]


def _logged_metrics(parts: list[Part]) -> dict[str, float]:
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
