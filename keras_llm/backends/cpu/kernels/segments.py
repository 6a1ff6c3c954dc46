"""Attention for a few queries. A task reads a segment of one key head's slots, for all of them.

Each query has a record: its weights for one block, its sum of values, and notes of its softmax.
"""

import operator
from collections.abc import Callable

from keras_llm.backends.cpu.kernels.arithmetic import exp, sum_each
from keras_llm.backends.cpu.kernels.attention import (
    HIDDEN,
    Head,
    before_any_key,
    masked_scores,
    slots_seen,
)
from keras_llm.backends.cpu.kernels.floats import clear
from keras_llm.backends.cpu.kernels.vectors import (
    F32,
    I32,
    LANES,
    Cell,
    Value,
    constant,
    counting,
    load,
    loop,
    maximum,
    minimum,
    multiply_add,
    store,
    vectorised,
)
from keras_llm.backends.cpu.layout import BLOCK, NOTES, STRIP

_SHORTEST_SEGMENT = 4 * BLOCK


def _products(head: Head, keys: Value, query: Value) -> Value:
    """Of a query with a strip of keys."""
    sums = [Cell(constant(0)) for _ in range(STRIP)]
    for at in loop(0, head.width, LANES):
        for i, cell in enumerate(sums):
            key = head.read(keys + i * head.entry_bytes, at)
            cell.value = multiply_add(key, load(query + 4 * at), cell.value)
    return sum_each([cell.value for cell in sums])


def _soften(record: Value, scores: Value, width: Value) -> None:
    """A step of the running softmax: the scores become weights, and earlier sums decay."""
    notes = record + 4 * (width + BLOCK)
    earlier = load(notes, F32, 1)
    peak = maximum(earlier, scores.fold(maximum))
    weights, decay = exp(scores - peak), exp((earlier - peak).spread())
    store(record, weights)
    store(notes, peak)
    store(notes + 4, load(notes + 4, F32, 1) * decay.pick([0]) + weights.fold(operator.add))
    for at in loop(4 * BLOCK, 4 * (width + BLOCK), 4 * LANES):
        store(record + at, load(record + at) * decay)


def _add_values(
    head: Head, entries: list[Value], weights: Value, sums: Value, *rows: Value
) -> None:
    """For each query, whose records lie at the offsets `range(*rows)`."""
    for at in loop(0, head.width, LANES):
        values = [head.read(entry, at) for entry in entries]
        for row in loop(*rows):
            total = load(sums + row + 4 * at)
            for i, value in enumerate(values):
                total = multiply_add(value, load(weights + row + 4 * i, F32, 1), total)
            store(sums + row + 4 * at, total)


def attend(dtype: str) -> Callable[..., None]:
    @vectorised
    def attend_to_slots(
        queries: Value,
        keys: Value,
        values: Value,
        table: Value,
        bounds: Value,
        records: Value,
        number: Value,
        kv_heads: Value,
        page: Value,
        width: Value,
        rows: Value,
        length: Value,
        first: Value,
        end: Value,
        scale: Value,
        cap: Value,
    ) -> None:
        head, step = Head(dtype, table, number, kv_heads, page, width), 4 * (width + BLOCK + NOTES)
        size = head.entry_bytes
        for row in loop(0, rows):
            clear(records + row * step + 4 * BLOCK, width + NOTES)
            store(records + row * step + 4 * (width + BLOCK), constant(HIDDEN, F32, 1))
        for slot in loop(first, end, BLOCK):
            here, after = head.offset(slot), head.next_offset(slot, end)
            count = minimum(end - slot, BLOCK)
            for at in loop(0, count, STRIP):
                head.prefetch(keys + after + at * size, STRIP)
                for row in loop(0, rows):
                    products = _products(head, keys + here + at * size, queries + 4 * row * width)
                    store(records + row * step + 4 * at, products)
            slots = counting(BLOCK) + slot.to(I32)
            for row in loop(0, rows):
                own, record = bounds + 4 * (row % length), records + row * step
                visible = (slots >= load(own, I32, 1)) & (slots <= load(own + 4 * length, I32, 1))
                _soften(record, masked_scores(load(record, F32, BLOCK), visible, scale, cap), width)
            for at in loop(0, count, STRIP):
                head.prefetch(values + after + at * size, STRIP)
                # A slot past the end has no weight, but may hold NaN.
                entries = [values + here + minimum(at + i, count - 1) * size for i in range(STRIP)]
                weights, sums = records + 4 * at, records + 4 * BLOCK
                _add_values(head, entries, weights, sums, rows.like(0), rows * step, step)

    def kernel(
        task: int,
        queries: int,
        keys: int,
        values: int,
        table: int,
        bounds: int,
        records: int,
        batch: int,
        kv_heads: int,
        page: int,
        width: int,
        pages: int,
        rows: int,
        length: int,
        segments: int,
        scale: int,
        cap: int,
    ) -> None:
        """`rows` counts the queries of a key head."""
        # A batch's rows take turns, so blocks that they share are read from memory once.
        rest, sequence = divmod(task, batch)
        head, segment = divmod(rest, segments)
        bounds, flat = bounds + 8 * sequence * length, sequence * kv_heads + head
        first, end = slots_seen(bounds, length, length)
        share = max(-((first - end) // (segments * BLOCK)) * BLOCK, _SHORTEST_SEGMENT)
        attend_to_slots(
            queries + 4 * flat * rows * width,
            keys,
            values,
            table + 4 * sequence * pages,
            bounds,
            records + 4 * (flat * segments + segment) * rows * (BLOCK + width + NOTES),
            head,
            kv_heads,
            page,
            width,
            rows,
            length,
            first + segment * share,
            min(first + (segment + 1) * share, end),
            scale,
            cap,
        )

    return kernel


@vectorised
def _join(record: Value, sink: Value, y: Value, segments: Value, step: Value, width: Value) -> None:
    notes, (peak, total) = record + 4 * (width + BLOCK), before_any_key(sink, LANES)
    opening = peak.value
    for segment in loop(0, segments):
        peak.value = maximum(peak.value, load(notes + segment * step, F32, 1))
    total.value *= exp(opening - peak.value)
    clear(y, width)
    for segment in loop(0, segments):
        share = exp(load(notes + segment * step, F32, 1).spread() - peak.value)
        total.value = multiply_add(share, load(notes + segment * step + 4, F32, 1), total.value)
        for at in loop(0, 4 * width, 4 * LANES):
            part = load(record + segment * step + 4 * BLOCK + at)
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
    size = 4 * (BLOCK + width + NOTES)
    for head in range(task * share, min((task + 1) * share, heads)):
        for row in range(rows):
            record = records + (head * segments * rows + row) * size
            query = head * rows + row
            sink = sinks + 4 * (query // length % sink_count) if sink_count else 0
            _join(record, sink, y + 4 * query * width, segments, rows * size, width)
