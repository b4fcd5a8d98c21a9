"""The options of the methods that learn from preferences: DPO, ORPO, CPO, KTO, reward modelling and Online DPO."""

from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, ClassVar

from burnish.configs.base import BaseConfig, ReferenceOptions, max_length_option
from burnish.configs.online import OnlineConfig
from burnish.configs.options import inherited, option
from burnish.configs.rules import POSITIVE, SWITCH, Ignored, Needs, NoEffect, Refused, lengths, list_of, one_of
from burnish.configs.types import (
    FiniteFloat,
    MaxLength,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TruncationMode,
    UnitFloat,
    Weights,
)
from burnish.data import Format, PromptFormat
from burnish.data.formats.preferences import PreferenceFormat, RewardFormat, TrainedPromptFormat, UnpairedFormat
from burnish.errors import InputError
from burnish.objectives.pair_losses import F_DIVERGENCES, PAIR_LOSSES
from burnish.objectives.preference import LOSS_TYPES, ContrastiveLoss, OddsRatioLoss, PreferenceLoss
from burnish.runtime.logs import warn_once

_ALPHA = Needs(lambda args: args.f_divergence_type == "alpha_divergence", "alpha_divergence", only_warns=True)
_DISCOPOP = Needs(lambda args: "discopop" in args.loss_type, "the discopop loss", only_warns=True)
_SIMPO = Needs(lambda args: args.loss_type == "simpo", "the simpo or alphapo loss", only_warns=True)
_LOGISTIC = Needs(
    lambda args: args.loss_type not in ("hinge", "ipo"), "a loss other than hinge and ipo", only_warns=True
)
_ONE_PAIR = Refused(
    "Each step samples one pair for each of its prompts. Leave it out, and set per_device_train_batch_size."
)


@dataclass
class DPOConfig(ReferenceOptions, BaseConfig):
    """Options for `DPOTrainer`, with the names and defaults of TRL's."""

    learning_rate: float = inherited(1e-6)
    beta: PositiveFloat = option(0.1, "How closely to stay to the reference model: higher is closer.")
    loss_type: Annotated[list[str], list_of(one_of(*LOSS_TYPES))] = option(["sigmoid"], "The losses to add up.")
    max_length: MaxLength = max_length_option("Cut a prompt with its completion to this many tokens.")
    truncation_mode: TruncationMode = option("keep_start", "Which end of a long row stays.")
    disable_dropout: bool = option(True, "Turn the model's dropout off.")
    loss_weights: Weights = option(None, "The weight of each loss. Unset: 1 for all.")
    label_smoothing: UnitFloat = option(0.0, "The share of preferences assumed wrong: robust, udpo, exo_pair and aot.")
    ld_alpha: UnitFloat | None = option(None, "The weight of tokens past the shorter side's length. Unset: 1.")
    use_weighting: bool = option(False, "Weigh pairs by their likelihood under the model.")
    f_divergence_type: Annotated[str, one_of(*F_DIVERGENCES)] = option(
        "reverse_kl", "The divergence from the reference."
    )
    f_alpha_divergence_coef: Annotated[FiniteFloat, _ALPHA] = option(0.5, "Alpha: 1 gives reverse_kl, 0 forward_kl.")
    discopop_tau: Annotated[PositiveFloat, _DISCOPOP] = option(0.05, "The width over which discopop blends its parts.")
    precompute_ref_log_probs: bool = option(False, "Run the reference over the data once, and then free it.")
    precompute_ref_batch_size: Ignored[int | None] = option(None, "No effect: micro_batch_tokens sizes every pass.")
    padding_free: Ignored[bool] = option(False, "No effect: the layout decides how rows are joined.")
    pad_token: Ignored[str | None] = option(None, "No effect: padding never reaches the loss.")

    format_class: ClassVar[type[Format]] = PreferenceFormat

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
class ReferenceFreeConfig(BaseConfig):
    """The options that ORPO and CPO share."""

    learning_rate: float = inherited(1e-6)
    max_length: MaxLength = max_length_option("Cut a prompt with its completion to this many tokens.")
    disable_dropout: bool = option(True, "Turn the model's dropout off.")
    max_completion_length: Annotated[int | None, NoEffect("It is for encoder-decoder models. Set max_length.")] = (
        option(None, "No effect: max_length cuts a row.")
    )
    is_encoder_decoder: Annotated[bool | None, Refused("Train a causal language model.")] = option(
        None, "Not supported: the model has an encoder."
    )
    generate_during_eval: Annotated[bool, Refused("Give the trainer a LogCompletionsCallback.")] = option(
        False, "Not supported: log samples at each evaluation."
    )

    format_class: ClassVar[type[Format]] = PreferenceFormat

    def make_format(self, context: int | None = None) -> Format:
        return self.format_class(self.resolve_max_length(context))


@dataclass
class ORPOConfig(ReferenceFreeConfig):
    """Options for `ORPOTrainer`, with the names and defaults of TRL's."""

    beta: NonNegativeFloat = option(0.1, "The weight of the odds ratio, beside the chosen side's cross-entropy.")
    padding_value: Ignored[int | None] = option(None, "No effect: padding never reaches the loss.")

    format_class: ClassVar[type[Format]] = TrainedPromptFormat

    def make_loss(self) -> OddsRatioLoss:
        return OddsRatioLoss(self.beta)


@dataclass
class CPOConfig(ReferenceFreeConfig):
    """Options for `CPOTrainer`, with the names and defaults of TRL's."""

    beta: PositiveFloat = option(0.1, "Scales logprobs to rewards: at a higher one, a smaller gap suffices.")
    loss_type: Annotated[str, one_of("sigmoid", "hinge", "ipo", "simpo", "alphapo")] = option(
        "sigmoid", "The loss of a pair: sigmoid, hinge, ipo, simpo, or alphapo, which is simpo with cpo_alpha=0."
    )
    cpo_alpha: NonNegativeFloat = option(1.0, "The weight of the chosen completion's cross-entropy. 0 for plain SimPO.")
    simpo_gamma: Annotated[FiniteFloat, _SIMPO] = option(0.5, "The margin of rewards that simpo aims at.")
    alpha: FiniteFloat = option(0.0, "AlphaPO's shape of the reward, (1 - p^-alpha) / alpha. 0: log p.")
    label_smoothing: Annotated[UnitFloat, _LOGISTIC] = option(0.0, "The share of preferences assumed wrong.")

    def validate(self) -> None:
        if self.loss_type == "alphapo":
            if self.cpo_alpha not in (0, CPOConfig.cpo_alpha):
                raise InputError('loss_type="alphapo" sets cpo_alpha to 0. Leave cpo_alpha out, or choose "simpo".')
            if not self.alpha:
                warn_once("alpha is 0, so the alphapo loss is plain SimPO.")
            self.loss_type, self.cpo_alpha = "simpo", 0.0
        super().validate()

    def make_loss(self) -> ContrastiveLoss:
        return ContrastiveLoss(
            self.beta,
            loss_type=self.loss_type,
            nll_weight=self.cpo_alpha,
            margin=self.simpo_gamma if self.loss_type == "simpo" else 0.0,
            alpha=self.alpha,
            label_smoothing=self.label_smoothing,
        )


@dataclass
class KTOConfig(ReferenceOptions, BaseConfig):
    """Options for `KTOTrainer`, with the names and defaults of TRL's."""

    learning_rate: float = inherited(1e-6)
    train_sampling_strategy: str = option("sequential", "sequential: shuffle once. random: shuffle each epoch.")
    beta: PositiveFloat = option(0.1, "How closely to stay to the reference model: higher is closer.")
    loss_type: Annotated[str, one_of("kto", "apo_zero_unpaired")] = option(
        "kto", "The loss. apo_zero_unpaired estimates no KL, and is faster."
    )
    desirable_weight: NonNegativeFloat = option(1.0, "The weight of each completion labelled true.")
    undesirable_weight: NonNegativeFloat = option(1.0, "The weight of each completion labelled false.")
    max_length: MaxLength = max_length_option("Cut a prompt with its completion to this many tokens.")
    disable_dropout: bool = option(True, "Turn the model's dropout off.")
    precompute_ref_log_probs: bool = option(False, "Run the reference over all rows first, and then free it.")
    precompute_ref_batch_size: Ignored[int | None] = option(None, "No effect: micro_batch_tokens sizes every pass.")

    format_class: ClassVar[type[Format]] = UnpairedFormat

    def validate(self) -> None:
        super().validate()
        if not (self.desirable_weight or self.undesirable_weight):
            raise InputError("desirable_weight and undesirable_weight are both 0, so nothing is learnt. Raise one.")
        if self.precompute_ref_log_probs and self.sync_ref_model:
            raise InputError("sync_ref_model moves the reference, which precompute_ref_log_probs fixes. Set only one.")

    def make_format(self, context: int | None = None) -> Format:
        return self.format_class(self.resolve_max_length(context))


@dataclass
class RewardConfig(BaseConfig):
    """Options for `RewardTrainer`, with the names and defaults of TRL's."""

    learning_rate: float = inherited(1e-4)
    max_length: MaxLength = max_length_option("Drop pairs with a side of more tokens than this.")
    center_rewards_coefficient: NonNegativeFloat | None = option(None, "Weight of a penalty that keeps rewards near 0.")
    disable_dropout: bool = option(True, "Turn the model's dropout off.")
    pad_token: str | None = option(None, "The token that the saved model skips. Unset: the tokenizer's, or its eos.")

    format_class: ClassVar[type[Format]] = RewardFormat

    def make_format(self, context: int | None = None) -> Format:
        return self.format_class(self.resolve_max_length(context))


@dataclass
class OnlineDPOConfig(OnlineConfig):
    """Options for `OnlineDPOTrainer`, with the names and defaults of TRL's. The batch size counts prompts."""

    learning_rate: float = inherited(5e-7)
    beta: Annotated[list[float], list_of(POSITIVE)] = option(
        [0.1], "How closely to stay to the reference. Several: one for each epoch, and the last goes on."
    )
    loss_type: Annotated[str, one_of("sigmoid", "ipo")] = option("sigmoid", "The loss on each sampled pair.")
    reward_model_path: str | None = option(None, "A reward model, used if there are no reward_funcs.")
    reward_weights: Weights = option(None, "The weight of each reward function. Unset: 1 for all.")
    missing_eos_penalty: NonNegativeFloat | None = option(None, "Taken from the score of a completion that is cut off.")
    max_new_tokens: PositiveInt = option(64, "The most tokens in a completion.")
    max_completion_length: int | None = option(None, "Another name for max_new_tokens.")
    max_length: Annotated[int | str | None, lengths(3)] = max_length_option(
        "Cut a prompt's start to fit a completion in this many tokens."
    )
    temperature: float = option(0.9, "Divides the logits in sampling, but not in the loss.")
    disable_dropout: Annotated[bool, SWITCH] = option(True, "Turn the model's dropout off.")
    dataloader_drop_last: Annotated[bool, SWITCH] = option(False, "Drop an epoch's last batch if it is short.")
    shuffle_dataset: Annotated[bool | None, Refused('Set train_sampling_strategy="sequential" to keep the order.')] = (
        inherited()
    )
    num_generations: Annotated[int, _ONE_PAIR] = inherited(2)
    num_generations_eval: Annotated[int | None, NoEffect("Evaluation samples one pair for each prompt.")] = inherited()
    generation_batch_size: Annotated[int | None, _ONE_PAIR] = inherited()
    steps_per_generation: Annotated[int | None, _ONE_PAIR] = inherited()
    num_iterations: Annotated[int, _ONE_PAIR] = inherited()
    vllm_gpu_memory_utilization: float = inherited(0.55)

    has_generation_batch = False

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

    def sampling_options(self) -> dict[str, Any]:
        chosen = super().sampling_options()
        return chosen | {"max_tokens": chosen["max_tokens"] or self.max_new_tokens}
