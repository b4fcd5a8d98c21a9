"""Steps an optimizer, whose parameters may be sharded over ranks."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from burnish.distributed.world import World, world
from burnish.model.parallel.shards import fill, is_spread, local, whole

# Their optimizers treat each tensor by itself, but factor it, quantize it in blocks or give it to their own kernels.
_LIBRARIES = {"transformers", "bitsandbytes"}


def step(optimizer: Optimizer) -> None:
    if needs_whole_tensors(optimizer):
        _step_whole(optimizer, world())
    else:
        _step_by_mesh(optimizer)


def needs_whole_tensors(optimizer: Optimizer) -> bool:
    libraries = {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__}
    return bool(libraries & _LIBRARIES) and any(map(is_spread, parameters_of(optimizer)))


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def owned(optimizer: Optimizer, world: World) -> set[Tensor]:
    return {parameters[world.rank] for parameters in _rounds(optimizer, world) if world.rank < len(parameters)}


def _step_by_mesh(optimizer: Optimizer) -> None:
    """Step with a group for each mesh, since fused and foreach kernels refuse a mix, as tensor parallelism makes."""
    apart: list[dict[str, Any]] = []
    for group in optimizer.param_groups:
        by_mesh = defaultdict[Any, list[Tensor]](list)
        for parameter in group["params"]:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
        apart += [group | {"params": alike} for alike in by_mesh.values()] if len(by_mesh) > 1 else [group]
    _step_groups(optimizer, apart)


def _step_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """Step with these groups in the place of the optimizer's own."""
    own, optimizer.param_groups = optimizer.param_groups, groups
    try:
        optimizer.step()
    finally:
        optimizer.param_groups = own


@torch.no_grad()
def _step_whole(optimizer: Optimizer, world: World) -> None:
    """Step an optimizer that cannot take shards: each parameter is gathered, and stepped by the rank that owns it."""
    for parameters in _rounds(optimizer, world):
        stepped = {owner: parameter for owner, parameter in enumerate(parameters) if parameter.grad is not None}
        own = None
        for owner, parameter in stepped.items():
            value, gradient = (whole(each, _exchange_device(parameter)) for each in (parameter, parameter.grad))
            if owner == world.rank:
                own = value.to(local(parameter).device)
                own.grad = gradient.to(own.device)
        if own is not None:
            _step_in_place_of(stepped[world.rank], own, optimizer)
        for owner, parameter in stepped.items():
            place = _exchange_device(parameter)
            if own is not None and owner == world.rank:
                value = own.to(place)
            else:
                value = torch.empty(parameter.shape, dtype=parameter.dtype, device=place)
            world.align(value, source=owner)
            fill(parameter, value)


def _rounds(optimizer: Optimizer, world: World) -> list[list[Tensor]]:
    """Group parameters of about one size, one for each rank, so that ranks work at once and keep equal state."""
    by_size = sorted(parameters_of(optimizer), key=Tensor.numel, reverse=True)
    return [by_size[start : start + world.size] for start in range(0, len(by_size), world.size)]


def _exchange_device(parameter: Any) -> torch.device:
    """Return where its shards are exchanged, which under offloading is not where they are kept."""
    return torch.device(parameter.device_mesh.device_type) if is_spread(parameter) else parameter.device


def _step_in_place_of(parameter: Tensor, value: Tensor, optimizer: Optimizer) -> None:
    """Step `value` alone. The other parameters keep their places, since bitsandbytes finds settings by index."""
    idle = torch.empty(0)
    groups = [g | {"params": [value if p is parameter else idle for p in g["params"]]} for g in optimizer.param_groups]
    optimizer.state[value] = optimizer.state[parameter]
    try:
        _step_groups(optimizer, groups)
    finally:
        del optimizer.state[value]
        optimizer.state.pop(idle, None)
