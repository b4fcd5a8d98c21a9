"""Attends over the paged cache: in plain torch, which a CPU runs, or with one Triton kernel on a GPU.

A forward pass is one row of T tokens from R requests. Each layer first stores their keys and values, so a request can
read pages that another fills in the same pass.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from itertools import takewhile
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from burnish.kernels.attention import Attention, AttentionFactory, Scoring, Window
from burnish.kernels.sdpa import SuffixAttention
from burnish.objectives.loss import upload
from burnish.sampling.engine.kv_cache import ATTRIBUTE, LayerCache
from burnish.sampling.engine.pages import NULL_PAGE, PAGE_SIZE, pages_for
from burnish.sampling.engine.scheduler import Prefill, ScheduledRequest
from burnish.sequence import IntArray

DecodeAttention = Callable[[Tensor, Window], Attention]
"""From [R] indices of the rows' new tokens within their sequences, which are -1 for rows that are idle."""


class PlainBackend:
    """Prepares the attention of a forward pass in plain torch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def padded(self, num_tokens: int) -> int:
        """Return how many tokens a prefill of this many is padded to."""
        return num_tokens

    def prefill(self, prefills: list[Prefill]) -> AttentionFactory:
        return partial(_Prefill, prefills, self._device)

    def decode(self, rows: list[ScheduledRequest]) -> DecodeAttention:
        return partial(_Decode, _SharedPrefixes(rows, self._device))


class TritonBackend:
    """Runs the kernel, which finds the page table by an address on the device, so one graph serves any table."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._table = torch.empty(0)
        self._table_address = torch.zeros(2, dtype=torch.int64, device=device)  # and its width

    def padded(self, num_tokens: int) -> int:
        return max(2, num_tokens)  # a size of 1 would be compiled as a case of its own

    def prefill(self, prefills: list[Prefill]) -> AttentionFactory:
        self._set_table([prefill.pages for prefill in prefills])
        indices = np.concatenate([np.arange(prefill.start, prefill.stop) for prefill in prefills])
        rows = np.repeat(np.arange(len(prefills)), [prefill.stop - prefill.start for prefill in prefills])
        padding = (0, self.padded(len(rows)) - len(rows))
        rows, indices = np.pad(rows, padding, "edge"), np.pad(indices, padding, constant_values=-1)
        return partial(
            _TritonAttention, self._table_address, upload(rows, self._device), upload(indices, self._device), False
        )

    def decode(self, rows: list[ScheduledRequest]) -> DecodeAttention:
        self._set_table([row.pages for row in rows])
        return self._step

    def _step(self, indices: Tensor, window: Window) -> Attention:
        return _TritonAttention(
            self._table_address, torch.arange(len(indices), device=self._device), indices, True, window
        )

    def _set_table(self, rows: list[list[int]]) -> None:
        self._table = upload(_page_table(rows).astype(np.int32), self._device)
        self._table_address.copy_(upload(np.array([self._table.data_ptr(), self._table.shape[1]]), self._device))


AttentionBackend = PlainBackend | TritonBackend


class _Pages:
    """A [B, W] page table, from which tensors of the cache are read."""

    def __init__(self, table: IntArray, device: torch.device) -> None:
        self.table = upload(table, device)
        self.length = table.shape[1] * PAGE_SIZE
        self._places = cache(partial(_by_head, self.table[:, None]))

    def read(self, stored: Tensor) -> Tensor:
        """[B * KV heads, W * PAGE_SIZE, D], as a copy."""
        found = stored.flatten(0, 1).index_select(0, self._places(stored.shape[1]))
        return found.view(-1, self.length, stored.shape[-1])


class _Slots:
    """Where T new tokens go: a page and an index within the sequence for each."""

    def __init__(self, pages: Tensor, indices: Tensor) -> None:
        pages, offsets = pages[:, None, None], indices % PAGE_SIZE
        self._places = cache(lambda heads: _by_head(pages, heads) * PAGE_SIZE + offsets.repeat_interleave(heads))

    def write(self, layer: LayerCache, key: Tensor, value: Tensor) -> None:
        """[1, KV heads, T, D] each."""
        for stored, new in ((layer.keys, key), (layer.values, value)):
            by_token = new.transpose(1, 2).reshape(-1, new.shape[-1]).to(stored.dtype)
            stored.flatten(0, 2).index_copy_(0, self._places(new.shape[1]), by_token)


class _Prefill(Attention):
    def __init__(self, prefills: list[Prefill], device: torch.device, window: Window) -> None:
        indices = [np.arange(prefill.start, prefill.stop) for prefill in prefills]
        pages = [np.array(p.pages)[own // PAGE_SIZE] for p, own in zip(prefills, indices, strict=True)]
        self._slots = _Slots(*upload(np.stack([np.concatenate(pages), np.concatenate(indices)]), device))
        self._sizes = list(map(len, indices))
        self._parts = [
            (
                p.stop,
                _Pages(_page_table([p.pages[: pages_for(p.stop)]]), device),
                SuffixAttention(p.stop, p.stop - p.start, device, window),
            )
            for p in prefills
        ]

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        layer = _cache_of(module)
        self._slots.write(layer, key, value)
        outputs = []
        for (length, pages, attend), own in zip(self._parts, query.to(layer.dtype).split(self._sizes, 2), strict=True):
            keys, values = (pages.read(stored)[None, :, :length] for stored in (layer.keys, layer.values))
            outputs.append(attend(module, own, keys, values, scoring))
        return torch.cat(outputs, 1)


class _SharedPrefixes:
    """Splits each row's pages in two: a prefix, which is read once for all rows of its group, and its own rest."""

    def __init__(self, rows: list[ScheduledRequest], device: torch.device) -> None:
        readers = Counter(page for row in rows for page in row.pages)
        groups: dict[tuple[int, ...], list[int]] = {}
        for index, row in enumerate(rows):
            # A row that shares nothing still puts its prompt first, so that the own parts are of similar length.
            prompt = row.pages[: (len(row.request.prompt.tokens) - 1) // PAGE_SIZE]
            prefix = tuple(takewhile(lambda page: readers[page] > 1, row.pages)) or tuple(prompt)
            groups.setdefault(prefix, []).append(index)
        slots = np.zeros((len(groups), max(map(len, groups.values()))), dtype=np.int64)  # a free slot names any row
        group, slot, num_shared = np.zeros((3, len(rows)), dtype=np.int64)
        for number, (prefix, indices) in enumerate(groups.items()):
            slots[number, : len(indices)] = indices
            group[indices], slot[indices], num_shared[indices] = number, range(len(indices)), len(prefix)
        self.shared = _Pages(_page_table(list(map(list, groups))), device)
        self.own = _Pages(_page_table([row.pages[n:] for row, n in zip(rows, num_shared, strict=True)]), device)
        self.num_shared = upload(num_shared * PAGE_SIZE, device)[:, None]  # [R, 1], tokens
        places = partial(self._places, upload(slots, device), upload(group, device), upload(slot, device))
        self._regrouping = cache(places)

    @staticmethod
    def _places(slots: Tensor, group: Tensor, slot: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        """From [R * heads] to [groups * heads * seats], and back."""
        back = _by_head(group[:, None, None], heads) * slots.shape[1] + slot.repeat_interleave(heads)
        return _by_head(slots[:, None], heads), back

    def multiply(self, left: Tensor, right: Tensor, heads: int) -> Tensor:
        """[R * heads, n, a] @ its group's [groups * heads, a, b] -> [R * heads, n, b]."""
        there, back = self._regrouping(heads)
        grouped = left.index_select(0, there).view(len(right), -1, left.shape[2])
        return torch.bmm(grouped, right).view(-1, left.shape[1], right.shape[2]).index_select(0, back)


class _Decode(Attention):
    """Attends by two matrix products under one softmax: with the group's prefix, and with the row's own tokens."""

    def __init__(self, prefixes: _SharedPrefixes, indices: Tensor, window: Window) -> None:
        self._prefixes = prefixes
        last, idle, num_shared = indices[:, None], indices[:, None] < 0, prefixes.num_shared
        shared = torch.arange(prefixes.shared.length, device=indices.device)
        own = num_shared + torch.arange(prefixes.own.length, device=indices.device)
        first = window.first(last)
        visible = torch.cat([(first <= shared) & (shared < num_shared), (first <= own) & (own <= last)], -1)
        self._bias = torch.where(visible | idle, 0.0, -torch.inf)[:, None, None]  # a row that saw nothing would be NaN
        pages = prefixes.own.table.gather(1, (last - num_shared).clamp(min=0) // PAGE_SIZE)
        self._slots = _Slots(pages.masked_fill(idle, NULL_PAGE)[:, 0], indices)

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        layer, prefixes, (_, heads, rows, _) = _cache_of(module), self._prefixes, key.shape
        shared, own = prefixes.shared, prefixes.own
        self._slots.write(layer, key, value)
        query = query.transpose(1, 2).reshape(rows * heads, -1, query.shape[-1]).to(layer.dtype)
        products = [prefixes.multiply(query, shared.read(layer.keys).mT, heads), query.bmm(own.read(layer.keys).mT)]
        weights = scoring.weights(torch.cat(products, -1).unflatten(0, (rows, heads)), self._bias).flatten(0, 1)
        output = prefixes.multiply(weights[..., : shared.length], shared.read(layer.values), heads)
        output += weights[..., shared.length :].bmm(own.read(layer.values))
        return output.view(1, rows, -1, value.shape[-1])


class _TritonAttention(Attention):
    def __init__(self, table_address: Tensor, rows: Tensor, indices: Tensor, decoding: bool, window: Window) -> None:
        self._places = table_address, rows, indices, window.first(indices)
        self._decoding = torch.tensor(decoding)  # as a tensor, so that one compiled layer serves both kinds of pass

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        from burnish.kernels.paged_attention import paged_attention  # only a GPU build of torch has Triton

        layer = _cache_of(module)
        new = [x[0].transpose(0, 1).to(layer.dtype).contiguous() for x in (query, key, value)]
        settings = scoring.sinks, scoring.scale, scoring.softcap or 0.0, PAGE_SIZE
        return paged_attention(*new, layer.addresses, *self._places, self._decoding, *settings)[None]


def _page_table(rows: list[list[int]]) -> IntArray:
    table = np.full((len(rows), max(1, *map(len, rows))), NULL_PAGE)
    for row, pages in zip(table, rows, strict=True):
        row[: len(pages)] = pages
    return table


def _cache_of(module: nn.Module) -> LayerCache:
    return cast(LayerCache, getattr(module, ATTRIBUTE))


def _by_head(pages: Tensor, heads: int) -> Tensor:
    """[B, 1, W] pages -> their [B * heads * W] places among the (page, head) pairs of the cache."""
    return (pages * heads + torch.arange(heads, device=pages.device)[:, None]).flatten()
