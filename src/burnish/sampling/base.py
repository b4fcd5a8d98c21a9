"""The interface of every sampler, and the checks that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from numpy.typing import ArrayLike

from burnish.errors import InputError
from burnish.model.policy import Policy
from burnish.runtime.serialization import State
from burnish.sampling.params import SamplingParams
from burnish.sequence import Completion, Prompt


@dataclass(eq=False)
class Affinity:
    """Shared by requests that start alike, so that they go where their beginning is cached."""

    place: object = None


class BaseSampler(ABC):
    """Samples completions from a policy. Other packages use a sampler only through the public members declared here."""

    is_remote: ClassVar[bool] = False  # whether it decodes in another process, so that any thread may await `sample`

    def __init__(self, policy: Policy, seed: int) -> None:
        self._source = self._policy = policy
        self._seed, self._num_requests = seed, 0

    @abstractmethod
    def generate(
        self, prompts: Iterable[Prompt | ArrayLike], params: SamplingParams, n: int = 1
    ) -> list[list[Completion]]:
        """Return `n` completions of each prompt, decoded together."""

    @abstractmethod
    async def sample(
        self, prompt: Prompt | ArrayLike, params: SamplingParams, n: int = 1, *, affinity: Affinity | None = None
    ) -> list[Completion]:
        """Return `n` completions of one prompt. Calls that run concurrently are decoded together."""

    @abstractmethod
    def update(self) -> None:
        """Take up the learner's present weights. All ranks call this together, and `generate` does so by itself."""

    @abstractmethod
    def fork(self, seed: int) -> "BaseSampler":
        """Return a sampler of the same weights that has random numbers of its own."""

    @contextmanager
    def episodes(self) -> Iterator[None]:
        """Within this, a prompt that continues an earlier prompt and its completion computes only the rest."""
        yield

    def state_dict(self) -> State:
        return {"seed": self._seed, "num_requests": self._num_requests}

    def load_state_dict(self, state: State) -> None:
        self._seed, self._num_requests = state["seed"], state["num_requests"]

    @property
    def version(self) -> int:
        """The version of the learner's present weights, which each optimizer step raises."""
        return self._source.version

    def submit(self, prompts: list[Prompt], params: SamplingParams, n: int) -> Future[list[list[Completion]]]:
        """Start `generate` after an `update`, without any other rank. A remote sampler returns before it is done."""
        future = Future[list[list[Completion]]]()
        future.set_result(self.generate(prompts, params, n))
        return future

    def check_prompt_length(self, length: int, params: SamplingParams) -> None:
        """Prepare for prompts of up to this length, so that what would fail during the run is refused at its start."""
        return

    def skip(self, count: int) -> None:
        """Pass over the random numbers of this many prompts, which other ranks sample for."""
        self._num_requests += count

    def max_new_tokens(self, length: int, params: SamplingParams) -> int:
        """Return the most tokens that may follow a prompt of this length. Any thread may ask."""
        policy = self._policy
        context = policy.max_positions or getattr(policy.model.config.get_text_config(), "max_position_embeddings", 0)
        limit = params.max_tokens or context - length
        if limit < 1:
            raise InputError("The model states no context length beyond this prompt: set a limit on new tokens.")
        if policy.max_positions:
            limit = min(limit, policy.max_positions - length)
        return limit

    def _next_seed(self, params: SamplingParams, index: int) -> tuple[int, int, int]:
        """Return the seed of the prompt at this index of a call."""
        seed = (self._seed, self._num_requests, 0) if params.seed is None else (params.seed, index, 1)
        self._num_requests += params.seed is None
        return seed

    def _checked(self, prompt: Prompt | ArrayLike, n: int) -> Prompt:
        given = Prompt.of(prompt)
        if given.tokens.ndim != 1 or not len(given.tokens) or n < 1:
            raise InputError(
                "Sampling needs a prompt that is a flat list of at least one token id, and n of at least 1."
            )
        self._policy.check_tokens(given.tokens, "The prompt")
        self._policy.check_length(len(given.tokens) + 1, "The prompt, with one token to sample,")
        return given
