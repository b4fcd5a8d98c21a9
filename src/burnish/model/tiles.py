"""Attention over a short context on a CPU, as batched matrix products. Its plain twin is SDPA.

SDPA's CPU kernel works in tiles too small for BLAS to reach its speed, and recomputes the weights in the backward
pass. For a few hundred keys it is cheaper to keep them. In bf16, as in SDPA, the logits and their softmax are in fp32.
"""

from typing import Any

import torch
from torch import Tensor

MOST_KEYS = 768
_TILE = 64  # queries; each tile reads only the keys up to its last query


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """[Q, H, D] queries, which are the last Q of the [K, G, D] keys, and a [Q, K] bias -> [Q, H, D]."""
    return _Tiled.apply(query, key, value, bias, scale)


def _by_kv_head(values: Tensor, kv_heads: int) -> Tensor:
    """[Q, H, D] -> [G, Q * H / G, D]: the queries that read one KV head, as one matrix."""
    return values.reshape(len(values), kv_heads, -1).transpose(0, 1).reshape(kv_heads, -1, values.shape[-1])


def _by_token(tiles: list[Tensor], heads: int) -> Tensor:
    """The inverse of `_by_kv_head`, from its tiles."""
    kv_heads, _, size = tiles[0].shape
    parts = [tile.view(kv_heads, -1, heads // kv_heads * size).transpose(0, 1) for tile in tiles]
    return torch.cat(parts).reshape(-1, heads, size)


class _Tiled(torch.autograd.Function):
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
