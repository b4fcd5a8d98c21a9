"""The flags that choose the data and the model, for the command and for scripts, under TRL's names."""

import dataclasses
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from burnish.configs.options import check_values, option
from burnish.configs.rules import number
from burnish.configs.types import PositiveInt
from burnish.configs.unknown import CheckedKeywords
from burnish.errors import InputError
from burnish.runtime.logs import log

_BELOW_ONE = number(lambda value: 0 <= value < 1, "at least 0 and below 1")


def changed(arguments: Any) -> list[str]:
    """Names the fields that are not at their defaults."""
    return [field.name for field in dataclasses.fields(arguments) if getattr(arguments, field.name) != field.default]


@dataclass
class ScriptArguments(CheckedKeywords):
    """Which dataset to load."""

    dataset_name: str | None = option(None, "A hub name, a folder, a glob, or a JSON, CSV, TSV, TXT or Parquet file.")
    dataset_config: str | None = option(None, "Which of a dataset's configurations to load.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = option("test", "The split to evaluate on, with --eval_strategy.")
    dataset_streaming: bool = option(False, "Read in order, only what max_steps needs.")
    ignore_bias_buffers: bool = option(False, "No effect: it works around DistributedDataParallel.")


@dataclass
class ColumnArguments:
    """How a command reads the user's own columns."""

    column: dict[str, str] | None = option(None, 'Rename a column: question="My Name". Repeatable.', repeatable=True)
    ignore_columns: list[str] | None = option(None, "Columns to drop from every row.", repeatable=True)


@dataclass
class CommandArguments(ColumnArguments, ScriptArguments):
    """Adds the flags that only the command has, since a script may have given those names to its own."""

    eval_dataset_name: str | None = option(None, "A file, folder or hub name to evaluate on, with --eval_strategy.")


@dataclass
class ModelConfig(CheckedKeywords):
    """Which model to load, whether to quantize it, and which adapter to train on it."""

    model_name_or_path: str | None = option(None, "A hub name, or a folder saved by transformers.")
    model_revision: str | None = option(None, "A branch, tag or commit on the hub.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = option(None, "The dtype to load weights in.")
    attn_implementation: str | None = option(None, "The attention implementation to ask transformers for.")
    use_peft: bool = option(False, "Train a LoRA adapter, not the whole model.")
    lora_r: PositiveInt = option(16, "The adapter's rank.")
    lora_alpha: int = option(32, "Scales the adapter by alpha / r.")
    lora_dropout: Annotated[float, _BELOW_ONE] = option(0.05, "Dropout on the adapter's input.")
    lora_target_modules: list[str] | None = option(None, "Module names, one regular expression, or all-linear.")
    lora_target_parameters: list[str] | None = option(None, "Parameters to adapt directly, such as fused experts.")
    lora_modules_to_save: list[str] | None = option(None, "Modules to train whole and save with the adapter.")
    lora_task_type: Literal["CAUSAL_LM", "SEQ_CLS"] = option("CAUSAL_LM", "A reward model always gets SEQ_CLS.")
    use_rslora: bool = option(False, "Scale by alpha / sqrt(r).")
    use_dora: bool = option(False, "Learn each weight's magnitude apart from its direction.")
    load_in_8bit: bool = option(False, "Hold the frozen weights in 8 bits.")
    load_in_4bit: bool = option(False, "Hold the frozen weights in 4 bits: QLoRA.")
    bnb_4bit_quant_type: Literal["fp4", "nf4"] = option("nf4", "The 4-bit number format: fp4 or nf4.")
    use_bnb_nested_quant: bool = option(False, "Also quantize the scales of 4-bit weights.")
    bnb_4bit_quant_storage: Literal["uint8", "int8", "bfloat16", "float16", "float32"] | None = option(
        None, "No effect: 4-bit weights are kept in uint8."
    )

    def __post_init__(self) -> None:
        check_values(self)
        if self.load_in_4bit and self.load_in_8bit:
            raise InputError("--load_in_4bit and --load_in_8bit are both set. Keep one.")


def get_peft_config(model_args: ModelConfig) -> Any:
    """Returns the `peft.LoraConfig` that the flags ask for, or None without `use_peft`."""
    if not model_args.use_peft:
        if names := list(filter(_is_lora, changed(model_args))):
            log.warning("use_peft is false, so no adapter is added and %s had no effect.", ", ".join(names))
        return None
    from peft import LoraConfig

    return LoraConfig(
        task_type=model_args.lora_task_type,
        r=model_args.lora_r,
        lora_alpha=model_args.lora_alpha,
        lora_dropout=model_args.lora_dropout,
        target_modules=_targets(model_args.lora_target_modules),
        target_parameters=model_args.lora_target_parameters,
        modules_to_save=model_args.lora_modules_to_save,
        use_rslora=model_args.use_rslora,
        use_dora=model_args.use_dora,
    )


def get_quantization_config(model_args: ModelConfig) -> Any:
    """Returns the `transformers.BitsAndBytesConfig` that the flags ask for, or None without 4 or 8 bits."""
    if not model_args.load_in_4bit and (names := [name for name in changed(model_args) if "bnb_" in name]):
        log.warning("load_in_4bit is false, so %s had no effect.", ", ".join(names))
    if not (model_args.load_in_4bit or model_args.load_in_8bit):
        return None
    from transformers import BitsAndBytesConfig

    if model_args.load_in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=None if model_args.dtype == "auto" else model_args.dtype,
        bnb_4bit_quant_type=model_args.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=model_args.use_bnb_nested_quant,
        bnb_4bit_quant_storage=model_args.bnb_4bit_quant_storage,
    )


def init_kwargs(
    model: ModelConfig, model_init_kwargs: dict[str, Any] | None, *, use_cpu: bool, bf16: bool | None, fp16: bool | None
) -> dict[str, Any] | None:
    """Lays the model's flags over `model_init_kwargs`."""
    quantization = get_quantization_config(model)
    if model.load_in_4bit and model.dtype in (None, "auto"):  # transformers would multiply in fp32
        from burnish.model.hardware import choose_device, choose_dtype

        quantization.bnb_4bit_compute_dtype = choose_dtype(choose_device("cpu" if use_cpu else None), bf16, fp16)
    flags = {
        "revision": model.model_revision,
        "dtype": model.dtype,
        "attn_implementation": model.attn_implementation,
        "quantization_config": quantization,
    }
    return (model_init_kwargs or {}) | {key: value for key, value in flags.items() if value is not None} or None


def check_model_flags(model: ModelConfig, given: Collection[str]) -> None:
    """Checks what only the command insists on. A script may name its model itself, or have a use for LoRA's flags."""
    if not model.model_name_or_path:
        raise InputError("--model_name_or_path is missing. Give a hub name or a folder saved by transformers.")
    if "use_peft" not in given and (name := next(filter(_is_lora, given), None)):
        raise InputError(f"--{name} has no effect without --use_peft. Add --use_peft, or remove it.")


def _targets(names: list[str] | str | None) -> list[str] | str | None:
    """peft matches a list by the endings of names, and takes a lone string as "all-linear" or a regular expression."""
    if not isinstance(names, list) or len(names) != 1 or re.fullmatch(r"[\w.]+", names[0]):
        return names
    try:
        return re.compile(names[0]).pattern
    except re.error as error:
        raise InputError(f"--lora_target_modules is neither a name nor a regular expression: {error}.") from error


def _is_lora(name: str) -> bool:
    return name.startswith("lora_") or name in ("use_rslora", "use_dora")
