"""Reads a DeepSpeed config as FSDP's settings, without DeepSpeed. Keys are named by their paths, as in `bf16.enabled`.

Only the stage and the offloading are carried over. Any other key must tune speed alone, or agree with the options.
"""

import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from burnish.configs.options import read_mapping
from burnish.configs.rules import SWITCH, NoEffect, Refused, Rule, fault_of, one_of, refuse, table
from burnish.runtime.logs import warn_once

_STRATEGIES = ("no_shard", "shard_grad_op", "shard_grad_op", "full_shard")  # by stage
_STAGE, _OPTIMIZER, _WEIGHTS = (
    f"zero_optimization.{key}" for key in ("stage", "offload_optimizer.device", "offload_param.device")
)
# accelerate's names for some keys, each with its variable and the value that it has when unset.
_OF_ACCELERATE = {
    "zero_stage": (_STAGE, "ACCELERATE_DEEPSPEED_ZERO_STAGE", 2),
    "offload_optimizer_device": (_OPTIMIZER, "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "none"),
    "offload_param_device": (_WEIGHTS, "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE", "none"),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "auto"),
    "gradient_clipping": ("gradient_clipping", "ACCELERATE_GRADIENT_CLIPPING", "auto"),
}
_ACCELERATES_OWN = """deepspeed_config_file deepspeed_exclusion_filter deepspeed_hostfile deepspeed_inclusion_filter
    deepspeed_moe_layer_cls_names deepspeed_multinode_launcher offload_optimizer_nvme_path offload_param_nvme_path
    zero3_init_flag zero3_save_16bit_model"""

_TUNING_OF_ZERO = """allgather_bucket_size allgather_partitions contiguous_gradients cpu_offload_use_pin_memory
    elastic_checkpoint gather_16bit_weights_on_model_save ignore_unused_parameters legacy_stage1 load_from_fp32_weights
    log_trace_cache_warnings memory_efficient_linear mics_hierarchical_params_gather mics_shard_size overlap_comm
    reduce_bucket_size reduce_scatter round_robin_gradients sub_group_size use_multi_rank_bucket_allreduce
    zero_hpz_partition_size stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save
    stage3_max_live_parameters stage3_max_reuse_distance stage3_model_persistence_threshold
    stage3_module_granularity_threshold stage3_param_persistence_threshold stage3_prefetch_bucket_size
    stage3_use_all_reduce_for_fetch_params offload_optimizer.* offload_param.*"""
# The first pattern that matches a key gives its rule.
_RULES: dict[str, Rule] = table(
    {
        _STAGE: one_of(0, 1, 2, 3, "auto"),
        f"{_OPTIMIZER} {_WEIGHTS}": Refused(
            'burnish offloads only to memory. Use "cpu" or "none".', lambda value: value in ("cpu", "none", "auto")
        ),
        "zero_optimization.cpu_offload zero_optimization.cpu_offload_params": SWITCH,
        "optimizer.type": Refused(
            'Leave out "optimizer", and choose one with optim.', lambda value: str(value).lower() in ("adam", "adamw")
        ),
        " ".join(f"zero_optimization.{key}" for key in _TUNING_OF_ZERO.split()): NoEffect(),
        # `check_against` compares these with the options.
        """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping bf16.enabled
        fp16.enabled optimizer.params.lr optimizer.params.betas optimizer.params.eps
        optimizer.params.weight_decay""": NoEffect(),
        """fp16.* optimizer.params.torch_adam optimizer.params.adam_w_mode activation_checkpointing.* aio.* checkpoint.*
        communication_data_type data_types.grad_accum_dtype gradient_predivide_factor prescale_gradients
        sparse_gradients zero_allow_untested_optimizer zero_force_ds_cpu_optimizer steps_per_print dump_state
        memory_breakdown wall_clock_breakdown""": NoEffect(),
        """comms_logger.enabled csv_monitor.enabled flops_profiler.enabled tensorboard.enabled
        wandb.enabled""": NoEffect("Use report_to for logs."),
        "comms_logger.* csv_monitor.* flops_profiler.* tensorboard.* wandb.*": NoEffect(),
    }
)
_UNKNOWN = Refused("It may change the training, and burnish does not know it. Leave it out.")
_SCHEDULER = (
    "deepspeed's scheduler is not supported, since it gives other rates than transformers' schedules. Leave it out, "
    'and set lr_scheduler_type: the nearest are "constant_with_warmup" to WarmupLR and "linear" to WarmupDecayLR.'
)
_ADAM_DEFAULTS = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}  # DeepSpeed's


def deepspeed_keys(option: Any) -> dict[str, Any] | None:
    """Returns the keys of the option `deepspeed`, or else of what `accelerate launch` has left in the environment."""
    if option:
        return dict(_flattened(read_mapping(option, "deepspeed")))
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() not in ("true", "1"):
        return None
    given: dict[str, Any] = {"deepspeed_config_file": os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")}
    for name, (_, variable, _) in _OF_ACCELERATE.items():
        if variable in os.environ:
            given[name] = _as_number(os.environ[variable])
    return from_accelerate(given)


def from_accelerate(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that accelerate's `deepspeed_config` stands for. In a file, they fill in what is auto."""
    known = (*_OF_ACCELERATE, *_ACCELERATES_OWN.split())
    refuse(fault_of(f"deepspeed_config's {name}", given[name], _UNKNOWN) for name in given if name not in known)
    keys = {key: unset if given.get(name) is None else given[name] for name, (key, _, unset) in _OF_ACCELERATE.items()}
    if (file := given.get("deepspeed_config_file")) in (None, "none"):
        return keys
    in_file = _flattened(read_mapping(file, "deepspeed_config_file"))
    return {key: keys.get(key, value) if value == "auto" else value for key, value in in_file}


def as_fsdp(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `fsdp_config` that shards at least what the ZeRO stage does."""
    stage = keys.get(_STAGE, 0)
    stage = int(stage) if stage in (0, 1, 2, 3) else 2
    optimizer = keys.get(_OPTIMIZER) == "cpu" or keys.get("zero_optimization.cpu_offload")
    weights = keys.get(_WEIGHTS) == "cpu" or keys.get("zero_optimization.cpu_offload_params")
    # DeepSpeed offloads only what its stage shards.
    offloads = bool((optimizer and stage > 0) or (weights and stage == 3))
    return {"sharding_strategy": _STRATEGIES[stage], "cpu_offload": offloads}


def check_against(args: Any) -> None:
    """Refuses every key that would make DeepSpeed train otherwise than a config's options say, and says what runs."""
    if (keys := deepspeed_keys(args.deepspeed)) is None:
        return
    faults = [
        _SCHEDULER
        if key.startswith("scheduler.")
        else fault_of(f"deepspeed's {key}", value, _rule(key), changed=value not in (False, None))
        for key, value in keys.items()
    ]
    refuse([*faults, *_disagreements(keys, args)])
    settings = as_fsdp(keys)
    words = settings["sharding_strategy"] + " offload" * settings["cpu_offload"]
    warn_once(f'burnish does not run DeepSpeed. Its config is read as fsdp="{words}".')
    if "gradient_clipping" not in keys and args.max_grad_norm:
        warn_once(
            f"deepspeed has no gradient_clipping, but burnish clips to max_grad_norm={args.max_grad_norm}. "
            "Set that to 0 for no clipping."
        )


def _disagreements(keys: Mapping[str, Any], args: Any) -> Iterator[str]:
    ours = {
        "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", args.per_device_train_batch_size),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", args.gradient_accumulation_steps),
        "train_batch_size": ("a step's batch size", args.batch_size_over_ranks * args.gradient_accumulation_steps),
        "gradient_clipping": ("max_grad_norm", args.max_grad_norm or 0),
        "bf16.enabled": ("bf16", args.bf16 is not False and not args.fp16),
        "fp16.enabled": ("fp16", bool(args.fp16)),
        "optimizer.params.lr": ("learning_rate", args.learning_rate),
        "optimizer.params.betas": ("[adam_beta1, adam_beta2]", [args.adam_beta1, args.adam_beta2]),
        "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
    }
    if "optimizer.type" in keys:
        keys = {f"optimizer.params.{name}": value for name, value in _ADAM_DEFAULTS.items()} | dict(keys)
        if not args.optim.startswith("adamw_torch") or args.optim.endswith("bit") or args.weight_decay:
            yield (
                "deepspeed's optimizer is Adam with decay on biases and norms too, so it is supported only with "
                'optim="adamw_torch" or "adamw_torch_fused", and weight_decay=0. Leave it out to use those options.'
            )
    for key, (name, value) in ours.items():
        if (theirs := keys.get(key, "auto")) not in ("auto", value):
            yield f'deepspeed\'s {key} is {theirs}, but {name} is {value}. Make them equal, or set the first to "auto".'


def _rule(key: str) -> Rule:
    return next((rule for pattern, rule in _RULES.items() if fnmatchcase(key, pattern)), _UNKNOWN)


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{'bf16' if key == 'bfloat16' else key}.")
        elif value is not None:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def _as_number(text: str) -> Any:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text
