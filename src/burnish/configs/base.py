"""The options that every trainer shares, and those of a reference model. A config checks itself, and loads nothing."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Self

import torch
from transformers import TrainingArguments

from burnish.configs import training_arguments
from burnish.configs.options import (
    check_needs,
    check_values,
    declarations,
    is_default,
    option,
    resolve_inherited,
    switch,
)
from burnish.configs.parallel import check_launch, parallel_of
from burnish.configs.rules import Ignored, Needs, Rule, fault_of, one_of, path, refuse, text
from burnish.configs.types import Kwargs, NonNegativeFloat, PositiveInt, UnitFloat
from burnish.configs.unknown import CheckedKeywords
from burnish.data import EncodeSettings, Format
from burnish.distributed.mesh import Parallel
from burnish.distributed.world import world
from burnish.errors import InputError, require_one_precision
from burnish.runtime.logs import note_once
from burnish.runtime.redaction import redacted, remember
from burnish.runtime.terminal import guard_exit


@dataclass
class BaseConfig(CheckedKeywords, TrainingArguments):
    """transformers' `TrainingArguments` with TRL's defaults, and the options that say how to load and feed a model.

    A config lists its option groups before its base config, so that their fields come after `output_dir`.
    """

    learning_rate: float = option(5e-5, "The peak learning rate.")
    logging_steps: NonNegativeFloat = option(10, "Log every this many steps. Below 1, a share of the whole run.")
    bf16: bool | None = switch("Compute in bfloat16. Unset: wherever the hardware is fast at it.")
    fp16: bool | None = switch("Compute in float16. Unset: on a GPU without bf16, unless bf16 is set.")
    activation_checkpointing: bool | None = switch("Recompute activations to save memory. Unset: when needed.")
    gradient_checkpointing: bool | None = switch("Another name for activation_checkpointing.")
    activation_offloading: bool | None = switch("Keep recomputed layers' inputs on the host. Unset: when needed.")
    optimizer_offloading: bool | None = switch("Keep the masters and the optimizer on the host. Unset: when needed.")
    torch_compile: bool | None = switch("Compile the layers and the head. Unset: on a GPU, for all but tiny models.")
    resume_from_checkpoint: str | None = option(
        None, "Go on from this checkpoint or run. Alone, or true: the newest in output_dir.", nargs="?", const="true"
    )
    save_dtype: Annotated[str | None, one_of("float32", "bfloat16", "float16")] = option(
        None, "The dtype of the saved model, never of checkpoints. Unset: any that you gave the model, or else float32."
    )
    model_init_kwargs: Kwargs = option(None, "Keyword arguments for from_pretrained.")
    trust_remote_code: bool = option(False, "Run Python code that ships with the model or its tokenizer.")
    chat_template_path: Annotated[str | None, path("a path or a model's name")] = option(
        None, "A Jinja file, or a model whose chat template to use."
    )
    chat_template_kwargs: Kwargs = option(
        None, "Variables for the chat template. A row's column of this name overrides them key by key."
    )
    processor_kwargs: Kwargs = option(None, "Settings of the image and video processor.")
    fetch_urls: bool = option(False, "Download the images and videos that rows give as URLs.")
    drop_bad_rows: bool = option(False, "Drop and count the rows that have faults, where they would stop the run.")
    eos_token: Annotated[str | None, text()] = option(None, "The token that ends a sequence. Unset: the tokenizer's.")
    dataset_num_proc: PositiveInt | None = option(None, "Processes that encode rows. Unset: every core, if that pays.")
    router_aux_loss_coef: NonNegativeFloat | None = option(
        None, "Weight of the expert balancing loss. Unset: the model's own."
    )
    pad_to_multiple_of: Ignored[int | str | None] = option("auto", "No effect: padding never reaches the loss.")
    layout: Annotated[str | None, one_of("tree", "packed", "rows")] = option(
        None, "How a micro-batch is laid out. Unset: the fastest way that is exact for the model."
    )
    micro_batch_tokens: PositiveInt | None = option(
        None, "Tokens in one forward pass, which changes memory and not the update. Unset: chosen for the device."
    )
    fsdp: str | None = option(
        None,
        "Shard the weights: full_shard, shard_grad_op, hybrid_shard or no_shard, and offload. Unset: when needed.",
        nargs="?",
        const="full_shard",
    )
    tensor_parallel_size: PositiveInt = option(1, "Processes that split each layer among them.")
    pipeline_parallel_size: PositiveInt = option(1, "Processes that each hold some of the layers. Needs megatron.")
    learner_backend: Annotated[str, one_of("torch", "megatron")] = option("torch", "What runs the model.")

    format_class: ClassVar[type[Format]]
    training_argument_rules: ClassVar[dict[str, Rule]] = training_arguments.RULES

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        resolve_inherited(cls)
        # The `__repr__` that `dataclass` writes, for this class or for a group among its bases, would show secrets.
        if "__repr__" not in vars(cls):
            parent = next(base for base in cls.__bases__ if issubclass(base, BaseConfig))
            cls.__repr__ = parent.__repr__  # type: ignore[method-assign]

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
        uses_deepspeed = os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)  # or accelerate would import it
        try:
            super().__post_init__()
        except ValueError as error:
            raise InputError(str(error)) from error
        finally:
            if uses_deepspeed is not None:
                os.environ["ACCELERATE_USE_DEEPSPEED"] = uses_deepspeed
        self.__dict__.update(kept)

    def validate(self) -> None:
        """Refuses what cannot be served. Trainers call this again, since options can be assigned at any time."""
        remember(self)
        check_values(self)
        refuse(
            fault_of(name, getattr(self, name), training_arguments.UNKNOWN, changed=not is_default(self, name))
            for name in (field.name for field in fields(TrainingArguments))
            if name not in declarations(self)  # A newer transformers has added it.
        )
        require_one_precision(self.bf16, self.fp16)
        check_launch(self)
        if (strategy := self.train_sampling_strategy) not in ("random", "sequential"):
            note_once(f'train_sampling_strategy="{strategy}" means "random" here, since no batch has padding to save.')
        check_needs(self)

    @property
    def parallelism(self) -> Parallel:
        return parallel_of(self)

    @property
    def batch_size_over_ranks(self) -> int:
        """The batch size of all devices together. Devices that split the model's layers count as one."""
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
    def shuffles_epochs(self) -> bool:
        return self.train_sampling_strategy != "sequential"

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    def resolve_max_length(self, context: int | None) -> int | None:
        """Returns `max_length` as a number, for a model that takes `context` tokens."""
        length = getattr(self, "max_length", None)
        return context if isinstance(length, str) else length

    def make_format(self, context: int | None = None) -> Format:
        """Builds the format that turns rows into sequences, for the trainer and for `burnish inspect` alike."""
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
        """Counts the dataset rows that this many optimizer steps read."""
        return num_steps * self.batch_size_over_ranks * self.gradient_accumulation_steps

    @classmethod
    def from_arguments(cls, args: Any) -> Self:
        """Returns `args` itself, or a config with the same options if it is some other `TrainingArguments`."""
        if isinstance(args, cls):
            args.validate()
            return args
        if not isinstance(args, TrainingArguments):
            raise InputError(f"args is a {type(args).__name__}. Give a {cls.__name__}.")
        if getattr(args, "deepspeed_plugin", None) is not None:  # it would also shard each model as that is loaded
            raise InputError(f"{type(args).__name__} has started DeepSpeed. Give its options to a {cls.__name__}.")
        ours = {field.name for field in fields(cls)}
        for field in fields(args):
            if field.name not in ours and not is_default(args, field.name):
                raise InputError(f"args sets {field.name}, which {cls.__name__} does not have. Give a {cls.__name__}.")
        return cls(**{field.name: getattr(args, field.name) for field in fields(args) if field.name in ours})

    def to_dict(self) -> dict[str, Any]:
        """Returns the options as `report_to` integrations record them, without their secrets."""
        options: dict[str, Any] = redacted(super().to_dict())
        return options

    def _hidden_from_transformers(self) -> dict[str, Any]:
        """Returns the values that transformers is shown in place of the options that it would misread."""
        # It would read None as False, refuse bf16 on a CPU that `use_cpu` did not ask for, and refuse hybrid_shard.
        switches = "bf16", "fp16", "activation_checkpointing", "gradient_checkpointing"
        hidden: dict[str, Any] = dict.fromkeys(switches, False)
        hidden |= dict.fromkeys(("fsdp", "fsdp_config", "deepspeed", "ddp_backend"))
        if world().size > 1:
            # accelerate sets this by default, and transformers then loads no weights on all ranks but the first.
            os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
            if not torch.cuda.is_available():  # or every rank would take itself for the only one
                hidden |= {"use_cpu": True, "dataloader_pin_memory": False}
        return hidden

    def _parse_json(self) -> None:
        for name in [
            *self._VALID_DICT_FIELDS,
            *(name for name in declarations(self) if name.endswith("_kwargs")),
        ]:
            value = getattr(self, name, None)
            if isinstance(value, str) and value.startswith("{"):
                try:
                    setattr(self, name, json.loads(value))
                except ValueError as error:
                    raise InputError(f"{name} is not valid JSON: {error}.") from error

    def _parse_length(self) -> None:
        """Turns `max_length` into a number. A command line gives it as text, since "auto" is among its values."""
        if isinstance(given := getattr(self, "max_length", None), str) and given != "auto":
            with suppress(ValueError, OverflowError):
                number = None if given.lower() in ("none", "null") else float(given)
                self.__dict__["max_length"] = int(number) if number is not None and number % 1 == 0 else number


def max_length_option(meaning: str) -> int | str | None:
    return option("auto", f"{meaning} auto: as many as the model takes. None: no limit.")


KL_PENALTY = Needs(lambda args: args.beta, "beta above 0")
_SYNC = Needs(lambda args: args.sync_ref_model, "sync_ref_model", only_warns=True, callback_may_read=True)


@dataclass
class ReferenceOptions:
    """The options of a reference model that follows the trained one."""

    sync_ref_model: Annotated[bool, KL_PENALTY] = option(False, "Move the reference towards the model now and then.")
    ref_model_mixup_alpha: Annotated[UnitFloat, _SYNC] = option(0.6, "The share of the way that the reference moves.")
    ref_model_sync_steps: Annotated[PositiveInt, _SYNC] = option(512, "Steps between two moves of the reference.")
