"""The options of training a reward model."""

from dataclasses import dataclass
from typing import ClassVar

from burnish.data import Format, RewardFormat
from burnish.trainers.config import BaseConfig, length_option, lengths, option
from burnish.trainers.ledger import NON_NEGATIVE, SWITCH, Ledger, honoured, without_effect


@dataclass
class RewardConfig(BaseConfig):
    """Options for `RewardTrainer`, with the names and defaults of TRL's."""

    learning_rate: float = option(1e-4, "The peak learning rate.")
    max_length: int | str | None = length_option("Drop pairs with a side of more tokens than this.")
    center_rewards_coefficient: float | None = option(None, "Weight of a penalty that keeps rewards around 0.")
    disable_dropout: bool = option(True, "Turn the model's dropout off.")
    pad_token: str | None = option(None, "The token that the saved model skips. Unset: the tokenizer's, or its eos.")
    activation_offloading: bool = option(False, "No effect: lower micro_batch_tokens to save memory.")

    format_class: ClassVar[type[Format]] = RewardFormat
    _ledger: ClassVar[Ledger] = (
        BaseConfig._ledger
        | honoured("max_length", lengths(2))
        | honoured("center_rewards_coefficient", NON_NEGATIVE.or_none())
        | honoured("disable_dropout", SWITCH)
        | honoured("pad_token")
        | without_effect("activation_offloading")
    )

    def make_format(self, context: int | None = None) -> Format:
        return self.format_class(self.resolve_max_length(context))
