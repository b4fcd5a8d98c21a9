"""The options of direct preference optimization."""

from dataclasses import dataclass, field
from typing import ClassVar

from burnish.data import Format, PreferenceFormat
from burnish.trainers.config import BaseConfig, option
from burnish.trainers.ledger import POSITIVE, SWITCH, Ledger, at_least, honoured, one_of, refused, without_effect


@dataclass
class DPOConfig(BaseConfig):
    """Options for `DPOTrainer`, with the names and defaults of TRL's."""

    learning_rate: float = option(1e-6, "The peak learning rate.")
    beta: float = option(0.1, "How closely to stay to the reference model: higher is closer.")
    loss_type: list[str] = field(default_factory=lambda: ["sigmoid"], metadata={"help": "The loss: sigmoid."})
    max_length: int | None = option(1024, "Cut a prompt with its completion to this many tokens. None: never cut.")
    truncation_mode: str = option("keep_start", "Which end of a long row stays: keep_start or keep_end.")
    disable_dropout: bool = option(True, "Turn the model's dropout off.")
    loss_weights: list[float] | None = option(None, "Not supported: the weight of each of several losses.")
    label_smoothing: float = option(0.0, "Not supported: the share of preferences assumed to be wrong.")
    ld_alpha: float | None = option(None, "Not supported: the weight of tokens past the shorter side's length.")
    use_weighting: bool = option(False, "Not supported: weigh pairs by their likelihood under the model.")
    f_divergence_type: str = option("reverse_kl", "The divergence from the reference: reverse_kl.")
    f_alpha_divergence_coef: float = option(0.5, "No effect with reverse_kl.")
    discopop_tau: float = option(0.05, "No effect on the sigmoid loss.")
    sync_ref_model: bool = option(False, "Not supported: move the reference towards the model now and then.")
    ref_model_mixup_alpha: float = option(0.6, "No effect without sync_ref_model.")
    ref_model_sync_steps: int = option(512, "No effect without sync_ref_model.")
    precompute_ref_log_probs: bool = option(False, "No effect on results: the reference is run at each step.")
    precompute_ref_batch_size: int | None = option(None, "No effect.")
    padding_free: bool = option(False, "No effect: the layout decides how rows are joined.")
    pad_token: str | None = option(None, "No effect: padding never reaches the loss.")
    activation_offloading: bool = option(False, "No effect: lower micro_batch_tokens to save memory.")

    _format_class: ClassVar[type[Format]] = PreferenceFormat
    _ledger: ClassVar[Ledger] = (
        BaseConfig._ledger
        | honoured("beta", POSITIVE)
        | honoured("max_length", at_least(2).or_none())
        | honoured("truncation_mode", one_of("keep_start", "keep_end"))
        | honoured("disable_dropout", SWITCH)
        | refused("loss_type", 'Use "sigmoid".', unless=lambda value: value == ["sigmoid"])
        | refused("loss_weights", "Leave it out.", unless=lambda value: value in (None, [1.0]))
        | refused("label_smoothing", "The sigmoid loss does not use it. Leave it out.")
        | refused("ld_alpha use_weighting f_divergence_type sync_ref_model", "Leave it out.")
        | without_effect("precompute_ref_log_probs", "The reference stays in memory and is run at each step.")
        | without_effect(
            """f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps
            precompute_ref_batch_size padding_free pad_token activation_offloading"""
        )
    )

    def __post_init__(self) -> None:
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        super().__post_init__()

    def _format(self) -> Format:
        return self._format_class(self.max_length, self.truncation_mode)
