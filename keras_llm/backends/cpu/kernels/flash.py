"""Attention for many queries, with FlashAttention's running softmax (Dao et al., 2022).

Each query has a lane, so the softmax never looks across a vector.
"""

from collections.abc import Callable

from keras_llm.backends.cpu.kernels.arithmetic import exp
from keras_llm.backends.cpu.kernels.attention import (
    Pages,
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
    load,
    loop,
    maximum,
    minimum,
    multiply_add,
    stack,
    store,
    vectorised,
)
from keras_llm.backends.cpu.layout import BLOCK, QUERIES, WIDEST_HEAD
from keras_llm.backends.cpu.target import target

_TILE, _AT_ONCE = 2 * LANES, target().registers // 4


def _add_products(
    sums: list[Cell], matrix: Value, row_step: Value, step: Value, tiles: Value, count: Value
) -> None:
    """`sums[i] += matrix[i, j] * tiles[j]` over j. The matrix has those steps, in bytes."""
    for j in loop(0, count):
        tile = load(tiles + 4 * _TILE * j, F32, _TILE)
        for i, cell in enumerate(sums):
            factor = load(matrix + i * row_step + j * step, F32, 1)
            cell.value = multiply_add(tile, factor, cell.value)


def attend(dtype: str) -> Callable[..., None]:
    @vectorised
    def attend_with_tile(
        queries: Value,
        keys: Value,
        values: Value,
        table: Value,
        bounds: Value,
        sink: Value,
        y: Value,
        number: Value,
        kv_heads: Value,
        page: Value,
        width: Value,
        length: Value,
        first: Value,
        end: Value,
        scale: Value,
        cap: Value,
    ) -> None:
        pages = Pages(dtype, table, kv_heads, page, width)
        keys, values = (each + number * pages.head_bytes for each in (keys, values))
        size, row, one = 4 * _TILE, 4 * width, width.like(4)
        transposed, mixed, weights = (stack(size * n) for n in (WIDEST_HEAD, WIDEST_HEAD, BLOCK))
        floats = stack(4 * BLOCK * WIDEST_HEAD)
        for query in loop(0, _TILE):
            for d in loop(0, width):
                store(
                    transposed + d * size + 4 * query, load(queries + query * row + 4 * d, F32, 1)
                )
        clear(mixed, width * _TILE)
        peak, total = before_any_key(sink, _TILE)
        for slot in loop(first, end, BLOCK):
            here, after = pages.offset(slot), pages.next_offset(slot, end)
            count, earlier = minimum(end - slot, BLOCK), peak.value
            pages.unpack(keys + here, BLOCK, floats)
            for key in loop(0, count, _AT_ONCE):
                for at in loop(0, width, LANES):
                    for pool in (keys, values):
                        pages.prefetch(pool + after + key * pages.entry_bytes, _AT_ONCE, at)
                sums = [Cell(constant(0, F32, _TILE)) for _ in range(_AT_ONCE)]
                _add_products(sums, floats + key * row, row, one, transposed, width)
                for i, cell in enumerate(sums):
                    store(weights + (key + i) * size, cell.value)
            for key in loop(0, count):
                lowest, highest = (load(at, I32, _TILE) for at in (bounds, bounds + 4 * length))
                visible = (lowest <= (slot + key).to(I32)) & (highest >= (slot + key).to(I32))
                scores = masked_scores(load(weights + key * size, F32, _TILE), visible, scale, cap)
                store(weights + key * size, scores)
                peak.value = maximum(peak.value, scores)
            decay = exp(earlier - peak.value)
            total.value *= decay
            for key in loop(0, count):
                weight = exp(load(weights + key * size, F32, _TILE) - peak.value)
                store(weights + key * size, weight)
                total.value += weight
            pages.unpack(values + here, BLOCK, floats)
            for d in loop(0, width, _AT_ONCE):
                places = [mixed + (d + i) * size for i in range(_AT_ONCE)]
                sums = [Cell(load(place, F32, _TILE) * decay) for place in places]
                _add_products(sums, floats + 4 * d, one, row, weights, count)
                for place, cell in zip(places, sums, strict=True):
                    store(place, cell.value)
        for d in loop(0, width):
            whole = maximum(total.value.like(1), total.value)
            store(mixed + d * size, load(mixed + d * size, F32, _TILE) / whole)
        for query in loop(0, _TILE):
            for d in loop(0, width):
                store(y + query * row + 4 * d, load(mixed + d * size + 4 * query, F32, 1))

    def kernel(
        task: int,
        queries: int,
        keys: int,
        values: int,
        table: int,
        bounds: int,
        sinks: int,
        y: int,
        heads: int,
        kv_heads: int,
        page: int,
        width: int,
        listed: int,
        length: int,
        scale: int,
        cap: int,
        has_sinks: int,
    ) -> None:
        flat, part = divmod(task, length // QUERIES)
        sequence, head = divmod(flat, heads)
        for token in range(part * QUERIES, (part + 1) * QUERIES, _TILE):
            own = bounds + 4 * (2 * sequence * length + token)
            first, end = slots_seen(own, length, _TILE)
            at = 4 * (flat * length + token) * width
            attend_with_tile(
                queries + at,
                keys,
                values,
                table + 4 * sequence * listed,
                own,
                sinks + 4 * head if has_sinks else 0,
                y + at,
                head * kv_heads // heads,
                kv_heads,
                page,
                width,
                length,
                first,
                end,
                scale,
                cap,
            )

    return kernel
