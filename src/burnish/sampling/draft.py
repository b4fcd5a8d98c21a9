"""A completion in the making, and what a way of decoding must offer."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from burnish.model.media import identity
from burnish.sampling.params import SamplingParams
from burnish.sampling.shelf import Kept
from burnish.sequence import Completion, FinishReason, Prompt


@dataclass(eq=False)
class Draft:
    """Each draft has its own random stream, so that its tokens do not depend on what it is batched with."""

    prompt: Prompt
    params: SamplingParams
    limit: int  # tokens
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    version: int = 0
    offset: int = 0  # a position less its index, from the prompt's last media on
    keep: bool = False  # whether a later prompt is likely to continue this one
    resumed: Kept | None = None

    @property
    def shared(self) -> int:
        """How many tokens are cached once for the group. The last one of a prompt is fed like any sampled token."""
        return len(self.prompt.tokens) - 1 if self.resumed is None else self.resumed.stem.length

    @cached_property
    def stem(self) -> bytes:
        """Equal for drafts that can share those tokens' cache."""
        return identity(self.prompt)[: self.shared].tobytes()

    @property
    def own(self) -> int:
        """How many of the prompt's tokens are cached for this draft alone."""
        return len(self.prompt.tokens) - 1 - self.shared

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    def add(self, token: int, logprob: float, version: int) -> None:
        """Take the next token. Those decoded past the end, while the rest of a batch went on, are ignored."""
        if self.done:
            return
        if not self.tokens:
            self.version = version
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.params._ends(self.tokens):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.limit:
            self.finish_reason = "length"

    def abandon(self) -> None:
        if not self.done:
            self.finish_reason, self.keep = "length", False

    def restart(self, version: int) -> None:
        """Begin again from the prompt alone, under these weights."""
        self.tokens, self.logprobs, self.resumed, self.version = [], [], None, version
        vars(self).pop("stem", None)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        tokens, logprobs = np.array(self.tokens, dtype=np.int64), np.array(self.logprobs, dtype=np.float32)
        return Completion(tokens, logprobs, self.finish_reason, self.version)


Group = list[Draft]
"""Drafts with one prompt and one limit."""


class Decoder(Protocol):
    max_rows: int  # the most drafts that it decodes at once

    @property
    def fits(self) -> bool:
        """Whether it can still serve its policy, whose first image may show that it needs another layout."""

    def resume(self, draft: Draft) -> None:
        """Let a draft go on from a kept sample, if it can."""

    def advance(self, waiting: list[Group]) -> None:
        """Take on as many groups as fit from the front of `waiting`, and make some progress."""

    def evict(self) -> list[Draft]:
        """Give up the drafts that are under way."""

    def release(self) -> None:
        """Nothing is left to decode: give back memory."""

    def forget(self) -> None:
        """No kept sample will be continued."""
