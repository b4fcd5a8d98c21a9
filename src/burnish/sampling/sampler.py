"""Tokens in, tokens out, on a policy's live weights."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from burnish.errors import InputError
from burnish.model.policy import Policy
from burnish.notices import log
from burnish.sampling.draft import Decoder, Draft, Group
from burnish.sampling.engine import Engine
from burnish.sampling.params import SamplingParams
from burnish.sampling.stock import StockLoop
from burnish.sequence import Completion


class Sampler:
    """Samples from `learner.policy`. It reads the learner's tensors in place, so it is never out of date."""

    def __init__(self, policy: Policy, *, seed: int = 0) -> None:
        self._policy = policy
        self._seed, self._num_requests = seed, 0
        self._waiting: list[Group] = []
        self._num_callers = 0
        self._decoder: Decoder
        if policy.layout == "tree" and len({site.module for site in policy.sites}) == len(policy.sites):
            self._decoder = Engine(policy)
        else:
            log.info("Sampling uses the model's own cache, with a copy of the prompt for each sample.")
            self._decoder = StockLoop(policy)

    def generate(self, prompts: Iterable[ArrayLike], params: SamplingParams, n: int = 1) -> list[list[Completion]]:
        """`n` completions of each prompt, decoded together."""
        groups = [self._drafts(prompt, params, n, index) for index, prompt in enumerate(prompts)]
        with self._queued(groups):
            while not all(draft.done for group in groups for draft in group):
                self._decoder.advance(self._waiting)
        return [[draft.completion() for draft in group] for group in groups]

    async def sample(self, prompt: ArrayLike, params: SamplingParams, n: int = 1) -> list[Completion]:
        """`n` completions of one prompt. Calls that run concurrently on one event loop are decoded together."""
        group = self._drafts(prompt, params, n, 0)
        with self._queued([group]):
            while True:
                await asyncio.sleep(0)  # let other callers join before the next stretch of work
                if all(draft.done for draft in group):
                    return [draft.completion() for draft in group]
                self._decoder.advance(self._waiting)

    def _drafts(self, prompt: ArrayLike, params: SamplingParams, n: int, index: int) -> Group:
        policy, tokens = self._policy, np.asarray(prompt, dtype=np.int64)
        if tokens.ndim != 1 or not len(tokens) or n < 1:
            raise InputError(
                "Sampling needs a prompt that is a flat list of at least one token id, and n of at least 1."
            )
        policy.check_tokens(tokens, "The prompt")
        policy.check_length(len(tokens) + 1, "The prompt, with one token to sample,")
        context = policy.max_positions or getattr(policy.model.config.get_text_config(), "max_position_embeddings", 0)
        limit = params.max_tokens or context - len(tokens)
        if limit < 1:
            raise InputError("The model states no context length beyond this prompt: set a limit on new tokens.")
        if policy.max_positions:
            limit = min(limit, policy.max_positions - len(tokens))
        seed = (self._seed, self._num_requests, 0) if params.seed is None else (params.seed, index, 1)
        self._num_requests += 1
        return [Draft(tokens, params, limit, np.random.default_rng([*seed, sample])) for sample in range(n)]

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
