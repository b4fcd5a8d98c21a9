"""Attention over a tree, one branch at a time. It runs anywhere, and never builds a [T, T] mask."""

from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from burnish.model import tiles
from burnish.model.attention import Attention, Scoring, Window
from burnish.model.tree import Tree, build_tree
from burnish.objectives.loss import upload
from burnish.sequence import IntArray

_MERGE_UP_TO = 64  # tokens; below this, one call for several branches beats a call for each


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
        tree, keys, rows = self._tree, self.keys, self._queries[:, None]
        visible = (keys <= rows) & (rows < tree.end[keys]) & (tree.positions[keys] >= self._earliest[:, None])
        return torch.where(upload(visible, self._device), 0.0, -torch.inf)


class BlockAttention(Attention):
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
    """Queries for the last `size` tokens of one sequence, and keys and values for all `length` of them."""

    def __init__(self, length: int, size: int, device: torch.device, window: Window) -> None:
        tree = build_tree([np.zeros(length, dtype=np.int64)])
        self._block = _Block(tree, window.first(tree.positions), length - size, length, device)

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        key, value = (x.transpose(1, 2)[:, -len(self._block.keys) :] for x in (key, value))
        return _attend(self._block, query.transpose(1, 2), key, value, scoring)


def _boundaries(tree: Tree) -> list[int]:
    """Cut where a branch ends, leaving short neighbours together."""
    cuts = [0]
    for start, stop in pairwise([0, *np.unique(tree.end).tolist()]):
        if stop - cuts[-1] > _MERGE_UP_TO and start > cuts[-1]:
            cuts.append(start)
    return [*cuts, len(tree)]


def _attend(block: _Block, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """[1, Q, H, D] queries, which are the last Q of the [1, K, KV heads, D] keys -> [1, Q, H, D]."""
    if scoring.softcap is not None or scoring.sinks is not None:
        products = torch.einsum("bqgrd,bkgd->bgrqk", query.unflatten(2, (key.shape[2], -1)), key)
        return torch.einsum("bgrqk,bkgd->bqgrd", scoring.weights(products, block.bias), value).flatten(2, 3)
    if query.device.type == "cpu" and len(block.keys) <= tiles.MOST_KEYS and not scoring.dropout:
        query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
        return tiles.tiled_attention(query, key, value, block.bias, scoring.scale)[None]
    # A causal kernel skips half of its square, which pays for some idle queries in place of the ancestors.
    ancestors = len(block.keys) - block.size
    causal = bool(block.causal and ancestors <= block.size)
    idle = ancestors if causal else 0
    output = nn.functional.scaled_dot_product_attention(
        (nn.functional.pad(query, (0, 0, 0, 0, idle, 0)) if idle else query).transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=None if causal else block.bias.to(query.dtype),
        dropout_p=scoring.dropout,
        is_causal=causal,
        scale=scoring.scale,
        enable_gqa=True,
    ).transpose(1, 2)
    return output[:, idle:] if idle else output
