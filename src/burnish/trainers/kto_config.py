"""The options of Kahneman-Tversky optimization."""

from dataclasses import dataclass
from typing import ClassVar

from burnish.data import Format, UnpairedFormat
from burnish.errors import InputError
from burnish.trainers.config import BaseConfig, Condition, length_option, lengths, option
from burnish.trainers.ledger import NON_NEGATIVE, POSITIVE, SWITCH, Ledger, honoured, one_of, without_effect
from burnish.trainers.reference_config import REFERENCE_LEDGER, ReferenceOptions


@dataclass
class KTOConfig(ReferenceOptions, BaseConfig):
    """Options for `KTOTrainer`, with the names and defaults of TRL's."""

    learning_rate: float = option(1e-6, "The peak learning rate.")
    train_sampling_strategy: str = option("sequential", "sequential: shuffle once. random: shuffle each epoch.")
    beta: float = option(0.1, "How closely to stay to the reference model: higher is closer.")
    loss_type: str = option("kto", "The loss: kto, or apo_zero_unpaired, which estimates no KL and is faster.")
    desirable_weight: float = option(1.0, "The weight of each completion labelled true.")
    undesirable_weight: float = option(1.0, "The weight of each completion labelled false.")
    max_length: int | str | None = length_option("Cut a prompt with its completion to this many tokens.")
    disable_dropout: bool = option(True, "Turn the model's dropout off.")
    precompute_ref_log_probs: bool = option(False, "Run the reference over all rows first, and then free it.")
    precompute_ref_batch_size: int | None = option(None, "No effect: micro_batch_tokens sizes every forward pass.")
    activation_offloading: bool = option(False, "No effect: lower micro_batch_tokens to save memory.")

    format_class: ClassVar[type[Format]] = UnpairedFormat
    _ledger: ClassVar[Ledger] = (
        BaseConfig._ledger
        | REFERENCE_LEDGER
        | honoured("beta", POSITIVE)
        | honoured("loss_type", one_of("kto", "apo_zero_unpaired"))
        | honoured("desirable_weight undesirable_weight", NON_NEGATIVE)
        | honoured("max_length", lengths(2))
        | honoured("disable_dropout precompute_ref_log_probs", SWITCH)
        | without_effect("precompute_ref_batch_size activation_offloading")
    )

    def validate(self) -> None:
        super().validate()
        if not (self.desirable_weight or self.undesirable_weight):
            raise InputError("desirable_weight and undesirable_weight are both 0, so nothing is learnt. Raise one.")
        if self.precompute_ref_log_probs and self.sync_ref_model:
            raise InputError("sync_ref_model moves the reference, which precompute_ref_log_probs fixes. Set only one.")

    def _tunings(self) -> list[Condition]:
        return [self._sync_tunings]

    def make_format(self, context: int | None = None) -> Format:
        return self.format_class(self.resolve_max_length(context))
