"""Attention from packed tokens to a paged KV cache. It reads only live tokens, and no shape depends on a length.

The cache and the page table are reached through addresses that are themselves on the device. To the compiler and to a
CUDA graph the operator is therefore a pure function of small tensors, and neither can copy the cache or pin it down.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_BLOCK = 16  # the least that a side of `tl.dot` may be
_BLOCK_BYTES = 2**14  # of the queries, keys or values at hand: the three together fit a T4's shared memory twice
_ENOUGH_PROGRAMS = 1024  # to keep a large card busy; with fewer, each row's keys are split among several
_MOST_SPLITS = 16


@torch.library.custom_op("burnish::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache_addresses: Tensor,
    table_address: Tensor,
    rows: Tensor,
    indices: Tensor,
    firsts: Tensor,
    decoding: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    page_size: int,
) -> Tensor:
    """Store [T, KV heads, D] keys and values, and then attend from [T, H, D] queries. Returns [T, H, D].

    `cache_addresses` are those of the keys and the values, each [pages, KV heads, page_size, D]. `table_address` holds
    the address and the width of an int32 page table. Token `t` belongs to row `rows[t]` of that table, stands at
    `indices[t]` in its sequence, and sees the tokens from `firsts[t]` up to itself. An index of -1 marks padding.
    `rows` never decrease, and `decoding`, on the CPU, says that no two are equal. A `softcap` of 0 is none.
    """
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    (num_tokens, heads, key_size), (_, kv_heads, value_size) = query.shape, value.shape
    key_block, value_block = (max(_SMALLEST_BLOCK, triton.next_power_of_2(size)) for size in (key_size, value_size))
    shape = (kv_heads, key_size, value_size, key_block, value_block, page_size)
    _store[num_tokens, kv_heads](key, value, cache_addresses, table_address, rows, indices, *shape)

    # A program takes one token with the query heads that share a KV head, or a run of tokens with one query head.
    block = min(max(_BLOCK_BYTES // (max(key_block, value_block) * query.itemsize), _SMALLEST_BLOCK), 64)
    tokens, sharers = (1, _SMALLEST_BLOCK) if decoding else (block, 1)
    grid = triton.cdiv(num_tokens, tokens), kv_heads * triton.cdiv(heads // kv_heads, sharers)
    splits = min(triton.next_power_of_2(triton.cdiv(_ENOUGH_PROGRAMS, grid[0] * grid[1])), _MOST_SPLITS)
    output = query.new_empty(num_tokens, heads, value_size)
    parts = output if splits == 1 else query.new_empty(num_tokens, heads, splits, value_size, dtype=torch.float32)
    log_masses = query.new_empty(num_tokens, heads, splits, dtype=torch.float32)
    _attend[(*grid, splits)](
        query, sinks, parts, log_masses, cache_addresses, table_address, rows, indices, firsts, scale, num_tokens,
        *shape, heads, softcap, tokens, sharers, block, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        _merge[(num_tokens * heads,)](parts, log_masses, output, splits, value_size, value_block)
    return output


@paged_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


@triton.jit
def _pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The allocator aligns every tensor. Saying so lets the compiler load 16 bytes at a time."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _slots(
    table_address: tl.tensor, row: tl.tensor, index: tl.tensor, live: tl.tensor, kv_head: tl.tensor,
    KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where the tokens at `index` of a row are in the cache, counted in vectors."""
    table = _pointer(table_address, tl.int32) + row * tl.load(table_address + 1)
    page = tl.load(table + index // PAGE, live, 0).to(tl.int64)
    return (page * KV_HEADS + kv_head) * PAGE + index % PAGE


@triton.jit
def _store(
    key: tl.tensor, value: tl.tensor, cache_addresses: tl.tensor, table_address: tl.tensor, rows: tl.tensor,
    indices: tl.tensor, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    token, kv_head = tl.program_id(0), tl.program_id(1)
    index = tl.load(indices + token)
    if index >= 0:
        slot = _slots(table_address, tl.load(rows + token), index, index >= 0, kv_head, KV_HEADS, PAGE)
        own = token * KV_HEADS + kv_head
        _copy(key + own * KEY_SIZE, cache_addresses, slot, KEY_SIZE, KEY_BLOCK)
        _copy(value + own * VALUE_SIZE, cache_addresses + 1, slot, VALUE_SIZE, VALUE_BLOCK)


@triton.jit
def _copy(source: tl.tensor, address: tl.tensor, slot: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    dims = tl.arange(0, BLOCK)
    target = _pointer(address, source.dtype.element_ty) + slot * SIZE
    tl.store(target + dims, tl.load(source + dims, dims < SIZE), dims < SIZE)


@triton.jit
def _vectors(
    start: tl.tensor, places: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """[len(places), BLOCK], with zeros for what is not live and beyond SIZE."""
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(start + places[:, None] * SIZE + dims, live[:, None] & (dims < SIZE), 0.0)


@triton.jit(do_not_specialize=["num_tokens"])
def _attend(
    query: tl.tensor, sinks: tl.tensor, parts: tl.tensor, log_masses: tl.tensor, cache_addresses: tl.tensor,
    table_address: tl.tensor, rows: tl.tensor, indices: tl.tensor, firsts: tl.tensor, scale: tl.tensor,
    num_tokens: tl.tensor, KV_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, SOFTCAP: tl.constexpr,
    TOKENS: tl.constexpr, SHARERS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Flash attention for TOKENS * SHARERS queries of one KV head, over one split of the keys that they see."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BLOCKS: tl.constexpr = (GROUP + SHARERS - 1) // SHARERS
    first_token, kv_head = tl.program_id(0) * TOKENS, tl.program_id(1) // BLOCKS
    split, splits = tl.program_id(2), tl.num_programs(2)
    lane = tl.arange(0, TOKENS * SHARERS)
    token, sharer = first_token + lane // SHARERS, tl.program_id(1) % BLOCKS * SHARERS + lane % SHARERS
    real, head = (token < num_tokens) & (sharer < GROUP), kv_head * GROUP + sharer
    own_row = tl.load(rows + token, real, 0).to(tl.int32)
    last = tl.load(indices + token, real, -1).to(tl.int32)
    first = tl.maximum(tl.load(firsts + token, real, 0), 0).to(tl.int32)
    q = _vectors(query, token * HEADS + head, real, KEY_SIZE, KEY_BLOCK)
    keys, values = _pointer(cache_addresses, q.dtype), _pointer(cache_addresses + 1, q.dtype)

    top = tl.full([TOKENS * SHARERS], -1e30, tl.float32)  # finite, so that a query that sees nothing gives no NaN
    mass = tl.zeros([TOKENS * SHARERS], tl.float32)
    total = tl.zeros([TOKENS * SHARERS, VALUE_BLOCK], tl.float32)
    if sinks is not None:  # a sink is a key without a value, and the first split holds it
        top = tl.where(split == 0, tl.load(sinks + head, real, 0.0).to(tl.float32), top)
        mass += split == 0

    for row in range(tl.load(rows + first_token).to(tl.int32), tl.max(own_row, 0) + 1):
        active = (own_row == row) & (last >= 0)
        end = tl.max(tl.where(active, last + 1, 0), 0)
        begin = tl.min(tl.where(active, first, end), 0)
        span = tl.cdiv(end - begin, splits * STEP) * STEP
        start = begin + split * span
        stop = tl.minimum(start + span, end)
        for at in range(start, stop, STEP):
            index = at + tl.arange(0, STEP)
            slots = _slots(table_address, row, index, index < stop, kv_head, KV_HEADS, PAGE)
            k = _vectors(keys, slots, index < stop, KEY_SIZE, KEY_BLOCK)
            v = _vectors(values, slots, index < stop, VALUE_SIZE, VALUE_BLOCK)
            logits = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if SOFTCAP > 0:
                logits = SOFTCAP * (2 * tl.sigmoid(2 * logits / SOFTCAP) - 1)  # tanh
            visible = active[:, None] & (first[:, None] <= index[None, :]) & (index[None, :] <= last[:, None])
            logits = tl.where(visible, logits, float("-inf"))
            new_top = tl.maximum(top, tl.max(logits, 1))
            weights, decay = tl.exp(logits - new_top[:, None]), tl.exp(top - new_top)
            total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
            mass, top = mass * decay + tl.sum(weights, 1), new_top

    mass = tl.maximum(mass, 1e-30)
    place, dims = (token * HEADS + head) * splits + split, tl.arange(0, VALUE_BLOCK)[None, :]
    tl.store(parts + place[:, None] * VALUE_SIZE + dims, total / mass[:, None], real[:, None] & (dims < VALUE_SIZE))
    tl.store(log_masses + place, top + tl.log(mass), real)


@triton.jit
def _merge(
    parts: tl.tensor, log_masses: tl.tensor, output: tl.tensor, SPLITS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Weigh one query's splits by their shares of the softmax's mass."""
    places, dims = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK)
    logs = tl.load(log_masses + places)
    shares = tl.exp(logs - tl.max(logs, 0))
    merged = tl.sum(_vectors(parts, places, places >= 0, SIZE, BLOCK) * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + tl.program_id(0) * SIZE + dims, merged, dims < SIZE)
