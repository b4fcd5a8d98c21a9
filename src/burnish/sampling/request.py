"""A request for one completion, the queue in which it waits, and the interface of the decoders that serve it."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from burnish.errors import InputError
from burnish.runtime.logs import warn_once
from burnish.sampling.params import SamplingParams
from burnish.sequence import Completion, FinishReason, Prompt

TURN = 8  # requests that a caller may start before the next caller has its turn: about a group, which shares a prompt
_LOOKED_AT = 256


@dataclass(eq=False)
class Request:
    """One completion in the making. Its random stream is its own, so neither its batch nor an interruption matters."""

    prompt: Prompt
    params: SamplingParams
    limit: int  # tokens
    rng: np.random.Generator
    caller: object = field(default_factory=object)  # the same for all requests of one call
    offset: int = 0  # a position less its index, from the prompt's last media on
    extra_tokens: int = 0  # tokens that may follow `limit`, but only once the text has been computed afresh
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    done: bool = False
    error: InputError | None = None
    _finish_reason: FinishReason = "length"
    _versions: list[tuple[int, int]] = field(default_factory=list)  # (index of a token, version), at each change
    _uniforms: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))

    @property
    def text(self) -> Prompt:
        """The prompt, and all that has been sampled so far."""
        return self.prompt.then(self.tokens) if self.tokens else self.prompt

    def uniforms(self, start: int, count: int) -> NDArray[np.float64]:
        """Return the numbers in [0, 1) that draw the completion's tokens from index `start` on."""
        if (missing := start + count - len(self._uniforms)) > 0:
            self._uniforms = np.append(self._uniforms, self.rng.random(missing + len(self._uniforms)))
        return self._uniforms[start : start + count]

    def add(self, token: int, logprob: float, version: int) -> None:
        """Take the next token. Those decoded past the end, while the rest of a batch went on, are ignored."""
        if self.done:
            return
        if math.isnan(logprob):
            self.fail(
                "The model's logits are not finite, so nothing can be sampled. If it computes in fp16, set "
                "fp16=False. Otherwise use an earlier checkpoint."
            )
            return
        if not self._versions or self._versions[-1][1] != version:
            self._versions.append((len(self.tokens), version))
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.params.stops_at_last(self.tokens):
            self._finish_reason = "stop"
        self.done = self._finish_reason == "stop" or len(self.tokens) == self.limit

    def continued(self) -> "Request":
        """Return a request for the `extra_tokens` of this finished one, or itself if it has ended for good."""
        if not self.extra_tokens or self.error is not None or self._finish_reason == "stop":
            return self
        copies: dict[str, Any] = {name: list(getattr(self, name)) for name in ("tokens", "logprobs", "_versions")}
        return replace(self, limit=self.limit + self.extra_tokens, extra_tokens=0, done=False, **copies)

    def fail(self, message: str) -> None:
        self.error, self.done = InputError(message), True

    def completion(self) -> Completion:
        if self.error is not None:
            raise self.error
        (_, version), *updates = self._versions
        tokens, logprobs = np.array(self.tokens, dtype=np.int64), np.array(self.logprobs, dtype=np.float32)
        return Completion(tokens, logprobs, self._finish_reason, version, tuple(updates))


def share_done(requests: list[Request]) -> float:
    """Estimate how far these are, from some of them. One that goes on counts by the share of its limit that it has."""
    some = requests[:: len(requests) // _LOOKED_AT + 1]
    return sum(1 if request.done else len(request.tokens) / request.limit for request in some) / max(len(some), 1)


def out_of_memory(request: Request, length: int, sizes: str) -> str:
    """Say why a request is refused that does not fit even when it is alone."""
    prompt = len(request.prompt.tokens)
    return (
        f"A prompt of {prompt:,} tokens with a completion of {length - prompt:,} does not fit in memory. {sizes}. "
        "Shorten the prompt, lower the limit on new tokens, or free memory by training an adapter with peft_config."
    )


def warn_short_of_memory() -> None:
    warn_once("Memory limits how many completions are sampled at once. Results do not change.")


class RequestQueue:
    """The requests that wait. Each caller's keep their order, and the callers take turns."""

    def __init__(self) -> None:
        self._by_caller: dict[object, deque[Request]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_caller)

    def extend(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._by_caller.setdefault(request.caller, deque()).append(request)

    def put_back(self, request: Request) -> None:
        """Put an interrupted request first, both among its caller's and among the callers."""
        if request.caller not in self._by_caller:
            self._by_caller = {request.caller: deque[Request]()} | self._by_caller
        self._by_caller[request.caller].appendleft(request)

    def next_turn(self, running: Counter[object]) -> list[Request]:
        """Return the first few requests of the caller that has the fewest running. They wait until they are taken."""
        # Few callers have any running, so the search for one without ends early however many wait.
        idle = next((caller for caller in self._by_caller if not running[caller]), None)
        caller = idle or min(self._by_caller, key=running.__getitem__)
        return list(islice(self._by_caller[caller], TURN))

    def take(self, request: Request) -> None:
        """Remove the first request of a caller, which then goes behind the other callers."""
        rest = self._by_caller.pop(request.caller)
        rest.remove(request)
        if rest:
            self._by_caller[request.caller] = rest

    def cancel(self, caller: object) -> None:
        self._by_caller.pop(caller, None)


@dataclass
class SamplerStats:
    """Running totals of a sampler's work."""

    prefill_tokens: int = 0  # of prompts, and of preempted requests again, less those that were found in the cache
    decode_steps: int = 0  # forward passes that gave each running request one token
    preemptions: int = 0  # how often a request was set aside, to be finished later
    graph_captures: int = 0


class Decoder(Protocol):
    """Takes requests from a queue, and adds tokens to them."""

    def check(self, request: Request) -> None:
        """Refuse a request that is already known not to fit in memory."""

    def advance(self, *, keep: bool) -> None:
        """Make some progress. `keep` says that later prompts are likely to continue the finished requests."""

    def release(self) -> None:
        """Give back all memory. Unfinished requests return to the queue."""
