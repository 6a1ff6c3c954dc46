"""`layers.attention.attend` in float32, reading only the slots that some query may see.

Queries are [B, heads, T, D], and keys and values [B, kv_heads, S, D]. `scale` and `cap` come as
the bits of floats, and a cap of 0 is none. A mask is shared by the batch if its `mask_step` is 0.
A `sink` is the address of a head's sink, or 0 for none.
"""

from __future__ import annotations

import operator

import numpy as np

from keras_llm.backends.native.kernels.arithmetic import exp, tanh
from keras_llm.backends.native.kernels.floats import add_strip, clear, dot_strip
from keras_llm.backends.native.kernels.vectors import (
    F32,
    I8,
    I32,
    LANES,
    Cell,
    Value,
    constant,
    load,
    loop,
    maximum,
    minimum,
    multiply_add,
    numbers,
    prefetch,
    stack,
    store,
    vectorised,
    when,
    where,
)
from keras_llm.backends.native.layout import LINE, NOTES, QUERIES, SEGMENT, STRIP, WIDEST_HEAD
from keras_llm.backends.native.target import target

HIDDEN = -1e30


def _logits(products: Value, mask: Value, scale: Value, cap: Value) -> Value:
    scale, cap = (bits.to(I32).view(F32) for bits in (scale, cap))
    scores = Cell(products * scale)
    with when(cap > 0):
        scores.value = tanh(scores.value / cap) * cap
    return where(load(mask, I8, products.lanes) > 0, scores.value, HIDDEN)


def _opening(sink: Value, lanes: int) -> tuple[Cell, Cell]:
    """A softmax's peak and total before any key."""
    peak, total = Cell(constant(HIDDEN, F32, lanes)), Cell(constant(0, F32, lanes))
    with when(sink > 0):
        peak.value, total.value = load(sink, F32, 1).spread(lanes), constant(1, F32, lanes)
    return peak, total


# A few queries. A task is a segment of one key head's slots, which is read once for all its
# queries. Each of those has a record: its scores, its sum of values, and notes of its softmax.


def _ask_for_next(strip: Value, width: Value) -> None:
    """A strip is read column by column, which the processor does not foresee."""
    for at in loop(4 * STRIP * width, 8 * STRIP * width, LINE):
        prefetch(strip + at)


@vectorised
def _attend_to_slots(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value,
    records: Value,
    rows: Value,
    length: Value,
    slots: Value,
    width: Value,
    count: Value,
    scale: Value,
    cap: Value,
) -> None:
    step = 4 * (width + (SEGMENT + NOTES))
    for slot in loop(0, count, STRIP):
        _ask_for_next(keys + 4 * slot * width, width)
        for row in loop(0, rows):
            products = dot_strip(keys + 4 * slot * width, queries + 4 * row * width, width)
            store(records + row * step + 4 * slot, products)
    for row in loop(0, rows):
        record, peaks = records + row * step, Cell(constant(HIDDEN, F32, STRIP))
        for slot in loop(0, count, STRIP):
            visible = mask + row % length * slots + slot
            scores = _logits(load(record + 4 * slot, F32, STRIP), visible, scale, cap)
            store(record + 4 * slot, scores)
            peaks.value = maximum(peaks.value, scores)
        peak, totals = peaks.value.fold(maximum), Cell(constant(0, F32, STRIP))
        for slot in loop(0, count, STRIP):
            weights = exp(load(record + 4 * slot, F32, STRIP) - peak)
            store(record + 4 * slot, weights)
            totals.value += weights
        clear(record + 4 * SEGMENT, width)
        store(record + step - 8, peak)
        store(record + step - 4, totals.value.fold(operator.add))
    for slot in loop(0, count, STRIP):
        _ask_for_next(values + 4 * slot * width, width)
        weights, sums = records + 4 * slot, records + 4 * SEGMENT
        add_strip(values + 4 * slot * width, width, weights, step, sums, step, rows)


def attend_to_segment(
    task: int,
    queries: int,
    keys: int,
    values: int,
    mask: int,
    records: int,
    kv_heads: int,
    rows: int,
    length: int,
    slots: int,
    width: int,
    mask_step: int,
    scale: int,
    cap: int,
) -> None:
    """`mask` is [T, S], and `rows` counts the queries of a key head."""
    head, segment = divmod(task, -(-slots // SEGMENT))
    mask += head // kv_heads * mask_step
    first, last = slots, 0
    for token in range(length):
        for slot in range(segment * SEGMENT, min((segment + 1) * SEGMENT, slots), STRIP):
            if numbers(mask + token * slots + slot, np.int64)[0]:
                first, last = min(first, slot), max(last, slot + STRIP)
    start = 4 * (head * slots + first) * width
    _attend_to_slots(
        queries + 4 * head * rows * width,
        keys + start,
        values + start,
        mask + first,
        records + 4 * task * rows * (SEGMENT + width + NOTES),
        rows,
        length,
        slots,
        width,
        last - first,
        scale,
        cap,
    )


@vectorised
def _join(record: Value, sink: Value, y: Value, segments: Value, step: Value, width: Value) -> None:
    notes, (peak, total) = record + 4 * (width + (SEGMENT + NOTES - 2)), _opening(sink, LANES)
    opening = peak.value
    for segment in loop(0, segments):
        peak.value = maximum(peak.value, load(notes + segment * step, F32, 1))
    total.value *= exp(opening - peak.value)
    clear(y, width)
    for segment in loop(0, segments):
        share = exp(load(notes + segment * step, F32, 1).spread() - peak.value)
        total.value = multiply_add(share, load(notes + segment * step + 4, F32, 1), total.value)
        for at in loop(0, 4 * width, 4 * LANES):
            part = load(record + segment * step + 4 * SEGMENT + at)
            store(y + at, multiply_add(share, part, load(y + at)))
    for at in loop(0, 4 * width, 4 * LANES):
        store(y + at, load(y + at) / maximum(constant(1), total.value))


def join_segments(
    task: int,
    records: int,
    sinks: int,
    y: int,
    heads: int,
    rows: int,
    segments: int,
    width: int,
    share: int,
    length: int,
    sink_count: int,
) -> None:
    size = 4 * (SEGMENT + width + NOTES)
    for head in range(task * share, min((task + 1) * share, heads)):
        for row in range(rows):
            record = records + (head * segments * rows + row) * size
            query = head * rows + row
            sink = sinks + 4 * (query // length % sink_count) if sink_count else 0
            _join(record, sink, y + 4 * query * width, segments, rows * size, width)


# Many queries. Each has a lane, so the softmax, which is FlashAttention's running one (Dao et al.,
# 2022), never looks across a vector.

_TILE, _KEYS, _AT_ONCE = 2 * LANES, 64, target().registers // 4


def _add_products(
    sums: list[Cell], matrix: Value, row_step: Value, step: Value, tiles: Value, count: Value
) -> None:
    """`sums[i] += matrix[i, j] * tiles[j]` over j. The matrix has those steps, in bytes."""
    for j in loop(0, count):
        tile = load(tiles + 4 * _TILE * j, F32, _TILE)
        for i, cell in enumerate(sums):
            factor = load(matrix + i * row_step + j * step, F32, 1)
            cell.value = multiply_add(tile, factor, cell.value)


@vectorised
def _attend_with_tile(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value,
    sink: Value,
    y: Value,
    length: Value,
    width: Value,
    count: Value,
    scale: Value,
    cap: Value,
) -> None:
    size, row, one = 4 * _TILE, 4 * width, width.like(4)
    turned, mixed, weights = (stack(size * n) for n in (WIDEST_HEAD, WIDEST_HEAD, _KEYS))
    for query in loop(0, _TILE):
        for d in loop(0, width):
            store(turned + d * size + 4 * query, load(queries + query * row + 4 * d, F32, 1))
    clear(mixed, width * _TILE)
    peak, total = _opening(sink, _TILE)
    for first in loop(0, count, _KEYS):
        here, earlier = minimum(count - first, _KEYS), peak.value
        for key in loop(0, here, _AT_ONCE):
            sums = [Cell(constant(0, F32, _TILE)) for _ in range(_AT_ONCE)]
            _add_products(sums, keys + (first + key) * row, row, one, turned, width)
            for i, cell in enumerate(sums):
                store(weights + (key + i) * size, cell.value)
        for key in loop(0, here):
            products = load(weights + key * size, F32, _TILE)
            scores = _logits(products, mask + (first + key) * length, scale, cap)
            store(weights + key * size, scores)
            peak.value = maximum(peak.value, scores)
        decay = exp(earlier - peak.value)
        total.value *= decay
        for key in loop(0, here):
            weight = exp(load(weights + key * size, F32, _TILE) - peak.value)
            store(weights + key * size, weight)
            total.value += weight
        for d in loop(0, width, _AT_ONCE):
            places = [mixed + (d + i) * size for i in range(_AT_ONCE)]
            sums = [Cell(load(place, F32, _TILE) * decay) for place in places]
            _add_products(sums, values + first * row + 4 * d, one, row, weights, here)
            for place, cell in zip(places, sums, strict=True):
                store(place, cell.value)
    for d in loop(0, width):
        whole = maximum(total.value.like(1), total.value)
        store(mixed + d * size, load(mixed + d * size, F32, _TILE) / whole)
    for query in loop(0, _TILE):
        for d in loop(0, width):
            store(y + query * row + 4 * d, load(mixed + d * size + 4 * query, F32, 1))


def attend_in_tiles(
    task: int,
    queries: int,
    keys: int,
    values: int,
    mask: int,
    sinks: int,
    y: int,
    heads: int,
    group: int,
    length: int,
    slots: int,
    width: int,
    mask_step: int,
    scale: int,
    cap: int,
    has_sinks: int,
) -> None:
    """`mask` is [S, T], and `group` query heads share a key head."""
    head, block = divmod(task, length // QUERIES)
    for token in range(block * QUERIES, (block + 1) * QUERIES, _TILE):
        own = mask + head // heads * mask_step + token
        first, last = slots, 0
        for slot in range(slots):
            for word in range(_TILE // 8):
                if numbers(own + slot * length, np.int64)[word]:
                    first, last = min(first, slot), slot + 1
        first, last = first // STRIP * STRIP, -(-last // STRIP) * STRIP
        at, start = 4 * (head * length + token) * width, 4 * (head // group * slots + first) * width
        _attend_with_tile(
            queries + at,
            keys + start,
            values + start,
            own + first * length,
            sinks + 4 * (head % heads) if has_sinks else 0,
            y + at,
            length,
            width,
            last - first,
            scale,
            cap,
        )
