"""Multiplies each token by the weights of the experts that it is routed to, without waiting for the device.

A *pair* is a token and one of its experts. Pairs are sorted by expert and cut into tiles, and each program multiplies
one tile by a block of its expert's weights, which are read where they lie. The grid depends on shapes alone: it has
room for the most tiles that any routing can need, and spare programs return at once. So a CUDA graph can replay it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_FEW_PAIRS = 16  # for each expert; up to here reading the weights takes the time, and the smallest tile will do
_DEPTH_BYTES = 128  # of a row in one step of the product: three stages of the largest tiles then fit any card


def sort_pairs(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Sort pairs by their [P] experts. Returns the [P] order, and the [E + 1] offsets of each expert's run."""
    ordered, order = experts.sort()
    return order, torch.searchsorted(ordered, torch.arange(num_experts + 1, device=experts.device))


@torch.library.custom_op("burnish::grouped_matmul", mutates_args=())
def grouped_matmul(inputs: Tensor, weights: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    """[T, K] inputs and [E, K, N] weights -> [P, N], not sorted. A row of `inputs` serves P / T pairs in a row."""
    (num_experts, depth, width), num_pairs = weights.shape, len(order)
    outputs = inputs.new_empty(num_pairs, width)
    if not num_pairs:
        return outputs
    rows, columns = 16 if num_pairs <= _FEW_PAIRS * num_experts else 64, 64
    # Each expert that has pairs may leave one tile partly empty.
    grid = num_pairs // rows + min(num_experts, num_pairs), triton.cdiv(width, columns)
    _multiply[grid](
        inputs,
        weights,
        outputs,
        order.contiguous(),
        offsets.contiguous(),
        *inputs.stride(),
        *weights.stride(),
        PAIRS_PER_ROW=num_pairs // len(inputs),
        E=num_experts,
        K=depth,
        N=width,
        BLOCK_E=triton.next_power_of_2(num_experts),
        BLOCK_P=rows,
        BLOCK_K=_DEPTH_BYTES // inputs.itemsize,
        BLOCK_N=columns,
        num_stages=3,
    )
    return outputs


@grouped_matmul.register_fake
def _(inputs: Tensor, weights: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    return inputs.new_empty(order.shape[0], weights.shape[2])


@triton.jit
def _multiply(
    inputs: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    input_stride_t: tl.tensor,
    input_stride_k: tl.tensor,
    weight_stride_e: tl.tensor,
    weight_stride_k: tl.tensor,
    weight_stride_n: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    E: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile, each = tl.program_id(0), tl.arange(0, BLOCK_E)
    sizes = tl.load(offsets + each + 1, mask=each < E, other=0) - tl.load(offsets + each, mask=each < E, other=0)
    num_tiles = tl.cdiv(sizes, BLOCK_P)
    is_earlier = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int64), 0)  # in 64 bits, since all experts together can pass 2^31 numbers
    if expert >= E:
        return

    tile_of_expert = tile - tl.sum(tl.where(is_earlier, num_tiles, 0), 0)
    places = tl.load(offsets + expert) + tile_of_expert * BLOCK_P + tl.arange(0, BLOCK_P)
    is_pair = places < tl.load(offsets + expert + 1)
    pairs = tl.load(order + places, mask=is_pair, other=0)
    n, k = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    left = inputs + (pairs // PAIRS_PER_ROW)[:, None] * input_stride_t + k[None, :] * input_stride_k
    right = weights + expert * weight_stride_e + k[:, None] * weight_stride_k + n[None, :] * weight_stride_n

    total = tl.zeros((BLOCK_P, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        is_inside = start + k < K
        x = tl.load(left + start * input_stride_k, mask=is_pair[:, None] & is_inside[None, :], other=0.0)
        w = tl.load(right + start * weight_stride_k, mask=is_inside[:, None] & (n < N)[None, :], other=0.0)
        total = tl.dot(x, w, total, input_precision="ieee")  # Triton would otherwise round fp32 to TF32
    results = total.to(outputs.dtype.element_ty)
    tl.store(outputs + pairs[:, None] * N + n[None, :], results, mask=is_pair[:, None] & (n < N)[None, :])
