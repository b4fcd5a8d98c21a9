"""The options of the methods that learn from preferences in the data: DPO, KTO and reward modelling."""

from dataclasses import dataclass, field
from typing import ClassVar

from burnish.configs.base import BaseConfig, Condition, length_option, lengths, option
from burnish.configs.options import (
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    Ledger,
    honoured,
    list_of,
    one_of,
    without_effect,
)
from burnish.configs.reference import REFERENCE_LEDGER, SHARE, ReferenceOptions
from burnish.data import Format, PreferenceFormat, RewardFormat, UnpairedFormat
from burnish.errors import InputError
from burnish.objectives.pair_losses import F_DIVERGENCES, PAIR_LOSSES
from burnish.objectives.preference import LOSS_TYPES, PreferenceLoss


@dataclass
class DPOConfig(ReferenceOptions, BaseConfig):
    """Options for `DPOTrainer`, with the names and defaults of TRL's."""

    learning_rate: float = option(1e-6, "The peak learning rate.")
    beta: float = option(0.1, "How closely to stay to the reference model: higher is closer.")
    loss_type: list[str] = field(
        default_factory=lambda: ["sigmoid"], metadata={"help": f"Losses to add up: {', '.join(LOSS_TYPES)}."}
    )
    max_length: int | str | None = length_option("Cut a prompt with its completion to this many tokens.")
    truncation_mode: str = option("keep_start", "Which end of a long row stays: keep_start or keep_end.")
    disable_dropout: bool = option(True, "Turn the model's dropout off.")
    loss_weights: list[float] | None = option(None, "The weight of each loss. Unset: 1 for all.")
    label_smoothing: float = option(0.0, "The share of preferences assumed wrong: robust, udpo, exo_pair and aot.")
    ld_alpha: float | None = option(None, "The weight of tokens past the shorter side's length. Unset: 1.")
    use_weighting: bool = option(False, "Weigh pairs by their likelihood under the model.")
    f_divergence_type: str = option("reverse_kl", f"The divergence from the reference: {', '.join(F_DIVERGENCES)}.")
    f_alpha_divergence_coef: float = option(0.5, "For alpha_divergence: 1 gives reverse_kl, and 0 forward_kl.")
    discopop_tau: float = option(0.05, "The width of the discopop loss's blend of its two parts.")
    precompute_ref_log_probs: bool = option(False, "Run the reference over the data once, and then free it.")
    precompute_ref_batch_size: int | None = option(None, "No effect: micro_batch_tokens sizes that pass too.")
    padding_free: bool = option(False, "No effect: the layout decides how rows are joined.")
    pad_token: str | None = option(None, "No effect: padding never reaches the loss.")
    activation_offloading: bool = option(False, "No effect: lower micro_batch_tokens to save memory.")

    format_class: ClassVar[type[Format]] = PreferenceFormat
    _ledger: ClassVar[Ledger] = (
        BaseConfig._ledger
        | REFERENCE_LEDGER
        | honoured("beta discopop_tau", POSITIVE)
        | honoured("max_length", lengths(2))
        | honoured("truncation_mode", one_of("keep_start", "keep_end"))
        | honoured("disable_dropout use_weighting precompute_ref_log_probs", SWITCH)
        | honoured("loss_type", list_of(one_of(*LOSS_TYPES)))
        | honoured("loss_weights", list_of(FINITE).or_none())
        | honoured("label_smoothing", SHARE)
        | honoured("ld_alpha", SHARE.or_none())
        | honoured("f_divergence_type", one_of(*F_DIVERGENCES))
        | honoured("f_alpha_divergence_coef", FINITE)
        | without_effect("precompute_ref_batch_size padding_free pad_token activation_offloading")
    )

    def validate(self) -> None:
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        super().validate()
        self.make_loss()
        for name in set(self.loss_type) & set(PAIR_LOSSES):
            if PAIR_LOSSES[name].compares_peers and self.batch_size_over_ranks == 1:
                raise InputError(f"The {name} loss compares a batch's pairs. Raise per_device_train_batch_size from 1.")
        if self.precompute_ref_log_probs and self.sync_ref_model:
            raise InputError("precompute_ref_log_probs fixes the reference, and sync_ref_model moves it. Choose one.")

    def _tunings(self) -> list[Condition]:
        return [
            ("discopop_tau", "discopop" in self.loss_type, "the discopop loss"),
            ("f_alpha_divergence_coef", self.f_divergence_type == "alpha_divergence", "alpha_divergence"),
            self._sync_tunings,
        ]

    def make_format(self, context: int | None = None) -> Format:
        return self.format_class(self.resolve_max_length(context), self.truncation_mode)

    def make_loss(self) -> PreferenceLoss:
        return PreferenceLoss(
            self.beta,
            loss_type=tuple(self.loss_type),
            loss_weights=None if self.loss_weights is None else tuple(self.loss_weights),
            label_smoothing=self.label_smoothing,
            discopop_tau=self.discopop_tau,
            f_divergence_type=self.f_divergence_type,
            f_alpha_divergence_coef=self.f_alpha_divergence_coef,
            ld_alpha=self.ld_alpha,
            use_weighting=bool(self.use_weighting),
        )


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
