"""The options that every trainer shares. A config checks itself against its ledger, and loads nothing."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, TypeVar

import torch
from transformers import TrainingArguments

from burnish.configs.options import (
    MAPPING,
    NON_NEGATIVE,
    SWITCH,
    UNKNOWN,
    Ledger,
    Values,
    at_least,
    check,
    honoured,
    is_default,
    one_of,
    without_effect,
)
from burnish.configs.parallel import parallel_of
from burnish.configs.training_arguments import INHERITED
from burnish.data import EncodeSettings, Format
from burnish.distributed.mesh import Parallel
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.runtime.logs import warn_once
from burnish.runtime.redaction import redacted, remember
from burnish.runtime.terminal import guard_exit

T = TypeVar("T")
Condition = tuple[str, object, str]
"""Options separated by spaces, whether they are read, and what they need if they are not."""

_TEXT = Values(lambda value: isinstance(value, str), "a string").or_none()
_PATH = Values(lambda value: isinstance(value, str | os.PathLike), "a path or a model's name").or_none()


def option(default: T, meaning: str, **parsing: Any) -> T:
    """A config field with its help text, and any further arguments for argparse."""
    return field(default=default, metadata={"help": meaning, **parsing})


def switch(meaning: str) -> bool | None:
    """An option that chooses itself unless set. Its bare flag means True."""
    return option(None, meaning, nargs="?", const=True)


def length_option(meaning: str) -> int | str | None:
    return option("auto", f"{meaning} auto: as many as the model takes. None: no limit.")


def lengths(least: int) -> Values:
    """Those that `length_option` takes."""
    given = at_least(least)
    return Values(lambda value: value in ("auto", None) or given.contains(value), f"{given.words}, 'auto' or None")


@dataclass
class BaseConfig(TrainingArguments):
    """transformers' `TrainingArguments` with TRL's defaults, and the options that say how to load and feed a model."""

    logging_steps: float = option(10, "Log every this many steps. Below 1, a share of the whole run.")
    bf16: bool | None = switch("Compute in bfloat16. Unset: wherever the hardware is fast at it.")
    activation_checkpointing: bool | None = switch("Recompute activations to save memory. Unset: when needed.")
    gradient_checkpointing: bool | None = switch("Another name for activation_checkpointing.")
    torch_compile: bool | None = switch("Compile the layers and the head. Unset: on a GPU, for all but tiny models.")
    resume_from_checkpoint: str | None = option(
        None, "Go on from this checkpoint or run. Alone, or true: the newest in output_dir.", nargs="?", const="true"
    )
    model_init_kwargs: dict[str, Any] | str | None = option(None, "Keyword arguments for from_pretrained.")
    trust_remote_code: bool = option(False, "Run Python code that ships with the model or its tokenizer.")
    chat_template_path: str | None = option(None, "A Jinja file, or a model whose chat template to use.")
    chat_template_kwargs: dict[str, Any] | str | None = option(None, "Variables for the chat template.")
    processor_kwargs: dict[str, Any] | str | None = option(None, "Settings of the image and video processor.")
    fetch_urls: bool = option(False, "Download the images and videos that rows give as URLs.")
    drop_bad_rows: bool = option(False, "Drop and count the rows that have faults, where they would stop the run.")
    eos_token: str | None = option(None, "The token that ends a sequence. Unset: the tokenizer's.")
    dataset_num_proc: int | None = option(None, "Processes that encode rows. Unset: every core, if that pays.")
    router_aux_loss_coef: float | None = option(None, "Weight of the expert balancing loss. Unset: the model's own.")
    pad_to_multiple_of: int | str | None = option("auto", "No effect: padding never reaches the loss.")
    layout: str | None = option(None, "tree, packed or rows. Unset: the fastest that is exact for the model.")
    micro_batch_tokens: int | None = option(None, "Tokens in one forward pass. Changes memory, not the update.")
    fsdp: str | None = option(
        None,
        "Shard the weights: full_shard, shard_grad_op, hybrid_shard or no_shard, and offload. Unset: when needed.",
        nargs="?",
        const="full_shard",
    )
    tensor_parallel_size: int = option(1, "Processes that split each layer among them.")
    pipeline_parallel_size: int = option(1, "Processes that each hold some of the layers. Needs megatron.")
    learner_backend: str = option("torch", "What runs the model: torch or megatron.")

    format_class: ClassVar[type[Format]]
    _ledger: ClassVar[Ledger] = (
        INHERITED
        | honoured("model_init_kwargs chat_template_kwargs processor_kwargs", MAPPING)
        | honoured("chat_template_path", _PATH)
        | honoured("eos_token", _TEXT)
        | honoured("trust_remote_code fetch_urls drop_bad_rows", SWITCH)
        | honoured("router_aux_loss_coef", NON_NEGATIVE.or_none())
        | honoured("layout", one_of("tree", "packed", "rows").or_none())
        | honoured("micro_batch_tokens dataset_num_proc", at_least(1).or_none())
        | without_effect("pad_to_multiple_of")
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__repr__" not in vars(cls):  # or `dataclass` would write one that shows every token
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        shown = "".join(f"{name}={value},\n" for name, value in sorted(redacted(self).items()))
        return f"{type(self).__name__}(\n{shown})"

    __str__ = __repr__

    def __post_init__(self) -> None:
        guard_exit()
        self._parse_json()
        self._parse_length()
        # First, because transformers acts on some options at once: it would start DeepSpeed or wait for other ranks.
        self.validate()
        checkpointing = self.activation_checkpointing
        if checkpointing is None:
            checkpointing = self.gradient_checkpointing
        self.activation_checkpointing = self.gradient_checkpointing = checkpointing
        hidden = self._hidden_from_transformers()
        kept = {name: getattr(self, name) for name in hidden}
        self.__dict__.update(hidden)
        try:
            super().__post_init__()
        except ValueError as error:
            raise InputError(str(error)) from error
        self.__dict__.update(kept)

    def _hidden_from_transformers(self) -> dict[str, Any]:
        """What it is shown in place of the options that it would misread."""
        # It would read None as False, refuse bf16 on a CPU that `use_cpu` did not ask for, and refuse hybrid_shard.
        hidden: dict[str, Any] = dict.fromkeys(("bf16", "activation_checkpointing", "gradient_checkpointing"), False)
        hidden |= dict.fromkeys(("fsdp", "fsdp_config", "ddp_backend"))
        if world().size > 1:
            # accelerate sets this by default, and transformers then loads no weights on all ranks but the first.
            os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
            if not torch.cuda.is_available():  # or every rank would take itself for the only one
                hidden |= {"use_cpu": True, "dataloader_pin_memory": False}
        return hidden

    def _parse_json(self) -> None:
        for name in [*self._VALID_DICT_FIELDS, *(name for name in self._ledger if name.endswith("_kwargs"))]:
            value = getattr(self, name, None)
            if isinstance(value, str) and value.startswith("{"):
                try:
                    setattr(self, name, json.loads(value))
                except ValueError as error:
                    raise InputError(f"{name} is not valid JSON: {error}.") from error

    def _parse_length(self) -> None:
        """A command line gives text, since "auto" is among the values."""
        if isinstance(text := getattr(self, "max_length", None), str) and text != "auto":
            with suppress(ValueError, OverflowError):
                number = None if text.lower() in ("none", "null") else float(text)
                self.__dict__["max_length"] = int(number) if number is not None and number % 1 == 0 else number

    def validate(self) -> None:
        """Refuse what cannot be served. Trainers call this again, since options can be assigned at any time."""
        remember(self)
        inherited = {option.name for option in fields(TrainingArguments)}
        for option in fields(self):
            if option.name in self._ledger or option.name in inherited:  # any other is a subclass's own business
                value = getattr(self, option.name)
                entry = self._ledger.get(option.name, UNKNOWN)
                check(option.name, value, entry, changed=not is_default(option, value))
        if self.parallelism.shard is None and self.fsdp_config:
            warn_once("fsdp_config has no effect without fsdp.")
        for name, needs in self._unread(self._requirements()):
            raise InputError(f"{name} has no effect without {needs}. Set that, or leave {name} out.")
        for name, needs in self._unread(self._tunings()):
            warn_once(f"{name} has no effect without {needs}.")

    def _requirements(self) -> list[Condition]:
        """Options that are refused when they are set and not read."""
        return []

    def _tunings(self) -> list[Condition]:
        """Options that only get a warning then, since TRL's recipes carry them along unused."""
        return []

    def _unread(self, conditions: list[Condition]) -> Iterator[tuple[str, str]]:
        for names, is_read, needs in conditions:
            for name in names.split():
                value = getattr(self, name)
                if not (is_read or value is None or is_default(self.__dataclass_fields__[name], value)):
                    yield name, needs

    @property
    def parallelism(self) -> Parallel:
        return parallel_of(self)

    @property
    def batch_size_over_ranks(self) -> int:
        """Of all devices together. Those that split the model's layers count as one."""
        parallel, config = self.parallelism, self.accelerator_config
        if config.get("split_batches") if isinstance(config, dict) else getattr(config, "split_batches", False):
            return self.per_device_train_batch_size
        return self.per_device_train_batch_size * max(world().size // (parallel.tensor * parallel.pipeline), 1)

    @property
    def shows_bars(self) -> bool:
        return world().is_first and not self.disable_tqdm

    @property
    def evaluates_in_training(self) -> bool:
        return bool(self.eval_strategy != "no" or self.eval_on_start)

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    def resolve_max_length(self, context: int | None) -> int | None:
        """`max_length`, for a model that takes `context` tokens."""
        length = getattr(self, "max_length", None)
        return context if isinstance(length, str) else length

    def make_format(self, context: int | None = None) -> Format:
        """How rows become sequences, for the trainer and for `burnish inspect` alike."""
        return self.format_class()

    def make_encode_settings(self) -> EncodeSettings:
        stream_rows = self.rows_for_steps(self.max_steps) if self.max_steps > 0 else None
        return EncodeSettings(
            self.dataset_num_proc,
            self.shows_bars,
            stream_rows,
            self.fetch_urls,
            drop_bad_rows=bool(self.drop_bad_rows),
        )

    def rows_for_steps(self, num_steps: int) -> int:
        return num_steps * self.batch_size_over_ranks * self.gradient_accumulation_steps

    @classmethod
    def from_arguments(cls, args: Any) -> Self:
        """`args` itself, or a config with the same options if it is some other `TrainingArguments`."""
        if isinstance(args, cls):
            args.validate()
            return args
        if not isinstance(args, TrainingArguments):
            raise InputError(f"args is a {type(args).__name__}. Give a {cls.__name__}.")
        ours = {option.name for option in fields(cls)}
        for option in fields(args):
            if option.name not in ours and not is_default(option, getattr(args, option.name)):
                raise InputError(f"args sets {option.name}, which {cls.__name__} does not have. Give a {cls.__name__}.")
        return cls(**{option.name: getattr(args, option.name) for option in fields(args) if option.name in ours})

    def to_dict(self) -> dict[str, Any]:
        """The options as `report_to` integrations record them, without their secrets."""
        options: dict[str, Any] = redacted(super().to_dict())
        return options
