"""The engine's KV cache: each prompt stored once for its whole group, and each sample's own tokens beside it."""

from dataclasses import astuple, dataclass
from typing import cast

import torch
from torch import Tensor, nn

from burnish.model.attention import Attention, Scoring, Window
from burnish.model.checks import Site

ATTRIBUTE = "_burnish_cache"  # where an attention layer finds its cache; a lookup by layer would compile once for each


@dataclass(frozen=True)
class Extent:
    groups: int = 0
    prompt_length: int = 0
    rows: int = 0
    own_length: int = 0
    lanes: int = 0  # the widest group, which takes no memory

    def __or__(self, other: "Extent") -> "Extent":
        return Extent(*map(max, astuple(self), astuple(other)))

    @property
    def num_tokens(self) -> int:
        return self.groups * self.prompt_length + self.rows * self.own_length


class LayerCache:
    def __init__(self, site: Site, extent: Extent, device: torch.device, old: "LayerCache | None") -> None:
        def allocate(name: str, slots: int, length: int, size: int) -> Tensor:
            # Zeros, since a hidden slot gets weight 0, and 0 * NaN is NaN.
            new = torch.zeros(slots, site.heads, length, size, dtype=site.dtype, device=device)
            if old is not None:
                kept = getattr(old, name)
                new[: kept.shape[0], :, : kept.shape[2]] = kept
            return new

        self.prompt_keys = allocate("prompt_keys", extent.groups, extent.prompt_length, site.key_size)
        self.prompt_values = allocate("prompt_values", extent.groups, extent.prompt_length, site.value_size)
        self.keys = allocate("keys", extent.rows, extent.own_length, site.key_size)
        self.values = allocate("values", extent.rows, extent.own_length, site.value_size)


class Cache:
    def __init__(self, sites: list[Site], device: torch.device) -> None:
        self._sites, self._device = sites, device
        self.bytes_per_token = sum(s.heads * (s.key_size + s.value_size) * s.dtype.itemsize for s in sites)
        self.extent = Extent()
        self.layers: dict[nn.Module, LayerCache] = {}

    def reserve(self, needed: Extent) -> bool:
        """Grow to hold `needed`, a layer at a time. True if the tensors moved."""
        extent = self.extent | needed
        if extent.num_tokens == self.extent.num_tokens:
            return False
        for site in self._sites:
            self.layers[site.module] = LayerCache(site, extent, self._device, self.layers.get(site.module))
        self.extent = extent
        return True

    def move_rows(self, sources: Tensor, targets: Tensor, length: int) -> None:
        for layer in self.layers.values():
            for tensor in (layer.keys, layer.values):
                tensor[targets, :, :length] = tensor[sources, :, :length]


class Prefill(Attention):
    """Attends over a tree of prompts, and stores each prompt's keys and values in its group's slot."""

    def __init__(self, inner: Attention, nodes: Tensor, slots: Tensor, positions: Tensor) -> None:
        self._inner, self._nodes, self._slots, self._positions = inner, nodes, slots, positions

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        cache = cast(LayerCache, getattr(module, ATTRIBUTE))
        for stored, new in ((cache.prompt_keys, key), (cache.prompt_values, value)):
            stored[self._slots, :, self._positions] = new[0].transpose(0, 1)[self._nodes].to(stored.dtype)
        return self._inner(module, query, key, value, scoring)


@dataclass(frozen=True)
class Seating:
    """Where R decoding rows stand. Row r keeps its own tokens in row r of the cache."""

    slot: Tensor  # [R], the group's place among the prompts
    lane: Tensor  # [R], the row's place within its group
    occupant: Tensor  # [groups, lanes], the inverse; a free seat names any row
    prompt_length: Tensor  # [R], prompt tokens in the cache
    written: Tensor  # [R], own tokens in the cache


class Decode(Attention):
    """One new token for each row: two matrix products under one softmax, so that a group reads its prompt once."""

    def __init__(self, seating: Seating, extent: Extent, window: Window) -> None:
        self._seating = seating
        device, prompt_length = seating.slot.device, seating.prompt_length[:, None]
        position = prompt_length + seating.written[:, None]
        in_prompt = torch.arange(extent.prompt_length, device=device)
        own = prompt_length + torch.arange(extent.own_length, device=device)
        first = window.first(position)
        self._prompt_bias = _bias((first <= in_prompt) & (in_prompt < prompt_length))
        self._own_bias = _bias((first <= own) & (own <= position))
        self._bias = torch.cat([self._prompt_bias, self._own_bias], -1)
        self._rows = torch.arange(extent.rows, device=device)

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        cache, seating = cast(LayerCache, getattr(module, ATTRIBUTE)), self._seating
        rows, groups = query.shape[0], seating.occupant.shape[0]
        lengths = prompt_length, own_length = self._prompt_bias.shape[-1], self._own_bias.shape[-1]
        cache.keys[self._rows, :, seating.written] = key[:, :, 0].to(cache.keys.dtype)
        cache.values[self._rows, :, seating.written] = value[:, :, 0]
        query = query.reshape(rows, key.shape[1], -1, query.shape[-1]).to(cache.keys.dtype)
        on_prompt = self._by_group(query, cache.prompt_keys[:groups, :, :prompt_length].mT)
        on_own = query @ cache.keys[:rows, :, :own_length].mT
        to_prompt, to_own = scoring.weights(torch.cat([on_prompt, on_own], -1), self._bias).split(lengths, -1)
        output = self._by_group(to_prompt, cache.prompt_values[:groups, :, :prompt_length])
        return (output + to_own @ cache.values[:rows, :, :own_length]).reshape(rows, 1, -1, value.shape[-1])

    def _by_group(self, left: Tensor, right: Tensor) -> Tensor:
        """[R, heads, n, a] @ its group's [groups, heads, a, b] -> [R, heads, n, b]."""
        seating = self._seating
        product = left[seating.occupant].transpose(1, 2).flatten(2, 3) @ right
        return product.unflatten(2, (-1, left.shape[2]))[seating.slot, :, seating.lane]


def _bias(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)[:, None, None]
