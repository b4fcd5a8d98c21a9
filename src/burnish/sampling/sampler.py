"""Tokens in, tokens out, on a policy's live weights."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from burnish.errors import InputError
from burnish.model.policy import Policy
from burnish.notices import log
from burnish.sampling.base import Affinity, BaseSampler
from burnish.sampling.draft import Decoder, Draft, Group
from burnish.sampling.engine import Engine
from burnish.sampling.params import SamplingParams
from burnish.sampling.stock import StockLoop
from burnish.sequence import Completion, Prompt

_TURNS = 8  # of the event loop between two stretches of decoding: enough for a caller to come back with its next prompt


class Sampler(BaseSampler):
    """Samples from `learner.policy`. It reads the learner's tensors in place, so it is never out of date.

    Of weights that are sharded it reads a whole copy, which all ranks bring up to date together: in `update`.
    """

    def __init__(self, policy: Policy, *, seed: int = 0) -> None:
        super().__init__(policy, seed)
        self._policy = policy = policy.whole()
        self._waiting: list[Group] = []
        self._num_callers = self._num_keepers = 0
        self._awaited: dict[asyncio.Future[None], Group] = {}
        self._driver: asyncio.Task[None] | None = None
        self._decoder: Decoder
        if policy.layout == "tree" and len({site.module for site in policy.sites}) == len(policy.sites):
            self._decoder = Engine(policy)
        else:
            self._use_stock_loop()

    def generate(
        self, prompts: Iterable[Prompt | ArrayLike], params: SamplingParams, n: int = 1
    ) -> list[list[Completion]]:
        self.update()
        groups = [self._drafts(prompt, params, n, index) for index, prompt in enumerate(prompts)]
        with self._queued(groups):
            while not all(draft.done for group in groups for draft in group):
                self._decoder.advance(self._waiting)
        return [[draft.completion() for draft in group] for group in groups]

    async def sample(
        self, prompt: Prompt | ArrayLike, params: SamplingParams, n: int = 1, *, affinity: Affinity | None = None
    ) -> list[Completion]:
        """`n` completions of one prompt. Calls that run concurrently on one event loop are decoded together."""
        group, finished = self._drafts(prompt, params, n, 0), asyncio.get_running_loop().create_future()
        with self._queued([group]):
            self._awaited[finished] = group
            if self._driver is None or self._driver.done() or self._driver.get_loop() is not finished.get_loop():
                self._driver = asyncio.create_task(self._drive())
            await finished
        return [draft.completion() for draft in group]

    def update(self) -> None:
        self._source.whole()

    @contextmanager
    def episodes(self) -> Iterator[None]:
        self._num_keepers += 1
        try:
            yield
        finally:
            self._num_keepers -= 1
            if not self._num_keepers:
                self._decoder.forget()

    async def _drive(self) -> None:
        """Decode for all callers, and let each go on as soon as its own drafts are done."""
        while True:
            for _ in range(_TURNS):
                await asyncio.sleep(0)
            self._awaited = {future: group for future, group in self._awaited.items() if not future.done()}
            if not self._awaited:
                return
            try:
                self._decoder.advance(self._waiting)
            except Exception as error:
                for future in self._awaited:
                    future.set_exception(error)
                continue
            for future, group in self._awaited.items():
                if all(draft.done for draft in group):
                    future.set_result(None)

    def _drafts(self, prompt: Prompt | ArrayLike, params: SamplingParams, n: int, index: int) -> Group:
        policy, given = self._policy, self._checked(prompt, n)
        tokens = given.tokens
        if given.media and given.media[-1].stop >= len(tokens):
            raise InputError("The prompt ends inside an image. End it with the template's generation prompt.")
        policy.check_media(given, "The prompt")
        if not self._decoder.fits:
            for draft in self._decoder.evict():
                draft.restart(policy.version)
                self._waiting.append([draft])
            self._use_stock_loop()
        limit, seed = self._limit(len(tokens), params), self._next_seed(params, index)
        make = partial(Draft, given, params, limit, version=policy.version, offset=policy.sight.offset(given))
        group = [make(np.random.default_rng([*seed, sample]), keep=self._num_keepers > 0) for sample in range(n)]
        if n == 1:
            self._decoder.resume(group[0])
        return group

    def _use_stock_loop(self) -> None:
        log.info("Sampling uses the model's own cache, with a copy of the prompt for each sample.")
        self._decoder = StockLoop(self._policy)

    @contextmanager
    def _queued(self, groups: list[Group]) -> Iterator[None]:
        most = self._decoder.max_rows
        self._waiting += [group[start : start + most] for group in groups for start in range(0, len(group), most)]
        self._num_callers += 1
        try:
            yield
        finally:  # also after a cancellation or an error, which must not leave work behind
            for group in groups:
                for draft in group:
                    draft.abandon()
            self._waiting = [group for group in self._waiting if not group[0].done]
            self._num_callers -= 1
            if not self._num_callers:
                self._decoder.release()
