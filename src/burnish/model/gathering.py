"""Shows a sharded model whole to the first rank, through a file, so that it can be saved like any other."""

import mmap
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from burnish.model.load import has_adapter
from burnish.model.policy import Policy
from burnish.model.saving import saved_parameters

_ALIGNMENT = 64


@contextmanager
def gathered(policy: Policy, folder: Path, *, here: bool) -> Iterator[Any]:
    """The model with all that a save reads of it, or None unless `here`. All ranks must enter together.

    One tensor at a time is in memory. The rest wait in a nameless file in `folder`.
    """
    if not policy.sharded:
        yield policy.model if here else None
        return
    model, wanted = policy.model, saved_parameters(policy.model)
    tensors = policy.weights.export("policy", policy.device, frozen=not wanted <= policy.weights.named_masters().keys())
    with ExitStack() as stack:
        try:
            if here:
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                kept = ((name, tensor) for name, tensor in tensors if name in wanted)
                stack.enter_context(_holding(model, _parked(kept, file, widen=not has_adapter(model))))
        finally:  # the other ranks wait for this one's part of every tensor, also when its disk is full
            deque(tensors, maxlen=0)
        yield _unwrapped(model) if here else None


def _parked(tensors: Iterable[tuple[str, Tensor]], file: IO[bytes], *, widen: bool) -> dict[str, Tensor]:
    """Written and only then mapped, since a full disk under a mapping kills the process."""
    places = {}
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
