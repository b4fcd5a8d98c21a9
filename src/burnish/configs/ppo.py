"""The options of `PPOTrainer`, under the names that TRL's had."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.configs.base import option
from burnish.configs.importance_sampling import MismatchConfig
from burnish.configs.options import (
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    Ledger,
    at_least,
    honoured,
    one_of,
    refused,
    without_effect,
)
from burnish.configs.reference import SHARE
from burnish.data import Format
from burnish.data.formats.prompts import TokenPromptFormat
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.surrogates import Clip

PLACEHOLDER = "EleutherAI/pythia-160m"  # TRL's default for both paths. It counts as unset, and is never downloaded.
_DERIVED = "Not supported: it follows from the batch options."


@dataclass
class PPOConfig(MismatchConfig):
    """Each generation batch is cut into `num_mini_batches` optimizer steps, and passed over `num_ppo_epochs` times."""

    learning_rate: float = option(3e-6, "The peak learning rate.")
    temperature: float = option(0.7, "Divides the logits, in sampling and in the loss.")
    num_generations: int = option(1, "Completions sampled for each prompt.")
    response_length: int = option(53, "The most tokens in a completion.")
    max_completion_length: int | None = option(None, "Another name for response_length.")
    stop_token: str | None = option(None, "No effect: a completion always ends with the model's turn.")
    stop_token_id: int | None = option(None, "A further token that ends a completion.")
    missing_eos_penalty: float | None = option(None, "Taken off the reward of a completion that was cut off.")
    reward_weights: list[float] | None = option(None, "A weight for each reward function, the reward model last.")

    num_ppo_epochs: int = option(4, "Passes over each generation batch.")
    num_iterations: int = option(1, "Not supported: num_ppo_epochs says this.")
    num_mini_batches: int = option(1, "Optimizer steps in each of those passes.")
    total_episodes: int | None = option(None, "Completions to sample in all. Sets max_steps.")

    kl_coef: float = option(0.05, "What a token's KL from the reference costs in reward. 0: no reference.")
    kl_estimator: str = option("k1", "How that KL is estimated: k1, k2, k3 or abs.")
    whiten_rewards: bool = option(False, "Scale the rewards of a generation batch to a deviation of 1.")
    gamma: float = option(1.0, "The discount from one token to the next.")
    lam: float = option(0.95, "GAE's lambda: 1 trusts the rewards alone, 0 the critic alone.")
    cliprange: float = option(0.2, "How far from 1 a token's ratio is rewarded for moving.")
    cliprange_value: float = option(0.2, "How far from its value at sampling the critic is rewarded for moving.")
    vf_coef: float = option(0.1, "Multiplies the critic's loss.")
    critic_model_name_or_path: str | None = option(None, "The critic. Unset: a copy of the model under a new head.")
    critic_learning_rate: float | None = option(None, "The critic's peak learning rate. Unset: learning_rate.")

    sft_model_path: str = option(PLACEHOLDER, "The model, if the trainer is given none.")
    reward_model_path: str = option(PLACEHOLDER, "The reward model, if the trainer is given none.")
    model_adapter_name: str | None = option(None, "Not supported: the active adapter is trained.")
    ref_adapter_name: str | None = option(None, "Not supported: the reference is the model as training starts.")
    local_rollout_forward_batch_size: int = option(64, "No effect: micro_batch_tokens bounds every forward pass.")
    num_sample_generations: int = option(10, "No effect: log_completions records every completion.")
    world_size: int | None = option(None, _DERIVED)
    num_total_batches: int | None = option(None, _DERIVED)
    micro_batch_size: int | None = option(None, _DERIVED)
    local_batch_size: int | None = option(None, _DERIVED)
    batch_size: int | None = option(None, _DERIVED)
    local_mini_batch_size: int | None = option(None, _DERIVED)
    mini_batch_size: int | None = option(None, _DERIVED)

    format_class: ClassVar[type[Format]] = TokenPromptFormat
    _ledger: ClassVar[Ledger] = (
        MismatchConfig._ledger
        | honoured("num_generations response_length num_ppo_epochs num_mini_batches", at_least(1))
        | honoured("total_episodes", at_least(1).or_none())
        | honoured("stop_token_id", at_least(0).or_none())
        | honoured("stop_token", one_of("eos").or_none())
        | honoured("missing_eos_penalty critic_learning_rate", NON_NEGATIVE.or_none())
        | honoured("kl_coef", NON_NEGATIVE)
        | honoured("cliprange cliprange_value vf_coef", POSITIVE)
        | honoured("kl_estimator", one_of("k1", "k2", "k3", "abs"))
        | honoured("whiten_rewards", SWITCH)
        | honoured("gamma lam", SHARE)
        | honoured("reward_weights critic_model_name_or_path sft_model_path reward_model_path")
        | refused("num_iterations", "Set num_ppo_epochs.")
        | refused("model_adapter_name", "Choose the adapter with model.set_adapter(name) before building the trainer.")
        | refused("ref_adapter_name", "Give that adapter's folder as ref_model.")
        | refused("world_size", "Leave it out.", unless=lambda value: value in (None, 1, world().size))
        | refused(
            "num_total_batches micro_batch_size local_batch_size batch_size local_mini_batch_size mini_batch_size",
            "Set per_device_train_batch_size, gradient_accumulation_steps, num_mini_batches or total_episodes.",
        )
        | without_effect("local_rollout_forward_batch_size")
        | without_effect("num_sample_generations", "To see completions, set log_completions.")
    )

    def validate(self) -> None:
        super().validate()
        self.world_size = world().size  # the field hides a property that callbacks read
        if self.max_completion_length and self.response_length not in (53, self.max_completion_length):
            raise InputError("response_length and max_completion_length differ, and mean the same. Set only one.")
        if self.stop_token is not None and self.stop_token_id is not None:
            raise InputError("stop_token and stop_token_id both name the token that ends a completion. Set only one.")
        assert self.generation_batch_size
        if self.generation_batch_size % self.num_mini_batches:
            raise InputError(
                f"num_mini_batches={self.num_mini_batches} must divide the {self.generation_batch_size} completions "
                "of a generation batch. Change it, or per_device_train_batch_size."
            )
        if self.total_episodes is not None:
            steps = math.ceil(self.total_episodes / self.generation_batch_size) * self._steps_per_batch
            if self.max_steps not in (-1, steps):
                raise InputError(
                    f"total_episodes makes {steps} steps, and max_steps is {self.max_steps}. Set only one."
                )
            self.max_steps: int = steps

    def _uncorrected_loss(self) -> PolicyLoss:
        return PolicyLoss(Clip(self.cliprange, self.cliprange), temperature=self.sampling_options()["temperature"])

    @property
    def _steps_per_batch(self) -> int:
        return self.num_ppo_epochs * self.num_mini_batches

    def rows_for_steps(self, num_steps: int) -> int:
        assert self.generation_batch_size
        return math.ceil(num_steps / self._steps_per_batch) * self.generation_batch_size // self.num_generations

    def sampling_options(self) -> dict[str, Any]:
        chosen = super().sampling_options()
        return chosen | {"max_tokens": chosen["max_tokens"] or self.response_length}
