"""Puts rewards, tools, environments and samplers together. Each method that samples has one, and `burnish eval` too."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, Self

import numpy as np

from burnish.chat import Chat
from burnish.data import EncodeSettings, Format, PromptFormat, Prompts, Rows, encode_prompts
from burnish.errors import InputError
from burnish.model.hardware import choose_device, choose_dtype
from burnish.model.policy import Policy
from burnish.rollouts.agent import Agent, EpisodeLimits, check_template
from burnish.rollouts.collector import Collector
from burnish.rollouts.custom import CustomRollouts
from burnish.rollouts.environments import Environments
from burnish.rollouts.reward_models import RewardModel, is_reward_model
from burnish.rollouts.rewards import Rewards
from burnish.rollouts.rollout import RolloutSource
from burnish.rollouts.user_functions import SampleError
from burnish.runtime.serialization import State
from burnish.sampling import Sampler, SamplingParams, VLLMSampler
from burnish.sampling.base import BaseSampler

_HELD_OUT_SEEDS = 2**32  # above every seed that training uses


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    params: SamplingParams
    limits: EpisodeLimits
    seed: int
    in_lockstep: bool = False  # slower with slow tools, but even the last bits of logprobs are repeatable


class Rollouts:
    """All that turns prompts into scored episodes. A method that never samples has an empty one.

    `rollout_func` is called with the prompts and `trainer`, which is used for nothing else.
    """

    def __init__(
        self,
        tools: Any = None,
        environment_factory: Any = None,
        rollout_func: Any = None,
        *,
        trainer: Any = None,
        environment_timeout: float | None = None,
        seed: int | None = None,
    ) -> None:
        acts = bool(tools) or environment_factory is not None
        if rollout_func is not None and not callable(rollout_func):
            raise InputError("rollout_func cannot be called. Give a function of the prompts and the trainer.")
        if rollout_func is not None and acts:
            raise InputError(
                "rollout_func writes whole episodes, so tools and environment_factory would go unused. "
                "Call them from it, or leave it out."
            )
        self.rollout_func, self._trainer = rollout_func, trainer
        self._make_environments = partial(Environments, tools, environment_factory, environment_timeout)
        self.environments = self._make_environments() if acts else None
        self.rewards: Rewards | None = None
        self.trainer_state: Any = None  # what reward functions are shown
        self.servers: VLLMSampler | None = None
        # These two outlast a run, so that a second run repeats neither the samples nor the tasks of the first.
        self._samplers: dict[str, BaseSampler] = {}
        self._tasks = None if seed is None else np.random.default_rng(seed)

    @property
    def has_episodes(self) -> bool:
        """Whether a sample is more than one turn from the sampler."""
        return self.environments is not None or self.rollout_func is not None

    @property
    def environment_rewards(self) -> list[str]:
        """The names of the rewards that environments give."""
        return self.environments.reward_names if self.environments else []

    @property
    def reward_models(self) -> list[RewardModel]:
        return [func for func in self.rewards.funcs if isinstance(func, RewardModel)] if self.rewards else []

    def set_rewards(self, reward_funcs: Any, processing_classes: Any, weights: list[float] | None, **load: Any) -> None:
        """Score episodes with these functions and models, beside environments' rewards. `load` is for the models."""
        if reward_funcs is None and not self.environment_rewards:
            raise InputError("reward_funcs is missing. Give a function that scores completions, or a list of them.")
        funcs, tokenizers = as_list(reward_funcs), as_list(processing_classes)
        if tokenizers and len(tokenizers) != len(funcs):
            raise InputError(
                f"reward_processing_classes has {len(tokenizers)} entries for {len(funcs)} rewards. "
                "Give one for each, with None for a function or for a model's own tokenizer."
            )
        loaded = [_load_reward(func, tokenizer, **load) for func, tokenizer in zip_longest(funcs, tokenizers)]
        self.rewards = Rewards(loaded, weights, self.environment_rewards)

    def empty_row(self) -> dict[str, Any] | None:
        """The row that stands in for a dataset if a single environment sets every task, and otherwise None."""
        tools = self.environments and self.environments.tool_schemas
        sets_tasks = tools and tools.extends_prompts and None in tools.schemas
        return {"prompt": [{"role": "user", "content": ""}]} if sets_tasks else None

    def with_tools(self, format: Format, chat: Chat) -> Any:
        """`format`, with the tools' schemas in every prompt."""
        if self.environments is None:
            return format
        check_template(chat, self.environments)
        return format.with_tools(self.environments.tool_schemas)

    def prompts(self, rows: Rows, chat: Chat, format: PromptFormat, settings: EncodeSettings) -> Prompts:
        """Encode the rows, and refuse them unless they have all that the environments and the rewards need."""
        prompts = encode_prompts(rows, chat, settings, self.with_tools(format, chat))
        self.check_columns(prompts.columns)
        self.check_rewards(prompts)
        return prompts

    def check_columns(self, columns: Collection[str]) -> None:
        for pool in self.environments.pools.values() if self.environments else ():
            pool.check(columns)

    def check_rewards(self, prompts: Prompts) -> None:
        columns = list(prompts.columns)
        if self.environments and self.environments.tool_schemas.extends_prompts:
            columns.append("environments")
        if self.rewards:  # what a rollout_func adds is known only once it has run
            self.rewards.check(columns, complete=self.rollout_func is None)
        for model in self.reward_models:
            _try_reward_model(model, prompts)

    def collector(
        self, chat: Chat, policy: Policy, settings: RolloutSettings, *, weights: str = "policy", held_out: bool = False
    ) -> Collector:
        """What samples from `policy`, whose weights are called `weights`, and scores the episodes.

        For held-out rows it starts from fixed random numbers, and leaves those of training alone.
        """
        if self.rewards:
            self.rewards.trainer_state = self.trainer_state
        source = self._source(chat, settings, held_out)
        if not held_out:
            return Collector(chat, self.sampler(policy, weights, settings.seed), self.rewards, settings.params, source)
        sampler = self._new_sampler(policy, weights, settings.seed + _HELD_OUT_SEEDS)
        return Collector(chat, sampler, self.rewards and self.rewards.for_evaluation(), settings.params, source)

    def sampler(self, policy: Policy, weights: str, seed: int) -> BaseSampler:
        """Training's sampler of these weights. It goes on from its earlier random numbers, also on new servers."""
        kept, servers = self._samplers.get(weights), self.servers if weights == "policy" else None
        if kept and (servers.shares_connection(kept) if servers else not kept.is_remote):
            return kept
        sampler = self._samplers[weights] = self._new_sampler(policy, weights, seed + len(self._samplers))
        if kept:
            sampler.load_state_dict(kept.state_dict())
        return sampler

    @contextmanager
    def using_servers(self, connect: Callable[[], VLLMSampler | None]) -> Iterator[None]:
        """Within this, a run and its evaluations share the vLLM servers that `connect` gives, if it gives any."""
        if self.servers is not None:
            yield
            return
        self.servers = servers = connect()
        try:
            yield
        finally:
            self.servers = None
            if servers:
                servers.close()

    def afresh(self) -> Self:
        """Return a copy with the same rewards and environments, which has sampled nothing and drawn no task yet.

        This one must not have been used, so that each copy gets the same random numbers.
        """
        other = copy.copy(self)
        other._samplers, other._tasks = {}, copy.deepcopy(self._tasks)
        return other

    def state_dict(self) -> State:
        """Where the random numbers of samples and of environments' tasks stand."""
        samplers = {name: sampler.state_dict() for name, sampler in self._samplers.items()}
        return {"samplers": samplers, "episodes": self._tasks and self._tasks.bit_generator.state}

    def load_state_dict(self, state: State) -> None:
        for name, sampler in self._samplers.items():
            if name in state["samplers"]:
                sampler.load_state_dict(state["samplers"][name])
        if state["episodes"] and self._tasks:
            self._tasks.bit_generator.state = state["episodes"]

    def _new_sampler(self, policy: Policy, weights: str, seed: int) -> BaseSampler:
        return self.servers.fork(seed) if self.servers and weights == "policy" else Sampler(policy, seed=seed)

    def _source(self, chat: Chat, settings: RolloutSettings, held_out: bool) -> RolloutSource | None:
        if self.rollout_func is not None:
            return CustomRollouts(chat, lambda prompts: self.rollout_func(prompts, self._trainer))
        if self.environments is None:
            return None
        environments = self._held_out_environments if held_out else self.environments
        tasks = np.random.default_rng([settings.seed, 1]) if held_out else self._tasks
        assert tasks is not None
        return Agent(chat, environments, settings.limits, tasks, self.rewards is not None, settings.in_lockstep)

    @cached_property
    def _held_out_environments(self) -> Environments:
        """An environment may keep state between episodes, so evaluation has instances of its own."""
        return self._make_environments()


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _load_reward(
    func: Any, tokenizer: Any, *, use_cpu: bool, bf16: bool | None, fp16: bool | None = None, **options: Any
) -> Any:
    if not is_reward_model(func):
        if tokenizer is not None:
            raise InputError("reward_processing_classes has a tokenizer for a function. Put None in its place.")
        return func
    device = choose_device("cpu" if use_cpu else None)
    dtype = choose_dtype(device, bf16, fp16)
    return RewardModel(func, tokenizer, device=device, dtype=dtype, **options)


def _try_reward_model(model: RewardModel, prompts: Prompts) -> None:
    """Score a made-up answer to the hardest row, so that a model that cannot read the data fails before training."""
    examples = prompts.examples
    number, _ = examples.first_with_media() or examples.longest()
    row = prompts[examples.holding(number)[0]]
    try:
        model([row.prompt], ["." if isinstance(row.prompt, str) else [{"role": "assistant", "content": "."}]])
    except SampleError as error:
        raise InputError(f"The reward model {model.__name__} cannot score {row.label}. {error}") from error
