"""A whole copy of a model in this process, for sampling where the trained one is spread over ranks."""

import copy
from typing import Any

import torch
from torch import nn

from burnish.model.layouts import Layout
from burnish.model.policy import Policy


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
        self._hollow, self._layout = hollow, layout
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
        hollow = dict(self._hollow.named_parameters())
        filled = {id(hollow[name]): nn.Parameter(tensor.clone(), False) for name, tensor in source.export()}
        return copy.deepcopy(self._hollow, filled).to(source.device)
