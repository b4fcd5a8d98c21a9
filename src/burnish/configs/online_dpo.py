"""The options of Online DPO."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar

from burnish.configs.base import BaseConfig, length_option, lengths, option
from burnish.configs.online import OnlineConfig
from burnish.configs.options import (
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    Ledger,
    at_least,
    honoured,
    list_of,
    one_of,
    refused,
    without_effect,
)
from burnish.data import PromptFormat
from burnish.errors import InputError

_FIXED = "Not supported: each step samples one pair for each of its prompts."


@dataclass
class OnlineDPOConfig(OnlineConfig):
    """Options for `OnlineDPOTrainer`, with the names and defaults of TRL's. The batch size counts prompts."""

    learning_rate: float = option(5e-7, "The peak learning rate.")
    beta: list[float] = field(
        default_factory=lambda: [0.1],
        metadata={"help": "How closely to stay to the reference. Several: one for each epoch, and the last goes on."},
    )
    loss_type: str = option("sigmoid", "The loss: sigmoid or ipo.")
    reward_model_path: str | None = option(None, "A reward model, used if there are no reward_funcs.")
    reward_weights: list[float] | None = option(None, "The weight of each reward function. Unset: 1 for all.")
    missing_eos_penalty: float | None = option(None, "Taken from the score of a completion that was cut off.")
    max_new_tokens: int = option(64, "The most tokens in a completion.")
    max_completion_length: int | None = option(None, "Another name for max_new_tokens.")
    max_length: int | str | None = length_option("Cut a prompt's start to fit a completion in this many tokens.")
    temperature: float = option(0.9, "Divides the logits in sampling, but not in the loss.")
    disable_dropout: bool = option(True, "Turn the model's dropout off.")
    shuffle_dataset: bool | None = option(True, "Not supported: train_sampling_strategy chooses the order.")
    num_generations: int = option(2, _FIXED)
    generation_batch_size: int | None = option(None, _FIXED)
    steps_per_generation: int | None = option(None, _FIXED)
    num_iterations: int = option(1, _FIXED)
    vllm_gpu_memory_utilization: float = option(0.55, "No effect: a server takes this from `vllm serve`.")

    _ledger: ClassVar[Ledger] = (
        OnlineConfig._ledger
        | honoured("beta", list_of(POSITIVE))
        | honoured("loss_type", one_of("sigmoid", "ipo"))
        | honoured("reward_model_path")
        | honoured("reward_weights", list_of(FINITE).or_none())
        | honoured("missing_eos_penalty", NON_NEGATIVE.or_none())
        | honoured("max_new_tokens", at_least(1))
        | honoured("max_length", lengths(3))
        | honoured("disable_dropout dataloader_drop_last", SWITCH)
        | without_effect("num_generations_eval", "Evaluation samples one pair for each prompt.")
        | refused("shuffle_dataset", 'Set train_sampling_strategy="sequential" to keep the order.')
        | refused(
            "num_generations generation_batch_size steps_per_generation num_iterations",
            "Each step samples one pair for each of its prompts. Leave it out, and set per_device_train_batch_size.",
        )
    )

    def validate(self) -> None:
        beta: Any = self.beta
        if isinstance(beta, Real):
            self.beta = [beta]  # type: ignore[list-item]
        super().validate()
        if self.max_completion_length and self.max_new_tokens not in (
            self.max_completion_length,
            OnlineDPOConfig.max_new_tokens,
        ):
            raise InputError("max_completion_length is another name for max_new_tokens. Set only one.")
        self.make_format()

    def make_format(self, context: int | None = None) -> PromptFormat:
        length, limit = self.resolve_max_length(context), self.sampling_options()["max_tokens"]
        if length is None or (self.max_length == "auto" and length - limit < 2):
            return PromptFormat()
        if length - limit < 2:
            raise InputError(
                f"max_length={self.max_length} leaves no room for a prompt beside max_new_tokens={limit}. "
                "Raise max_length, or set it to None."
            )
        return PromptFormat(length - limit)

    def rows_for_steps(self, num_steps: int) -> int:
        return BaseConfig.rows_for_steps(self, num_steps)

    def sampling_options(self) -> dict[str, Any]:
        chosen = super().sampling_options()
        return chosen | {"max_tokens": chosen["max_tokens"] or self.max_new_tokens}

    def _settle_generation_batch(self) -> None:
        """There is nothing to settle: a pair is never divided among steps."""
