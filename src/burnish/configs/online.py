"""The options shared by methods that train on their own samples: how to sample, and how many at a time."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.configs.base import BaseConfig, Condition, option
from burnish.configs.episodes import EPISODE_LEDGER, EpisodeOptions
from burnish.configs.options import (
    MAPPING,
    POSITIVE,
    SWITCH,
    Ledger,
    at_least,
    honoured,
    number,
    refused,
    without_effect,
)
from burnish.configs.sampling import HELP, chosen_sampling
from burnish.data import Format, PromptFormat
from burnish.errors import InputError

_ENGINE = "No effect: burnish samples with its own engine."


@dataclass
class OnlineConfig(EpisodeOptions, BaseConfig):
    """`BaseConfig` with the options of sampling."""

    learning_rate: float = option(1e-6, "The peak learning rate.")
    remove_unused_columns: bool | None = option(False, "No effect: reward functions can read every column.")
    shuffle_dataset: bool | None = option(True, "Visit the prompts in a new random order each epoch.")
    disable_dropout: bool = option(False, "No effect: dropout is always off, so that an on-policy ratio is 1.")

    num_generations: int = option(8, "Completions sampled for each prompt.")
    num_generations_eval: int | None = option(None, "The same in evaluation. Unset: num_generations.")
    generation_batch_size: int | None = option(None, "Completions sampled at a time. Unset: one step's worth.")
    steps_per_generation: int | None = option(None, "generation_batch_size, counted in per-device batches.")
    num_iterations: int = option(1, "Passes over each generation batch.")

    max_completion_length: int | None = option(512, "The most tokens in a completion.")
    temperature: float = option(1.0, "Divides the logits, in sampling and in the loss.")
    top_p: float = option(1.0, "Sample from the likeliest tokens that together have this probability.")
    top_k: int | None = option(0, "Sample from this many of the likeliest tokens. 0: from all.")
    min_p: float | None = option(None, "Skip tokens less likely than this share of the likeliest.")
    repetition_penalty: float = option(1.0, "Above 1, makes tokens that have appeared less likely.")
    generation_kwargs: dict[str, Any] | str | None = option(None, HELP)

    log_completions: bool = option(False, "Print scored completions at each log, and write all to completions.jsonl.")
    log_multimodal: bool = option(True, "No effect: completions are logged as text.")
    log_unique_prompts: bool = option(False, "With log_completions, print one completion for each prompt.")
    num_completions_to_print: int | None = option(None, "With log_completions, print at most this many.")
    log_completions_hub_repo: str | None = option(None, "Not supported: upload completions to the hub.")

    cache_implementation: str | None = option(None, _ENGINE)
    ds3_gather_for_generation: bool = option(True, _ENGINE)
    use_transformers_paged: bool = option(False, _ENGINE)
    use_transformers_continuous_batching: bool = option(False, _ENGINE)
    transformers_continuous_batching_config: dict[str, Any] | str | None = option(None, _ENGINE)

    format_class: ClassVar[type[Format]] = PromptFormat
    _ledger: ClassVar[Ledger] = (
        BaseConfig._ledger
        | EPISODE_LEDGER
        | honoured("shuffle_dataset log_completions log_unique_prompts", SWITCH)
        | honoured("generation_kwargs", MAPPING)
        | honoured("num_generations", at_least(2))
        | honoured("num_generations_eval", at_least(1).or_none())
        | honoured("num_iterations", at_least(1))
        | honoured("generation_batch_size steps_per_generation max_completion_length", at_least(1).or_none())
        | honoured("temperature repetition_penalty", POSITIVE)
        | honoured("top_p", number(lambda value: 0 < value <= 1, "above 0 and at most 1"))
        | honoured("top_k", at_least(0).or_none())
        | honoured("min_p", number(lambda value: 0 <= value <= 1, "from 0 to 1").or_none())
        | refused("log_completions_hub_repo", "Leave it out; log_completions writes them to a file.")
        | honoured("num_completions_to_print", at_least(0).or_none())
        | without_effect(
            """disable_dropout dataloader_drop_last log_multimodal
            cache_implementation ds3_gather_for_generation use_transformers_paged
            use_transformers_continuous_batching transformers_continuous_batching_config"""
        )
    )

    def validate(self) -> None:
        super().validate()
        self._check_vllm()
        self.sampling_options()
        self._settle_generation_batch()
        self._check_stale_servers()

    def server_distortions(self) -> tuple[list[str], list[str]]:
        """The options that change a server's logprobs: those that only rule tokens out, and the others."""
        if not self.uses_vllm_servers:
            return [], []
        chosen = self.sampling_options()
        filters = {"top_k": chosen["top_k"], "top_p": chosen["top_p"] < 1, "min_p": chosen["min_p"]}
        return [name for name in filters if filters[name]], ["repetition_penalty"] * (chosen["repetition_penalty"] != 1)

    def _check_stale_servers(self) -> None:
        filters, penalties = self.server_distortions()
        if self.max_staleness and (filters or penalties):
            raise InputError(
                f"A server's logprobs include {(filters + penalties)[0]} and the learner's do not, so they cannot "
                "correct a stale sample. Leave it out, or set max_staleness=0."
            )

    def _tunings(self) -> list[Condition]:
        printing = ("num_completions_to_print log_unique_prompts", self.log_completions, "log_completions")
        return [printing, *self._vllm_tunings()]

    def rows_for_steps(self, num_steps: int) -> int:
        assert self.generation_batch_size and self.steps_per_generation
        uses = self.steps_per_generation * self.num_iterations
        num_batches = math.ceil(num_steps * self.gradient_accumulation_steps / uses)
        return num_batches * self.generation_batch_size // self.num_generations

    def sampling_options(self) -> dict[str, Any]:
        """The options of sampling, with `generation_kwargs` applied."""
        return chosen_sampling(self, self._ledger)

    def _settle_generation_batch(self) -> None:
        """Fill in `generation_batch_size` and `steps_per_generation`, which must hold whole groups and batches."""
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
            allowed = self._ledger["num_generations"].values
            groups = [str(n) for n in range(2, size + 1) if size % n == 0 and allowed and allowed.contains(n)]
            if groups and size % batch == 0:
                remedy += f", or num_generations to {' or '.join(groups)}"
            raise InputError(
                f"A generation batch of {size} completions must be divisible by num_generations={group} and by "
                f"{batches}. {remedy}."
            )
        self.generation_batch_size, self.steps_per_generation = size, size // batch
