"""Attention that reads the KV cache's blocks where they lie, as in Flash-Decoding.

A few queries would leave most of a GPU idle. So the keys are dealt out among `segments` programs,
and a second kernel joins their results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.overrides import wrap_torch_function
from triton.language import constexpr, tensor

_PROGRAMS, _MOST_SEGMENTS = 256, 32
_TILE_BYTES = 2**14  # of keys, and of queries. With the values they fit a T4's shared memory


@triton.jit
def attend_segment(
    query: tensor,
    keys: tensor,
    values: tensor,
    table: tensor,
    bounds: tensor,
    sums: tensor,
    notes: tensor,
    strides: tl.tuple,
    length: tensor,
    listed: tensor,
    scale: tensor,
    soft_cap: tensor,
    KV_HEADS: constexpr,
    SHARING: constexpr,
    BLOCK: constexpr,
    WIDTH: constexpr,
    CHANNELS: constexpr,
    ROWS: constexpr,
    SLOTS: constexpr,
) -> None:
    """ROWS of the queries that share a key head, over every so many runs of SLOTS keys."""
    segment, segments = tl.program_id(2), tl.num_programs(2)
    batch, kv_head = tl.program_id(1) // KV_HEADS, tl.program_id(1) % KV_HEADS
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), length * SHARING - 1)[:, None]
    token, head = row // SHARING, kv_head * SHARING + row % SHARING
    channel = tl.arange(0, CHANNELS)[None, :]
    query += batch * strides[0] + head * strides[1] + token * strides[2] + channel * strides[3]
    q = tl.load(query, channel < WIDTH, 0.0)
    first = tl.load(bounds + 2 * batch * length + token)
    last = tl.load(bounds + (2 * batch + 1) * length + token)
    start, stop = tl.min(first), tl.max(last) + 1

    largest, total = tl.full((ROWS, 1), -1e30, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    y = tl.zeros((ROWS, CHANNELS), tl.float32)
    for at in range(start + segment * SLOTS, stop, segments * SLOTS):
        slot = at + tl.arange(0, SLOTS)
        block = tl.load(table + batch * listed + slot // BLOCK, slot < stop, 0).to(tl.int64)
        places = ((block * KV_HEADS + kv_head) * BLOCK + slot % BLOCK)[:, None] * WIDTH + channel
        is_written = (slot < stop)[:, None] & (channel < WIDTH)  # the rest may be NaN
        k = tl.load(keys + places, is_written, 0.0).to(q.dtype)
        v = tl.load(values + places, is_written, 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if soft_cap is not None:
            scores = soft_cap * (2 * tl.sigmoid(2 * scores / soft_cap) - 1)  # tanh
        scores = tl.where((first <= slot[None, :]) & (slot[None, :] <= last), scores, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - largest), tl.exp(before - largest)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        y = tl.dot(weights.to(q.dtype), v, y * decay, input_precision="ieee")
    place = ((batch * length + token) * (KV_HEADS * SHARING) + head) * segments + segment
    is_own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None] == row
    tl.store(sums + place.to(tl.int64) * CHANNELS + channel, y, is_own)
    tl.store(notes + 2 * place, largest, is_own)
    tl.store(notes + 2 * place + 1, total, is_own)


@triton.jit
def join_segments(
    sums: tensor,
    notes: tensor,
    sinks: tensor,
    y: tensor,
    heads: tensor,
    width: tensor,
    SEGMENTS: constexpr,
    CHANNELS: constexpr,
) -> None:
    """For one head of one token."""
    query, channel = tl.program_id(0).to(tl.int64), tl.arange(0, CHANNELS)
    place = query * SEGMENTS + tl.arange(0, SEGMENTS)
    largest, totals = tl.load(notes + 2 * place), tl.load(notes + 2 * place + 1)
    shares = tl.exp(largest - tl.max(largest))
    total = tl.sum(shares * totals)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + query % heads).to(tl.float32) - tl.max(largest))
    joined = tl.sum(tl.load(sums + place[:, None] * CHANNELS + channel) * shares[:, None], 0)
    # Padding sees no key.
    tl.store(y + query * width + channel, joined / tl.where(total == 0, 1, total), channel < width)


@wrap_torch_function(lambda query, *_: (query,))  # a recording keeps this as one call
def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    bounds: Tensor,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`query` is [B, heads, T, D], and the pools [blocks, kv_heads, 32, D].

    `table` [B, W] lists each row's blocks, and `bounds` [B, 2, T] has the first and the last slot
    that each query sees.
    """
    (batch, heads, length, width), (_, kv_heads, block, _) = query.shape, keys.shape
    channels, sharing = max(triton.next_power_of_2(width), 16), heads // kv_heads
    slots = min(_TILE_BYTES // (channels * max(query.itemsize, keys.itemsize)), 64)
    rows = min(max(triton.next_power_of_2(length * sharing), 16), slots)
    tiles = triton.cdiv(length * sharing, rows), batch * kv_heads
    segments = min(triton.next_power_of_2(-(-_PROGRAMS // (tiles[0] * tiles[1]))), _MOST_SEGMENTS)
    queries, y = batch * length * heads, query.new_empty((batch, length, heads, width))
    sums, notes = (y.new_empty((queries, segments, n), dtype=torch.float32) for n in (channels, 2))
    attend_segment[*tiles, segments](
        *(query, *(x.contiguous() for x in (keys, values, table, bounds)), sums, notes),
        *(
            query.stride(),
            length,
            table.shape[1],
            float(scale),
            float(soft_cap) if soft_cap else None,
        ),
        *(kv_heads, sharing, block, width, channels, rows, slots),
        num_stages=2,
    )
    join_segments[(queries,)](sums, notes, sinks, y, heads, width, segments, channels)
    return y.transpose(1, 2)
