"""The options of supervised fine-tuning."""

from dataclasses import dataclass
from typing import Any, ClassVar

from burnish.data import Format, SupervisedFormat
from burnish.trainers.config import BaseConfig, option, switch
from burnish.trainers.ledger import SWITCH, Ledger, at_least, honoured, one_of, refused, without_effect


@dataclass
class SFTConfig(BaseConfig):
    """Options for `SFTTrainer`, with the names and defaults of TRL's."""

    learning_rate: float = option(2e-5, "The peak learning rate.")
    dataset_text_field: str = option("text", "The column that holds plain text.")
    max_length: int | None = option(1024, "Cut longer rows to this many tokens. None: never cut.")
    truncation_mode: str = option("keep_start", "Which end of a long row stays: keep_start or keep_end.")
    shuffle_dataset: bool = option(False, "Shuffle the rows even if train_sampling_strategy is sequential.")
    completion_only_loss: bool | None = switch("Train on the completion alone. Unset: if the rows have one.")
    assistant_only_loss: bool = option(False, "Train on the assistant's turns alone.")
    loss_type: str = option("nll", "The loss: nll, which chunked_nll also names.")
    packing: bool = option(False, "Not supported: count packs, not rows, towards the batch size.")
    packing_strategy: str = option("bfd", "No effect without packing.")
    eval_packing: bool | None = switch("No effect without evaluation.")
    padding_free: bool = option(False, "No effect: the layout decides how rows are joined.")
    pad_token: str | None = option(None, "No effect: padding never reaches the loss.")
    activation_offloading: bool = option(False, "No effect: lower micro_batch_tokens to save memory.")
    dataset_kwargs: dict[str, Any] | str | None = option(None, "Not supported: skip the preparation of rows.")

    _format_class: ClassVar[type[Format]] = SupervisedFormat
    _ledger: ClassVar[Ledger] = (
        BaseConfig._ledger
        | honoured("dataset_text_field")
        | honoured("max_length", at_least(2).or_none())
        | honoured("truncation_mode", one_of("keep_start", "keep_end"))
        | honoured("shuffle_dataset completion_only_loss assistant_only_loss", SWITCH)
        | refused("loss_type", 'Use "nll".', unless=lambda value: value in ("nll", "chunked_nll"))
        | refused(
            "packing",
            "It changes how many rows make a step, and burnish never pads anyway. Leave it out, and raise "
            "per_device_train_batch_size for larger steps.",
        )
        | refused(
            "dataset_kwargs",
            "burnish always prepares the rows itself. Leave it out, and give text, messages, or prompt and completion.",
            unless=lambda value: value in (None, {}, {"skip_prepare_dataset": False}),
        )
        | without_effect("packing_strategy eval_packing padding_free pad_token activation_offloading")
    )

    def _format(self) -> SupervisedFormat:
        return SupervisedFormat(
            max_length=self.max_length,
            truncation_mode=self.truncation_mode,
            completion_only_loss=self.completion_only_loss,
            assistant_only_loss=self.assistant_only_loss,
            text_field=self.dataset_text_field,
        )
