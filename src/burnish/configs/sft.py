"""The options of supervised fine-tuning."""

from dataclasses import dataclass, replace
from itertools import starmap
from typing import Annotated, Any, ClassVar

from burnish.configs.base import BaseConfig, max_length_option
from burnish.configs.options import inherited, option, switch
from burnish.configs.rules import NON_NEGATIVE, SWITCH, Ignored, Needs, Refused, number, one_of
from burnish.configs.types import MaxLength, TruncationMode
from burnish.data import Format, SupervisedFormat
from burnish.data.formats.packing import STRATEGIES, PackedFormat
from burnish.errors import InputError
from burnish.objectives import CrossEntropy
from burnish.runtime.logs import warn_once

_PACK_SIZE = 1024
_PACKING = Needs(lambda args: args.packing or args.eval_packing, "packing", only_warns=True)
_UNREAD_KEYS = ("add_special_tokens", "append_concat_token")  # which TRL does not read either
_OTHER_KEYS = Refused(
    "Its one key is skip_prepare_dataset, which is true or false.",
    unless=lambda value: value is None or (isinstance(value, dict) and all(starmap(_is_dataset_switch, value.items()))),
)
_SHARE = number(lambda value: 0 <= value < 1, "at least 0 and below 1")


@dataclass
class SFTConfig(BaseConfig):
    """Options for `SFTTrainer`, with the names and defaults of TRL's."""

    learning_rate: float = inherited(2e-5)
    dataset_text_field: str = option("text", "The column that holds plain text.")
    max_length: MaxLength = max_length_option("Cut longer rows to this many tokens.")
    truncation_mode: TruncationMode = option("keep_start", "Which end of a long row stays.")
    shuffle_dataset: bool = option(False, "Shuffle the rows even if train_sampling_strategy is sequential.")
    completion_only_loss: bool | None = switch("Train on the completion alone. Unset: if the rows have one.")
    assistant_only_loss: bool = option(False, "Train on the assistant's turns alone.")
    loss_type: Annotated[str, one_of("nll", "chunked_nll", "dft")] = option("nll", "The loss. chunked_nll means nll.")
    packing: bool = option(False, "Count packs of max_length tokens (auto: 1024), not rows, towards the batch size.")
    packing_strategy: Annotated[str, _PACKING] = option(
        "bfd", "bfd cuts long rows, bfd_split splits them, and wrapped joins and slices all."
    )
    eval_packing: bool | None = switch("Pack the evaluation rows. Unset: as packing says.")
    padding_free: Ignored[bool] = option(False, "No effect, except on the batch that your own loss is given.")
    pad_token: Ignored[str | None] = option(None, "No effect: padding never reaches the loss.")
    dataset_kwargs: Annotated[dict[str, Any] | str | None, _OTHER_KEYS] = option(
        None, '{"skip_prepare_dataset": true}: never cut tokenized rows, and give a data_collator the rows as they are.'
    )
    remove_unused_columns: Annotated[bool, SWITCH] = option(True, "Give a data_collator only the tokens and labels.")
    label_smoothing_factor: Annotated[float, _SHARE] = option(0.0, "The share of each label that all tokens get.")
    neftune_noise_alpha: Annotated[float | None, NON_NEGATIVE] = option(None, "NEFTune's noise on the embeddings.")

    format_class: ClassVar[type[Format]] = SupervisedFormat

    def validate(self) -> None:
        super().validate()
        for name in filter((self.dataset_kwargs or {}).__contains__, _UNREAD_KEYS):
            warn_once(f"dataset_kwargs' {name} has no effect, here or in TRL. A text gets each special token once.")
        if self.label_smoothing_factor and self.loss_type == "dft":
            raise InputError('label_smoothing_factor cannot be combined with loss_type="dft". Leave one out.')
        if self.skips_preparation and self.max_length not in (None, SFTConfig.max_length):
            warn_once(f"max_length={self.max_length} has no effect: with skip_prepare_dataset, rows are never cut.")
        if self.packing:
            self._check_packing()

    @property
    def skips_preparation(self) -> bool:
        return isinstance(self.dataset_kwargs, dict) and bool(self.dataset_kwargs.get("skip_prepare_dataset"))

    @property
    def dataset_order_seed(self) -> int | None:
        return self.seed if self.shuffle_dataset else None

    def make_format(self, context: int | None = None, *, held_out: bool = False) -> SupervisedFormat:
        prepared = self.skips_preparation
        format = SupervisedFormat(
            max_length=None if prepared else self.resolve_max_length(context),
            truncation_mode=self.truncation_mode,
            completion_only_loss=self.completion_only_loss,
            assistant_only_loss=self.assistant_only_loss,
            text_field=self.dataset_text_field,
            prepared=prepared,
        )
        if self.eval_packing if held_out and self.eval_packing is not None else self.packing:
            self._check_packing()
            size = self.resolve_max_length(min(_PACK_SIZE, context or _PACK_SIZE))
            assert size is not None
            if self.packing_strategy != "bfd":  # these split rows, and lose no token
                format = replace(format, max_length=size)
            return PackedFormat(**vars(format), size=size, strategy=self.packing_strategy, seed=self.dataset_order_seed)
        return format

    def make_loss(self) -> CrossEntropy:
        return CrossEntropy(dynamic=self.loss_type == "dft", smoothing=self.label_smoothing_factor)

    def _check_packing(self) -> None:
        prepared, strategy = self.skips_preparation, self.packing_strategy
        if strategy not in STRATEGIES:
            raise InputError(f"packing_strategy={strategy!r} is not valid: choose from {', '.join(STRATEGIES)}.")
        if prepared:
            raise InputError("packing is part of the preparation that skip_prepare_dataset skips. Leave one out.")
        if self.max_length is None:
            raise InputError("packing needs max_length, which is the size of a pack. Set it, or leave it out.")
        if strategy != "bfd" and self.truncation_mode != "keep_start":
            raise InputError(f"truncation_mode does not apply, since {strategy} packing cuts nothing. Leave it out.")


def _is_dataset_switch(name: str, value: Any) -> bool:
    return name in ("skip_prepare_dataset", *_UNREAD_KEYS) and isinstance(value, bool)
