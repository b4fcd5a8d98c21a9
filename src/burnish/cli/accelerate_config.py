"""Reads TRL's `--accelerate_config` as the flags that it stands for. accelerate launches nothing."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.cli.config_file import read_config
from burnish.cli.parser import Setting, fill, split_known
from burnish.configs.deepspeed import from_accelerate
from burnish.configs.options import option
from burnish.configs.rules import NoEffect, Refused, Rule, fault_of, one_of, refuse, table
from burnish.errors import InputError
from burnish.launch.job import is_launched

_NAMED: dict[str, dict[str, Any]] = {
    "single_gpu": {"distributed_type": "NO"},
    "multi_gpu": {"distributed_type": "MULTI_GPU"},
    **{f"fsdp{version}": {"distributed_type": "FSDP"} for version in (1, 2)},
    **{f"zero{n}": {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": n}} for n in (1, 2, 3)},
}
_RULES: dict[str, Rule] = table(
    {
        "distributed_type": one_of("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED"),
        "compute_environment": one_of("LOCAL_MACHINE"),
        "deepspeed_config fsdp_config parallelism_config": Refused(
            "Give its keys on indented lines.", lambda value: isinstance(value, Mapping)
        ),
        # These are read below.
        "gpu_ids mixed_precision num_machines num_processes use_cpu": NoEffect(),
        # The ranks meet on a port of their own, and torch_compile chooses itself.
        """debug downcast_bf16 dynamo_backend dynamo_config enable_cpu_affinity ipex_config machine_rank main_process_ip
        main_process_port main_training_function mpirun_config rdzv_backend same_network tpu_env tpu_name
        tpu_use_cluster tpu_use_sudo tpu_zone""": NoEffect(),
    }
)
_UNKNOWN = Refused("Leave it out.", lambda value: not value)


@dataclass
class AccelerateArguments:
    accelerate_config: str | None = option(None, f"A config file of accelerate's, or one of {', '.join(_NAMED)}.")


def with_accelerate_config(settings: list[Setting], variables: dict[str, str]) -> tuple[list[Setting], dict[str, str]]:
    """Puts what any `--accelerate_config` asks for before the settings, which override it, and sets its variables."""
    [arguments] = fill([AccelerateArguments], split_known([AccelerateArguments], settings)[0])
    if (name := arguments.accelerate_config) is None:
        return settings, variables
    config = _read(name)
    values = dict(_flags(config))
    given = {setting.name: setting.value for setting in settings}
    if "mixed_precision" in config:
        os.environ["ACCELERATE_MIXED_PRECISION"] = str(config["mixed_precision"])  # where a config looks for it
    if not (is_launched() or int(os.environ.get("WORLD_SIZE", "1")) > 1):
        if config.get("num_machines", "1") != "1" and given.get("launcher") != "ray":
            raise InputError(
                f"{name} is for several machines, and --accelerate_config starts ranks only on this one. Start the "
                "same command with torchrun on each machine, or add --launcher ray."
            )
        if (gpus := config.get("gpu_ids", "all")) != "all":
            variables = variables | {"CUDA_VISIBLE_DEVICES": ",".join(gpus) if isinstance(gpus, list) else str(gpus)}
            os.environ.update(variables)
        if config["distributed_type"] == "NO":
            values["num_processes"] = "1"
        elif "num_processes" in config:
            values["num_processes"] = config["num_processes"]
        elif "num_processes" not in given and given.get("launcher") != "ray":
            import torch

            values["num_processes"] = str(max(torch.cuda.device_count(), 1))
    own = [Setting(flag, value, f"from {name}") for flag, value in values.items() if flag not in given]
    return [*own, *settings], variables


def _read(name: str) -> dict[str, Any]:
    if not Path(name).expanduser().is_file():
        if name not in _NAMED:
            raise InputError(f"--accelerate_config {name} is not a file. Give one, or one of {', '.join(_NAMED)}.")
        return _NAMED[name]
    config = {key: value for key, (value, _) in read_config(name, "--accelerate_config").items() if value is not None}
    config["distributed_type"] = str(config.get("distributed_type")).upper()
    refuse(fault_of(f"{name}'s {key}", value, _RULES.get(key, _UNKNOWN)) for key, value in config.items())
    return config


def _flags(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    kind = config["distributed_type"]
    if kind == "DEEPSPEED":
        yield "deepspeed", from_accelerate(config.get("deepspeed_config", {}))
    if kind == "FSDP":
        yield "fsdp", "true"
        yield "fsdp_config", dict(config.get("fsdp_config", {}))
    # Its other keys tune kinds of parallelism whose sizes are refused.
    sizes = {key: size for key, size in config.get("parallelism_config", {}).items() if key.endswith("_size")}
    if sizes:
        yield "parallelism_config", {key.removeprefix("parallelism_config_"): size for key, size in sizes.items()}
    if kind == "MULTI_CPU" or "use_cpu" in config:
        yield "use_cpu", "true" if kind == "MULTI_CPU" else config["use_cpu"]
