"""Defines a rollout and each rank's share of a batch, samples single turns, and decodes them for the rewards."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from burnish.chat import Chat
from burnish.chat.messages import read_visual
from burnish.chat.saving import stored_template
from burnish.data import PromptRow
from burnish.rewards.completions import END_THINK, THINK, prefill_of, with_turn
from burnish.rollouts.main_thread import MainThreadQueue
from burnish.runtime.threads import waited
from burnish.sampling import SamplingParams
from burnish.sampling.base import BaseSampler
from burnish.sequence import Completion, Ending, Episode, IntArray, Media, Prompt, Sequence, widened

Render = Callable[[PromptRow], Prompt]
_TAIL = 16  # tokens, which is enough for `<think>` and its newlines even when each is one letter


@dataclass(frozen=True)
class BatchShard:
    """One rank's rows of a batch, which may be none. Random numbers are still drawn for the whole batch."""

    batch: list[PromptRow]
    start: int
    stop: int

    @property
    def rows(self) -> list[PromptRow]:
        return self.batch[self.start : self.stop]


def partition(batch: list[PromptRow], completion_length: int, count: int) -> list[BatchShard]:
    """Cut the batch into `count` shards with about equal numbers of prompt and completion tokens."""
    sizes = np.array([len(row.tokens) + completion_length for row in batch])
    middles = np.cumsum(sizes) - sizes / 2
    cuts = np.searchsorted(middles, np.linspace(0, sizes.sum(), count + 1), side="right").tolist()
    return [BatchShard(batch, cuts[index], cuts[index + 1]) for index in range(count)]


@dataclass(frozen=True)
class SerializedEpisodes:
    """Episodes without their rows' images, which every rank has. `pack` and `unpack` take each episode's row."""

    episodes: list[Episode]
    pixels: dict[str, Mapping[str, Any]]  # by the key of their media

    @classmethod
    def pack(cls, episodes: list[Episode], rows: list[PromptRow]) -> Self:
        known = _pixels(rows)
        pixels = {m.key: m.inputs for episode in episodes for m in episode.sequence.media if m.key not in known}

        def emptied(episode: Episode, row: PromptRow) -> Episode:
            numbers = {id(part): number for number, part in enumerate(_visuals(row))}
            return _replace_media(episode, lambda _: {}, lambda part: numbers.get(id(part), part))

        return cls(list(map(emptied, episodes, rows)), pixels)

    def unpack(self, rows: list[PromptRow]) -> list[Episode]:
        pixels = self.pixels | _pixels(rows)

        def filled(episode: Episode, row: PromptRow) -> Episode:
            visuals = _visuals(row)
            return _replace_media(episode, lambda m: pixels[m.key], lambda p: visuals[p] if isinstance(p, int) else p)

        return list(map(filled, self.episodes, rows))


def _pixels(rows: list[PromptRow]) -> dict[str, Mapping[str, Any]]:
    return {media.key: media.inputs for row in rows for media in row.media}


def _visuals(row: PromptRow) -> list[Any]:
    contents = [] if isinstance(row.prompt, str) else [message.get("content") for message in row.prompt]
    return [part for content in contents if isinstance(content, list) for part in content if read_visual(part)]


def _replace_media(
    episode: Episode, inputs: Callable[[Media], Mapping[str, Any]], part: Callable[[Any], Any]
) -> Episode:
    """Return the episode with `inputs` applied to its media, and `part` to each content part of its prompt."""
    if episode.sequence.media:
        media = tuple(replace(media, inputs=inputs(media)) for media in episode.sequence.media)
        episode = replace(episode, sequence=replace(episode.sequence, media=media))
    if episode.prompt is not None:
        prompt = [
            m | {"content": list(map(part, m["content"]))} if isinstance(m.get("content"), list) else m
            for m in episode.prompt
        ]
        episode = replace(episode, prompt=prompt)
    return episode


@dataclass(frozen=True, eq=False)
class Rollout:
    """An episode that has been sampled and not yet scored."""

    sequence: Sequence
    ending: Ending
    completion: Any  # as reward functions see it
    completion_ids: IntArray  # all that follows the prompt, whoever wrote it
    version: int  # of the oldest weights that wrote a token
    prompt: Any = None  # the row's messages, if an environment has added to them
    fields: dict[str, Any] = field(default_factory=dict)  # further arguments for the reward functions
    environment_rewards: dict[str, Any] = field(default_factory=dict)  # from get_reward, under its class's name
    counts: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class RolloutRequest:
    """Asks for `n` rollouts of each row of the shard."""

    shard: BatchShard
    n: int
    sampler: BaseSampler
    params: SamplingParams
    render: Render | None  # serves a row whose prompt an environment has added to
    main_thread: MainThreadQueue | None  # None unless the batch is sampled ahead, on another thread


class RolloutSource(Protocol):
    """Produces rollouts in place of `single_turns`: an agent with tools, or the user's `rollout_func`."""

    def start(self, request: RolloutRequest) -> AbstractContextManager[list[Rollout]]:
        """Begin the rollouts, on the training thread. Enter the result, on any thread, and score them within it."""

    def metrics(self, batch: list[PromptRow], episodes: list[Episode], counts: Counter[str]) -> dict[str, float]:
        """Return the metrics of a whole batch, from the sum of its rollouts' `counts`."""


def single_turns(chat: Chat, request: RolloutRequest) -> AbstractContextManager[list[Rollout]]:
    """Sample one turn for each rollout. The built-in sampler decodes at once, whatever any thread's speed."""
    shard, sampler = request.shard, request.sampler
    sampler.skip(shard.start)
    groups = sampler.submit([row.served for row in shard.rows], request.params, request.n)
    sampler.skip(len(shard.batch) - shard.stop)

    @contextmanager
    def rollouts() -> Iterator[list[Rollout]]:
        yield [
            _rollout(chat, row, turn) for row, group in zip(shard.rows, waited(groups), strict=True) for turn in group
        ]

    return rollouts()


def as_completion(chat: Chat, row: PromptRow, tokens: IntArray, prompt: Prompt) -> str | list[dict[str, Any]]:
    """Return one turn as reward functions see it."""
    # Format rewards look for the reasoning tags in the content, so only `add_response_schema` moves them out.
    if not isinstance(row.prompt, str) and stored_template(chat.processing_class):
        return [parsed(chat, row, tokens, prompt)]
    text = chat.decode(tokens)
    return unparsed(row, text, opening(chat, row, prompt.tokens) + with_tags(chat, tokens, text))


def unparsed(row: PromptRow, text: str, last_turn: str) -> str | list[dict[str, Any]]:
    content = with_turn(text, last_turn)
    return content if isinstance(row.prompt, str) else [{"role": "assistant", "content": content}]


def with_tags(chat: Chat, tokens: IntArray, text: str) -> str:
    """Return the `text` of these tokens with its reasoning tags, even if decoding dropped them as special tokens."""
    if END_THINK in text:
        return text
    return verbatim if END_THINK in (verbatim := chat.decode(tokens, verbatim=True)) else text


def parsed(chat: Chat, row: PromptRow, tokens: IntArray, prompt: Prompt, tools: Any = None) -> dict[str, Any]:
    """Parse a turn into a message, noting any empty reasoning block, which the stock rewards still have to see."""
    message = chat.parse(tokens, tools=tools, prompt=prompt)
    if "reasoning_content" not in message:
        block, closer, _ = chat.decode(tokens, verbatim=True).partition(END_THINK)
        if closer and block.strip() in ("", THINK) and END_THINK not in message["content"]:
            turn = opening(chat, row, prompt.tokens) + block + closer + message["content"]
            message["content"] = with_turn(message["content"], turn)
    return message


def opening(chat: Chat, row: PromptRow, prompt: IntArray) -> str:
    """Return the `<think>` with which the template began the reply, if it did. A row's own prefill does not count."""
    if isinstance(row.prompt, str) or prefill_of(row.prompt):
        return ""
    return THINK if chat.decode(prompt[-_TAIL:], verbatim=True).rstrip().endswith(THINK) else ""


def with_sampler_candidates(sequence: Sequence, turns: list[Completion]) -> Sequence:
    """Add what a server said of other tokens than those that it drew in `turns`, which are the sequence's targets."""
    listed = [(turn.candidates, turn.tokens) for turn in turns if turn.candidates is not None]
    if len(listed) < len(turns):
        return sequence
    width = max(candidates.shape[1] for candidates, _ in listed)
    sequence = replace(sequence, candidates=np.concatenate([widened(*each, width) for each in listed]))
    logprobs = [turn.candidate_logprobs for turn in turns if turn.candidate_logprobs is not None]
    return sequence.with_columns(sampler_candidate_logprobs=np.concatenate(logprobs)) if logprobs else sequence


def _rollout(chat: Chat, row: PromptRow, turn: Completion) -> Rollout:
    sequence = Sequence.from_completion(row.served, turn.tokens).with_columns(sampler_logprobs=turn.logprobs)
    return Rollout(
        with_sampler_candidates(sequence, [turn]),
        "answer" if turn.finish_reason == "stop" else "length",
        as_completion(chat, row, turn.tokens, row.served),
        turn.tokens,
        turn.version,
    )
