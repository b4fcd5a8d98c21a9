"""Reads a `Parallel` from the options and from what `accelerate launch` leaves in the environment."""

import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from burnish.configs.deepspeed import as_fsdp, check_against, deepspeed_keys
from burnish.configs.options import read_mapping
from burnish.configs.rules import SWITCH, NoEffect, Refused, Rule, at_least, check, one_of, table
from burnish.distributed.mesh import Parallel, prepare_cuda
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.runtime.logs import warn_once

# In the order that accelerate numbers them, from 1.
_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_WORDS = (*_STRATEGIES, "offload", "auto_wrap", "true")
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_OTHER_NAMES = {"offload_params": "cpu_offload"}

_FSDP_KEYS: dict[str, Rule] = table(
    {
        "cpu_offload activation_checkpointing": SWITCH,
        "reshard_after_forward": one_of(True, False, None, *_STRATEGIES),
        "sharding_strategy": one_of(*_STRATEGIES).or_none(),
        "replicas": at_least(1),
        "xla xla_fsdp_v2 xla_fsdp_grad_ckpt xla_fsdp_settings": Refused("Leave it out.", lambda value: not value),
        "ignored_modules": Refused("Every layer is sharded. Leave it out.", lambda value: not value),
        # It is always FSDP2 around each layer, no rank loads a whole model, and checkpoints have one form.
        """version auto_wrap_policy transformer_layer_cls_to_wrap transformer_cls_to_wrap min_num_params
        backward_prefetch forward_prefetch limit_all_gathers use_orig_params sync_module_states
        cpu_ram_efficient_loading state_dict_type activation_checkpointing_offload""": NoEffect(),
    }
)
_UNKNOWN_KEY = Refused("Use reshard_after_forward, cpu_offload, activation_checkpointing or replicas.")
_SIZES = ("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size")


def parallel_of(args: Any) -> Parallel:
    """Reads the parallelism from a config or from `burnish serve`'s flags. The `Mesh` checks the process count."""
    if _launched_with("MEGATRON_LM"):
        raise InputError(
            'accelerate\'s Megatron-LM plugin is not supported. Set learner_backend="megatron", with '
            "tensor_parallel_size and pipeline_parallel_size."
        )
    parallel = Parallel(
        tensor=args.tensor_parallel_size,
        pipeline=args.pipeline_parallel_size,
        engine="megatron" if args.learner_backend == "megatron" else "torch",
    )
    prepare_cuda(parallel.engine)
    if (settings := fsdp_settings(args)) is not None:
        parallel = _with_fsdp(parallel, settings)
    return _with_sizes(parallel, _sizes(args.parallelism_config))


def fsdp_settings(args: Any) -> dict[str, Any] | None:
    """Lays `fsdp_config` over the words of `fsdp`, and those over accelerate's settings. Returns None without FSDP.

    A DeepSpeed config stands in for the last two.
    """
    words, launched = _words(args.fsdp), _launched_with("FSDP")
    zero = deepspeed_keys(getattr(args, "deepspeed", None))
    if zero is not None and (words or launched):
        raise InputError("The options or accelerate ask for both DeepSpeed and FSDP. Keep one.")
    if zero is None and not (words or launched):
        return None
    variables = {key: os.environ.get(f"FSDP_{key.upper()}") for key in [*_FSDP_KEYS, *_OTHER_NAMES]}
    settings = _checked({key: value for key, value in variables.items() if value and launched}, "accelerate's fsdp_{}")
    if zero is not None:
        settings = as_fsdp(zero)
    if strategies := [word for word in words if word in _STRATEGIES]:
        if len(strategies) > 1:
            raise InputError(f"fsdp names both {strategies[0]} and {strategies[1]}. Choose one.")
        settings |= {"sharding_strategy": strategies[0], "reshard_after_forward": None}
    if "offload" in words:
        settings["cpu_offload"] = True
    return settings | _checked(read_mapping(args.fsdp_config or {}, "fsdp_config"), "fsdp_config[{!r}]")


def check_launch(args: Any) -> None:
    """Warns of launch settings that a config does not follow, and refuses those that would change its update."""
    if parallel_of(args).shard is None and args.fsdp_config:
        warn_once("fsdp_config has no effect without fsdp.")
    check_against(args)
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8" or (precision == "fp16" and not args.fp16):
        warn_once(f"accelerate's mixed_precision={precision} has no effect. The options bf16 and fp16 choose that.")


def _with_fsdp(parallel: Parallel, settings: dict[str, Any]) -> Parallel:
    reshard = settings.get("reshard_after_forward")  # a strategy in FSDP1's spelling, and a switch in FSDP2's
    strategy = reshard if reshard in _STRATEGIES else settings.get("sharding_strategy") or "full_shard"
    machines = world().num_machines if strategy.startswith("hybrid") else 1
    if strategy == "no_shard" and settings.get("cpu_offload"):
        raise InputError("fsdp can offload only weights that it shards. Leave out no_shard or offload.")
    return replace(
        parallel,
        shard=strategy != "no_shard",
        replicas=settings.get("replicas", machines),
        cpu_offload=bool(settings.get("cpu_offload")),
        reshard_after_forward=reshard is not False and strategy not in ("shard_grad_op", "hybrid_shard_zero2"),
    )


def _sizes(config: Any) -> dict[str, int]:
    """Returns the sizes above 1 in accelerate's `ParallelismConfig`."""
    given: Mapping[str, Any] = {}
    if is_dataclass(config):
        given = {field.name: getattr(config, field.name) for field in fields(config) if field.name in _SIZES}
    elif config:
        given = read_mapping(config, "parallelism_config")
    elif _launched_with("PARALLELISM_CONFIG"):
        given = {name: int(os.environ.get(f"PARALLELISM_CONFIG_{name.upper()}", "1")) for name in _SIZES}
    for name, size in given.items():
        if name not in _SIZES[:3] and size not in (None, 1):
            raise InputError(f"parallelism_config's {name} is not supported. Use {', '.join(_SIZES[:3])}.")
        check(f"parallelism_config's {name}", size, at_least(1).or_none())
    return {name: size for name, size in given.items() if size not in (None, 1)}


def _with_sizes(parallel: Parallel, sizes: dict[str, int]) -> Parallel:
    if not sizes:
        return parallel
    replicas, shards, tensor = (sizes.get(name, 1) for name in _SIZES[:3])
    if parallel.tensor not in (1, tensor):
        raise InputError("tensor_parallel_size and parallelism_config's tp_size differ. Set only one.")
    needed = replicas * shards * tensor * parallel.pipeline
    if world().size not in (1, needed):  # a lone process may be about to launch the others
        raise InputError(f"parallelism_config describes {needed} processes, not {world().size}. Start that many.")
    return replace(parallel, shard=shards > 1, replicas=replicas, tensor=tensor)


def _words(fsdp: Any) -> list[str]:
    items = fsdp if isinstance(fsdp, list | tuple) else [fsdp] if fsdp else []
    words = [word for item in items for word in str(getattr(item, "value", item)).lower().split() if word != "false"]
    for word in words:
        if word not in _WORDS:
            raise InputError(f"fsdp has no setting {word!r}. Give True, or words from: {', '.join(_WORDS[:-1])}.")
    return words


def _checked(given: Mapping[str, Any], naming: str) -> dict[str, Any]:
    settings = {}
    for spelled, value in given.items():
        key = str(spelled).removeprefix("fsdp_")
        key = _OTHER_NAMES.get(key, key)
        if isinstance(value, str):
            value = _TRUTH.get(value.lower(), value.lower())
        if key == "sharding_strategy":
            value = {str(number): name for number, name in enumerate(_STRATEGIES, 1)}.get(str(value), value)
        check(naming.format(spelled), value, _FSDP_KEYS.get(key, _UNKNOWN_KEY))
        settings[key] = value
    return settings


def _launched_with(feature: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{feature}", "").lower() in ("true", "1")
