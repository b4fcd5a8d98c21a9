"""Estimates the activations of a pass from the widths of a model's layers.

The formulas are those of a layer like Llama's. tests/cuda_paths/test_planner.py compares them with torch's allocator.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch

from burnish.model.memory.sizes import ModelSize

_TABLES = 300  # numbers for each token, in the rotary tables, the ids and an adapter's ranks


@dataclass(frozen=True)
class Activations:
    """In bytes for each token. Most pairs are for a pass whose MLPs and norms run whole, and for one in tiles."""

    inputs: float  # of a layer, which is all that one keeps if it is recomputed
    kept: float  # by a layer that is not
    backward: float  # that such a layer adds in its backward pass
    recomputed: tuple[float, float]  # at the peak of a recomputed layer's backward pass
    tile: float  # for each token of one tile
    beside_head: tuple[float, float]  # held by the final norm and the head
    final_norm: tuple[float, float]  # at the peak of its backward pass
    forward: tuple[float, float]  # at the peak of a pass without gradients
    logit: tuple[float, float]  # for each logit at the head's peak: by itself, and beside a teacher's
    fixed: float = 0  # the bytes that a layer keeps at any length

    @classmethod
    def estimate(cls, size: ModelSize, device_type: str, *, compiled: bool) -> Self:
        widths, item = size.widths, size.itemsize
        hidden, queries, keys, inner = (item * n for n in (widths.hidden, widths.queries, widths.keys, widths.inner))
        norm = 4 / item + size.trains_layers  # it keeps its input in fp32, and for its weight's gradient one more
        normed = (queries + keys) * size.has_head_norms
        # Without bf16 a GPU is taken to lack the kernels for grouped heads, so that each query has its own keys.
        attended = keys if size.dtype == torch.bfloat16 or device_type == "cpu" else queries
        if compiled:
            kept: float = 4 * hidden + 2 * queries + 2 * attended + normed + 3 * inner
        else:
            kept = (2 * norm + 2) * hidden + 3 * queries + 2 * attended + norm * normed + 4 * inner
        kept += 3 * hidden * widths.experts
        if size.has_adapter_dropout:  # each adapted module keeps an input of its own, and a mask
            kept += 3 * hidden + (5 * hidden + queries + inner) / item
        tables = item * _TABLES
        return cls(
            inputs=hidden,
            kept=kept,
            backward=4 * inner + hidden if compiled else 4 * hidden,
            recomputed=(
                tables + kept + (2 if not compiled else 3 if size.trains_layers else 5) * inner + 2 * hidden,
                tables + (8 * hidden + 4 * queries if compiled else 4 * hidden + 9 * queries) + 5 * keys,
            ),
            tile=6 * inner + 4 * hidden,
            beside_head=(tables + (norm + 2) * hidden, tables + 3 * hidden),
            final_norm=(12 * hidden, 3 * hidden),
            forward=(4 * inner + 4 * hidden, 4 * hidden + 4 * queries + 2 * keys),
            logit=(6, 12) if compiled else (12, 32),
        )

    def measured(self, total: float, fixed: float, num_layers: int) -> Self:
        """Return these with the `total` that a pass was seen to keep, which also holds for layers of other kinds."""
        kept = max((total - self.beside_head[0] + self.inputs) / max(num_layers, 1), self.inputs)
        whole, tiled = self.recomputed
        recomputed = whole + kept - self.kept, tiled + max(kept - self.kept, 0) / 2
        return replace(self, kept=kept, recomputed=recomputed, fixed=fixed / max(num_layers, 1))
