"""Tells the record what only a trainer knows: its options, what chose itself, and its data."""

import platform
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from burnish.data.preferences import PreferenceFormat, RewardFormat
from burnish.records import Json
from burnish.training.completions import CompletionTable
from burnish.training.record import Recorder, Unrecorded
from burnish.training.redaction import redacted
from burnish.training.samples import Describer
from burnish.versions import version_of
from burnish.world import world

if TYPE_CHECKING:
    from burnish.trainers.base import BaseTrainer

_LIBRARIES = ("burnish", "torch", "transformers", "tokenizers", "peft", "datasets", "accelerate", "numpy")


def recorder_for(trainer: "BaseTrainer[Any]", headline: str) -> Recorder:
    """A recorder for one call of `train()`. It touches no file until it begins."""
    args, rewards = trainer.args, getattr(trainer, "_rewards", None)
    weights = dict(zip(rewards.names, rewards.weights.tolist(), strict=True)) if rewards else {}
    table = None
    if rewards and args.log_completions:
        table = CompletionTable(trainer.chat, rewards.names, args.num_completions_to_print, args.log_unique_prompts)
    paired = isinstance(trainer._format(), PreferenceFormat | RewardFormat)
    describer = Describer(trainer.chat, weights, ("chosen", "rejected") if paired else ())
    facts = {"headline": headline, "rewards": weights}
    recorder = Recorder if world().is_first else Unrecorded
    return recorder(Path(args.output_dir), lambda: _facts(trainer) | facts, describer, table)


def _facts(trainer: "BaseTrainer[Any]") -> Json:
    args, model, report = trainer.args, trainer.model, trainer._examples.report
    facts: Json = redacted(
        {
            "name": args.run_name or Path(args.output_dir).resolve().name,
            "trainer": type(trainer).__name__,
            "model": model.name_or_path,
            "max_steps": trainer.state.max_steps,
            "config": args,
            "peft": getattr(model, "active_peft_config", None),
            "chosen": _chosen(trainer),
            "data": report,
            "eval_data": trainer._evaluation.reports(),
            "data_summary": str(report),
        }
    )
    return facts | {"versions": _versions()}


def _chosen(trainer: "BaseTrainer[Any]") -> Json:
    learner, policy = trainer.learner, trainer.learner.policy
    return {
        "device": str(policy.device),
        "hardware": torch.cuda.get_device_name(policy.device) if policy.device.type == "cuda" else platform.machine(),
        "processes": world().size,
        "threads": torch.get_num_threads(),
        "precision": str(policy.dtype).removeprefix("torch."),
        "layout": policy.layout,
        "micro_batch_tokens": learner._memory.budget,
        "optimizer": type(learner.optimizer).__name__,
        "parameters": trainer.model.num_parameters(),
        "trained_parameters": sum(master.numel() for master in policy.weights.masters),
    }


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version_of(name) for name in _LIBRARIES}
