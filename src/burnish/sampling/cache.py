"""The engine's KV cache: each prompt stored once for its whole group, and each sample's own tokens beside it."""

from dataclasses import astuple, dataclass
from typing import cast

import torch
from torch import Tensor, nn

from burnish.model.attention import Attention, Scoring, Window
from burnish.model.blocks import SuffixAttention
from burnish.model.checks import Site
from burnish.sampling.shelf import Stored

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
        self.head_counts = {site.heads for site in sites}
        self.clear()

    def clear(self) -> None:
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

    def prompt(self, slot: int, length: int) -> Stored:
        """Views of the start of a slot."""
        return [x[slot, :, :length] for layer in self.layers.values() for x in (layer.prompt_keys, layer.prompt_values)]

    def row(self, row: int, length: int) -> Stored:
        return [x[row, :, :length] for layer in self.layers.values() for x in (layer.keys, layer.values)]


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
class Addition:
    """`size` tokens to follow the `written` that a row holds."""

    row: int
    slot: int
    prompt_length: int
    written: int
    size: int


class Extend(Attention):
    """Attends from a pack of additions to what is cached before each, and stores them in their rows."""

    def __init__(self, additions: list[Addition], device: torch.device, window: Window) -> None:
        self._additions = additions
        self._inner = [SuffixAttention(a.prompt_length + a.written + a.size, a.size, device, window) for a in additions]

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        cache, sizes = cast(LayerCache, getattr(module, ATTRIBUTE)), [addition.size for addition in self._additions]

        def whole(addition: Addition, prompts: Tensor, rows: Tensor, new: Tensor) -> Tensor:
            own = rows[addition.row, :, : addition.written + addition.size]
            own[:, addition.written :] = new[0]
            return torch.cat([prompts[addition.slot, :, : addition.prompt_length], own], 1)[None]

        parts = zip(self._additions, self._inner, *(x.split(sizes, 2) for x in (query, key, value)), strict=True)
        outputs = []
        for addition, inner, queries, keys, values in parts:
            keys = whole(addition, cache.prompt_keys, cache.keys, keys)
            values = whole(addition, cache.prompt_values, cache.values, values)
            outputs.append(inner(module, queries.to(keys.dtype), keys, values, scoring))
        return torch.cat(outputs, 1)


@dataclass(frozen=True)
class Seating:
    """Where R decoding rows stand. Row r keeps its own tokens in row r of the cache."""

    slot: Tensor  # [R], the group's place among the prompts
    lane: Tensor  # [R], the row's place within its group
    occupant: Tensor  # [groups, lanes], the inverse; a free seat names any row
    prompt_length: Tensor  # [R], prompt tokens in the cache
    written: Tensor  # [R], own tokens in the cache


@dataclass(frozen=True)
class _Places:
    """Row numbers in tensors whose leading dimensions are flattened together with the KV heads."""

    new: Tensor  # [R * heads], where this step's key goes in the cache
    to_groups: Tensor  # [groups * heads * lanes] into [R * heads]
    to_rows: Tensor  # [R * heads] into [groups * heads * lanes]

    @staticmethod
    def of(seating: Seating, heads: int, capacity: int) -> "_Places":
        rows, lanes = len(seating.slot), seating.occupant.shape[1]
        own = torch.arange(rows * heads, device=seating.slot.device).view(rows, heads)
        return _Places(
            new=(own * capacity + seating.written[:, None]).flatten(),
            to_groups=own[seating.occupant].transpose(1, 2).flatten(),
            to_rows=((seating.slot[:, None] * heads + own[0]) * lanes + seating.lane[:, None]).flatten(),
        )


class Decode(Attention):
    """One new token for each row: two matrix products under one softmax, so that a group reads its prompt once."""

    def __init__(self, cache: Cache, seating: Seating, extent: Extent, window: Window) -> None:
        device, prompt_length = seating.slot.device, seating.prompt_length[:, None]
        position = prompt_length + seating.written[:, None]
        in_prompt = torch.arange(extent.prompt_length, device=device)
        own = prompt_length + torch.arange(extent.own_length, device=device)
        first = window.first(position)
        visible = [(first <= in_prompt) & (in_prompt < prompt_length), (first <= own) & (own <= position)]
        self._bias = torch.where(torch.cat(visible, -1), 0.0, -torch.inf)[:, None, None]
        # Sizes are read off tensors, so that compiled code does not take them for constants.
        self._in_prompt, self._occupant = in_prompt, seating.occupant
        self._places = {heads: _Places.of(seating, heads, cache.extent.own_length) for heads in cache.head_counts}

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        cache = cast(LayerCache, getattr(module, ATTRIBUTE))
        rows, heads, dtype = key.shape[0], key.shape[1], value.dtype
        places = self._places[heads]
        prompt_length = self._in_prompt.shape[0]
        own_length = self._bias.shape[-1] - prompt_length

        def on_prompts(left: Tensor, right: Tensor) -> Tensor:
            """[R * heads, n, a] @ its group's [groups * heads, a, b] -> [R * heads, n, b]."""
            grouped = left.index_select(0, places.to_groups).view(right.shape[0], -1, left.shape[2])
            return torch.bmm(grouped, right).view(-1, left.shape[1], right.shape[2]).index_select(0, places.to_rows)

        for stored, new in ((cache.keys, key), (cache.values, value)):
            stored.flatten(0, 2).index_copy_(0, places.new, new.reshape(rows * heads, -1).to(dtype))
        own_keys, own_values = (x.flatten(0, 1)[: rows * heads, :own_length] for x in (cache.keys, cache.values))
        prompt_keys, prompt_values = (
            x.flatten(0, 1)[: self._occupant.shape[0] * heads, :prompt_length]
            for x in (cache.prompt_keys, cache.prompt_values)
        )
        query = query.reshape(rows * heads, -1, query.shape[-1]).to(dtype)
        products = torch.cat([on_prompts(query, prompt_keys.mT), torch.bmm(query, own_keys.mT)], -1)
        weights = scoring.weights(products.unflatten(0, (rows, heads)), self._bias).flatten(0, 1)
        output = on_prompts(weights[..., :prompt_length], prompt_values)
        return (output + torch.bmm(weights[..., prompt_length:], own_values)).view(rows, 1, -1, value.shape[-1])
