"""Attention over a tree, one branch at a time. It runs anywhere, and never builds a [T, T] mask."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from burnish.model import tiles
from burnish.model.attention import Attention, Scoring, Window
from burnish.model.tree import Tree
from burnish.objectives.loss import upload
from burnish.sequence import IntArray

_MERGE_UP_TO = 64  # tokens; below this, one call for several branches beats a call for each


@dataclass(frozen=True)
class _Block:
    """Consecutive queries. Their keys are the ancestors of the first one, followed by the block itself."""

    size: int
    keys: IntArray
    bias: Tensor | None  # [size, keys]; None where the keys are one long causal sequence


class BlockAttention(Attention):
    def __init__(self, tree: Tree, device: torch.device, window: Window) -> None:
        first = window.first(tree.positions)
        self._blocks = [_block(tree, first, start, stop, device) for start, stop in pairwise(_boundaries(tree))]
        self._keys = upload(np.concatenate([block.keys for block in self._blocks]), device)

    @torch.compiler.disable  # the blocks differ with every batch
    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        # One gather and one split for all blocks: the backward pass of a slice each would fill [T, H, D] each time.
        sizes = [len(block.keys) for block in self._blocks]
        queries = query.transpose(1, 2).split([block.size for block in self._blocks], 1)
        keys, values = (x.transpose(1, 2).index_select(1, self._keys).split(sizes, 1) for x in (key, value))
        parts = zip(self._blocks, queries, keys, values, strict=True)
        return torch.cat([_attend(block.bias, q, k, v, scoring) for block, q, k, v in parts], 1)


def _boundaries(tree: Tree) -> list[int]:
    """Cut where a branch ends, leaving short neighbours together."""
    cuts = [0]
    for start, stop in pairwise([0, *np.unique(tree.end).tolist()]):
        if stop - cuts[-1] > _MERGE_UP_TO and start > cuts[-1]:
            cuts.append(start)
    return [*cuts, len(tree)]


def _block(tree: Tree, first: IntArray, start: int, stop: int, device: torch.device) -> _Block:
    earliest = first[start:stop]
    ancestors = np.flatnonzero((tree.end[:start] > start) & (tree.positions[:start] >= earliest.min()))
    queries = np.arange(start, stop)
    keys = np.concatenate([ancestors, queries])
    # A causal kernel skips half of its square, which pays for some idle queries in place of the ancestors.
    causal = tree.end[keys].min() >= stop and earliest.max() <= 0
    if causal and len(keys) > tiles.MOST_KEYS and len(ancestors) <= len(queries):
        return _Block(len(queries), keys, None)
    rows = queries[:, None]
    visible = (keys <= rows) & (rows < tree.end[keys]) & (tree.positions[keys] >= earliest[:, None])
    return _Block(len(queries), keys, torch.where(upload(visible, device), 0.0, -torch.inf))


def _suits_tiles(query: Tensor, key: Tensor, scoring: Scoring) -> bool:
    cpu_fp32 = query.device.type == "cpu" and query.dtype == torch.float32
    return cpu_fp32 and key.shape[1] <= tiles.MOST_KEYS and not scoring.dropout


def _attend(bias: Tensor | None, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """[1, Q, H, D] queries, which are the last Q of the [1, K, KV heads, D] keys -> [1, Q, H, D]."""
    idle = key.shape[1] - query.shape[1]
    if scoring.softcap is not None or scoring.sinks is not None:
        if bias is None:
            bias = torch.full((query.shape[1], key.shape[1]), -torch.inf, device=query.device).triu(idle + 1)
        products = torch.einsum("bqgrd,bkgd->bgrqk", query.unflatten(2, (key.shape[2], -1)), key)
        return torch.einsum("bgrqk,bkgd->bqgrd", scoring.weights(products, bias), value).flatten(2, 3)
    if bias is not None and _suits_tiles(query, key, scoring):
        return tiles.tiled_attention(query.squeeze(0), key.squeeze(0), value.squeeze(0), bias, scoring.scale)[None]
    padded = bias is None and idle > 0
    if padded:
        query = nn.functional.pad(query, (0, 0, 0, 0, idle, 0))
    output = nn.functional.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=None if bias is None else bias.to(query.dtype),
        dropout_p=scoring.dropout,
        is_causal=bias is None,
        scale=scoring.scale,
        enable_gqa=True,
    ).transpose(1, 2)
    return output[:, idle:] if padded else output
