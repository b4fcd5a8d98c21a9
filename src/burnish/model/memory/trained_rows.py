"""Computes with the few rows of the embeddings and the head that an adapter trains, such as those of new stops.

Its plain twin is peft's own forward, which copies the whole table at each call, makes a gradient of that size, and
waits for the device, so that no decoding step could be replayed as a graph.
"""

from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels.selection import Forwards
from burnish.model.load import has_adapter


def trained_row_forwards(model: nn.Module, device: torch.device) -> Forwards:
    if not has_adapter(model):
        return {}
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    layers = (module for module in model.modules() if isinstance(module, TrainableTokensLayer))
    return {layer: _TrainedRows(layer, device).forward for layer in layers if _is_plain(layer)}


class _TrainedRows:
    def __init__(self, layer: Any, device: torch.device) -> None:
        [(self._name, ids)] = layer.token_indices.items()
        self._layer, self._ids = layer, torch.tensor(ids, device=device)
        self._places = torch.full((len(layer.base_layer.weight),), -1, device=device)  # of each id among the rows
        self._places.index_copy_(0, self._ids, torch.arange(len(ids), device=device))

    def forward(self, inputs: Tensor) -> Tensor:
        layer, base = self._layer, self._layer.base_layer
        if layer.disable_adapters or layer.merged or layer.active_adapters != [self._name]:
            return layer.forward_adapters(inputs, layer.active_adapters)
        rows, outputs = layer.trainable_tokens_delta[self._name].to(base.weight.dtype), base(inputs)
        if isinstance(base, nn.Linear):
            return outputs.index_copy_(-1, self._ids, nn.functional.linear(inputs, rows))
        places, scale = self._places[inputs], getattr(base, "embed_scale", 1)
        trained = nn.functional.embedding(places.clamp(min=0), rows) * torch.as_tensor(scale).to(rows.dtype)
        return torch.where(places[..., None] >= 0, trained, outputs)


def _is_plain(layer: Any) -> bool:
    base, chosen = layer.base_layer, list(layer.token_indices.values())
    if len(chosen) != 1:
        return False
    if type(base) is nn.Embedding or hasattr(base, "embed_scale"):  # peft follows no other kind's own forward
        return base.padding_idx not in chosen[0] and base.max_norm is None and not base.scale_grad_by_freq
    return type(base) is nn.Linear and base.bias is None
