"""Finds a model's layers, and wraps its modules from outside for the length of one call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.kernels.selection import Forwards
from burnish.model.hooks import all_modules
from burnish.model.memory.layer_inputs import OffloadedInputs
from burnish.model.memory.tiling import TiledForward


@dataclass(frozen=True)
class ActivationSavings:
    """How one pass gives up time to keep fewer activations on the device."""

    recomputed: int = 0  # this many of the first layers keep only their inputs
    offloaded: bool = False  # whether those inputs wait in the host's memory
    mlp_tile: int = 0  # the most tokens that an MLP or an uncompiled norm takes at a time, or 0 for all


NO_SAVINGS = ActivationSavings()


def decoder_layers(model: Any) -> list[nn.Module]:
    return [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def tower_layers(model: Any) -> list[nn.Module]:
    """Return the layers outside the language model, such as those of a vision tower."""
    inside = set(decoder_layers(model))
    return [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer) and m not in inside]


def recomputed(
    layers: list[nn.Module], context: Callable[[], AbstractContextManager[None]], *, offloaded: bool = False
) -> Forwards:
    """Return forwards that keep only their inputs, for those layers that lack one.

    They run again in the backward pass with the same tiles, inside what `context` returned as they first ran.
    """
    inputs = OffloadedInputs() if offloaded else None
    plain = [layer for layer in layers if not isinstance(layer.forward, _RecomputedForward)]
    return {layer: _RecomputedForward(layer, context, inputs) for layer in plain}


class _RecomputedForward:
    def __init__(
        self, layer: nn.Module, context: Callable[[], AbstractContextManager[None]], inputs: OffloadedInputs | None
    ) -> None:
        self._layer, self._forward, self._context, self._inputs = layer, layer.forward, context, inputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tiled = {m: m.forward for m in all_modules(self._layer) if isinstance(m.forward, TiledForward)}
        again = _both(self._context(), attached("forward", tiled))
        run = partial(checkpoint, self._forward, use_reentrant=False, context_fn=lambda: (nullcontext(), again))
        return run(*args, **kwargs) if self._inputs is None else self._inputs.run(run, *args, **kwargs)


@contextmanager
def _both(outer: AbstractContextManager[None], inner: AbstractContextManager[None]) -> Iterator[None]:
    with outer, inner:
        yield


@contextmanager
def attached(name: str, values: Mapping[Any, Any]) -> Iterator[None]:
    """Set an attribute on each module, such as its `forward`, and leave no trace of it afterwards."""
    before = {module: vars(module)[name] for module in values if name in vars(module)}
    for module, value in values.items():
        vars(module)[name] = value
    try:
        yield
    finally:
        for module in values:
            del vars(module)[name]
        for module, value in before.items():
            vars(module)[name] = value
