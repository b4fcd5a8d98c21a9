"""Plans for a model before it is loaded, by building it from its config on the meta device."""

import copy
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn

from burnish.distributed.mesh import Parallel
from burnish.model.hub_kernels import fetching_nothing
from burnish.model.load import ModelSource, add_adapter, auto_class, find_adapter, has_adapter
from burnish.model.memory.machine import Machine
from burnish.model.memory.planner import Planner
from burnish.model.memory.sizes import ModelSize
from burnish.model.memory.workload import MemoryOptions, Workload
from burnish.model.quantized import asks_to_quantize
from burnish.runtime.hub import pick_hub_options, portable, read_base
from burnish.runtime.logs import log


def size_before_loading(
    source: ModelSource,
    dtype: torch.dtype,
    *,
    peft_config: Any = None,
    init_kwargs: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    scalar_head: bool = False,
    **_: Any,
) -> ModelSize | None:
    """Take `load_model`'s arguments. Returns None for what cannot be built, since loading it will say why."""
    try:
        if isinstance(source, nn.Module):
            size = ModelSize.of(source, dtype)
            return size if peft_config is None or has_adapter(source) else size.frozen()
        options = {"trust_remote_code": trust_remote_code, **(init_kwargs or {})}
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            return _size_by_config(os.fspath(source), dtype, peft_config, scalar_head, options)
    except Exception as error:  # models and adapters that were not written for the meta device fail in any way
        log.debug("The model's memory cannot be planned before it is loaded: %r", error)
        return None


def with_other_models(workload: Workload, device: torch.device, dtype: torch.dtype) -> Workload:
    """Return the workload with the bytes that its other models will take on the device, where they can be told."""
    total = workload.other_bytes
    for other in workload.others:
        options: dict[str, Any] = {"init_kwargs": other.init_kwargs, "trust_remote_code": other.trust_remote_code}
        if other.source is not None and (size := size_before_loading(other.source, dtype, **options)):
            total += max(0, size.frozen().weight_bytes - bytes_on(device, other.source))
    # A plan lasts as long as its run, and must keep no model alive.
    others = (each if each.source is None else replace(each, source=None, is_counted=True) for each in workload.others)
    return replace(workload, others=tuple(others), other_bytes=total)


def bytes_on(device: torch.device, source: ModelSource) -> int:
    """Return what a model that is given as an object has on the device already."""
    return sum(p.nbytes for p in source.parameters() if p.device == device) if isinstance(source, nn.Module) else 0


def must_shard(parallel: Parallel, num_ranks: int, *, needs_whole: bool) -> bool | None:
    """Tell whether the options, or a model that `needs_whole` weights, decide on sharding. None leaves it to memory."""
    if parallel.tensor > 1 or parallel.cpu_offload or parallel.engine == "megatron":
        return True
    if num_ranks == 1 or parallel.shard is not None or needs_whole:
        return num_ranks > 1 and bool(parallel.shard)
    return None


def planner_before_loading(
    size: ModelSize,
    workload: Workload,
    options: MemoryOptions | None,
    machine: Machine,
    parallel: Parallel,
    num_ranks: int,
    shards: bool | None,
) -> Planner:
    """Unless `shards` decides, shard a model that fits whole only with its optimizer offloaded, or not at all."""
    options = options or MemoryOptions()

    def planner(size: ModelSize, workload: Workload) -> Planner:
        loaded = replace(machine, used=machine.used + size.weight_bytes)
        return Planner.estimating(size, workload, options, loaded, parallel)

    whole, ranks = planner(size, workload), num_ranks // parallel.replicas
    if shards is False:
        return whole
    share, others = size.sharded(ranks), workload.other_bytes / ranks
    if parallel.cpu_offload:  # then no share of the weights is on the device
        share, others = replace(share, trained=0, frozen_bytes=0), 0
    sharded = planner(share, replace(workload, other_bytes=others))
    if shards or not (plan := whole.plan()).fits:
        return sharded
    # All ranks of a machine would offload over one bus, each all of the optimizer, where a shard needs none of that.
    return sharded if plan.planner.offloaded and not options.optimizer_offloading and sharded.plan().fits else whole


def _size_by_config(
    name: str, dtype: torch.dtype, peft_config: Any, scalar_head: bool, options: dict[str, Any]
) -> ModelSize:
    hub, trust = pick_hub_options(options), {"trust_remote_code": options["trust_remote_code"]}
    quantization = options.get("quantization_config")
    if saved := find_adapter(name, options):
        base, peft_config, saved.inference_mode = read_base(name, **hub), saved, False
        name, hub = base["weights"], portable(hub) | {"revision": base["revision"]}
        quantization = quantization or base.get("quantization_config")
    config = options.get("config")
    if not isinstance(config, transformers.PreTrainedConfig):
        config = transformers.AutoConfig.from_pretrained(name, **hub, **trust)
    config = copy.deepcopy(config)
    config.update({key: options[key] for key in options.keys() & config.to_dict().keys() - {"quantization_config"}})
    config.dtype = config._attn_implementation = None
    auto, config.num_labels = auto_class(config, scalar_head=scalar_head), 1
    with torch.device("meta"), fetching_nothing(auto, config, {}):
        model = auto.from_config(config, **trust)
        if peft_config is not None:
            peft_config = copy.deepcopy(peft_config)
            peft_config.init_lora_weights = False  # some ways to start an adapter read the weights
            model = add_adapter(model, peft_config, None)
    quantization = quantization or getattr(config, "quantization_config", None)
    if not asks_to_quantize({"quantization_config": quantization}):
        return ModelSize.of(model, dtype)
    return ModelSize.of(model if peft_config else model.requires_grad_(False), dtype, quantization)
