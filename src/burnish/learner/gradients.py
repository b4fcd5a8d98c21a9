"""Sums gradients over the ranks, for `forward_backward`, and clips and applies them, for `optim_step`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from burnish.distributed.mesh import Mesh
from burnish.distributed.world import World, world
from burnish.model.parallel.shards import fill, is_spread, local, num_parts, sum_over, whole
from burnish.model.policy import Policy

# Their optimizers treat each tensor by itself, but factor it, quantize it in blocks or give it to their own kernels.
_LIBRARIES = {"transformers", "bitsandbytes"}


@contextmanager
def summed(policy: Policy, mesh: Mesh) -> Iterator[None]:
    """Leave on the masters of every rank the gradient of all ranks' backward passes within this."""
    with policy.weights.taking_gradients(policy.device), _summed_over_ranks(policy, mesh):
        yield


@contextmanager
def _summed_over_ranks(policy: Policy, mesh: Mesh) -> Iterator[None]:
    """Add up over ranks, once, what is accumulated within this and has not been added up by FSDP2."""
    ranks = mesh.world
    if policy.sharded:
        masters, leads = policy.partial, ranks.rank % mesh.parallel.tensor == 0
        group = mesh.devices(policy.device)["tensor"].get_group() if masters else None
    else:
        masters, leads = policy.weights.masters if ranks.size > 1 else [], ranks.is_first
        group = ranks.group_for(policy.device)
    for master in [] if leads else masters:
        master.grad = None  # an earlier sum is on every rank, and must be counted once
    yield
    if not masters:
        return
    # A parameter that no rank used keeps no gradient, so that the optimizer leaves it alone, as in one process.
    used = map(any, zip(*ranks.gather([master.grad is not None for master in masters]), strict=True))
    gradients = []
    for master, is_used in zip(masters, used, strict=True):
        if is_used:
            master.grad = torch.zeros_like(master) if master.grad is None else master.grad
            gradients.append(local(master.grad))
    sum_over(gradients, group, policy.device)


def total_norm(policy: Policy, mesh: Mesh) -> Tensor:
    gradients = [master.grad for master in policy.weights.masters if master.grad is not None]
    if not policy.sharded:
        return nn.utils.get_total_norm(gradients)
    by_parts = defaultdict[int, list[Tensor]](list)
    for gradient in gradients:
        by_parts[num_parts(gradient)].append(local(gradient))
    square = sum(float(nn.utils.get_total_norm(alike)) ** 2 * parts for parts, alike in by_parts.items())
    return torch.tensor(sum(mesh.world.gather(square)) / mesh.world.size).sqrt()


@torch.no_grad()
def clip(masters: list[nn.Parameter], limit: float, norm: Tensor) -> None:
    """Scale the gradients as `clip_grad_norm_` does."""
    gradients = [local(master.grad) for master in masters if master.grad is not None]
    torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1).to(gradients[0].device))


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
