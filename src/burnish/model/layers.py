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


@dataclass(frozen=True)
class ActivationSavings:
    """How one pass gives up time to keep fewer activations on the device."""

    recomputed: int = 0  # this many of the first layers keep only their inputs
    offloaded: bool = False  # whether those inputs wait in the host's memory
    mlp_tile: int = 0  # the tokens that an MLP takes at a time, or 0 for all


NO_SAVINGS = ActivationSavings()


def decoder_layers(model: Any) -> list[nn.Module]:
    return [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def tower_layers(model: Any) -> list[nn.Module]:
    """Return the layers outside the language model, such as those of a vision tower."""
    inside = set(decoder_layers(model))
    return [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer) and m not in inside]


def recomputed(layers: list[nn.Module], context: Callable[[], AbstractContextManager[None]]) -> Forwards:
    """Return forwards that keep only their inputs, for those layers that lack one.

    They run again in the backward pass, inside what `context` returned as they first ran.
    """
    run = partial(checkpoint, use_reentrant=False, context_fn=lambda: (nullcontext(), context()))
    plain = [layer for layer in layers if getattr(layer.forward, "func", None) is not checkpoint]
    return {layer: partial(run, layer.forward) for layer in plain}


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
