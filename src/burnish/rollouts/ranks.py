"""Divides a batch's prompts among the ranks, and packs the episodes that they send back to each other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from burnish.chat.messages import read_visual
from burnish.data import PromptRow
from burnish.sequence import Episode, Media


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
