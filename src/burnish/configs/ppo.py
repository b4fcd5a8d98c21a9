"""The options of `PPOTrainer`, under the names that TRL's had."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from burnish.configs.importance_sampling import ImportanceSamplingOptions
from burnish.configs.online import OnlineConfig
from burnish.configs.options import inherited, option
from burnish.configs.rules import Ignored, NoEffect, Refused, one_of
from burnish.configs.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, UnitFloat
from burnish.data import Format
from burnish.data.formats.prompts import TokenPromptFormat
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.objectives.policy_gradient import PolicyLoss
from burnish.objectives.surrogates import Clip

PLACEHOLDER = "EleutherAI/pythia-160m"  # TRL's default for both paths. It counts as unset, and is never downloaded.
_DERIVED = "Not supported: it follows from the batch options."
_DerivedSize = Annotated[
    int | None,
    Refused("Set per_device_train_batch_size, gradient_accumulation_steps, num_mini_batches or total_episodes."),
]
_OTHER_WORLD = Refused("Leave it out.", unless=lambda value: value in (None, 1, world().size))
_MODEL_ADAPTER = Refused("Choose the adapter with model.set_adapter(name) before building the trainer.")


@dataclass
class PPOConfig(ImportanceSamplingOptions, OnlineConfig):
    """Options for `PPOTrainer`, which cuts a generation batch into optimizer steps and passes over it repeatedly."""

    learning_rate: float = inherited(3e-6)
    temperature: float = inherited(0.7)
    num_generations: PositiveInt = inherited(1)
    response_length: PositiveInt = option(53, "The most tokens in a completion.")
    max_completion_length: int | None = option(None, "Another name for response_length.")
    stop_token: Annotated[str | None, NoEffect(values=one_of("eos").or_none())] = option(
        None, "No effect: a completion always ends with the model's turn."
    )
    stop_token_id: NonNegativeInt | None = option(None, "A further token that ends a completion.")
    missing_eos_penalty: NonNegativeFloat | None = option(None, "Taken off the reward of a completion that is cut off.")
    reward_weights: list[float] | None = option(None, "A weight for each reward function, the reward model last.")

    num_ppo_epochs: PositiveInt = option(4, "Passes over each generation batch.")
    num_iterations: Annotated[int, Refused("Set num_ppo_epochs.")] = inherited()
    num_mini_batches: PositiveInt = option(1, "Optimizer steps in each pass over a generation batch.")
    total_episodes: PositiveInt | None = option(None, "Completions to sample in all. Sets max_steps.")

    kl_coef: NonNegativeFloat = option(0.05, "What a token's KL from the reference costs in reward. 0: no reference.")
    kl_estimator: Annotated[str, one_of("k1", "k2", "k3", "abs")] = option("k1", "How a token's KL is estimated.")
    whiten_rewards: bool = option(False, "Scale the rewards of a generation batch to a deviation of 1.")
    gamma: UnitFloat = option(1.0, "The discount from one token to the next.")
    lam: UnitFloat = option(0.95, "GAE's lambda: 1 trusts the rewards alone, 0 the critic alone.")
    cliprange: PositiveFloat = option(0.2, "How far a token's ratio may move from 1 before it is clipped.")
    cliprange_value: PositiveFloat = option(0.2, "How far the critic's value may move before its error is clipped.")
    vf_coef: PositiveFloat = option(0.1, "Multiplies the critic's loss.")
    critic_model_name_or_path: str | None = option(None, "The critic. Unset: a copy of the model under a new head.")
    critic_learning_rate: NonNegativeFloat | None = option(None, "The critic's peak learning rate. Unset: the model's.")

    sft_model_path: str = option(PLACEHOLDER, "The model, if the trainer is given none. The default counts as unset.")
    reward_model_path: str = option(
        PLACEHOLDER, "The reward model, if the trainer has none. The default counts as unset."
    )
    model_adapter_name: Annotated[str | None, _MODEL_ADAPTER] = option(None, "Not supported: the adapter to train.")
    ref_adapter_name: Annotated[str | None, Refused("Give that adapter's folder as ref_model.")] = option(
        None, "Not supported: the reference is the model as training starts."
    )
    local_rollout_forward_batch_size: Ignored[int] = option(64, "No effect: micro_batch_tokens sizes every pass.")
    num_sample_generations: Annotated[int, NoEffect("To see completions, set log_completions.")] = option(
        10, "No effect: log_completions records every completion."
    )
    world_size: Annotated[int | None, _OTHER_WORLD] = option(None, "Not supported: it is the number of processes.")
    num_total_batches: _DerivedSize = option(None, _DERIVED)
    micro_batch_size: _DerivedSize = option(None, _DERIVED)
    local_batch_size: _DerivedSize = option(None, _DERIVED)
    batch_size: _DerivedSize = option(None, _DERIVED)
    local_mini_batch_size: _DerivedSize = option(None, _DERIVED)
    mini_batch_size: _DerivedSize = option(None, _DERIVED)

    format_class: ClassVar[type[Format]] = TokenPromptFormat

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

    def uncorrected_loss(self) -> PolicyLoss:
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
