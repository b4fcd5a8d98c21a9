"""Attends over a prefix tree one branch at a time, by SDPA or by batched matrix products. It runs on any device."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cuda
from torch.utils.checkpoint import checkpoint

from burnish.kernels.attention import Attention, Scoring, Window
from burnish.kernels.tree import Tree, build_tree
from burnish.objectives.loss import upload
from burnish.sequence import IntArray

TreeAttention = Callable[[Tree, torch.device, Window], Attention]

MOST_KEYS = 768  # up to here, a CPU is faster with plain matrix products than with SDPA
_TILE = 64  # queries; each tile reads only the keys up to its last query
_MERGE_UP_TO = 64  # tokens; below this, one call for several branches beats a call for each
# The most queries that are masked at once. Their mask, or their weights, then take about as much memory as the keys.
_BAND, _BAND_WITH_WEIGHTS = 1024, 128


class BlockAttention(Attention):
    """Attends within each block of a tree, whose keys are gathered from the block and its ancestors."""

    def __init__(self, tree: Tree, device: torch.device, window: Window) -> None:
        first = window.first(tree.positions)
        self._blocks = [_Block(tree, first, start, stop, device) for start, stop in pairwise(_boundaries(tree))]
        self._keys = upload(np.concatenate([block.keys for block in self._blocks]), device)

    @torch.compiler.disable  # the blocks differ with every batch
    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        # One gather and one split for all blocks: the backward pass of a slice each would fill [T, H, D] each time.
        sizes = [len(block.keys) for block in self._blocks]
        queries = query.transpose(1, 2).split([block.size for block in self._blocks], 1)
        keys, values = (x.transpose(1, 2).index_select(1, self._keys).split(sizes, 1) for x in (key, value))
        parts = zip(self._blocks, queries, keys, values, strict=True)
        return torch.cat([_attend(block, q, k, v, scoring) for block, q, k, v in parts], 1)


class SuffixAttention(Attention):
    """Attends from the last `size` tokens of one sequence to all `length` of them."""

    def __init__(self, length: int, size: int, device: torch.device, window: Window) -> None:
        tree = build_tree([np.zeros(length, dtype=np.int64)])
        self._block = _Block(tree, window.first(tree.positions), length - size, length, device)

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        key, value = (x.transpose(1, 2)[:, -len(self._block.keys) :] for x in (key, value))
        return _attend(self._block, query.transpose(1, 2), key, value, scoring)


class _Block:
    """Consecutive queries. Their keys are the ancestors of the first one, followed by the block itself."""

    def __init__(self, tree: Tree, first: IntArray, start: int, stop: int, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._queries, self._earliest = np.arange(start, stop), first[start:stop]
        ancestors = np.flatnonzero((tree.end[:start] > start) & (tree.positions[:start] >= self._earliest.min()))
        self.keys = np.concatenate([ancestors, self._queries])
        self.size = stop - start
        self.causal = tree.end[self.keys].min() >= stop and self._earliest.max() <= 0  # the keys are one plain sequence

    @cached_property
    def bias(self) -> Tensor:
        """[size, keys], -inf where a key is hidden."""
        return self.bias_of(slice(None), slice(None))

    def bias_of(self, queries: slice, keys: slice) -> Tensor:
        """Build a part of `bias` on the device, without keeping it."""
        query, earliest = self._query_table[:, queries, None]
        key, end, position = self._key_table[:, keys]
        return torch.where((key <= query) & (query < end) & (position >= earliest), 0.0, -torch.inf)

    def bands(self, size: int) -> Iterator[tuple[slice, slice]]:
        """Runs of `size` queries, each with the run of keys that it can see."""
        positions, ancestors = self._tree.positions[self.keys], len(self.keys) - self.size
        for start in range(0, self.size, size):
            queries = slice(start, min(start + size, self.size))
            first = int(np.argmax(positions >= self._earliest[queries].min()))
            yield queries, slice(first, ancestors + queries.stop)

    @cached_property
    def _query_table(self) -> Tensor:
        return upload(np.stack([self._queries, self._earliest]).astype(np.int32), self._device)

    @cached_property
    def _key_table(self) -> Tensor:
        tree, keys = self._tree, self.keys
        return upload(np.stack([keys, tree.end[keys], tree.positions[keys]]).astype(np.int32), self._device)


def _boundaries(tree: Tree) -> list[int]:
    """Cut where a branch ends, leaving short neighbours together."""
    cuts = [0]
    for start, stop in pairwise([0, *np.unique(tree.end).tolist()]):
        if stop - cuts[-1] > _MERGE_UP_TO and start > cuts[-1]:
            cuts.append(start)
    return [*cuts, len(tree)]


def _attend(block: _Block, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """[1, Q, H, D] queries, which are the last Q of the [1, K, KV heads, D] keys -> [1, Q, H, D]."""
    if not _needs_weights(scoring):
        if query.device.type == "cpu" and len(block.keys) <= MOST_KEYS and not scoring.dropout:
            query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
            return _TiledAttention.apply(query, key, value, block.bias, scoring.scale)[None]
        # A causal kernel skips half of its square, which pays for some idle queries in place of the ancestors.
        if block.causal and (idle := len(block.keys) - block.size) <= block.size:
            padded = nn.functional.pad(query, (0, 0, 0, 0, idle, 0)) if idle else query
            output = _sdpa(padded, key, value, None, scoring)
            return output[:, idle:] if idle else output
    band_size = _BAND_WITH_WEIGHTS if _needs_weights(scoring) else _BAND
    if block.size <= band_size:
        return _masked(query, key, value, block.bias, scoring)

    def attend_band(band: Tensor, queries: slice, keys: slice) -> Tensor:
        return _masked(band, key[:, keys], value[:, keys], block.bias_of(queries, keys), scoring)

    # Each band is computed again in the backward pass, so only one band's mask and weights exist at a time.
    run = partial(checkpoint, attend_band, use_reentrant=False, preserve_rng_state=bool(scoring.dropout))
    bands = zip(query.split(band_size, 1), block.bands(band_size), strict=True)
    return torch.cat([(run if torch.is_grad_enabled() else attend_band)(band, *runs) for band, runs in bands], 1)


def _needs_weights(scoring: Scoring) -> bool:
    """SDPA has neither soft caps nor sinks, so for those the [H, Q, K] weights are built."""
    return scoring.softcap is not None or scoring.sinks is not None


def _masked(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scoring: Scoring) -> Tensor:
    if not _needs_weights(scoring):
        return _sdpa(query, key, value, bias.to(query.dtype), scoring)
    products = torch.einsum("bqgrd,bkgd->bgrqk", query.unflatten(2, (key.shape[2], -1)), key)
    return torch.einsum("bgrqk,bkgd->bqgrd", scoring.weights(products, bias), value).flatten(2, 3)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scoring: Scoring) -> Tensor:
    """Call SDPA, which is causal where there is no `bias`."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    causal, sharers = bias is None, query.shape[1] // key.shape[1]
    if query.is_cuda and sharers > 1:
        # Where no fused kernel takes grouped heads, SDPA would keep [H, Q, K] weights. Repeated heads are far smaller.
        grouped = cuda.SDPAParams(query, key, value, bias, scoring.dropout, causal, True)
        if not (cuda.can_use_flash_attention(grouped) or cuda.can_use_efficient_attention(grouped)):
            key, value = (x[:, :, None].expand(-1, -1, sharers, -1, -1).flatten(1, 2) for x in (key, value))
    return nn.functional.scaled_dot_product_attention(
        query, key, value, bias, scoring.dropout, causal, scale=scoring.scale, enable_gqa=True
    ).transpose(1, 2)


class _TiledAttention(torch.autograd.Function):
    """Attends by matrix products: [Q, H, D] queries, the last Q of [K, G, D] keys, and a [Q, K] bias -> [Q, H, D]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
        heads, kv_heads, seen = query.shape[1], key.shape[1], len(key) - len(query)
        query = _by_kv_head(query, kv_heads)
        key, value = key.transpose(0, 1).float() * scale, value.transpose(0, 1).contiguous()
        weights, outputs = [], []
        for tile, rows in zip(query.split(_TILE * heads // kv_heads, 1), bias.split(_TILE), strict=True):
            seen += len(rows)
            logits = torch.bmm(tile.float(), key[:, :seen].mT)
            logits.view(kv_heads, len(rows), -1, seen).add_(rows[:, None, :seen])
            weights.append(logits.softmax(-1).to(value.dtype))
            outputs.append(torch.bmm(weights[-1], value[:, :seen]))
        ctx.save_for_backward(query, key.to(value.dtype), value, *weights)
        ctx.scale = scale
        return _by_token(outputs, heads)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *weights = ctx.saved_tensors
        rows = weights[0].shape[1]
        d_outputs = _by_kv_head(gradient, len(key)).split(rows, 1)
        d_queries, d_key, d_value = [], torch.zeros(key.shape), torch.zeros(value.shape)
        for tile, weight, d_output in zip(query.split(rows, 1), weights, d_outputs, strict=True):
            seen = weight.shape[-1]
            d_logits = torch._softmax_backward_data(torch.bmm(d_output, value[:, :seen].mT), weight, -1, weight.dtype)
            d_queries.append(torch.bmm(d_logits, key[:, :seen]))
            d_key[:, :seen] += torch.bmm(d_logits.mT, tile)
            d_value[:, :seen] += torch.bmm(weight.mT, d_output)
        d_query = _by_token(d_queries, gradient.shape[1])
        return d_query, d_key.mul_(ctx.scale).transpose(0, 1), d_value.transpose(0, 1), None, None


def _by_kv_head(values: Tensor, kv_heads: int) -> Tensor:
    """[Q, H, D] -> [G, Q * H / G, D]: the queries that read one KV head, as one matrix."""
    return values.reshape(len(values), kv_heads, -1).transpose(0, 1).reshape(kv_heads, -1, values.shape[-1])


def _by_token(tiles: list[Tensor], heads: int) -> Tensor:
    """The inverse of `_by_kv_head`, from its tiles."""
    kv_heads, _, size = tiles[0].shape
    parts = [tile.view(kv_heads, -1, heads // kv_heads * size).transpose(0, 1) for tile in tiles]
    return torch.cat(parts).reshape(-1, heads, size)
