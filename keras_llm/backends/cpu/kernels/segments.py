"""Attention for a few queries. A task reads a segment of one row's slots, for all of them.

Each query has a record: its weights for one block, its sum of values, and notes of its softmax.
"""

import operator
from collections.abc import Callable

from keras_llm.backends.cpu.kernels.arithmetic import exp, sum_each
from keras_llm.backends.cpu.kernels.attention import (
    HIDDEN,
    Pages,
    before_any_key,
    masked_scores,
    slots_seen,
)
from keras_llm.backends.cpu.kernels.floats import clear, dot_strip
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
    stack,
    store,
    vectorised,
    when,
    where,
)
from keras_llm.backends.cpu.layout import BLOCK, NOTES, STRIP, WIDEST_HEAD


def _products(pages: Pages, keys: Value, query: Value, later: Value) -> Value:
    """Of a query with a strip of keys. Meanwhile a `later` strip is fetched."""
    sums = [Cell(constant(0)) for _ in range(STRIP)]
    for at in loop(0, pages.width, LANES):
        pages.prefetch(later, STRIP, at)
        for i, cell in enumerate(sums):
            key = pages.read(keys + i * pages.entry_bytes, at)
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
    pages: Pages, entries: list[Value], later: Value, weights: Value, sums: Value, *rows: Value
) -> None:
    """For each query, whose records lie at the offsets `range(*rows)`."""
    for at in loop(0, pages.width, LANES):
        pages.prefetch(later, STRIP, at)
        values = [pages.read(entry, at) for entry in entries]
        for row in loop(*rows):
            # Two sums, which do not wait for each other.
            totals = [load(sums + row + 4 * at), constant(0)]
            for i, value in enumerate(values):
                weight = load(weights + row + 4 * i, F32, 1)
                totals[i % 2] = multiply_add(value, weight, totals[i % 2])
            store(sums + row + 4 * at, totals[0] + totals[1])


def attend(dtype: str) -> Callable[..., None]:
    @vectorised
    def attend_to_slots(
        queries: Value,
        keys: Value,
        values: Value,
        table: Value,
        bounds: Value,
        records: Value,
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
        pages, step = Pages(dtype, table, kv_heads, page, width), 4 * (width + BLOCK + NOTES)
        size, floats = pages.entry_bytes, stack(4 * STRIP * WIDEST_HEAD)

        def attend_to_block(
            slot: Value, query: Value, own: Value, here: Value, later: Value
        ) -> None:
            """With one key head's queries, which have those records."""
            count, slots = minimum(end - slot, BLOCK), counting(BLOCK) + slot.to(I32)
            for at in loop(0, count, STRIP):
                strip, ahead = keys + here + at * size, keys + later + at * size
                direct = rows.like(1) if dtype == "q8" else rows
                for row in loop(0, direct):
                    products = _products(pages, strip, query + 4 * row * width, ahead)
                    store(own + row * step + 4 * at, products)
                with when(rows > direct):  # the other queries share the work of dequantizing
                    pages.unpack(strip, STRIP, floats)
                    for row in loop(1, rows):
                        (products,) = dot_strip(floats, [query + 4 * row * width], width)
                        store(own + row * step + 4 * at, products)
            for token in loop(0, length):
                lowest, highest = (load(bounds + 4 * i, I32, 1) for i in (token, token + length))
                visible = (slots >= lowest) & (slots <= highest)
                for record in loop(own + token * step, own + rows * step, length * step):
                    scores = masked_scores(load(record, F32, BLOCK), visible, scale, cap)
                    _soften(record, scores, width)
            for at in loop(0, count, STRIP):
                # A slot past the end has no weight, but may hold NaN.
                entries = [values + here + minimum(at + i, count - 1) * size for i in range(STRIP)]
                places = values + later + at * size, own + 4 * at, own + 4 * BLOCK
                _add_values(pages, entries, *places, rows.like(0), rows * step, step)

        for record in loop(records, records + kv_heads * rows * step, step):
            clear(record + 4 * BLOCK, width + NOTES)
            store(record + 4 * (width + BLOCK), constant(HIDDEN, F32, 1))
        # A block's heads lie one after another, and memory is quickest in that order.
        for slot in loop(first, end, BLOCK):
            block, after = pages.offset(slot), pages.next_offset(slot, end)
            for head in loop(0, kv_heads):
                here = block + head * pages.head_bytes
                later = where(head + 1 < kv_heads, here + pages.head_bytes, after)
                query, own = queries + 4 * head * rows * width, records + head * rows * step
                attend_to_block(slot, query, own, here, later)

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
        listed: int,
        rows: int,
        length: int,
        segments: int,
        scale: int,
        cap: int,
    ) -> None:
        """`rows` counts the queries of a key head."""
        # A batch's rows take turns, so blocks that they share are read from memory once.
        segment, sequence = divmod(task, batch)
        bounds += 8 * sequence * length
        first, end = slots_seen(bounds, length, length)
        blocks = -((first - end) // BLOCK)
        attend_to_slots(
            queries + 4 * sequence * kv_heads * rows * width,
            keys,
            values,
            table + 4 * sequence * listed,
            bounds,
            records
            + 4 * (sequence * segments + segment) * kv_heads * rows * (BLOCK + width + NOTES),
            kv_heads,
            page,
            width,
            rows,
            length,
            first + segment * blocks // segments * BLOCK,
            min(first + (segment + 1) * blocks // segments * BLOCK, end),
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
    queries: int,
    share: int,
    heads: int,
    length: int,
    segments: int,
    width: int,
    has_sinks: int,
) -> None:
    size, per_row = 4 * (BLOCK + width + NOTES), heads * length
    for query in range(task * share, min((task + 1) * share, queries)):
        sequence, own = divmod(query, per_row)
        record = records + (sequence * segments * per_row + own) * size
        sink = sinks + 4 * (own // length) if has_sinks else 0
        _join(record, sink, y + 4 * query * width, segments, per_row * size, width)
