"""What lets a trainer that samples take `tools`, `environment_factory` and `rollout_func`, and use servers."""

from collections.abc import Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from burnish.algorithms.old_logprobs import StaleCorrection
from burnish.configs.episodes import EpisodeOptions
from burnish.data import Format
from burnish.errors import InputError
from burnish.model.load import has_adapter
from burnish.rollouts.agent import Agent, EpisodeLimits, check_template
from burnish.rollouts.collector import Collector
from burnish.rollouts.custom import CustomRollouts
from burnish.rollouts.environments import Environments
from burnish.rollouts.rollout import RolloutWriter
from burnish.sampling.vllm.sampler import NO_MEDIA, VLLMSampler
from burnish.trainers.base import BaseTrainer, Config


class EpisodeTrainer(BaseTrainer[Config]):
    _environments: Environments | None = None
    _rollout_func: Any = None

    def _use_episodes(self, tools: Any, environment_factory: Any, rollout_func: Any) -> None:
        """Call this right after `_configure`."""
        args = self.args
        assert isinstance(args, EpisodeOptions)
        acts = bool(tools) or environment_factory is not None
        if rollout_func is not None and not callable(rollout_func):
            raise InputError("rollout_func cannot be called. Give a function of the prompts and the trainer.")
        if rollout_func is not None and acts:
            raise InputError(
                "rollout_func writes whole episodes, so tools and environment_factory would go unused. "
                "Call them from it, or leave it out."
            )
        self._rollout_func = rollout_func
        if acts:
            make = partial(Environments, tools, environment_factory, args.environment_timeout)
            # An environment may keep state between episodes, so evaluation has instances of its own.
            self._environments, self._held_out_environments = make(), cache(make)
        # Kept, so that a second run does not repeat the first one's tasks.
        self._episode_random = np.random.default_rng(self.args.seed)

    @property
    def _has_episodes(self) -> bool:
        """Whether a sample is more than one turn from the built-in sampler."""
        return self._environments is not None or self._rollout_func is not None

    @property
    def _max_staleness(self) -> int:
        assert isinstance(self.args, EpisodeOptions)
        return 0 if self._split.held_out else self.args.max_staleness

    def _stale_correction(self, collect: Collector) -> StaleCorrection | None:
        """For what `collect` samples from the weights that are trained."""
        return StaleCorrection(self.learner, collect.params.temperature) if self._max_staleness else None

    def _prepare(self) -> None:
        super()._prepare()
        assert isinstance(self.args, EpisodeOptions)
        if self.args.uses_vllm_servers and (found := self._examples.first_with_media()):
            raise InputError(f"There is an image or a video in {self._rows.label(found[0])}, and {NO_MEDIA}")

    def _make_servers(self) -> VLLMSampler | None:
        args = self.args
        assert isinstance(args, EpisodeOptions)
        if not args.uses_vllm_servers:
            return None
        if self._rollout_func is not None and has_adapter(self.model) and args.vllm_weight_transfer == "folder":
            raise InputError(
                "rollout_func cannot know the adapter's name on the vLLM servers, which changes at every step, so it "
                'would sample from the base model. Set vllm_weight_transfer="merged".'
            )
        return VLLMSampler(
            self.learner,
            args.vllm_addresses,
            weights_dir=args.vllm_weights_dir or Path(self.args.output_dir),
            weight_transfer=args.vllm_weight_transfer,
            timeout=args.vllm_server_timeout,
        )

    def _default_rows(self) -> Any:
        """A single environment can set every task, after prompts that are empty."""
        offer = self._environments and self._environments.tool_schemas
        if not (offer and offer.extends_prompts and None in offer.schemas):
            return super()._default_rows()
        if self.args.max_steps < 0:
            raise InputError("Without train_dataset there are no epochs to count. Set max_steps.")
        return [{"prompt": [{"role": "user", "content": ""}]}] * self.args.rows_for_steps(1)

    def _format(self) -> Format:
        """With the tools in every prompt."""
        if self._environments is None:
            return super()._format()
        check_template(self.chat, self._environments)
        return super()._format().offering(self._environments.tool_schemas)

    def _check_columns(self, columns: Collection[str]) -> None:
        for kind in self._environments.kinds.values() if self._environments else ():
            kind.check(columns)

    def _writer(self, *, scored: bool = False) -> RolloutWriter | None:
        args = self.args
        assert isinstance(args, EpisodeOptions)
        if self._rollout_func is not None:
            return CustomRollouts(self.chat, lambda prompts: self._rollout_func(prompts, self))
        if self._environments is None:
            return None
        limits = EpisodeLimits(
            tool_rounds=args.max_tool_calling_iterations,
            turns=args.max_turns,
            tool_seconds=args.tool_timeout,
            environment_seconds=args.environment_timeout,
            result_length=args.max_tool_result_length,
        )
        in_lockstep = bool(self.args.full_determinism)
        if self._split.held_out:
            random = np.random.default_rng([self.args.seed, 1])
            return Agent(self.chat, self._held_out_environments(), limits, random, scored, in_lockstep)
        return Agent(self.chat, self._environments, limits, self._episode_random, scored, in_lockstep)
