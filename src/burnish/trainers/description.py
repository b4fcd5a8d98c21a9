"""Describes a run in plain values: its settings, its opening lines, and what checkpoints, record and card say."""

import inspect
import platform
import textwrap
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import xxhash

from burnish.algorithms.base import Algorithm
from burnish.algorithms.online import Online
from burnish.chat import Chat
from burnish.configs.base import BaseConfig
from burnish.configs.loading import load_options
from burnish.configs.options import has_effect
from burnish.data.formats.packing import PackedFormat
from burnish.data.formats.preferences import PreferenceFormat, RewardFormat
from burnish.data.readers.rows import digest
from burnish.distributed.world import world
from burnish.learner import Learner
from burnish.model.adapter_base import plain_name
from burnish.model.hardware import precision_name
from burnish.model.load import active_adapter, has_adapter
from burnish.model.memory.report import describe_plan
from burnish.rollouts.rewards import Rewards
from burnish.runtime import version_of
from burnish.runtime.records import Json
from burnish.runtime.redaction import redacted
from burnish.runtime.serialization import State, dtype_name
from burnish.trainers.method import Method, Models
from burnish.trainers.optimizers import is_greater_better
from burnish.training.checkpoint.best import BestSettings
from burnish.training.loop import LoopSettings
from burnish.training.monitoring.progress import CompletionTable
from burnish.training.monitoring.record import Recorder, Unrecorded
from burnish.training.monitoring.samples import SampleDescriber
from burnish.training.split import EvaluationSets, Split

_LIBRARIES = ("burnish", "torch", "transformers", "tokenizers", "peft", "datasets", "accelerate", "numpy")
_STREAM_START = 32  # sequences: how far a stream is read depends on the run's length, so only its start is hashed
# Options that start so say how a run is watched and kept, and nothing about what it learns.
_NOT_LEARNED_FROM = """output_dir resume_from logging_ log_ save_ eval_ per_device_eval_ do_ hub_ push_to_hub trackio_
    report_to run_name project disable_tqdm load_best restore_callback include_for include_num batch_eval
    prediction_ dataset_num_proc num_completions_to_print num_generations_eval vllm_server_ vllm_weight"""
_ON_THE_CARD = """learning_rate lr_scheduler_type per_device_train_batch_size gradient_accumulation_steps max_length
    loss_type beta num_generations max_completion_length temperature seed"""


def loop_settings(args: BaseConfig, split: Split, max_steps: int) -> LoopSettings:
    return LoopSettings(
        max_steps=max_steps,
        num_rows=split.examples.report.num_rows,
        show_bar=args.shows_bars,
        eval_on_start=bool(args.eval_on_start),
    )


def opening(args: BaseConfig, split: Split, models: Models, algorithm: Algorithm, max_steps: int) -> str:
    """What a run says before its first step: what it trains, how much at a time, and its plan for memory."""
    learner = models.learner
    lines = [f"Training {_trained_share(learner)}."]
    if has_adapter(learner.model):
        lines.append(f"Adapter: {_adapter(learner.model)}")
    if models.critic:
        lines.append(f"Critic: {_trained_share(models.critic)}")
    lines.append(f"Steps: {max_steps:,}, of {_step_size(args, split, algorithm)}")
    lines.append(describe_plan(learner.memory.plan))
    return "\n".join(
        textwrap.fill(line, 78, initial_indent="  " * bool(n), subsequent_indent="    ") for n, line in enumerate(lines)
    )


def best_settings(args: BaseConfig) -> BestSettings:
    metric = args.metric_for_best_model
    return BestSettings(
        metric=None if metric is None else "eval_" + metric.removeprefix("eval_"),
        greater_is_better=is_greater_better(args),
        load_at_end=bool(args.load_best_model_at_end),
        save_on_best=args.save_strategy == "best",
        evaluates=args.eval_strategy != "no",
    )


def describe_run(method: Method[Any], split: Split, models: Models, first_digests: dict[str, str]) -> State:
    """What checkpoints say that the run was given, without any secret. These keys are a stored format."""
    args, model, rewards = method.args, models.learner.model, method.rollouts.rewards
    options = {name: value for name, value in redacted(args).items() if _is_learned_from(args, name)}
    options["model_init_kwargs"] = redacted(load_options(args)[0])
    options["num_processes"] = world().size
    options.pop("fp16", None)  # older checkpoints have False for what is now unset, and the precision says more
    options["precision"] = precision_name(models.learner.policy.dtype)
    options |= redacted({"model": model.name_or_path, "rewards": rewards.names if rewards else None})
    options["peft_config"] = adapter = redacted(getattr(model, "active_peft_config", None)) or {}
    for name in ("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version"):
        adapter.pop(name, None)
    templates = repr(split.chat.processing_class.chat_template).encode(errors="backslashreplace")
    given = {
        "method": method.name,
        "options": options,
        "template": xxhash.xxh3_64_hexdigest(templates),
        "weights": _weight_digests(args, models, first_digests),
        "batch_size": args.batch_size_over_ranks,
        "data": _data_digests(split),
    }
    dates = {name: chat.template_date for name, chat in chats(method, split).items()}
    return {"given": given, "dates": {name: date.isoformat() for name, date in dates.items() if date}}


def chats(method: Method[Any], split: Split) -> dict[str, Chat]:
    """Every chat template that the run renders: the model's, and those of reward models that have needed theirs."""
    models = enumerate(method.rollouts.reward_models)
    return {"policy": split.chat} | {f"reward/{n}": model.chat for n, model in models if "chat" in vars(model)}


def card_settings(method: Method[Any]) -> dict[str, Any]:
    """The options that the model card quotes."""
    args = method.args
    values = {name: getattr(args, name, None) for name in _ON_THE_CARD.split()}
    values["max_length"] = args.resolve_max_length(method.context_length)
    settings = {name: getattr(value, "value", value) for name, value in values.items() if value is not None}
    # A variable that holds text may hold anything, so only switches are quoted.
    return settings | {name: on for name, on in (args.chat_template_kwargs or {}).items() if isinstance(on, bool)}


def make_recorder(
    method: Method[Any], split: Split, held_out: EvaluationSets, learner: Learner, facts: Json
) -> Recorder:
    """A recorder for one call of `train()`, which touches no file until it begins. `facts` go into its `run.json`."""
    args, rewards = method.args, method.rollouts.rewards
    weights = dict(zip(rewards.names, rewards.weights.tolist(), strict=True)) if rewards else {}
    table = None
    if rewards and args.log_completions:
        table = CompletionTable(split.chat, rewards.names, args.num_completions_to_print, args.log_unique_prompts)
    paired = isinstance(split.format, PreferenceFormat | RewardFormat)
    return (Recorder if world().is_first else Unrecorded)(
        Path(args.output_dir),
        lambda: _record_facts(method, split, learner) | facts | {"rewards": weights},
        partial(_record_data, split, held_out, cache(_dataset)),
        SampleDescriber(split.chat, weights, ("chosen", "rejected") if paired else ()),
        table,
    )


def _is_learned_from(args: BaseConfig, name: str) -> bool:
    return not name.startswith(tuple(_NOT_LEARNED_FROM.split())) and has_effect(args, name)


def _weight_digests(args: BaseConfig, models: Models, first_digests: dict[str, str]) -> dict[str, str]:
    """Digests of the weights that checkpoints rely on and do not hold, such as a reference that has been freed."""
    digests = dict(first_digests)
    if "reference" in digests or not getattr(args, "precompute_ref_log_probs", False):
        del digests["initial"]
    own = models.critic.storage.digests() if models.critic else {}
    return digests | {f"critic's {kind}": own[kind] for kind in ("frozen", "replaced") if kind in own}


def _data_digests(split: Split) -> State:
    rows, examples = split.rows, split.examples
    # Tokens are all that most methods read. Rewards also read columns, and models see images.
    reads_rows = (examples.columns or examples.media_rows) and not rows.is_stream
    return {
        "num_rows": examples.report.num_rows,
        "num_sequences": len(examples.owners),
        "tokens": examples.digest(len(examples.owners)),
        "source": rows.fingerprint() if reads_rows else None,
    }


def _record_facts(method: Method[Any], split: Split, learner: Learner) -> Json:
    args, rollouts, model = method.args, method.rollouts, learner.model
    schemas = rollouts.environments.tool_schemas.schemas.values() if rollouts.environments else ()
    given = {
        "tools": sorted({schema["function"]["name"] for offered in schemas for schema in offered}),
        "rollout_func": rollouts.rollout_func,
        "quantization": getattr(model, "quantization_method", None),
        **{f"{role}_model": other.model.name_or_path for role, other in learner.attached.items()},
        "chat_template": _hash(split.chat.processing_class.chat_template),
    }
    facts: Json = redacted(
        {
            "name": args.run_name or Path(args.output_dir).resolve().name,
            "model": model.name_or_path,
            "config": args,
            "peft": getattr(model, "active_peft_config", None),
            "given": given,
            "chosen": _chosen(learner),
        }
    )
    versions = {"python": platform.python_version()} | {name: version_of(name) for name in _LIBRARIES}
    return facts | {"reward_digests": _reward_digests(rollouts.rewards), "versions": versions}


def _reward_digests(rewards: Rewards | None) -> dict[str, str]:
    """A hash of each function's source, since a reward that is edited between two runs keeps its name."""
    digests = {}
    for name, func in zip(rewards.names, rewards.funcs, strict=False) if rewards else ():
        bound: list[Any] = []
        while isinstance(func, partial):
            bound, func = [*bound, func.args, func.keywords], func.func
        with suppress(OSError, TypeError):  # a function that was typed at a prompt has no source
            digests[name] = _hash((inspect.getsource(func if inspect.isroutine(func) else type(func)), redacted(bound)))
    return digests


def _record_data(split: Split, held_out: EvaluationSets, describe: Callable[[Split], Json]) -> Json:
    report, reports = split.examples.report, {title: each.examples.report for title, each in held_out.prepared.items()}
    facts: Json = redacted({"data": report, "eval_data": reports, "data_summary": str(report)})
    splits = {"train_dataset": split} | held_out.prepared
    return facts | {"datasets": {title: describe(each) for title, each in splits.items()}}


def _dataset(split: Split) -> Json:
    """A dataset's entry in the record. Two sets that share one of their `digests` hold the same data."""
    rows, examples = split.rows, split.examples
    source, size = rows.fingerprint(), len(examples.owners)
    tokens = examples.digest(min(size, _STREAM_START) if rows.is_stream else size)
    # The same rows have other tokens for another model. Rewards and images are not in the tokens at all.
    digests = [source] if source and (examples.columns or examples.media_rows) else [source, tokens]
    facts: Json = redacted({"name": rows.name, "is_stream": rows.is_stream, "summary": str(examples.report)})
    return facts | {"digests": list(filter(None, digests))}


def _hash(value: Any) -> str:
    return digest([ascii(value).encode()])[:8]


def _chosen(learner: Learner) -> Json:
    """What the run chose by itself."""
    policy = learner.policy
    return {
        "device": str(policy.device),
        "hardware": torch.cuda.get_device_name(policy.device) if policy.device.type == "cuda" else platform.machine(),
        "processes": world().size,
        "threads": torch.get_num_threads(),
        "precision": dtype_name(policy.dtype),
        "layout": policy.layout,
        "micro_batch_tokens": learner.memory.budget,
        "optimizer": type(learner.optimizer).__name__,
        "parameters": learner.model.num_parameters(),
        "trained_parameters": _num_trained(learner),
    }


def _num_trained(learner: Learner) -> int:
    return sum(master.numel() for master in learner.policy.weights.masters)


def _trained_share(learner: Learner) -> str:
    trained, total = _num_trained(learner), learner.model.num_parameters()
    if trained == total:
        return f"all {total:,} parameters"
    return f"{trained:,} of {total:,} parameters ({100 * trained / total:.3g}%)"


def _adapter(model: Any) -> str:
    """The adapter's kind, and the modules that it trains. They are read off the model, whatever its config asked."""
    name = active_adapter(model)
    config, adapted, whole = model.peft_config[name], dict[str, None](), dict[str, None]()
    for path, parameter in model.named_parameters():
        if parameter.requires_grad:
            # peft keeps its tensors under `module.<role>.<adapter>`, perhaps with wrappers between module and role.
            parts = [part for part in plain_name(path).split(".") if not part.isdigit()]
            place = parts.index(name) - 1 if name in parts else len(parts)
            is_whole = name not in parts or parts[place] == "modules_to_save"
            (whole if is_whole else adapted)[parts[place - 1]] = None
    kind = type(config).__name__.removesuffix("Config").replace("Lora", "LoRA")
    rank = f" of rank {config.r}" if getattr(config, "r", None) else ""
    return f"{kind}{rank} on {', '.join(adapted)}" + (f"; trained in full: {', '.join(whole)}" if whole else "")


def _step_size(args: BaseConfig, split: Split, algorithm: Algorithm) -> str:
    if not isinstance(algorithm, Online):
        size = min(args.rows_for_steps(1), len(split.examples))
        return f"{size:,} {'pack' if isinstance(split.format, PackedFormat) else 'row'}{'s' * (size != 1)} each"
    settings = algorithm.setup.generation
    n, parts = settings.num_generations, settings.steps_per_generation
    prompts = min(settings.batch_size * parts // n, len(algorithm.setup.prompts))
    size = round(prompts * n * settings.accumulation_steps / parts)
    return f"{size:,} completions each, sampled {prompts:,} prompt{'s' * (prompts != 1)} x {n} at a time"
