"""A command's --help: the flags that most runs need, explained, and then the rest by name."""

import dataclasses
import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from burnish.cli.arguments import CommandArguments, ModelConfig, ScriptArguments
from burnish.cli.mixture import DatasetMixtureConfig
from burnish.configs.options import declarations, honoured_options

# transformers explains its own fields at too great a length for this list.
_TRAINING = {
    "output_dir": "Where to save. Unset: trainer_output.",
    "learning_rate": "The peak learning rate.",
    "num_train_epochs": "Passes over the dataset.",
    "max_steps": "Updates to make; -1 counts epochs.",
    "per_device_train_batch_size": "Sequences in a batch.",
    "gradient_accumulation_steps": "Batches in an update.",
    "lr_scheduler_type": "Such as linear, cosine or constant.",
    "warmup_steps": "Steps, or below 1 a share of the run.",
    "logging_steps": "Log every this many steps.",
    "save_steps": "Save a checkpoint every this many steps.",
    "resume_from_checkpoint": "A checkpoint to go on from. Bare: the newest.",
    "seed": "Seeds all that is random.",
}
_EVALUATION = {
    "eval_strategy": "Evaluate by steps or by epoch.",
    "eval_steps": "Evaluate every this many steps.",
    "eval_dataset_name": "Its rows. Unset: the dataset's test split.",
}
_BRIEF = {
    **_TRAINING,
    **_EVALUATION,
    "dataset_name": "A hub name, a folder, a glob or a data file.",
    "column": 'Rename a column: question="My Name".',
    "lora_target_modules": "Names, a regular expression or all-linear.",
    "reward_weights": "One weight for each reward. Unset: all 1.",
    "trust_remote_code": "Run Python code that ships with the model.",
}
# transformers' own, and too rare to earn a place in a list that must stay short enough to read.
_UNLISTED = """accelerator_config batch_eval_metrics data_seed disable_tqdm eval_delay eval_do_concat_batches
    gradient_checkpointing greater_is_better hub_always_push hub_revision hub_token include_for_metrics
    include_num_input_tokens_seen log_level logging_first_step logging_strategy lr_scheduler_kwargs optim_args
    prediction_loss_only project restore_callback_states_from_checkpoint tf32 torch_compile_backend trackio_bucket_id
    trackio_space_id trackio_static_space_id train_sampling_strategy eval_on_start hub_strategy save_only_model
    parallelism_config full_determinism adam_epsilon hub_private_repo adam_beta2"""
# These tune a correction or a connection whose own switch is listed.
_FINE = """geo_mask_high geo_mask_low product_mask_high product_mask_low sequence_tis_ratio_clip_high
    token_tis_ratio_clip_high token_mask_is_threshold_high token_mask_is_threshold_low outlier_token_is_threshold_high
    outlier_token_is_threshold_low vllm_importance_sampling_cap vllm_importance_sampling_clip_max
    vllm_importance_sampling_clip_min vllm_importance_sampling_mode vllm_server_host vllm_server_port
    vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos sapo_temperature_neg sapo_temperature_pos clip_cov_lb
    clip_cov_ub entropy_coef_delta entropy_coef_max entropy_coef_min"""
_SCALING = """accelerate_config deepspeed env_file fsdp fsdp_config launcher learner_backend max_restarts num_processes
    pipeline_parallel_size ray_address tensor_parallel_size"""
_COLUMN = 33


def asks_for_help(words: Sequence[str]) -> bool:
    return "--help" in words or "-h" in words


def method_help(name: str, summary: str, extras: Sequence[type], config: Any, highlights: Sequence[str]) -> str:
    fields = {
        field.name: field
        for cls in (ModelConfig, CommandArguments, DatasetMixtureConfig, *extras, config)
        for field in dataclasses.fields(cls)
        if field.init and not field.metadata.get("help", "").startswith("No effect")
    }

    def served(*classes: type) -> list[str]:
        return [field.name for cls in classes for field in dataclasses.fields(cls) if field.name in fields]

    sections = {
        "Required": ["model_name_or_path", "dataset_name"],
        " and ".join(extra.__name__.removesuffix("Arguments") for extra in extras).capitalize(): served(*extras),
        name.upper(): highlights,
        "Training and evaluation": [*_TRAINING, *_EVALUATION],
        "LoRA": ["use_peft", "lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "load_in_4bit"],
        "Loading": [
            "column",
            "dataset_config",
            "dataset_train_split",
            "dataset_streaming",
            "dtype",
            "trust_remote_code",
        ],
    }
    sections = {title: options for title, options in sections.items() if options}
    explained = {option for options in sections.values() for option in options}
    others = (
        set(honoured_options(config)) | set(served(ModelConfig, CommandArguments, DatasetMixtureConfig))
    ) - explained
    unlisted = {*_UNLISTED.split(), *_FINE.split(), *_SCALING.split()}
    return "\n\n".join(
        [
            f"usage: burnish {name} [--config FILE.yaml] [flags]",
            _wrap(f"{summary} Any flag can also be a key in the YAML file, which flags override."),
            *(f"{title}:\n{_explain(fields[option] for option in options)}" for title, options in sections.items()),
            f"Several GPUs, and secrets:\n{_name(_SCALING.split())}",
            f"Less common (TRL's others are honoured, without effect, or refused):\n{_name(others - unlisted)}",
        ]
    )


def inspect_help(name: str, summary: str, own: type) -> str:
    fields = {field.name: field for cls in (ModelConfig, ScriptArguments) for field in dataclasses.fields(cls)}
    return "\n\n".join(
        [
            f"usage: burnish {name} [--config FILE.yaml] [training flags] [flags]",
            _wrap(f"{summary} It prints the data report and some rows, with their trained spans, stops and bridges."),
            f"Required:\n{_explain(fields[option] for option in ('model_name_or_path', 'dataset_name'))}",
            f"Inspect:\n{_explain(dataclasses.fields(own))}",
            _wrap("It also takes the flags of any method, such as --assistant_only_loss: see `burnish sft --help`."),
        ]
    )


def command_help(name: str, summary: str, sections: Mapping[str, type], closing: str | None = None) -> str:
    """Writes the help of a command that does not train. Fields without a help text are listed by name."""
    parts, others = [f"usage: burnish {name} [--config FILE.yaml] [flags]", _wrap(summary)], list[str]()
    for title, cls in sections.items():
        parts.append(f"{title}:\n{_explain((field for field in dataclasses.fields(cls) if field.metadata), brief={})}")
        others += [field.name for field in dataclasses.fields(cls) if not field.metadata]
    parts += [f"Less common:\n{_name(others)}"] if others else []
    return "\n\n".join([*parts, *([_wrap(closing)] if closing else [])])


def script_help(prog: str, description: str | None, classes: Sequence[Any]) -> str:
    parts = [f"usage: {prog} [--config FILE.yaml] [flags]", *([_wrap(description)] if description else [])]
    for cls in classes:
        fields = [field for field in dataclasses.fields(cls) if field.init]
        # A config has too many options to explain each, so most of them are only named.
        declared = declarations(cls) if hasattr(cls, "training_argument_rules") else {}
        explained = _explain(field for field in fields if field.name not in declared or field.name in _TRAINING)
        named = _name(honoured_options(cls) - _TRAINING.keys()) if declared else ""
        parts.append(f"{cls.__name__}:\n{explained}\n{named}".rstrip())
    return "\n\n".join(parts)


def _name(options: Iterable[str]) -> str:
    return _wrap(" ".join(f"--{option}" for option in sorted(options)), first="  ", rest="  ")


def _explain(fields: Iterable[dataclasses.Field[Any]], brief: Mapping[str, str] = _BRIEF) -> str:
    lines = []
    for field in fields:
        meaning = brief.get(field.name) or field.metadata.get("help", "")
        is_unset = any(field.default is unset for unset in (None, False, dataclasses.MISSING))
        text, flag = meaning if is_unset else f"{meaning} [{field.default}]".lstrip(), f"  --{field.name}"
        lines.append(_wrap(text, first=f"{flag} ".ljust(_COLUMN), rest=" " * _COLUMN) or flag)
    return "\n".join(lines)


def _wrap(text: str, *, first: str = "", rest: str = "") -> str:
    width = min(max(shutil.get_terminal_size().columns, 80), 120)
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)
