"""LoRA terms on Megatron's parallel linear layers. Only their narrow middle passes between ranks."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn


class LowRank(nn.Module):
    """One of peft's terms. `a` is divided like the layer's inputs, or else `b` like its outputs."""

    def __init__(self, linear: Any, width: int, rank: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.a = nn.Parameter(linear.weight.new_zeros(rank, linear.weight.shape[1]), False)
        self.b = nn.Parameter(linear.weight.new_zeros(width, rank), False)
        self._scale, self._dropout, self._group = scale, dropout, linear.tp_group
        self._by_inputs = isinstance(linear, tensor_parallel.RowParallelLinear)

    def forward(self, inputs: Tensor) -> Tensor:
        middle = nn.functional.linear(self._dropped(inputs), self.a)
        if self._by_inputs:
            middle = tensor_parallel.reduce_from_tensor_model_parallel_region(middle, self._group)
        else:
            middle = tensor_parallel.copy_to_tensor_model_parallel_region(middle, self._group)
        return nn.functional.linear(middle, self.b) * self._scale

    def _dropped(self, inputs: Tensor) -> Tensor:
        """The ranks of a layer draw alike, so those with a part of the inputs take that part of a whole mask."""
        if not (self.training and self._dropout):
            return inputs
        parts, part = (self._group.size(), self._group.rank()) if self._by_inputs else (1, 0)
        return inputs * nn.functional.dropout(inputs.new_ones(parts, *inputs.shape), self._dropout)[part]


def add_terms(linear: Any, terms: dict[int, LowRank], widths: list[int], groups: int) -> None:
    """The layer's outputs are those of several fused ones, interleaved in `groups`. `terms` are by their place."""

    def add(_: nn.Module, args: tuple[Tensor], output: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor | None]:
        inputs = args[0]
        parts = [
            terms[place](inputs) if place in terms else inputs.new_zeros(*inputs.shape[:-1], width)
            for place, width in enumerate(widths)
        ]
        fused = torch.cat([part.unflatten(-1, (groups, -1)) for part in parts], -1).flatten(-2)
        return output[0] + fused, output[1]

    linear.terms = nn.ModuleList(terms.values())
    linear.register_forward_hook(add)
