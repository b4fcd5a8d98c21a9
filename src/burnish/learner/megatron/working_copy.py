"""Keeps Megatron's model as the working copy of sharded masters, and knows where each parameter lies in it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from burnish.distributed.world import World
from burnish.errors import InputError
from burnish.learner.megatron import support
from burnish.learner.megatron.gpt import LowRank, add_terms
from burnish.learner.megatron.support import Split
from burnish.model.hooks import carry_gradient_hooks
from burnish.model.load import base_model
from burnish.model.parallel.shards import is_spread, whole
from burnish.model.weights import ParameterSlots, Weights

_DIMENSIONS = {"outputs": 0, "inputs": 1}


@dataclass(frozen=True)
class WeightPiece:
    """Says where this rank's part of a Hugging Face parameter lies in one of Megatron's."""

    source: nn.Parameter  # of the Hugging Face model
    target: nn.Parameter  # of Megatron's
    split: Split
    rank: int  # among the tensor-parallel ones
    ranks: int
    groups: int = 1  # the target's rows come in so many groups, of which this piece has the same rows in each
    start: int = 0

    @property
    def counts(self) -> bool:
        """Whether this rank's gradient is a term of the sum, and not a copy of the first rank's."""
        return self.split != "none" or self.rank == 0

    def views(self, whole: Tensor, local: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of the same numbers in a tensor of the source's shape and in one of the target's."""
        if (dimension := _DIMENSIONS.get(self.split)) is not None:
            size = _share(whole.shape[dimension], self.ranks)
            whole = whole[(slice(None),) * dimension + (slice(self.rank * size, (self.rank + 1) * size),)]
        whole, local = (tensor.unflatten(0, (self.groups, len(tensor) // self.groups)) for tensor in (whole, local))
        return whole, local[:, self.start : self.start + whole.shape[1]]


def connect(model: Any, gpt: Any) -> list[WeightPiece]:
    """Give `gpt` a term for each of the model's LoRA terms, and list the pieces of all that it holds."""
    pieces = []
    for target, split, sources, groups in _matching_modules(model, gpt):
        plain = WeightPiece(sources[0].weight, target.weight, split, gpt.tp_group.rank(), gpt.tp_group.size())
        widths = [_share(len(source.weight), plain.ranks if split == "outputs" else 1) for source in sources]
        starts = list(accumulate((width // groups for width in widths), initial=0))
        terms = {}
        for place, source in enumerate(sources):
            pieces.append(weight := replace(plain, source=source.weight, groups=groups, start=starts[place]))
            by_outputs: Split = "outputs" if split == "outputs" else "none"
            if getattr(source, "bias", None) is not None:
                pieces.append(replace(weight, source=source.bias, target=target.bias, split=by_outputs))
            if name := support.adapter_of(source):
                dropout = getattr(source.lora_dropout[name], "p", 0.0)
                term = terms[place] = LowRank(target, widths[place], source.r[name], source.scaling[name], dropout)
                by_inputs: Split = "inputs" if split == "inputs" else "none"
                pieces.append(replace(plain, source=source.lora_A[name].weight, target=term.a, split=by_inputs))
                pieces.append(replace(plain, source=source.lora_B[name].weight, target=term.b, split=by_outputs))
        if terms:
            add_terms(target, terms, widths, groups)
    return pieces


def _matching_modules(model: Any, gpt: Any) -> Iterator[tuple[Any, Split, list[Any], int]]:
    """Yield each module of this stage with those that it stands for, and in how many groups it interleaves them."""
    config = gpt.config
    in_layer = {**support.LAYER, **(support.HEAD_NORMS if config.qk_layernorm else {})}
    pairs = [(layer, model.model.layers[layer.layer_number - 1], in_layer) for layer in gpt.decoder.layers]
    pairs += [(gpt, model, dict(support.FIRST_STAGE))] * gpt.pre_process
    pairs += [(gpt, model, dict(support.LAST_STAGE))] * gpt.post_process
    for ours, theirs, names in pairs:
        for name, (split, sources) in names.items():
            groups = config.num_query_groups // gpt.tp_group.size() if name == support.FUSED_BY_HEAD else 1
            yield ours.get_submodule(name), split, [theirs.get_submodule(source) for source in sources], groups


def _share(size: int, ranks: int) -> int:
    """Divide a size among ranks, rounding up, since they need not divide a vocabulary."""
    return -(-size // ranks)


def spread(model: nn.Module, parameters: list[nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
    """Replace these parameters by the first rank's, sharded over all ranks."""
    sharded = {}
    for parameter in parameters:
        tensor = distribute_tensor(parameter.detach().to(device, dtype), _everyone(device.type), [Shard(0)])
        sharded[parameter] = nn.Parameter(tensor, parameter.requires_grad)
        carry_gradient_hooks(parameter, sharded[parameter])
    ParameterSlots(model, sharded).fill(sharded)


@cache
def _everyone(device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, (dist.get_world_size(),))


class WorkingCopy:
    """Copies weights into Megatron's model, and gradients out of it. All ranks call its methods together."""

    def __init__(self, model: Any, gpt: Any, weights: Weights, world: World, *, holds_frozen: bool = False) -> None:
        self._weights, self._names = weights, {parameter: name for name, parameter in model.named_parameters()}
        self._device = next(gpt.parameters()).device
        self._pieces = defaultdict[nn.Parameter, list[WeightPiece]](list)
        for piece in connect(base_model(model), gpt):
            self._pieces[piece.source].append(piece)
        held = set[str]().union(*world.gather({self._names[source] for source in self._pieces}))
        if unexpected := [self._names[master] for master in weights.masters if self._names[master] not in held]:
            raise InputError(f"{unexpected[0]} is trainable, but has no place in Megatron's model. Freeze it.")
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
            with self._weights.taking_gradients(self._device):
                yield
                for master in filter(lambda master: master.requires_grad, self._weights.masters):
                    terms = DTensor.from_local(self.assemble(master, self._gradients), everyone, [Partial()])
                    master.grad = terms.redistribute(placements=[Shard(0)])
        finally:
            self._gradients.clear()

    @torch.no_grad()
    def assemble(self, source: nn.Parameter, tensors: dict[Tensor, Tensor]) -> Tensor:
        """Turn tensors shaped like Megatron's parameters into this rank's term of one in Hugging Face form."""
        term = torch.zeros(source.shape, dtype=torch.float32, device=self._device)
        for piece in self._pieces[source]:
            if piece.counts and piece.target in tensors:
                place, part = piece.views(term, tensors[piece.target])
                place += part
        return term

    def _accumulate(self, target: Any) -> None:
        """Add a micro-batch's gradient in fp32, where the terms of many are not lost."""
        if target in self._gradients:
            self._gradients[target] += target.grad
        else:
            self._gradients[target] = target.grad.float()
        target.grad = None
