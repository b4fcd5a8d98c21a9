"""The built-in sampler, which decodes in this process with a policy's live weights."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from burnish.errors import InputError
from burnish.model.policy import Policy
from burnish.runtime.logs import log
from burnish.runtime.progress import phase
from burnish.sampling.base import Affinity, BaseSampler
from burnish.sampling.engine import Engine
from burnish.sampling.generate import GenerateDecoder
from burnish.sampling.params import SamplingParams
from burnish.sampling.request import Decoder, Request, RequestQueue, SamplerStats, share_done
from burnish.sequence import Completion, Prompt

# Turns of the event loop between two stretches of decoding: enough for a caller to come back with its next prompt.
_LOOP_YIELDS = 8


class Sampler(BaseSampler):
    """Samples from `learner.policy`. It reads the learner's tensors in place, so it is never out of date.

    Of weights that are sharded it reads a whole copy, which all ranks bring up to date together: in `update`.
    """

    def __init__(self, policy: Policy, *, seed: int = 0) -> None:
        super().__init__(policy, seed)
        self._policy = policy = policy.whole()
        self.stats = SamplerStats()
        self._waiting, self._waiting_scaled = RequestQueue(), RequestQueue()
        self._num_users = self._num_episode_scopes = 0
        self._awaited: dict[asyncio.Future[None], list[Request]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._decoder: Decoder
        if policy.capabilities.supports_paged_cache:
            self._decoder = Engine(policy, self._waiting, self.stats)
        else:
            self._use_generate()

    def generate(
        self, prompts: Iterable[Prompt | ArrayLike], params: SamplingParams, n: int = 1
    ) -> list[list[Completion]]:
        self.update()
        caller = object()
        groups = [self._requests(prompt, params, n, index, caller) for index, prompt in enumerate(prompts)]
        self._finish([request for group in groups for request in group], caller)
        groups = [[request.continued() for request in group] for group in groups]
        self._finish([request for group in groups for request in group if not request.done], caller)
        return [[request.completion() for request in group] for group in groups]

    async def sample(
        self, prompt: Prompt | ArrayLike, params: SamplingParams, n: int = 1, *, affinity: Affinity | None = None
    ) -> list[Completion]:
        """Return `n` completions of one prompt. Calls that run concurrently on one event loop are decoded together."""
        caller = object()
        group = self._requests(prompt, params, n, 0, caller)
        await self._finished(group, caller)
        group = [request.continued() for request in group]
        if unfinished := [request for request in group if not request.done]:
            await self._finished(unfinished, caller)
        return [request.completion() for request in group]

    def update(self) -> None:
        self._source.whole()

    def fork(self, seed: int) -> "Sampler":
        return Sampler(self._source, seed=seed)

    @contextmanager
    def episodes(self) -> Iterator[None]:
        self._num_episode_scopes += 1
        try:
            with self._in_use():
                yield
        finally:
            self._num_episode_scopes -= 1

    def _finish(self, requests: list[Request], caller: object) -> None:
        with phase("sampling", partial(share_done, requests)), self._queued(requests, caller):
            for request in requests:
                while not request.done:
                    self._advance()
                if request.error is not None:
                    raise request.error

    async def _finished(self, requests: list[Request], caller: object) -> None:
        finished = asyncio.get_running_loop().create_future()
        with self._queued(requests, caller):
            self._awaited[finished] = requests
            if self._driver is None or self._driver.done() or self._driver.get_loop() is not finished.get_loop():
                self._driver = asyncio.create_task(self._drive())
            await finished

    def _advance(self) -> None:
        decoder = self._scaled_decoder if self._waiting_scaled else self._current_decoder()
        decoder.advance(keep=self._num_episode_scopes > 0)

    @cached_property
    def _scaled_decoder(self) -> Decoder:
        """The decoder for texts whose length has changed their rotary embeddings, so that no cached page holds."""
        log.info(f"Past {self._policy.rope.threshold} tokens, sampling uses the model's own cache, which is slower.")
        return GenerateDecoder(self._policy, self._waiting_scaled, self.stats)

    def _unscaled_tokens(self, length: int) -> float:
        """How many tokens can be sampled after this many positions, before the rotary embeddings change."""
        return max(self._policy.rope.threshold + 1 - length, 0)

    async def _drive(self) -> None:
        """Decode for all callers, and let each go on as soon as its own requests are done."""
        while True:
            for _ in range(_LOOP_YIELDS):
                await asyncio.sleep(0)
            self._awaited = {future: group for future, group in self._awaited.items() if not future.done()}
            if not self._awaited:
                return
            try:
                self._advance()
            except Exception as error:
                for future in self._awaited:
                    future.set_exception(error)
                continue
            for future, group in self._awaited.items():
                if all(request.done for request in group):
                    future.set_result(None)

    def _requests(
        self, prompt: Prompt | ArrayLike, params: SamplingParams, n: int, index: int, caller: object
    ) -> list[Request]:
        policy, given = self._policy, self._checked(prompt, n)
        if given.media and given.media[-1].stop >= len(given.tokens):
            raise InputError("The prompt ends inside an image. End it with the template's generation prompt.")
        policy.check_media(given, "The prompt", "tree" if isinstance(self._decoder, Engine) else None)
        limit, offset = self.max_new_tokens(len(given.tokens), params), policy.vision.offset(given)
        seed = self._next_seed(params, index)
        first = int(min(self._unscaled_tokens(len(given.tokens) + offset) or limit, limit))
        streams = [np.random.default_rng([*seed, i]) for i in range(n)]
        group = [Request(given, params, first, rng, caller, offset, extra_tokens=limit - first) for rng in streams]
        self._current_decoder().check(group[0])
        return group

    def _current_decoder(self) -> Decoder:
        """Return the decoder, after leaving the engine if the first image has shown that it cannot run this model."""
        if self._policy.vision.needs_rows and isinstance(self._decoder, Engine):
            self._decoder.release()
            self._use_generate()
        return self._decoder

    def _use_generate(self) -> None:
        log.info("Sampling uses the model's own cache, with a copy of the prompt for each sample.")
        self._decoder = GenerateDecoder(self._policy, self._waiting, self.stats)

    @contextmanager
    def _queued(self, requests: list[Request], caller: object) -> Iterator[None]:
        for request in requests:
            unscaled = self._unscaled_tokens(len(request.prompt.tokens) + len(request.tokens) + request.offset)
            (self._waiting if unscaled else self._waiting_scaled).extend([request])
        with self._in_use():
            try:
                yield
            finally:  # also after a cancellation or an error, which must not leave work behind
                self._waiting.cancel(caller)
                self._waiting_scaled.cancel(caller)
                for request in requests:
                    request.done = True

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Count the sampler's users, so that the last to leave hands the decoder's memory back."""
        self._num_users += 1
        try:
            yield
        finally:
            self._num_users -= 1
            if not self._num_users:
                self._decoder.release()
