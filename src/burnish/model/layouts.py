"""The three ways to hand a micro-batch to a model. All give the same numbers where the checks allow them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from burnish.kernels.attention import AttentionFactory
from burnish.kernels.sdpa import BlockAttention, TreeAttention
from burnish.kernels.tree import Tree
from burnish.objectives.loss import upload
from burnish.sequence import IntArray

Layout = Literal["tree", "packed", "rows"]
LAYOUTS: tuple[Layout, ...] = ("tree", "packed", "rows")  # fastest first


@dataclass(frozen=True)
class Inputs:
    """What the model is given in one forward pass."""

    tokens: Tensor  # [B, T]
    counts: Tensor  # [B, T], how many sequences each token stands for; 0 on padding
    positions: Tensor | None = None  # [B, T], or [3, B, T] under mRoPE
    attention: AttentionFactory | None = None  # None leaves attention to the model
    extra: Mapping[str, Tensor] = field(default_factory=dict)  # images and videos
    true_tokens: Tensor | None = None  # [B, T], where `tokens` hide a placeholder that has no image
    lengths: IntArray | None = None  # [B, T], of each token's sequence, for a model that scales its positions by that

    def embedded_by(self, model: Any) -> AbstractContextManager[object]:
        """Let the embedding layer see `true_tokens`: they are hidden only from the model's search for placeholders."""
        true = self.true_tokens
        if true is None:
            return nullcontext()

        def reveal(_: object, args: tuple[Tensor, ...]) -> Tensor | None:
            return torch.where(true == self.tokens, args[0], true) if args[0].shape == true.shape else None

        return model.get_input_embeddings().register_forward_pre_hook(reveal)


def tree_inputs(tree: Tree, device: torch.device, attention: TreeAttention = BlockAttention) -> Inputs:
    tokens, counts, positions = upload(np.stack([tree.tokens, tree.multiplicity, tree.positions]), device)[:, None]
    return Inputs(tokens, counts, positions, partial(attention, tree, device))


def row_inputs(sequences: list[IntArray], device: torch.device) -> tuple[Inputs, list[IntArray]]:
    """Give each sequence a row. Also returns where each one's tokens are in the flattened batch.

    Padding goes on the right, where no causal model can see it, so any id will do and no pad token is needed.
    """
    width = max(map(len, sequences))
    tokens, counts = np.zeros((2, len(sequences), width), dtype=np.int64)
    for row, sequence in enumerate(sequences):
        tokens[row, : len(sequence)], counts[row, : len(sequence)] = sequence, 1
    paths = [row * width + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
    return Inputs(upload(tokens, device), upload(counts, device)), paths
