"""A sampler that decodes on vLLM servers, and keeps them at a learner's weights."""

import asyncio
import copy
import os
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from burnish.errors import InputError
from burnish.model.policy import Policy
from burnish.objectives.loss import Scores
from burnish.runtime.threads import waited
from burnish.runtime.urls import addresses
from burnish.sampling.base import Affinity, BaseSampler
from burnish.sampling.params import SamplingParams
from burnish.sampling.vllm.checking import probe
from burnish.sampling.vllm.client import GenerateRequest, check_temperature
from burnish.sampling.vllm.connection import Connection, choose_sender
from burnish.sampling.vllm.pool import ServerPool
from burnish.sequence import Completion, Prompt, Sequence

T = TypeVar("T")
NO_MEDIA = "vLLM servers are sent token ids alone. Use the built-in sampler: leave out use_vllm."
_MOST_AT_ONCE = 32  # completions in one request, which may not exceed a server's --max-num-seqs


class Source(Protocol):
    """What the sampler needs of a `Learner`, which this package may not import."""

    @property
    def policy(self) -> Policy: ...

    def forward(self, sequences: list[Sequence]) -> list[Scores]: ...


class VLLMSampler(BaseSampler):
    """Samples on running `vllm serve` processes. They read the learner's weights from a folder in `weights_dir`.

    All ranks call `update` together, and each then samples by itself. Use it in a `with`, or `close` it.
    With `top_logprobs`, a completion's candidates are so many of the likeliest tokens, the one drawn among them.
    """

    is_remote = True

    def __init__(
        self,
        learner: Source,
        servers: str | Iterable[str],
        *,
        weights_dir: str | os.PathLike[str],
        weight_transfer: str = "folder",
        timeout: float = 240.0,
        seed: int = 0,
        top_logprobs: int = 0,
    ) -> None:
        super().__init__(policy := learner.policy, seed)
        if not 0 < timeout < float("inf"):
            raise InputError(f"timeout={timeout} is out of range: make it a number of seconds above 0.")
        self._top_logprobs = min(top_logprobs, policy.vocab_size)
        make_sender = partial(choose_sender, policy, folder=Path(weights_dir).absolute(), transfer=weight_transfer)
        self._connection = Connection(
            policy, addresses(servers), timeout, make_sender, lambda: probe(policy, learner.forward)
        )

    def __enter__(self) -> Self:
        try:
            self.update()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self, prompts: Iterable[Prompt | ArrayLike], params: SamplingParams, n: int = 1
    ) -> list[list[Completion]]:
        self.update()
        return waited(self.submit(list(map(Prompt.of, prompts)), params, n))

    async def sample(
        self, prompt: Prompt | ArrayLike, params: SamplingParams, n: int = 1, *, affinity: Affinity | None = None
    ) -> list[Completion]:
        """Sample from the weights of the last `update`, or of a later one. Any thread's loop may await this."""
        requests = self._requests(prompt, params, n, 0)
        return await asyncio.wrap_future(self._connection.submit(partial(_group, requests, affinity or Affinity())))

    def update(self) -> None:
        self._connection.update()

    def close(self) -> None:
        """Cancel what is under way, unload the adapters and remove the files. A later `update` connects again."""
        self._connection.close()

    def fork(self, seed: int) -> Self:
        """Return a sampler with random numbers of its own, on the same connections."""
        fork = copy.copy(self)
        fork.load_state_dict({"seed": seed, "num_requests": 0})
        return fork

    def shares_connection(self, other: BaseSampler) -> bool:
        return isinstance(other, VLLMSampler) and other._connection is self._connection

    def check_prompt_length(self, length: int, params: SamplingParams) -> None:
        check_temperature(params.temperature)
        self._connection.context = length + self.max_new_tokens(length, params)

    def submit(self, prompts: list[Prompt], params: SamplingParams, n: int) -> Future[list[list[Completion]]]:
        groups = [self._requests(prompt, params, n, index) for index, prompt in enumerate(prompts)]
        return self._connection.submit(partial(_groups, groups))

    def _requests(
        self, prompt: Prompt | ArrayLike, params: SamplingParams, n: int, index: int
    ) -> list[GenerateRequest]:
        given = self._checked(prompt, n)
        if given.media:
            raise InputError(f"The prompt holds an image or a video, and {NO_MEDIA}")
        check_temperature(params.temperature)
        limit, most = self.max_new_tokens(len(given.tokens), params), _MOST_AT_ONCE if params.temperature else 1
        root, *key = self._next_seed(params, index)  # apart, or a long seed could pass for a short one and a count
        seed = int(np.random.default_rng(np.random.SeedSequence(root, spawn_key=key)).integers(2**62))
        vocab_size, listed = self._policy.vocab_size, self._top_logprobs
        make = partial(GenerateRequest, given.tokens, params, limit, vocab_size=vocab_size, top_logprobs=listed)
        return [make(min(most, n - start), seed + start) for start in range(0, n, most)]


async def _groups(groups: list[list[GenerateRequest]], pool: ServerPool) -> list[list[Completion]]:
    return await _all(_group(requests, Affinity(), pool) for requests in groups)


async def _group(requests: list[GenerateRequest], affinity: Affinity, pool: ServerPool) -> list[Completion]:
    parts = await _all(pool.sample(request, affinity) for request in requests)
    return [completion for part in parts for completion in part]


async def _all(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Await all calls. The first to fail cancels the rest."""
    tasks = list(map(asyncio.create_task, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
