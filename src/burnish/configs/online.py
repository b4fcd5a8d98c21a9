"""The options of the methods that train on their own samples, and `OnlineConfig`, which joins them."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from burnish.configs.base import BaseConfig
from burnish.configs.options import declarations, inherited, option
from burnish.configs.rollouts import RolloutOptions
from burnish.configs.rules import SWITCH, Ignored, NoEffect, Refused, Values, at_least, needs_option
from burnish.configs.sampling import SamplingOptions
from burnish.configs.types import NonNegativeFloat, NonNegativeInt, PositiveInt, Weights
from burnish.data import Format, PromptFormat
from burnish.errors import InputError

_LOGGED = needs_option("log_completions", only_warns=True)
_UNSCORED = "No effect: no completion is scored."
_OWN_ENGINE = "No effect: burnish samples with its own engine."


@dataclass
class GenerationBatchOptions:
    """How many completions are sampled at a time, and how training goes through them."""

    shuffle_dataset: bool | None = option(True, "Visit the prompts in a new random order each epoch.")
    disable_dropout: Ignored[bool] = option(False, "No effect: dropout is always off, so that an on-policy ratio is 1.")
    num_generations: Annotated[int, at_least(2)] = option(8, "Completions sampled for each prompt.")
    num_generations_eval: PositiveInt | None = option(
        None, "Completions sampled for each prompt in evaluation. Unset: num_generations."
    )
    generation_batch_size: PositiveInt | None = option(None, "Completions sampled at a time. Unset: one step's worth.")
    steps_per_generation: PositiveInt | None = option(None, "generation_batch_size, counted in per-device batches.")
    num_iterations: PositiveInt = option(1, "Passes over each generation batch.")


@dataclass
class CompletionLogOptions:
    """Which scored completions are printed and recorded."""

    log_completions: bool = option(False, "Print scored completions at each log, and write all to completions.jsonl.")
    log_multimodal: Ignored[bool] = option(True, "No effect: completions are logged as text.")
    log_unique_prompts: Annotated[bool, _LOGGED] = option(False, "Print one completion for each prompt.")
    num_completions_to_print: Annotated[NonNegativeInt | None, _LOGGED] = option(None, "The most completions to print.")
    log_completions_hub_repo: Annotated[str | None, Refused("Leave it out; log_completions writes them to a file.")] = (
        option(None, "Not supported: upload completions to the hub.")
    )


@dataclass
class UnscoredOptions:
    """What becomes of `CompletionLogOptions` in the methods that have no rewards."""

    log_completions: Annotated[bool, NoEffect("Only methods with rewards record their completions.")] = option(
        False, _UNSCORED
    )
    log_unique_prompts: Annotated[bool, NoEffect(values=SWITCH)] = option(False, _UNSCORED)
    num_completions_to_print: Annotated[int | None, NoEffect(values=at_least(0).or_none())] = option(None, _UNSCORED)


@dataclass
class OnlineConfig(CompletionLogOptions, SamplingOptions, GenerationBatchOptions, RolloutOptions, BaseConfig):
    """`BaseConfig` with the groups of options that all online methods share."""

    learning_rate: float = inherited(1e-6)
    remove_unused_columns: bool | None = option(False, "No effect: reward functions can read every column.")
    dataloader_drop_last: Ignored[bool] = option(False, "No effect: the method decides about a short last batch.")
    cache_implementation: Ignored[str | None] = option(None, _OWN_ENGINE)
    ds3_gather_for_generation: Ignored[bool] = option(True, _OWN_ENGINE)
    use_transformers_paged: Ignored[bool] = option(False, _OWN_ENGINE)
    use_transformers_continuous_batching: Ignored[bool] = option(False, _OWN_ENGINE)
    transformers_continuous_batching_config: Ignored[dict[str, Any] | str | None] = option(None, _OWN_ENGINE)

    format_class: ClassVar[type[Format]] = PromptFormat
    has_generation_batch: ClassVar[bool] = True  # False if each step samples for its own rows

    def validate(self) -> None:
        super().validate()
        self._check_vllm()
        self.sampling_options()
        if self.has_generation_batch:
            self._settle_generation_batch()
        self._check_sampler_logprobs()

    def server_distortions(self) -> tuple[list[str], list[str]]:
        """Names the options that change a server's logprobs: those that only rule tokens out, and the others."""
        if not self.uses_vllm_servers:
            return [], []
        chosen = self.sampling_options()
        filters = {"top_k": chosen["top_k"], "top_p": chosen["top_p"] < 1, "min_p": chosen["min_p"]}
        return [name for name in filters if filters[name]], ["repetition_penalty"] * (chosen["repetition_penalty"] != 1)

    def rows_for_steps(self, num_steps: int) -> int:
        if not self.has_generation_batch:
            return super().rows_for_steps(num_steps)
        assert self.generation_batch_size and self.steps_per_generation
        uses = self.steps_per_generation * self.num_iterations
        num_batches = math.ceil(num_steps * self.gradient_accumulation_steps / uses)
        return num_batches * self.generation_batch_size // self.num_generations

    def _check_sampler_logprobs(self) -> None:
        """Refuses the options under which the sampler's logprobs cannot be compared with the learner's."""
        filters, penalties = self.server_distortions()
        if self.max_staleness and (filters or penalties):
            raise InputError(
                f"A server's logprobs include {(filters + penalties)[0]} and the learner's do not, so they cannot "
                "correct a stale sample. Leave it out, or set max_staleness=0."
            )

    def _settle_generation_batch(self) -> None:
        """Fills in `generation_batch_size` and `steps_per_generation`, which must hold whole groups and batches."""
        batch, group = self.batch_size_over_ranks, self.num_generations
        ranks = batch // self.per_device_train_batch_size
        batches = f"per_device_train_batch_size={self.per_device_train_batch_size}" + f" x {ranks} ranks" * (ranks > 1)
        given, steps = self.generation_batch_size, self.steps_per_generation
        if given and steps and given != batch * steps:
            raise InputError(
                f"generation_batch_size={given} is not {batches} x "
                f"steps_per_generation={steps}. Set only one of generation_batch_size and steps_per_generation."
            )
        size = given or batch * (steps or self.gradient_accumulation_steps)
        unit = math.lcm(batch, group)
        if size % unit:
            nearest = [count * unit for count in (size // unit, size // unit + 1) if count]
            name = "steps_per_generation" if steps else "gradient_accumulation_steps"
            name, scale = ("generation_batch_size", 1) if given else (name, batch)
            remedy = f"Set {name} to " + " or ".join(str(count // scale) for count in nearest)
            allowed = declarations(self)["num_generations"].rule
            assert isinstance(allowed, Values)
            groups = [str(n) for n in range(2, size + 1) if size % n == 0 and allowed.contains(n)]
            if groups and size % batch == 0:
                remedy += f", or num_generations to {' or '.join(groups)}"
            raise InputError(
                f"A generation batch of {size} completions must be divisible by num_generations={group} and by "
                f"{batches}. {remedy}."
            )
        self.generation_batch_size, self.steps_per_generation = size, size // batch


@dataclass
class PolicyOptions:
    """The weights of the rewards, the clip on the policy ratio, and the price of leaving the reference."""

    beta: NonNegativeFloat = option(0.0, "Weight of the KL divergence from the starting model. 0: keep no reference.")
    epsilon: NonNegativeFloat = option(0.2, "How far the policy ratio may move from 1 before it is clipped.")
    epsilon_high: NonNegativeFloat | None = option(None, "How far the policy ratio may rise above 1. Unset: epsilon.")
    reward_weights: Weights = option(None, "One weight for each reward function. Unset: all 1.")
    mask_truncated_completions: bool = option(False, "Do not train on completions that the length limit cut off.")

    @property
    def epsilon_bounds(self) -> tuple[float, float]:
        return self.epsilon, self.epsilon if self.epsilon_high is None else self.epsilon_high


def scale_name(scale_rewards: Any) -> Any:
    """Turns a bool, which TRL also takes for `scale_rewards`, into the name that it stands for."""
    return {"true": "group", "false": "none"}.get(str(scale_rewards).lower(), scale_rewards)
