"""Makes whole copies of a sharded model: on the first rank for saving, and on every rank for sampling."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from burnish.distributed.collectives import together
from burnish.distributed.mesh import Mesh
from burnish.distributed.world import World
from burnish.model.load import has_adapter
from burnish.model.policy import Policy
from burnish.model.saving import read_parameters, spilled
from burnish.model.weights import ParameterSlots


@dataclass(frozen=True)
class Sharding:
    """Where a model is to be spread, and how."""

    mesh: Mesh
    device: torch.device
    dtype: torch.dtype
    frozen: bool  # whether none of it is trained
    align_frozen: bool  # whether frozen weights may differ between ranks, which then all take the first rank's
    pool: dict[str, Tensor] | None  # this rank's part of the frozen weights, where several models share them


class ShardedPolicy(Policy):
    """A policy whose weights are spread over ranks. `whole` gives each rank a replica to sample from."""

    sharded = True

    def __init__(self, model: Any, sharding: Sharding, **options: Any) -> None:
        self._mesh = sharding.mesh
        self._replicas: dict[str, tuple[Policy, tuple[int, int]]] = {}  # each with the `changes` that it has seen
        super().__init__(model, sharding.dtype, device=sharding.device, **options)

    @torch.no_grad()
    def whole(self) -> Policy:
        """Bring the replica up to date in place, so that samplers keep their tensors. All ranks call this together."""
        changes = self.weights.changes
        replica, seen = self._replicas.get(self._selected) or (self._new_replica(), changes)
        if changes != seen:
            parameters = dict(replica.model.named_parameters())
            for name, tensor in self.export(frozen=changes[1] != seen[1]):
                parameters[name].copy_(tensor)
            replica.weights.refresh(frozen=True)
        self._replicas[self._selected], replica.version = (replica, changes), self.version
        return replica

    def teacher_head(self) -> Callable[[Tensor], Tensor]:
        """Copy the head's weights, since they are whole only while the model is running."""
        projection = self.backbone.project
        weights = {name: parameter.clone() for name, parameter in projection.module.named_parameters()}
        return lambda hidden: projection.finish(functional_call(projection.module, weights, hidden).float())

    def _new_replica(self) -> Policy:
        empty = dict(self.unsharded_model.named_parameters())
        filled = {id(empty[name]): nn.Parameter(tensor.clone(), False) for name, tensor in self.export()}
        model = copy.deepcopy(self.unsharded_model, filled).to(self.device)
        replica = Policy(model, self.dtype, layout=self._asked_layout, frozen=True, quiet=True)
        # What is free now includes the room for an optimizer that has yet to take its first step.
        self.replica_bytes = sum(parameter.nbytes for parameter in model.parameters())
        replica.spare_memory = max(0, self.spare_memory - self.replica_bytes)
        replica.idle_memory = min(self.idle_memory, replica.spare_memory)
        return replica


@contextmanager
def gathered(policy: Policy, folder: Path, world: World) -> Iterator[Any]:
    """Yield the model, which on the first rank holds all that a save reads. All ranks must enter together.

    One tensor at a time is in memory. The rest wait in a nameless file in `folder`.
    """
    if not policy.sharded:
        yield policy.model
        return
    model, wanted = policy.model, read_parameters(policy.model)
    tensors = policy.weights.export("policy", policy.device, frozen=not wanted <= policy.weights.named_masters().keys())
    widen = not has_adapter(model)
    kept = ((name, _on_host(tensor, widen=widen)) for name, tensor in tensors if name in wanted)
    mapped: dict[str, Tensor] = {}
    read_on_first(world, tensors, lambda: mapped.update(spilled(kept, folder)))
    swaps = {p: nn.Parameter(mapped[name], p.requires_grad) for name, p in model.named_parameters() if name in mapped}
    with ParameterSlots(model, swaps).filled_with(swaps):
        yield _unwrapped(model)


def read_on_first(world: World, tensors: Iterator[object], read: Callable[[], None]) -> None:
    """Have the first rank `read` an export of weights, while all ranks contribute. If that fails, all raise."""
    failure = None
    try:
        if world.is_first:
            read()
    except Exception as error:
        failure = error
    deque(tensors, maxlen=0)  # each tensor needs every rank's shard, also after a failure
    with together(world):
        if failure:
            raise failure


def skeleton(model: Any) -> Any:
    """Copy a model's modules and buffers, with parameters that take no memory."""
    empty = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in model.parameters()}
    return copy.deepcopy(model, empty)


def shallow_copy(model: Any) -> Any:
    """Copy a model's modules and buffers, with frozen parameters that share the memory of the original's."""
    return copy.deepcopy(model, {id(p): _frozen_view(p) for p in model.parameters()})


def _frozen_view(parameter: nn.Parameter) -> nn.Parameter:
    """A quantized parameter is more than its data, and is shared as it is."""
    return nn.Parameter(parameter.data, False) if type(parameter) is nn.Parameter else parameter


def _on_host(tensor: Tensor, *, widen: bool) -> Tensor:
    return tensor.to("cpu", torch.float32 if widen and tensor.is_floating_point() else tensor.dtype)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Undo the class that sharding gives a model, since transformers saves a class's name and its code."""
    own = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch.distributed"))
    plain: nn.Module = object.__new__(own)
    plain.__dict__ = model.__dict__
    return plain
