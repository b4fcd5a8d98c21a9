"""The options of asynchronous GRPO: sampling ahead on vLLM servers, and a loss whose ratio starts from the sampler."""

import math
from dataclasses import dataclass
from typing import Annotated

from burnish.configs.online import OnlineConfig
from burnish.configs.options import inherited, option
from burnish.configs.rules import Needs, NoEffect, Refused, needs_option, one_of
from burnish.configs.types import NonNegativeFloat, PositiveFloat, PositiveInt, Weights
from burnish.errors import InputError
from burnish.objectives.mismatch import Bounds, Correction
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.surrogates import Clip, ScoreCentering
from burnish.runtime.logs import warn_once

_CLIPPED = Needs(lambda args: not args.score_centering, "score_centering=False", only_warns=True)
_BY_ADDRESS = Refused("Give the whole address as vllm_server_base_url.")
_STEP_SIZE = "per_device_train_batch_size x gradient_accumulation_steps"


@dataclass
class AsyncGRPOConfig(OnlineConfig):
    """Options for `AsyncGRPOTrainer`, with the names and defaults of TRL's."""

    per_device_train_batch_size: int = option(8, "Completions on each device. It is rounded up to whole groups.")
    logging_steps: float = inherited(1)
    lr_scheduler_type: str = option("constant", "How the learning rate changes over the run.")
    ignore_data_skip: bool = option(True, "No effect: going to the saved place in the data takes no time.")
    dtype: Annotated[str, one_of("auto", "bfloat16", "float16", "float32")] = option(
        "float32", "The dtype to load weights in, unless model_init_kwargs has one. Trained weights are then widened."
    )
    max_completion_length: int | None = inherited(2048)
    max_staleness: int = inherited(4)
    use_vllm: bool = inherited(True)
    vllm_mode: str = inherited("server")
    vllm_server_base_url: None | str | list[str] = inherited("http://localhost:8000")  # noqa: RUF036, as it was declared
    vllm_server_host: Annotated[str, _BY_ADDRESS] = inherited()
    vllm_server_port: Annotated[int, _BY_ADDRESS] = inherited()
    vllm_server_timeout: float = inherited(1800.0)
    reward_weights: Weights = option(None, "One weight for each reward function. Unset: all 1.")

    score_centering: bool = option(True, "Subtract the sampler's expected score from each token's. False: clip.")
    num_sampler_logprobs: Annotated[PositiveInt, needs_option("score_centering", only_warns=True)] = option(
        8, "The tokens that the expected score is taken over: the sampled one, and the likeliest others."
    )
    epsilon: Annotated[NonNegativeFloat, _CLIPPED] = option(0.2, "How far the ratio to the sampler may move unclipped.")
    epsilon_high: Annotated[NonNegativeFloat | None, _CLIPPED] = option(
        None, "How far the ratio to the sampler may rise unclipped. Unset: epsilon."
    )
    vllm_importance_sampling_clip_min: NonNegativeFloat = option(
        0.5, "Drop a token whose ratio to the sampler is below this."
    )
    vllm_importance_sampling_clip_max: PositiveFloat = option(5.0, "Drop a token whose ratio is above this.")

    token_budget: Annotated[
        int | None, NoEffect(f"A step has {_STEP_SIZE} completions a device, and micro_batch_tokens bounds its memory.")
    ] = option(None, "No effect: a step counts completions.")
    max_concurrent_rollouts: Annotated[
        int, NoEffect("The episodes of max_staleness + 1 steps run at once. Lower that, or the batch size.")
    ] = option(512, "No effect: the batch size and max_staleness bound them.")
    weight_sync_steps: Annotated[int, NoEffect("The servers get the weights of every step.")] = option(
        1, "No effect: the servers get the weights of every step."
    )
    rollout_worker_timeout: Annotated[
        float, NoEffect("Set vllm_server_timeout, tool_timeout or environment_timeout.")
    ] = option(300.0, "No effect: episodes run in the training process.")

    def validate(self) -> None:
        super().validate()
        if self.dtype != AsyncGRPOConfig.dtype:
            assert not isinstance(self.model_init_kwargs, str)
            self.model_init_kwargs = {"dtype": self.dtype} | (self.model_init_kwargs or {})
        if self.vllm_importance_sampling_clip_min >= self.vllm_importance_sampling_clip_max:
            raise InputError("vllm_importance_sampling_clip_min leaves no room below the upper bound. Lower it.")

    def make_loss(self) -> PolicyLoss:
        low, high = self.vllm_importance_sampling_clip_min, self.vllm_importance_sampling_clip_max
        rise = self.epsilon if self.epsilon_high is None else self.epsilon_high
        centered = ScoreCentering(low, high, self.num_sampler_logprobs)
        return PolicyLoss(
            centered if self.score_centering else Clip(self.epsilon, rise, from_sampler=True),
            temperature=self.sampling_options()["temperature"],
            correction=Correction(masks=(Bounds("token", low, high),)),
            sampler_support="candidates" if self.server_distortions()[0] else "vocabulary",
        )

    def _check_sampler_logprobs(self) -> None:
        filters, penalties = self.server_distortions()
        if penalties:
            raise InputError(
                "A server's logprobs include repetition_penalty and the learner's do not, so their ratio would bias "
                "the gradient. Leave it out."
            )
        if filters and self.score_centering:
            raise InputError(f"{filters[0]} is not supported with score_centering. Leave it out, or set that to False.")
        if filters and "top_k" not in filters:
            raise InputError(
                f"With {filters[0]}, the learner must know which tokens a server drew from, and vLLM tells only under "
                "top_k. Set top_k as well, to 512 say."
            )
        if self.score_centering and self.max_staleness and not self.uses_vllm_servers:
            raise InputError(
                "score_centering needs the likeliest tokens of the weights that sampled, which only vLLM servers "
                "report. Without servers, set score_centering=False or max_staleness=0."
            )

    def _settle_generation_batch(self) -> None:
        """TRL's steps count tokens and may split a group, so its programs need not give a size that holds one."""
        given = self.per_device_train_batch_size
        if not (self.generation_batch_size or self.steps_per_generation):
            others = self.batch_size_over_ranks // given * self.gradient_accumulation_steps
            unit = self.num_generations // math.gcd(self.num_generations, others)
            if given % unit:
                self.per_device_train_batch_size = size = math.ceil(given / unit) * unit
                warn_once(
                    f"per_device_train_batch_size is raised from {given} to {size}, so that a step has whole groups."
                )
        super()._settle_generation_batch()
