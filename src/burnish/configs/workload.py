"""Works out what a run will ask of memory, from its config and its rows, for trainers and `burnish inspect` alike."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from burnish.configs.base import BaseConfig, ReferenceOptions
from burnish.configs.distillation import GKDConfig, TeacherOptions
from burnish.configs.grpo import GRPOConfig
from burnish.configs.loading import load_options
from burnish.configs.online import OnlineConfig
from burnish.configs.parallel import fsdp_settings
from burnish.configs.ppo import PPOConfig
from burnish.configs.preference import DPOConfig, KTOConfig, OnlineDPOConfig
from burnish.configs.self_distillation import SelfDistillationOptions, SSDConfig
from burnish.configs.sft import SFTConfig
from burnish.data import Examples, Format
from burnish.data.formats.packing import PackedFormat
from burnish.distributed.world import world
from burnish.kernels.tree import build_tree
from burnish.model.memory.workload import MemoryOptions, OtherModel, Workload

_UNLIMITED_COMPLETION = 1024  # tokens, that are planned for where a completion has no limit


def memory_options(args: BaseConfig) -> MemoryOptions:
    checkpointing = (fsdp_settings(args) or {}).get("activation_checkpointing") or args.activation_checkpointing
    return MemoryOptions(
        args.micro_batch_tokens,
        checkpointing,
        args.activation_offloading,
        args.optimizer_offloading,
        args.torch_compile,
    )


def describe_workload(
    args: BaseConfig, format: Format, examples: Examples, given: Mapping[str, Any], *, trains: bool
) -> Workload:
    """`given` are the models that the trainer was handed beside its own, by role. The config may name others."""
    parallel = args.parallelism
    rows = args.batch_size_over_ranks * args.gradient_accumulation_steps
    rows = -(-rows * parallel.tensor * parallel.pipeline // world().size)
    if isinstance(format, PackedFormat):
        work = _of_packs(examples, rows, format)
    else:
        work = _of_examples(examples, rows, apart=isinstance(args, SFTConfig))
    work = replace(
        work,
        trains=trains,
        optimizer=str(getattr(args.optim, "value", args.optim)),
        compares_distributions=isinstance(args, TeacherOptions | SelfDistillationOptions),
        others=tuple(_other_models(args, given)),
    )
    return _with_sampling(work, args, rows) if isinstance(args, OnlineConfig | GKDConfig) else work


def _of_packs(examples: Examples, num_packs: int, format: PackedFormat) -> Workload:
    """A pack's sequences go into micro-batches one by one, but "wrapped" makes one sequence of each pack."""
    lengths, size = examples.lengths, format.pack_size
    total = int(lengths.sum())
    longest = min(size, total) if format.strategy == "wrapped" else int(lengths.max())
    return Workload(longest=longest, step_tokens=min(total, num_packs * max(size, longest)))


def _of_examples(examples: Examples, rows: int, *, apart: bool) -> Workload:
    """With `apart`, the sequences of one example may go into different micro-batches."""
    lengths, starts = examples.lengths, np.flatnonzero(np.diff(examples.owners, prepend=-1))
    totals = np.add.reduceat(lengths, starts)
    together = not apart and len(starts) < len(lengths)
    longest = len(build_tree([each.tokens for each in examples[int(totals.argmax())]])) if together else 0
    others, shared = min(rows, len(totals)) - 1, longest / totals.max() if together else 1
    step = totals.max() + min(others * totals.max(), others * totals.mean() + others**0.5 * totals.std())
    return Workload(
        longest=max(longest, int(lengths.max())),
        shortest=max(1, int(lengths.min())),
        step_tokens=math.ceil(step * shared),
        target_share=1.0 if together else float((examples.num_targets / np.maximum(lengths, 1)).max()),
    )


def _with_sampling(work: Workload, args: OnlineConfig | GKDConfig, rows: int) -> Workload:
    """`rows` are those of one rank in a step: completions where they come in generation batches, or else prompts."""
    completion = args.sampling_options()["max_tokens"] or _UNLIMITED_COMPLETION
    group, sampled, longest = getattr(args, "num_generations", 1), rows, work.longest
    if isinstance(args, OnlineConfig) and args.has_generation_batch:
        assert args.steps_per_generation
        sampled = rows * args.steps_per_generation // args.gradient_accumulation_steps
    elif isinstance(args, OnlineDPOConfig):
        sampled = rows = rows * group
    elif isinstance(args, GKDConfig) and not (args.lmbda or args.seq_kd):
        return work
    return replace(
        work,
        completion=completion * (group if isinstance(args, OnlineDPOConfig) else 1),
        prefix=longest * (group > 1),
        step_tokens=rows * completion + -(-rows // group) * longest,
        target_share=1.0,
        sampled_rows=0 if args.uses_vllm_servers else sampled * (1 + args.max_staleness),
        cached_tokens=completion + longest / group,
    )


def _other_models(args: Any, given: Mapping[str, Any]) -> list[OtherModel]:
    trust = load_options(args)[1]
    found = [OtherModel(model, trust_remote_code=trust) for role, model in given.items() if role.startswith("reward")]
    if _keeps_reference(args):
        follows = bool(getattr(args, "sync_ref_model", False)) and args.ref_model_mixup_alpha < 1
        found.append(OtherModel(given.get("reference"), trust_remote_code=trust, is_average=follows))
    if isinstance(args, TeacherOptions):
        teachers = [model for role, model in given.items() if role.startswith("teacher")]
        assert not isinstance(args.teacher_model_init_kwargs, str)
        options = dict(args.teacher_model_init_kwargs or {}) | {"revision": args.teacher_model_revision}
        found += [OtherModel(each, options, trust) for each in teachers or [args.teacher_model_name_or_path]]
    if isinstance(args, SelfDistillationOptions) and args.teacher_model_kind != "live":
        found.append(OtherModel(is_average=args.teacher_model_kind == "ema"))
    if isinstance(args, SSDConfig) and not args.sample_from_live_model:
        found.append(OtherModel())
    if isinstance(args, PPOConfig) or (isinstance(args, GRPOConfig) and args.advantage_estimator == "gae"):
        critic = given.get("critic") or args.critic_model_name_or_path
        found.append(OtherModel(critic, trust_remote_code=trust, is_whole=True))
    return found


def _keeps_reference(args: BaseConfig) -> bool:
    if isinstance(args, DPOConfig | KTOConfig):
        return not args.precompute_ref_log_probs  # or else it is freed before training
    if isinstance(args, PPOConfig):
        return bool(args.kl_coef)
    return isinstance(args, OnlineDPOConfig) or (isinstance(args, ReferenceOptions) and bool(args.beta))
