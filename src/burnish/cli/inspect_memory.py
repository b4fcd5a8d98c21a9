"""The memory plan that `burnish inspect` shows. It reads the models' configs, and none of their weights."""

import math
from typing import Any

import torch

from burnish.cli.arguments import ModelConfig, get_peft_config
from burnish.cli.launching import LaunchArguments
from burnish.cli.parser import Setting, fill, split_known
from burnish.cli.user_code import RewardArguments
from burnish.configs.loading import load_options
from burnish.configs.preference import RewardConfig
from burnish.configs.workload import describe_workload, memory_options
from burnish.data import Examples, Format
from burnish.errors import InputError
from burnish.model.hardware import choose_device, choose_dtype
from burnish.model.memory.machine import Machine
from burnish.model.memory.meta import must_shard, planner_before_loading, size_before_loading, with_other_models
from burnish.model.memory.report import describe_plan, require_room
from burnish.runtime.logs import log

_GIB = 2**30
_DRIVER_BYTES = 0.5 * _GIB  # of a card's memory, which CUDA itself takes


def memory_plan(
    model: ModelConfig, config: Any, format: Format, examples: Examples, settings: list[Setting], gib: float | None
) -> str:
    """Return the plan, or the refusal, for this machine or for GPUs of `gib` on a host with room to offload to."""
    if gib is None:
        device = choose_device("cpu" if config.use_cpu else None)
        machine, dtype = Machine.present(device), choose_dtype(device, config.bf16, config.fp16)
    else:
        device, machine = torch.device("cuda"), Machine("cuda", max(0, gib * _GIB - _DRIVER_BYTES), host=math.inf)
        dtype = torch.float32 if config.bf16 is False and not config.fp16 else torch.bfloat16  # as large as fp16
    name, (options, trust_remote_code) = str(model.model_name_or_path), load_options(config)
    size = size_before_loading(
        name,
        dtype,
        peft_config=get_peft_config(model),
        init_kwargs=options,
        trust_remote_code=trust_remote_code,
        scalar_head=isinstance(config, RewardConfig),
    )
    if size is None:
        log.info("There is no memory plan, since the model cannot be built from its config alone.")
        return ""
    launch, rewards = fill(kinds := [LaunchArguments, RewardArguments], split_known(kinds, settings)[0])
    given = {"reward": rewards.reward_model_name_or_path} if rewards.reward_model_name_or_path else {}
    workload = with_other_models(describe_workload(config, format, examples, given, trains=True), device, dtype)
    ranks, parallel = launch.num_processes or 1, config.parallelism
    shards = must_shard(parallel, ranks, needs_whole=bool(size.bits))
    planner = planner_before_loading(size, workload, memory_options(config), machine, parallel, ranks, shards)
    try:
        require_room(planner, name)
    except InputError as error:
        return str(error)
    return describe_plan(planner.plan())
