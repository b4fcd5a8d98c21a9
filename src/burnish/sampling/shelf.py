"""Keeps finished samples' keys and values, so that an episode's next turn computes only what was appended."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from burnish.sequence import IntArray

Stored = list[Tensor]  # each layer's keys and then its values, [heads, tokens, size]


@dataclass(frozen=True, eq=False)
class Stem:
    """A first prompt, which all episodes of a group have in common."""

    length: int
    stored: Stored


@dataclass(frozen=True, eq=False)
class Kept:
    tokens: IntArray  # all that the cache holds, as `identity` spells them
    version: int
    stem: Stem
    own: Stored


class Shelf:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._kept: list[Kept] = []
        self.stems = WeakValueDictionary[tuple[int, bytes], Stem]()

    def put(self, kept: Kept) -> None:
        """The oldest make room: most of them belong to episodes that have ended."""
        self._kept.append(kept)
        while self._kept and self._num_tokens() > self._max_tokens:
            del self._kept[0]

    def take(self, tokens: IntArray, version: int) -> Kept | None:
        """The longest that `tokens` continue. Two episodes that have been alike so far have one each."""
        fitting = [k for k in self._kept if k.version == version and np.array_equal(k.tokens, tokens[: len(k.tokens)])]
        if not fitting:
            return None
        self._kept.remove(longest := max(fitting, key=lambda kept: len(kept.tokens)))
        return longest

    def clear(self) -> None:
        self._kept.clear()

    def _num_tokens(self) -> int:
        own = sum(len(kept.tokens) - kept.stem.length for kept in self._kept)
        return own + sum(stem.length for stem in {kept.stem for kept in self._kept})
