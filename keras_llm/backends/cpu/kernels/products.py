"""`x @ matrix` for a quantized matrix, or a stack of them.

An output is the same sum, in the same order, whichever tile or thread makes it. So a row's result
does not depend on the other rows.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from keras_llm.backends.cpu.kernels import amx, arithmetic
from keras_llm.backends.cpu.kernels.columns import Column, UnpackedColumn
from keras_llm.backends.cpu.kernels.groups import TALL, add_group, add_integers, integer_bytes, lift
from keras_llm.backends.cpu.kernels.vectors import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    Cell,
    Value,
    constant,
    load,
    loop,
    maximum,
    minimum,
    numbers,
    prefetch,
    stack,
    store,
    vectorised,
    when,
    where,
)
from keras_llm.backends.cpu.layout import (
    BF16_AMX,
    LINE,
    PANEL,
    WIDEST_TILE,
    WORD,
    input_bytes,
    rounds_inputs,
)
from keras_llm.backends.cpu.target import target
from keras_llm.quantization.formats import GROUP, Format

Kernel = Callable[..., None]
# A tall tile has one stream of weights and much arithmetic, so it asks for them early. A short one
# is bound by memory. Asking gains a tenth on Intel's processors, and slows Zen 3 down. Zen 5 gains
# as much, if it reads only two panels at once and asks for their fields too.
_AHEAD, _FIELDS_AHEAD = 4096, 256
_JUST_AHEAD = 2048 if target().is_wide_zen else 1024 * target().is_intel
_MANY = 16  # rows, from which it pays to unpack the weights into scratch
_UNPACKED_BYTES = 20 * 2**10  # which stay in the nearest cache


def round_inputs(format: Format) -> Kernel:
    """Floats become bfloat16, or integers with a scale for each group.

    A span's sum is in the form that is needed: a float for a bias, and else an integer to add.
    """
    element, size = I16 if format.bits == 8 else I8, input_bytes(format)
    tail = integer_bytes(format)
    largest = 2 ** (element.width - 1) - 1
    # `ByteSum.split` gives a word's first and third codes, and then its second and fourth.
    order = [i ^ 3 if i % 4 in (1, 2) and element == I16 else i for i in range(GROUP)]

    @vectorised
    def round_group(source: Value, rounded: Value) -> None:
        x = load(source, F32, GROUP)
        if not format.scales:
            return store(rounded, arithmetic.to_bfloat16(x))
        peak = arithmetic.magnitude(x).fold(maximum).view(F32)
        whole = (x * (peak.like(largest) / peak) + arithmetic.ROUNDER).view(I32).to(element)
        store(rounded, whole.pick(order))
        store(rounded + tail, scale := peak / largest)
        for index, start in enumerate(range(0, GROUP, format.span)):
            total = whole.pick(range(start, start + format.span)).to(I32).fold(operator.add)
            summed = total.to(F32) * scale if format.biases else total * -(lift(format) or 1)
            store(rounded + (tail + WORD + WORD * index), summed)

    def kernel(task: int, x: int, rounded: int, groups: int, share: int) -> None:
        for group in range(task * share, min((task + 1) * share, groups)):
            round_group(x + 4 * GROUP * group, rounded + size * group)

    return kernel


def _tiles(format: Format) -> dict[int, int]:
    """The rows of each tile, tallest first, and the panels that it takes at once.

    Those divide a task's panels. Any other width would multiply some of them twice.
    """
    sums = target().registers * 3 // 4 if not format.scales else target().registers // 2
    per_panel = PANEL // LANES
    heights = {1, 2, 4, min(sums // per_panel, 8)}
    widest = 2 if target().is_wide_zen and format.scales else WIDEST_TILE
    widths = [width for width in range(1, widest + 1) if WIDEST_TILE % width == 0]
    return {
        rows: max(width for width in widths if width * rows * per_panel <= sums)
        for rows in sorted(heights, reverse=True)
        if rows * per_panel <= sums
    }


@dataclass
class _Work:
    """Rows of `x` to multiply by the panels from `first` to `last` of one matrix, into `y`.

    `below` panels of a stack precede that matrix.
    """

    format: Format
    x: Value
    codes: Value
    fields: tuple[Value, ...]
    below: Value
    y: Value
    groups: Value
    y_step: Value
    first: Value
    last: Value

    def rows(self, first: Value | int, height: int, group: Value) -> list[Value]:
        size = input_bytes(self.format)
        return [self.x + (self.groups * (first + row) + group) * size for row in range(height)]

    def columns(self, panels: list[Value], group: Value) -> list[Column]:
        arrays = dict(zip(self.format.fields, self.fields, strict=False))
        return [
            Column(self.format, self.codes, arrays, self.below + panel, group, self.groups, first)
            for panel in panels
            for first in range(0, PANEL, LANES)
        ]

    def outputs(self, first: Value | int, height: int, panels: list[Value]) -> list[list[Value]]:
        within = [panel * LINE + WORD * i for panel in panels for i in range(0, PANEL, LANES)]
        return [[self.y + self.y_step * (first + row) + i for i in within] for row in range(height)]

    def panels(self, width: int) -> Iterator[list[Value]]:
        """The panels of a tile lie far apart, so that each runs on into the next tile's."""
        span = (self.last - self.first + (width - 1)) // width
        for start in loop(self.first, self.first + span):
            yield [minimum(start + span * i, self.last - 1) for i in range(width)]

    def one_tile(self, height: int, width: int) -> None:
        ahead = _AHEAD if height >= TALL else _JUST_AHEAD
        for panels in self.panels(width):
            outputs = self.outputs(0, height, panels)
            totals = [[Cell(constant(0)) for _ in row] for row in outputs]
            for group in loop(0, self.groups):
                columns = self.columns(panels, group)
                self._prefetch(columns, ahead)
                add_group(self.format, totals, self.rows(0, height, group), columns)
            _store(outputs, totals)

    def unpacked_tiles(self, rows: Value, height: int, width: int) -> None:
        """Some groups at a time are unpacked once, and then meet all the rows."""
        format, size, across = self.format, UnpackedColumn.size(self.format), width * PANEL // LANES
        depth = _UNPACKED_BYTES // (size * across)
        scratch = stack(depth * size * across)

        def unpacked(index: Value) -> list[UnpackedColumn]:
            places = (scratch + (index * across + column) * size for column in range(across))
            return [UnpackedColumn(format, place) for place in places]

        for panels in self.panels(width):
            for start in loop(0, self.groups, depth):
                count = minimum(self.groups - start, depth)
                for index in loop(0, count):
                    self._prefetch(columns := self.columns(panels, start + index), _AHEAD)
                    for own, column in zip(unpacked(index), columns, strict=True):
                        own.take(column)
                for row in loop(0, rows, height):
                    outputs = self.outputs(row, height, panels)
                    totals = [[Cell(where(start > 0, load(y), 0)) for y in ys] for ys in outputs]
                    for index in loop(0, count):
                        here = self.rows(row, height, start + index)
                        add_integers(format, totals, here, unpacked(index))
                    _store(outputs, totals)

    def on_amx(self, rows: Value) -> None:
        """In two tiles, which share a row if the number is odd."""
        amx.configure(height := (rows + 1) // 2)
        starts, first_group = (0, rows - height), rows.like(0)
        xs = [self.rows(start, 1, first_group)[0] for start in starts]
        for panels in self.panels(2):
            weights = [self.columns([panel], first_group)[0].address for panel in panels]
            ys = [[self.outputs(start, 1, [panel])[0][0] for panel in panels] for start in starts]
            amx.multiply(xs, weights, ys, self.groups, self.y_step)
        amx.release()

    def _prefetch(self, columns: list[Column], ahead: int) -> None:
        for column in columns[:: PANEL // LANES] if ahead else ():
            for line in range(0, PANEL * self.format.code_bytes, LINE):
                prefetch(column.address + (line + ahead))
            for field in self.format.fields if target().is_wide_zen else ():
                prefetch(column.place(field, 0) + _FIELDS_AHEAD)


def _store(outputs: list[list[Value]], totals: list[list[Cell]]) -> None:
    for places, cells in zip(outputs, totals, strict=True):
        for place, cell in zip(places, cells, strict=True):
            store(place, cell.value)


def multiply(format: Format) -> Kernel:
    size, tiles = input_bytes(format), _tiles(format)

    @vectorised
    def multiply_rows(
        x: Value,
        codes: Value,
        a: Value,
        b: Value,
        c: Value,
        d: Value,
        below: Value,
        y: Value,
        count: Value,
        groups: Value,
        y_step: Value,
        first: Value,
        last: Value,
    ) -> Value:
        """Multiply some of `count` rows, and say how many. `a` to `d` are the format's fields."""
        work = _Work(format, x, codes, (a, b, c, d), below, y, groups, y_step, first, last)
        if format == BF16_AMX:
            work.on_amx(rows := minimum(count, amx.ROWS))
            return rows
        taken, tallest = Cell(count.like(0)), max(tiles)
        if format.scales and rounds_inputs(format):
            with when(count >= _MANY):
                taken.value = count // tallest * tallest
                work.unpacked_tiles(taken.value, tallest, tiles[tallest])
        for height, width in tiles.items():
            fits = count >= height
            if height == 6:  # eight rows are better as four and four
                fits &= (count < 8) | (count > 8)
            with when(taken.value.equals(0) & fits):
                taken.value = count.like(height)
                work.one_tile(height, width)
        return taken.value

    def kernel(
        task: int,
        x: int,
        codes: int,
        a: int,
        b: int,
        c: int,
        d: int,
        expert_ids: int,
        y: int,
        rows: int,
        groups: int,
        panels: int,
        share: int,
        stacked: int,
        y_start: int,
        y_step: int,
    ) -> None:
        """A task is `share` panels. If `stacked`, `expert_ids` names each row's own matrix."""
        expert_of, row = numbers(expert_ids, np.int32), 0
        while row < rows:
            count, below = rows - row, 0
            if stacked:
                count, below = 1, expert_of[row] * panels
                while count < rows - row and expert_of[row + count] == expert_of[row]:
                    count += 1
            row += multiply_rows(
                x + row * groups * size,
                codes,
                a,
                b,
                c,
                d,
                below,
                y + y_start + row * y_step,
                count,
                groups,
                y_step,
                task * share,
                min((task + 1) * share, panels),
            )

    return kernel
