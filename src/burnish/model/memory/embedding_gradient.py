"""Adds an embedding's gradient to the rows of its master that a micro-batch has used.

Autograd would fill a whole table for those few rows, and add that up, which on a CPU takes a noticeable part of a pass.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def row_wise_forwards(model: Any, masters: Iterable[nn.Parameter]) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Return a forward for the model's embedding, if that is a plain one whose weight is among `masters`."""
    table = model.get_input_embeddings()
    is_plain = type(table) is nn.Embedding and "forward" not in vars(table)
    if not is_plain or table.max_norm or table.scale_grad_by_freq or not any(table.weight is m for m in masters):
        return {}
    return {table: partial(_embed, table, table.weight)}


def _embed(table: nn.Embedding, master: nn.Parameter, tokens: Tensor) -> Tensor:
    """`table` holds its working copy by now."""
    return _RowWiseEmbedding.apply(table.weight, tokens, table.padding_idx, (master,))


class _RowWiseEmbedding(torch.autograd.Function):
    """Gives the working copy no gradient. The master comes in a tuple, so that autograd takes it for no input."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, padding: int | None, masters: tuple[Tensor]) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.padding, (ctx.master,) = padding, masters
        return nn.functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        master, tokens, rows = ctx.master, ctx.saved_tensors[0].flatten(), gradient.flatten(0, -2).float()
        if ctx.padding is not None:
            rows = rows.masked_fill((tokens == ctx.padding)[:, None], 0)
        if master.grad is None:
            master.grad = torch.zeros_like(master)
        master.grad.index_add_(0, tokens, rows)
        return None, None, None, None
