"""`x @ matrix` for a packed matrix, or a stack of them.

An output is the same sum, in the same order, whichever tile or thread makes it. So a row's result
does not depend on the other rows.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

import numpy as np

from keras_llm.backends.native.kernels import arithmetic
from keras_llm.backends.native.kernels.vectors import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    Cell,
    Value,
    constant,
    in_order,
    load,
    loop,
    maximum,
    minimum,
    multiply_add,
    numbers,
    prefetch,
    store,
    vectorised,
    when,
)
from keras_llm.backends.native.layout import LINE, PANEL, WIDEST_TILE, WORD, input_bytes
from keras_llm.backends.native.target import target
from keras_llm.packing import GROUP, Format

Kernel = Callable[..., None]
# A tall tile has one stream of weights and much arithmetic, so it asks for them early. A short one
# is bound by memory, and on AMD's processors asking only slows it down.
_TALL, _AHEAD = 4, 4096


def round_inputs(format: Format) -> Kernel:
    """Floats become integers, with a scale for each group."""
    element, size = {8: I16, 4: I8}[format.bits], input_bytes(format)
    largest = 2 ** (element.width - 1) - 1
    # `ByteSum.split` gives a word's first and third codes, and then its second and fourth.
    order = [i ^ 3 if i % 4 in (1, 2) and element == I16 else i for i in range(GROUP)]

    @vectorised
    def round_group(source: Value, rounded: Value) -> None:
        x = load(source, F32, GROUP)
        peak = arithmetic.magnitude(x).fold(maximum).view(F32)
        whole = (x * (peak.like(largest) / peak) + arithmetic.ROUNDER).view(I32).to(element)
        store(rounded, whole.pick(order))
        store(rounded + (size - 8), peak / largest)
        store(rounded + (size - 4), whole.to(I32).fold(operator.add) * -format.offset)

    def kernel(task: int, x: int, rounded: int, groups: int, share: int) -> None:
        for group in range(task * share, min((task + 1) * share, groups)):
            round_group(x + 4 * GROUP * group, rounded + size * group)

    return kernel


def _tiles(format: Format) -> dict[int, int]:
    """The rows of each tile, tallest first, and the panels that it takes at once."""
    sums = target().registers * 3 // 4 if not format.scale_dtype else target().registers // 2
    per_panel = PANEL // LANES
    heights = {1, 2, 4, min(sums // per_panel, 8)}
    return {
        rows: min(sums // (rows * per_panel), WIDEST_TILE)
        for rows in sorted(heights, reverse=True)
        if rows * per_panel <= sums
    }


def _add_floats(totals: list[list[Cell]], rows: list[Value], columns: list[Value]) -> None:
    """A word holds two bfloat16 weights, and each is the top half of a float."""
    rows = list(map(in_order, rows))
    # To load a word again for its second half is cheaper than to keep it in a register.
    places = columns, [in_order(column) for column in columns] if len(rows) > _TALL else columns
    for words in loop(0, GROUP // 2, 2):
        for word, half in itertools.product((words, words + 1), range(2)):
            both = [load(column + LINE * word, I32) for column in places[half]]
            weights = [(pair & -(2**16) if half else pair << 16).view(F32) for pair in both]
            for row, cells in zip(rows, totals, strict=True):
                x = load(row + 8 * word + 4 * half, F32, 1).spread()
                for cell, weight in zip(cells, weights, strict=True):
                    cell.value = multiply_add(weight, x, cell.value)


def _add_looked_up(
    format: Format,
    totals: list[list[Cell]],
    rows: list[Value],
    columns: list[Value],
    scales: list[Value],
) -> None:
    """Each nibble names one of `format.values`, and each scale is an exponent."""
    rows, sums = list(map(in_order, rows)), [[Cell(constant(0)) for _ in columns] for _ in rows]
    for word in loop(0, format.code_bytes // WORD):
        for index, column in enumerate(columns):
            halves = arithmetic.NibbleSum.split(load(column + LINE * word, I8, 4 * LANES))
            values = [arithmetic.look_up(format.values, half) for half in halves]
            for half, byte in itertools.product(range(2), range(WORD)):
                weight = arithmetic.raised(values[half], byte)
                for row, cells in zip(rows, sums, strict=True):
                    x = load(row + 4 * WORD * word + 4 * (byte + half * GROUP // 2), F32, 1)
                    cells[index].value = multiply_add(weight, x, cells[index].value)
    factors = [arithmetic.from_exponent(load(address, I8)) * 2.0**-25 for address in scales]
    for cells, own in zip(totals, sums, strict=True):
        for cell, whole, factor in zip(cells, own, factors, strict=True):
            cell.value = multiply_add(whole.value, factor, cell.value)


def _integer_sums(format: Format, rows: list[Value], columns: list[Value]) -> list[list[Value]]:
    """One group's products, exactly."""
    kind = arithmetic.ByteSum if format.bits == 8 else arithmetic.NibbleSum
    size = input_bytes(format)
    sums = [[kind() for _ in columns] for _ in rows]
    for word in range(format.code_bytes // WORD):
        halves = [kind.split(load(column + LINE * word, I8, 4 * LANES)) for column in columns]
        places = (8 * word, 8 * word + 4) if format.bits == 8 else (4 * word, 4 * word + GROUP // 2)
        for half, place in enumerate(places):
            for row, each in zip(rows, sums, strict=True):
                x = load(row + place, I32, 1).spread()
                for total, codes in zip(each, halves, strict=True):
                    total.add(codes[half], x)
    return [
        [total.words() + (load(row + (size - 4), I32, 1) if format.offset else 0) for total in each]
        for row, each in zip(rows, sums, strict=True)
    ]


def multiply(format: Format) -> Kernel:
    size, tiles = input_bytes(format), _tiles(format)
    code_step, scale_step = PANEL * format.code_bytes, PANEL * format.scale_bytes
    tallest, lanes = max(tiles), range(0, PANEL, LANES)

    def tile(
        rows: list[Value], panels: list[Value], codes: Value, scales: Value, groups: Value
    ) -> list[list[Cell]]:
        totals = [[Cell(constant(0)) for _ in panels for _ in lanes] for _ in rows]
        for group in loop(0, groups):
            here = [row + group * size for row in rows]
            blocks = [panel * groups + group for panel in panels]
            columns = [codes + block * code_step + WORD * i for block in blocks for i in lanes]
            if len(rows) >= _TALL:
                for block in blocks:
                    for line in range(0, code_step, LINE):
                        prefetch(codes + block * code_step + (line + _AHEAD))
            if not format.scale_dtype:
                _add_floats(totals, here, columns)
                continue
            places = [
                scales + b * scale_step + format.scale_bytes * i for b in blocks for i in lanes
            ]
            if format.values:
                _add_looked_up(format, totals, here, columns, places)
                continue
            sums = _integer_sums(format, here, columns)
            of_codes = [arithmetic.from_float16(load(place, I16)) for place in places]
            for row, cells, each in zip(here, totals, sums, strict=True):
                of_inputs = load(row + (size - 8), F32, 1)
                for cell, whole, scale in zip(cells, each, of_codes, strict=True):
                    cell.value = multiply_add(whole.to(F32), scale * of_inputs, cell.value)
        return totals

    @vectorised
    def multiply_rows(
        x: Value,
        codes: Value,
        scales: Value,
        y: Value,
        count: Value,
        groups: Value,
        y_step: Value,
        first: Value,
        last: Value,
    ) -> Value:
        """Multiply as many of `count` rows as one tile takes, and say how many."""
        taken = Cell(count.like(0))
        for height, width in tiles.items():
            fits = count >= height
            if height == 6:  # eight rows are better as four and four
                fits &= (count < 8) | (count > 8)
            with when(taken.value.equals(0) & fits):
                taken.value = count.like(height)
                rows = [x + groups * (row * size) for row in range(height)]
                # The panels of a tile lie far apart, so that each runs on into the next tile's.
                span = (last - first + (width - 1)) // width
                for start in loop(first, first + span):
                    own = [minimum(start + span * i, last - 1) for i in range(width)]
                    outputs = [panel * LINE + 4 * i for panel in own for i in lanes]
                    for row, cells in enumerate(tile(rows, own, codes, scales, groups)):
                        for output, cell in zip(outputs, cells, strict=True):
                            store(y + row * y_step + output, cell.value)
        return taken.value

    def kernel(
        task: int,
        x: int,
        codes: int,
        scales: int,
        owners: int,
        y: int,
        rows: int,
        groups: int,
        panels: int,
        share: int,
        stacked: int,
        y_start: int,
        y_step: int,
    ) -> None:
        """A task is `share` panels. If the matrix is `stacked`, `owners` names each row's own."""
        owner_of, row = numbers(owners, np.int32), 0
        while row < rows:
            count, blocks = rows - row, 0
            if stacked:
                count, blocks = 1, owner_of[row] * panels * groups
                while count < min(rows - row, tallest) and owner_of[row + count] == owner_of[row]:
                    count += 1
            row += multiply_rows(
                x + row * groups * size,
                codes + blocks * code_step,
                scales + blocks * scale_step,
                y + y_start + row * y_step,
                count,
                groups,
                y_step,
                task * share,
                min((task + 1) * share, panels),
            )

    return kernel
