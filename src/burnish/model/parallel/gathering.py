"""Whole copies of a sharded model: on the first rank for saving, and on every rank for sampling."""

import copy
import mmap
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from burnish.distributed.collectives import together
from burnish.distributed.world import World
from burnish.model.layouts import Layout
from burnish.model.load import has_adapter
from burnish.model.policy import Policy
from burnish.model.saving import read_parameters

_ALIGNMENT = 64


@contextmanager
def gathered(policy: Policy, folder: Path, world: World) -> Iterator[Any]:
    """The model, which on the first rank has all that a save reads of it. All ranks must enter together.

    One tensor at a time is in memory. The rest wait in a nameless file in `folder`.
    """
    if not policy.sharded:
        yield policy.model
        return
    model, wanted = policy.model, read_parameters(policy.model)
    tensors = policy.weights.export("policy", policy.device, frozen=not wanted <= policy.weights.named_masters().keys())
    kept = ((name, tensor) for name, tensor in tensors if name in wanted)
    spilled, failure = {}, None
    try:
        if world.is_first:
            spilled = _spilled(kept, folder, widen=not has_adapter(model))
    except OSError as error:
        failure = error
    deque(tensors, maxlen=0)  # each tensor needs every rank's part, also when the disk is full
    with together(world):
        if failure:
            raise failure
    with _holding(model, spilled):
        yield _unwrapped(model)


def _spilled(tensors: Iterable[tuple[str, Tensor]], folder: Path, *, widen: bool) -> dict[str, Tensor]:
    """Written and only then mapped, since a full disk under a mapping kills the process."""
    folder.mkdir(parents=True, exist_ok=True)
    places = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for name, tensor in tensors:
            here = tensor.to("cpu", torch.float32 if widen and tensor.is_floating_point() else tensor.dtype)
            places[name] = file.tell(), here.dtype, here.shape
            file.write(here.reshape(-1).view(torch.uint8).numpy().data)
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)
    return {
        name: torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
        for name, (offset, dtype, shape) in places.items()
    }


@contextmanager
def _holding(model: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    swaps = {p: nn.Parameter(tensors[name], p.requires_grad) for name, p in model.named_parameters() if name in tensors}
    slots = [(m._parameters, key, p) for m in model.modules() for key, p in m._parameters.items() if p in swaps]
    for owner, key, parameter in slots:
        owner[key] = swaps[parameter]
    try:
        yield
    finally:
        for owner, key, parameter in slots:
            owner[key] = parameter


def _unwrapped(model: nn.Module) -> nn.Module:
    """Sharding may give a model a class of torch's making, and transformers saves a class's name and its code."""
    own = next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch.distributed"))
    plain: nn.Module = object.__new__(own)
    plain.__dict__ = model.__dict__
    return plain


def skeleton(model: Any) -> Any:
    """The same modules and buffers, with parameters that take no memory."""
    hollow = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in model.parameters()}
    return copy.deepcopy(model, hollow)


def twin(model: Any) -> Any:
    """Modules and buffers of its own, with frozen parameters in the memory of `model`'s."""
    return copy.deepcopy(model, {id(p): _frozen_view(p) for p in model.parameters()})


def _frozen_view(parameter: nn.Parameter) -> nn.Parameter:
    """A quantized parameter is more than its data, and is shared as it is."""
    return nn.Parameter(parameter.data, False) if type(parameter) is nn.Parameter else parameter


class Replica:
    def __init__(self, hollow: Any, layout: Layout | None) -> None:
        self._skeleton, self._layout = hollow, layout
        self._policy: Policy | None = None
        self._copied = -1, -1

    @torch.no_grad()
    def of(self, source: Policy) -> Policy:
        """Brought up to date in place, so that samplers keep their tensors. All ranks must ask together."""
        changes = source.weights.changes
        if self._policy is None:
            self._policy = Policy(self._filled(source), source.dtype, layout=self._layout, frozen=True, quiet=True)
            # What is free now includes the room for an optimizer that has yet to take its first step.
            size = sum(parameter.nbytes for parameter in self._policy.model.parameters())
            self._policy.spare_memory = max(0, source.spare_memory - size)
        elif changes != self._copied:
            parameters = dict(self._policy.model.named_parameters())
            for name, tensor in source.export(frozen=changes[1] != self._copied[1]):
                parameters[name].copy_(tensor)
            self._policy.weights.refresh(frozen=True)
        self._copied, self._policy.version = changes, source.version
        return self._policy

    def _filled(self, source: Policy) -> Any:
        hollow = dict(self._skeleton.named_parameters())
        filled = {id(hollow[name]): nn.Parameter(tensor.clone(), False) for name, tensor in source.export()}
        return copy.deepcopy(self._skeleton, filled).to(source.device)
