"""Honours the hooks that a program registers on a model, although the backward pass never reaches its parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.parallel.shards import fill, is_spread, whole

_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # where torch keeps a tensor's
_LIBRARIES = {"accelerate", "bitsandbytes", "burnish", "peft", "torch", "transformers", "wandb"}


@contextmanager
def calling_gradient_hooks(masters: Iterable[nn.Parameter], device: torch.device) -> Iterator[None]:
    """Call each master's hooks once, on the whole of the gradient that it gains within this.

    So a hook that is not linear, such as a clamp, gives one update however the step is split or sharded.
    """
    hooked = {master: master.grad for master in masters if has_gradient_hooks(master)}
    tables = [(table, dict(table)) for master in hooked for table in _tables(master) if table]
    for master in hooked:
        master.grad = None
    for table, _ in tables:  # or FSDP2, and a loss that reads a master, would call them on a part
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
        gained = {master: master.grad for master in hooked if master.grad is not None}
        for master, earlier in hooked.items():
            master.grad = earlier
    for master, gradient in gained.items():
        _accumulate(master, gradient, device)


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


@torch.no_grad()
def _accumulate(master: nn.Parameter, gradient: Tensor, device: torch.device) -> None:
    before, after = (list((table or {}).values()) for table in _tables(master))
    if before:
        value = whole(gradient, device) if is_spread(gradient) else gradient
        for hook in before:
            value = value if (changed := hook(value)) is None else changed
        fill(gradient, value)
    master.grad = gradient if master.grad is None else master.grad.add_(gradient)
    for hook in after:
        hook(master)


def _tables(parameter: nn.Parameter) -> list[Any]:
    return [getattr(parameter, name) for name in _GRADIENT_HOOKS]


def _is_own(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0] not in _LIBRARIES
