"""The flags that choose the data and the model, under the names of TRL's ScriptArguments and ModelConfig."""

import dataclasses
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from burnish.errors import InputError
from burnish.notices import log

if TYPE_CHECKING:
    from burnish.data import Rows

_NO_QUANTIZATION = "Quantized training is not supported; --use_peft is the way to save memory."


def option(default: Any, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help})


def refused(default: Any, reason: str) -> Any:
    """A flag that TRL has, and that is accepted only at its default."""
    return dataclasses.field(default=default, metadata={"refused": reason})


def check_refused(arguments: Any) -> None:
    for field in _changed(arguments):
        if "refused" in field.metadata:
            raise InputError(f"Remove --{field.name}. {field.metadata['refused']}")


def _changed(arguments: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(arguments) if getattr(arguments, field.name) != field.default]


@dataclass
class ScriptArguments:
    dataset_name: str | None = option(None, "A hub name, a folder, or a JSON, JSONL, CSV, TSV or Parquet file.")
    dataset_config: str | None = option(None, "Which of a dataset's configurations to load.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = refused("test", "Evaluation during training is not supported, so no test split is read.")
    dataset_streaming: bool = refused(
        False, "Files are never held in memory; to stream, give a trainer an IterableDataset."
    )
    ignore_bias_buffers: bool = refused(False, "It works around DistributedDataParallel, which is not used.")
    datasets: list[dict] | None = refused(None, "Mixtures are not supported; join the datasets and use --dataset_name.")

    def __post_init__(self) -> None:
        check_refused(self)
        if not self.dataset_name:
            raise InputError("--dataset_name is missing. Give a hub name, a folder or a data file.")

    def train_rows(self) -> "Rows":
        from burnish.data import load_rows

        assert self.dataset_name
        return load_rows(self.dataset_name, config=self.dataset_config, split=self.dataset_train_split)


@dataclass
class ModelConfig:
    model_name_or_path: str | None = option(None, "A hub name, or a folder saved by transformers.")
    model_revision: str | None = option(None, "A branch, tag or commit on the hub.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = option(None, "The dtype to load weights in.")
    attn_implementation: str | None = option(None, "The attention implementation to ask transformers for.")
    use_peft: bool = option(False, "Train a LoRA adapter in place of the whole model.")
    lora_r: int = option(16, "The adapter's rank.")
    lora_alpha: int = option(32, "The adapter's output is scaled by alpha / r.")
    lora_dropout: float = option(0.05, "Dropout on the adapter's input.")
    lora_target_modules: list[str] | None = option(None, "Module names, one regular expression, or all-linear.")
    lora_target_parameters: list[str] | None = option(None, "Parameters to adapt directly, such as fused experts.")
    lora_modules_to_save: list[str] | None = option(None, "Modules to train whole and save with the adapter.")
    lora_task_type: str = refused("CAUSAL_LM", "Every command trains a causal language model.")
    use_rslora: bool = option(False, "Scale by alpha / sqrt(r).")
    use_dora: bool = option(False, "Learn each weight's magnitude apart from its direction.")
    load_in_8bit: bool = refused(False, _NO_QUANTIZATION)
    load_in_4bit: bool = refused(False, _NO_QUANTIZATION)
    bnb_4bit_quant_type: str = refused("nf4", _NO_QUANTIZATION)
    use_bnb_nested_quant: bool = refused(False, _NO_QUANTIZATION)
    bnb_4bit_quant_storage: str | None = refused(None, _NO_QUANTIZATION)

    def __post_init__(self) -> None:
        check_refused(self)
        if not self.model_name_or_path:
            raise InputError("--model_name_or_path is missing. Give a hub name or a folder saved by transformers.")
        if self.lora_r < 1:
            raise InputError(f"--lora_r is {self.lora_r}. Give a rank of 1 or more.")
        if not 0 <= self.lora_dropout < 1:
            raise InputError(f"--lora_dropout is {self.lora_dropout}. Give a probability of at least 0 and below 1.")

    def check_intent(self, given: Collection[str]) -> None:
        """Refuse LoRA's flags, even at their defaults, unless the user has said whether to use LoRA."""
        if "use_peft" not in given and (name := next(filter(is_lora, given), None)):
            raise InputError(f"--{name} has no effect without --use_peft. Add --use_peft, or remove it.")
        if not self.use_peft and (names := [field.name for field in _changed(self) if is_lora(field.name)]):
            log.warning("use_peft is false, so the whole model is trained and %s had no effect.", ", ".join(names))

    def init_kwargs(self, model_init_kwargs: dict[str, Any] | None) -> dict[str, Any] | None:
        """`model_init_kwargs` with these flags laid over it."""
        flags = {"revision": self.model_revision, "dtype": self.dtype, "attn_implementation": self.attn_implementation}
        return (model_init_kwargs or {}) | {key: value for key, value in flags.items() if value is not None} or None

    def peft_config(self) -> Any:
        if not self.use_peft:
            return None
        from peft import LoraConfig

        return LoraConfig(
            task_type=self.lora_task_type,
            r=self.lora_r,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules=_targets(self.lora_target_modules),
            target_parameters=self.lora_target_parameters,
            modules_to_save=self.lora_modules_to_save,
            use_rslora=self.use_rslora,
            use_dora=self.use_dora,
        )


def _targets(names: list[str] | None) -> list[str] | str | None:
    """peft matches a list by the endings of names, and takes a lone string as "all-linear" or a regular expression."""
    if names is None or len(names) != 1 or re.fullmatch(r"[\w.]+", names[0]):
        return names
    try:
        return re.compile(names[0]).pattern
    except re.error as error:
        raise InputError(f"--lora_target_modules is neither a name nor a regular expression: {error}.") from error


def is_lora(name: str) -> bool:
    return name.startswith("lora_") or name in ("use_rslora", "use_dora")
