"""Keeps the masters and an optimizer's state in the host's memory, so that a GPU holds neither.

The optimizer takes its usual step, once, and its kernels reach that memory by themselves. So the update is the same,
bit for bit.
"""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from burnish.errors import InputError
from burnish.model.memory.host import copy_to_host, is_on_host, move_to_host, view_on_cpu
from burnish.model.policy import Policy
from burnish.model.weights import ParameterSlots
from burnish.runtime.logs import warn_once
from burnish.runtime.serialization import State

_MOST_KEPT = 1024  # numbers in a state tensor that stays where it is, such as a count of steps or a table of codes
_GROUP_SIZE = 2**25  # numbers that one of torch's optimizers steps at once, unless a single parameter has more


def offload(policy: Policy, optimizer: Optimizer) -> None:
    """Move whatever is not there yet: the state, and the masters that the model does not compute with."""
    if policy.sharded:
        raise InputError('A sharded model is offloaded by FSDP. Add "offload" to fsdp.')
    for master in policy.weights.with_working_copies:
        move_to_host(master)
    for state in optimizer.state.values():
        _move_state(state, policy.device)


def step(optimizer: Optimizer, device: torch.device) -> None:
    # Only torch's own steps are known to treat each parameter by itself, and to keep nothing by group.
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    with _moving_new_state(optimizer, device), _in_small_groups(optimizer) if is_torchs else nullcontext():
        optimizer.step()


def load_state_dict(optimizer: Optimizer, saved: State, device: torch.device) -> None:
    """Load state that is on the CPU. An optimizer leaves a tensor where it is if that seems to be on its device."""
    gc.collect()  # the earlier state may be left in cycles, and the host may have no room for both
    copies: list[Any] = []

    def read(tensor: Tensor) -> Tensor:
        if tensor.numel() <= _MOST_KEPT:
            return tensor
        copies.append(copy_to_host(tensor, device))
        return copies[-1]

    state = tree_map_only(Tensor, read, saved["state"])
    for copy in copies:  # bitsandbytes makes a deep copy of what it loads, which would be on the GPU
        copy.__deepcopy__ = lambda memo, itself=copy: itself
    try:
        optimizer.load_state_dict(saved | {"state": state})
    finally:
        for copy in copies:
            del copy.__deepcopy__


def seen_from_cpu(model: nn.Module) -> AbstractContextManager[None]:
    """Let the model hold its offloaded parameters as CPU tensors, which can be saved without a copy."""
    views = {p: nn.Parameter(view_on_cpu(p), p.requires_grad) for p in model.parameters() if is_on_host(p)}
    return ParameterSlots(model, views).filled_with(views)


def _move_state(state: Any, device: torch.device) -> None:
    for tensor in tree_leaves(state):
        if not isinstance(tensor, Tensor) or tensor.numel() <= _MOST_KEPT or tensor.device != device:
            continue  # the paged state of bitsandbytes counts as the CPU's
        # A subclass keeps its numbers in ways of its own, and a part of another tensor must go on sharing its memory.
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if is_plain and tensor.nbytes == tensor.untyped_storage().nbytes():
            move_to_host(tensor)
        elif not is_on_host(tensor):
            warn_once("Some of the optimizer's state cannot be offloaded. If memory runs out, use adamw_torch_fused.")


class _MovingState(dict[Any, Any]):
    """One parameter's state, in which each tensor moves to the host as soon as the optimizer has made it."""

    def __init__(self, device: torch.device, entries: Any = ()) -> None:
        super().__init__(entries)
        self._device = device

    def __setitem__(self, key: Any, value: Any) -> None:
        _move_state(value, self._device)
        super().__setitem__(key, value)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *others: Any, **entries: Any) -> None:
        for key, value in dict(*others, **entries).items():
            self[key] = value


@contextmanager
def _moving_new_state(optimizer: Optimizer, device: torch.device) -> Iterator[None]:
    own = optimizer.state
    known = {key: _MovingState(device, state) if type(state) is dict else state for key, state in own.items()}
    optimizer.state = defaultdict(partial(_MovingState, device), known)
    try:
        yield
    finally:
        stepped, optimizer.state = optimizer.state, own
        own.clear()
        own.update({key: dict(state) if isinstance(state, _MovingState) else state for key, state in stepped.items()})
    for state in own.values():  # such as what was put into a list
        _move_state(state, device)


@contextmanager
def _in_small_groups(optimizer: Optimizer) -> Iterator[None]:
    """Split the groups, since foreach kernels make temporaries of a group's size. A user's hooks see them whole."""
    own = optimizer.param_groups

    def split(*_: Any) -> None:
        optimizer.param_groups = [group | {"params": part} for group in own for part in _parts(group["params"])]

    def restore(*_: Any) -> None:
        optimizer.param_groups = own

    with optimizer.register_step_pre_hook(split), optimizer.register_step_post_hook(restore) as handle:
        optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
        try:
            yield
        finally:
            restore()


def _parts(parameters: list[Tensor]) -> list[list[Tensor]]:
    parts: list[list[Tensor]] = []
    room = 0
    for parameter in parameters:
        if not parts or parameter.numel() > room:
            parts.append([])
            room = _GROUP_SIZE
        parts[-1].append(parameter)
        room -= parameter.numel()
    return parts
