"""Attends over a prefix tree with one FlexAttention kernel. Its plain twin is `BlockAttention`."""

from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from burnish.kernels.attention import Attention, Scoring, Unsupported, Window
from burnish.kernels.tree import Tree
from burnish.objectives.loss import upload
from burnish.sequence import IntArray

BLOCK = 128
_TABLE = 2**16  # what the mask reads has a multiple of this length, so that the kernel is compiled once


def padded_length(length: int) -> int:
    """Round up to whole blocks, and at least two: a size of 1 would be compiled as a case of its own."""
    return max(2, -(-length // BLOCK)) * BLOCK


@cache
def _kernel() -> Any:
    return torch.compile(flex_attention, dynamic=True)


class FlexAttention(Attention):
    kernel_options: ClassVar[dict[str, int] | None] = None  # torch chooses by the card and the size of a head

    def __init__(self, tree: Tree, device: torch.device, window: Window) -> None:
        self.mask = block_mask(tree, device, window)
        self._kernel = _kernel()

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.dropout:
            raise Unsupported("FlexAttention has no dropout")
        cap = scoring.softcap
        options = {
            "score_mod": None if cap is None else lambda score, *_: torch.tanh(score / cap) * cap,
            "block_mask": self.mask,
            "scale": scoring.scale,
            "enable_gqa": True,
            "kernel_options": self.kernel_options,
        }
        if scoring.sinks is None:
            return self._kernel(query, key, value, **options).transpose(1, 2)
        output, extra = self._kernel(query, key, value, return_aux=AuxRequest(lse=True), **options)
        kept = torch.sigmoid(extra.lse - scoring.sinks[:, None])  # the share of weight that the sink leaves
        return (output * kept[..., None].to(output.dtype)).transpose(1, 2)


class SmallBlockFlexAttention(FlexAttention):
    """Serves cards whose shared memory cannot hold the blocks that torch chooses. It is slower where those fit."""

    kernel_options: ClassVar[dict[str, int] | None] = {
        "BLOCK_M": 32,
        "BLOCK_N": 32,
        "BLOCK_M1": 16,
        "BLOCK_N1": 32,
        "BLOCK_M2": 32,
        "BLOCK_N2": 16,
        "num_stages": 1,
    }


def block_mask(tree: Tree, device: torch.device, window: Window) -> BlockMask:
    """Work out on the host which blocks are empty, partly visible or wholly visible, from each block's extremes."""
    first = window.first(tree.positions)
    ends, positions, firsts = (values.reshape(-1, BLOCK) for values in (tree.end, tree.positions, first))
    keys = np.arange(len(ends))
    queries = keys[:, None]
    some = (keys <= queries) & (ends.max(1) > queries * BLOCK) & (positions.max(1) >= firsts.min(1)[:, None])
    full = (keys < queries) & (ends.min(1) >= (queries + 1) * BLOCK) & (positions.min(1) >= firsts.max(1)[:, None])

    end = _table(tree.end, device)
    if window.size is None:

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end[key])

    else:
        position, earliest = _table(tree.positions, device), _table(first, device)

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end[key]) & (position[key] >= earliest[query])

    lists = (*_listed(some & ~full, device), *_listed(full, device))
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=BLOCK, mask_mod=visible, seq_lengths=(len(tree), len(tree)))


def _table(values: IntArray, device: torch.device) -> Tensor:
    table = upload(np.pad(values, (0, -len(values) % _TABLE)).astype(np.int32), device)
    torch._dynamo.mark_static(table)
    return table


def _listed(blocks: NDArray[np.bool_], device: torch.device) -> tuple[Tensor, Tensor]:
    """[Q, K] -> for each row, how many blocks are set, and their indices first."""
    counts, indices = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
    return upload(counts[None, None].astype(np.int32), device), upload(indices[None, None].astype(np.int32), device)
