"""Estimates the activations of a pass, in bytes for each token, from the widths of a model's layers."""

from dataclasses import dataclass, replace
from typing import Self

from burnish.model.memory.sizes import LORA_RANK, ModelSize


@dataclass(frozen=True)
class Activations:
    inputs: float  # of a layer, which is all that one keeps if it is recomputed
    kept: float  # by one layer for its backward pass
    outside: float  # held beside the layers for the whole pass
    working: float  # beyond `kept`, while one layer runs backward
    tiled: float  # in place of `kept` and `working`, for a recomputed layer whose MLP runs in tiles
    tile: float  # for each token of that tile
    forward: float  # at the peak of a pass without gradients

    @classmethod
    def estimate(cls, size: ModelSize, *, compiled: bool) -> Self:
        """The formulas are those of a layer like Llama's, and tests/cuda_paths compares them with the allocator."""
        s, widths = size.itemsize, size.widths
        hidden, queries, keys, inner = widths.hidden, widths.queries, widths.keys, widths.inner
        normed = (queries + keys) * size.has_head_norms
        if compiled:
            attention = s * (2 * hidden + 2 * queries + 2 * keys + normed)
            mlp = s * (2 * hidden + 3 * inner)
        else:
            norm = 4 + s * size.trains_layers  # it computes in fp32
            attention = norm * (hidden + normed) + s * (hidden + 3 * queries + 2 * keys)
            mlp = norm * hidden + s * (hidden + 4 * inner)
        mlp += s * 3 * hidden * widths.experts + s * 7 * LORA_RANK * (not size.trains_layers)
        return cls(
            inputs=s * hidden,
            kept=attention + mlp,
            outside=(4 + 3 * s) * hidden,
            working=s * (2 * inner + 2 * hidden),
            tiled=2 * attention,
            tile=mlp + s * 2 * inner,
            forward=s * (3 * inner + 4 * hidden),
        )

    def measured(self, total: float, num_layers: int) -> Self:
        """Return these with what all layers were seen to keep, which also holds for layers of other kinds."""
        kept = max(total - self.outside, self.inputs * num_layers) / max(num_layers, 1)
        return replace(self, kept=kept, tiled=self.tiled + max(kept - self.kept, 0))


def logit_bytes(itemsize: int, compares_distributions: bool) -> float:
    """Return what the head takes at its peak, for each logit of a chunk."""
    return 28 if compares_distributions else 14
