"""Megatron's model as the working copy of sharded masters. Weights and gradients cross a tensor at a time."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from burnish.errors import InputError
from burnish.learner.megatron.pieces import Piece, connect
from burnish.model.load import base_model
from burnish.model.shards import is_spread, whole
from burnish.model.weights import Weights
from burnish.world import World


def spread(model: nn.Module, parameters: list[nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
    """Replace these parameters by the first rank's, sharded over all ranks."""
    sharded = {}
    for parameter in parameters:
        tensor = distribute_tensor(parameter.detach().to(device, dtype), _everyone(device.type), [Shard(0)])
        sharded[parameter] = nn.Parameter(tensor, parameter.requires_grad)
    for module in model.modules():
        module._parameters.update({name: sharded[p] for name, p in module._parameters.items() if p in sharded})


@cache
def _everyone(device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, (dist.get_world_size(),))


class WorkingCopy:
    """Its methods are collectives."""

    def __init__(self, model: Any, gpt: Any, weights: Weights, world: World, *, holds_frozen: bool = False) -> None:
        self._weights, self._names = weights, {parameter: name for name, parameter in model.named_parameters()}
        self._device = next(gpt.parameters()).device
        self._pieces = defaultdict[nn.Parameter, list[Piece]](list)
        for piece in connect(base_model(model), gpt):
            self._pieces[piece.source].append(piece)
        held = set[str]().union(*world.gather({self._names[source] for source in self._pieces}))
        if strays := [self._names[master] for master in weights.masters if self._names[master] not in held]:
            raise InputError(f"{strays[0]} is trainable, but has no place in Megatron's model. Freeze it.")
        self.trained = {piece.target for master in weights.masters for piece in self._pieces[master]}
        for target in self.trained:
            target.requires_grad_().register_post_accumulate_grad_hook(self._accumulate)
        self._gradients: dict[Tensor, Tensor] = {}
        self._held = "", (-1, weights.changes[1] if holds_frozen else -1)

    @torch.no_grad()
    def hold(self, name: str) -> None:
        """Take on the weights of this name, unless they are here already."""
        weights, (_, (_, frozen_changes)) = self._weights, self._held
        if self._held == (name, weights.changes):
            return
        if frozen_changes != weights.changes[1]:
            for parameter in self._names:
                if not parameter.requires_grad:  # of one that is mapped from its file, only the pieces are read
                    self._put(parameter, whole(parameter, self._device) if is_spread(parameter) else parameter)
        for master, (_, tensor) in zip(weights.masters, weights.export(name, self._device, frozen=False), strict=True):
            self._put(master, tensor)
        self._held = name, weights.changes

    def _put(self, source: nn.Parameter, tensor: Tensor) -> None:
        for piece in self._pieces[source]:
            part, place = piece.views(tensor, piece.target)
            place.copy_(part)

    @contextmanager
    def summing_gradients(self) -> Iterator[None]:
        """Add the gradients of the backward passes within this, over all ranks, to those of the masters."""
        everyone = _everyone(self._device.type)
        try:
            yield
            for master in self._weights.masters:
                terms = DTensor.from_local(self.assemble(master, self._gradients), everyone, [Partial()])
                total = terms.redistribute(placements=[Shard(0)])
                master.grad = total if master.grad is None else master.grad.add_(total)
        finally:
            self._gradients.clear()

    @torch.no_grad()
    def assemble(self, source: nn.Parameter, tensors: dict[Tensor, Tensor]) -> Tensor:
        """From tensors shaped like Megatron's parameters to this rank's term of one in Hugging Face form."""
        term = torch.zeros(source.shape, dtype=torch.float32, device=self._device)
        for piece in self._pieces[source]:
            if piece.counts and piece.target in tensors:
                place, part = piece.views(term, tensors[piece.target])
                place += part
        return term

    def _accumulate(self, target: Any) -> None:
        """In fp32, where the terms of many micro-batches are not lost."""
        if target in self._gradients:
            self._gradients[target] += target.grad
        else:
            self._gradients[target] = target.grad.float()
        target.grad = None
