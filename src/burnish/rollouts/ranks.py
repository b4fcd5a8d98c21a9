"""Shares a batch's prompts out among the ranks, and packs the episodes for their way back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from burnish.chat.messages import read_visual
from burnish.data import PromptRow
from burnish.sequence import Episode, Media


@dataclass(frozen=True)
class RankShare:
    """A run of a batch's rows, which may be empty. Random numbers are drawn for the whole batch, as by one process."""

    batch: list[PromptRow]
    start: int
    stop: int

    @property
    def rows(self) -> list[PromptRow]:
        return self.batch[self.start : self.stop]


def partition(batch: list[PromptRow], written: int, count: int) -> list[RankShare]:
    """`count` shares of about as many tokens each, if `written` tokens follow every prompt."""
    sizes = np.array([len(row.tokens) + written for row in batch])
    middles = np.cumsum(sizes) - sizes / 2
    cuts = np.searchsorted(middles, np.linspace(0, sizes.sum(), count + 1), side="right").tolist()
    return [RankShare(batch, cuts[index], cuts[index + 1]) for index in range(count)]


@dataclass(frozen=True)
class SerializedEpisodes:
    """`rows` has an entry for each episode, and is the same when it is packed and when it is opened."""

    episodes: list[Episode]
    pixels: dict[str, Mapping[str, Any]]  # by the key of their media

    @classmethod
    def of(cls, episodes: list[Episode], rows: list[PromptRow]) -> Self:
        known = _pixels(rows)
        pixels = {m.key: m.inputs for episode in episodes for m in episode.sequence.media if m.key not in known}

        def emptied(episode: Episode, row: PromptRow) -> Episode:
            numbers = {id(part): number for number, part in enumerate(_visuals(row))}
            return _changed(episode, lambda _: {}, lambda part: numbers.get(id(part), part))

        return cls(list(map(emptied, episodes, rows)), pixels)

    def open(self, rows: list[PromptRow]) -> list[Episode]:
        pixels = self.pixels | _pixels(rows)

        def filled(episode: Episode, row: PromptRow) -> Episode:
            visuals = _visuals(row)
            return _changed(episode, lambda m: pixels[m.key], lambda p: visuals[p] if isinstance(p, int) else p)

        return list(map(filled, self.episodes, rows))


def _pixels(rows: list[PromptRow]) -> dict[str, Mapping[str, Any]]:
    return {media.key: media.inputs for row in rows for media in row.media}


def _visuals(row: PromptRow) -> list[Any]:
    contents = [] if isinstance(row.prompt, str) else [message.get("content") for message in row.prompt]
    return [part for content in contents if isinstance(content, list) for part in content if read_visual(part)]


def _changed(episode: Episode, inputs: Callable[[Media], Mapping[str, Any]], part: Callable[[Any], Any]) -> Episode:
    """With other `inputs` for its media, and another `part` for each in the messages of its prompt."""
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
