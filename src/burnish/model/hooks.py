"""Honours the hooks that a program registers on a model, although the backward pass never reaches its parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from burnish.model.parallel.shards import fill, is_spread, whole

_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # where torch keeps a tensor's
_LIBRARIES = {"accelerate", "bitsandbytes", "burnish", "peft", "torch", "transformers", "wandb"}


@contextmanager
def without_gradient_hooks(masters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Take the hooks off, or FSDP2, and a loss that reads a master, would call them on a part of the gradient."""
    tables = [(table, dict(table)) for master in masters for table in _tables(master) if table]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


@torch.no_grad()
def call_gradient_hooks(master: Any, device: torch.device) -> None:
    """Pass the whole of a master's gradient through the hooks of `register_hook`, in place."""
    if hooks := list((master._backward_hooks or {}).values()):
        value = whole(master.grad, device) if is_spread(master.grad) else master.grad
        for hook in hooks:
            value = value if (changed := hook(value)) is None else changed
        fill(master.grad, value)


@torch.no_grad()
def call_post_accumulate_hooks(master: Any) -> None:
    for hook in list((master._post_accumulate_grad_hooks or {}).values()):
        hook(master)


def has_gradient_hooks(parameter: nn.Parameter) -> bool:
    return any(_tables(parameter))


def carry_gradient_hooks(old: nn.Parameter, new: nn.Parameter) -> None:
    """Have a parameter that takes another's place share its hooks, so that their handles can still remove them."""
    for name, table in zip(_GRADIENT_HOOKS, _tables(old), strict=True):
        if table:
            setattr(new, name, table)


def hooked_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return by name the modules on which a program has registered a forward hook of its own."""
    hooked = {
        module
        for module in all_modules(model)
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        if _is_own(hook)
    }
    return {name: module for name, module in model.named_modules() if module in hooked} if hooked else {}


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Return `model.modules()` in another order, and fast enough to be called at every step."""
    found = [model]
    for module in found:
        found.extend(child for child in module._modules.values() if child is not None)
    return found


def _tables(parameter: nn.Parameter) -> list[Any]:
    return [getattr(parameter, name) for name in _GRADIENT_HOOKS]


def _is_own(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0] not in _LIBRARIES
