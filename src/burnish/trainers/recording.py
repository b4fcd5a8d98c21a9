"""Tells the record what only a trainer knows: its options, what chose itself, and its data."""

import inspect
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from burnish.data.formats.preferences import PreferenceFormat, RewardFormat
from burnish.data.readers.rows import digest
from burnish.distributed.world import world
from burnish.runtime.records import Json
from burnish.runtime.redaction import redacted
from burnish.runtime.versions import version_of
from burnish.trainers.split import Split
from burnish.training.monitoring.progress import CompletionTable
from burnish.training.monitoring.record import Recorder, Unrecorded
from burnish.training.monitoring.samples import SampleDescriber

if TYPE_CHECKING:
    from burnish.trainers.base import BaseTrainer

_LIBRARIES = ("burnish", "torch", "transformers", "tokenizers", "peft", "datasets", "accelerate", "numpy")
_STREAM_START = 32  # sequences: how far a stream is read depends on the run's length, so only its start is hashed


def recorder_for(trainer: "BaseTrainer[Any]", headline: str) -> Recorder:
    """A recorder for one call of `train()`. It touches no file until it begins."""
    args, rewards = trainer.args, getattr(trainer, "_rewards", None)
    weights = dict(zip(rewards.names, rewards.weights.tolist(), strict=True)) if rewards else {}
    table = None
    if rewards and args.log_completions:
        table = CompletionTable(trainer.chat, rewards.names, args.num_completions_to_print, args.log_unique_prompts)
    paired = isinstance(trainer._format(), PreferenceFormat | RewardFormat)
    describer = SampleDescriber(trainer.chat, weights, ("chosen", "rejected") if paired else ())
    facts = {"headline": headline, "rewards": weights}
    recorder = Recorder if world().is_first else Unrecorded
    data = partial(_data, trainer, cache(_dataset))
    return recorder(Path(args.output_dir), lambda: _facts(trainer) | facts, data, describer, table)


def _facts(trainer: "BaseTrainer[Any]") -> Json:
    args, model = trainer.args, trainer.model
    facts: Json = redacted(
        {
            "name": args.run_name or Path(args.output_dir).resolve().name,
            "trainer": type(trainer).__name__,
            "model": model.name_or_path,
            "max_steps": trainer.state.max_steps,
            "config": args,
            "peft": getattr(model, "active_peft_config", None),
            "given": _given(trainer),
            "chosen": _chosen(trainer),
        }
    )
    return facts | {"reward_digests": _reward_digests(trainer), "versions": _versions()}


def _given(trainer: "BaseTrainer[Any]") -> Json:
    """What a trainer is given beside its options, its rewards and its data."""
    environments = getattr(trainer, "_environments", None)
    schemas = environments.tool_schemas.schemas.values() if environments else ()
    return {
        "tools": sorted({schema["function"]["name"] for offered in schemas for schema in offered}),
        "rollout_func": getattr(trainer, "_rollout_func", None),
        "quantization": getattr(trainer.model, "quantization_method", None),
        **{f"{role}_model": other.model.name_or_path for role, other in trainer.learner.attached.items()},
        "chat_template": _hash(trainer.processing_class.chat_template),
    }


def _reward_digests(trainer: "BaseTrainer[Any]") -> dict[str, str]:
    """A hash of each function's source, since a reward that is edited between two runs keeps its name."""
    rewards, digests = getattr(trainer, "_rewards", None), {}
    for name, func in zip(rewards.names, rewards.funcs, strict=False) if rewards else ():
        bound: list[Any] = []
        while isinstance(func, partial):
            bound, func = [*bound, func.args, func.keywords], func.func
        with suppress(OSError, TypeError):  # a function that was typed at a prompt has no source
            digests[name] = _hash((inspect.getsource(func if inspect.isroutine(func) else type(func)), redacted(bound)))
    return digests


def _data(trainer: "BaseTrainer[Any]", describe: Callable[[Split], Json]) -> Json:
    report, held_out = trainer._examples.report, trainer._evaluation._prepared
    splits = {"train_dataset": trainer._split} | {title: split for title, (_, split) in held_out.items()}
    facts: Json = redacted({"data": report, "eval_data": trainer._evaluation.reports(), "data_summary": str(report)})
    return facts | {"datasets": {title: describe(split) for title, split in splits.items()}}


def _dataset(split: Split) -> Json:
    """Two sets that share one of their `digests` hold the same data."""
    rows, examples = split.rows, split.examples
    source, size = rows.fingerprint(), len(examples.owners)
    tokens = examples.digest(min(size, _STREAM_START) if rows.is_stream else size)
    # The same rows have other tokens for another model. Rewards and images are not in the tokens at all.
    digests = [source] if source and (examples.columns or examples.originals) else [source, tokens]
    facts: Json = redacted({"name": rows.name, "is_stream": rows.is_stream, "summary": str(examples.report)})
    return facts | {"digests": list(filter(None, digests))}


def _hash(value: Any) -> str:
    return digest([ascii(value).encode()])[:8]


def _chosen(trainer: "BaseTrainer[Any]") -> Json:
    learner, policy = trainer.learner, trainer.learner.policy
    return {
        "device": str(policy.device),
        "hardware": torch.cuda.get_device_name(policy.device) if policy.device.type == "cuda" else platform.machine(),
        "processes": world().size,
        "threads": torch.get_num_threads(),
        "precision": str(policy.dtype).removeprefix("torch."),
        "layout": policy.layout,
        "micro_batch_tokens": learner.memory.budget,
        "optimizer": type(learner.optimizer).__name__,
        "parameters": trainer.model.num_parameters(),
        "trained_parameters": sum(master.numel() for master in policy.weights.masters),
    }


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version_of(name) for name in _LIBRARIES}
