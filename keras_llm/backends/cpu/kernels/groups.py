"""What one group of inputs adds to a tile of a quantized product, in each format."""

import itertools
from collections.abc import Sequence

from keras_llm.backends.cpu.kernels import arithmetic
from keras_llm.backends.cpu.kernels.columns import Column, UnpackedColumn, digits, words_in
from keras_llm.backends.cpu.kernels.vectors import (
    F32,
    I32,
    Cell,
    Value,
    constant,
    in_order,
    load,
    loop,
    multiply_add,
)
from keras_llm.backends.cpu.layout import BF16_DOT, LINE, WORD, rounds_inputs
from keras_llm.quantization.formats import GROUP, Format

Columns = Sequence[Column | UnpackedColumn]
TALL = 4  # rows, from which a tile is bound by arithmetic


def integer_bytes(format: Format) -> int:
    return GROUP * (2 if format.bits == 8 else 1)


def add_group(
    format: Format, totals: list[list[Cell]], rows: list[Value], columns: list[Column]
) -> None:
    """`totals[i][j]` gains the inputs at `rows[i]` times the weights of `columns[j]`."""
    if format == BF16_DOT:
        _add_bfloat_pairs(totals, rows, [column.address for column in columns])
    elif rounds_inputs(format):
        add_integers(format, totals, rows, columns)
    elif format.values:
        _add_looked_up(format, totals, rows, columns)
    else:
        add = _add_bfloats if format.bits == 16 else _add_floats
        add(totals, rows, [column.address for column in columns])


def _add_floats(totals: list[list[Cell]], rows: list[Value], columns: list[Value]) -> None:
    for word in loop(0, GROUP):
        for index, column in enumerate(columns):
            weight = load(column + LINE * word)
            for row, cells in zip(rows, totals, strict=True):
                x = load(row + WORD * word, F32, 1)
                cells[index].value = multiply_add(weight, x, cells[index].value)


def _add_bfloats(totals: list[list[Cell]], rows: list[Value], columns: list[Value]) -> None:
    """A word holds two bfloat16 weights, and each is the top half of a float."""
    rows = list(map(in_order, rows))
    # To load a word again for its second half is cheaper than to keep it in a register.
    places = columns, [in_order(column) for column in columns] if len(rows) > TALL else columns
    for words in loop(0, GROUP // 2, 2):
        for word, half in itertools.product((words, words + 1), range(2)):
            both = [load(column + LINE * word, I32) for column in places[half]]
            weights = [(pair & -(2**16) if half else pair << 16).view(F32) for pair in both]
            for row, cells in zip(rows, totals, strict=True):
                x = load(row + 8 * word + 4 * half, F32, 1).spread()
                for cell, weight in zip(cells, weights, strict=True):
                    cell.value = multiply_add(weight, x, cell.value)


def _add_bfloat_pairs(totals: list[list[Cell]], rows: list[Value], columns: list[Value]) -> None:
    rows = list(map(in_order, rows))
    for words in loop(0, GROUP // 2, 4):
        for word in (words + index for index in range(4)):
            weights = [load(column + LINE * word, I32) for column in columns]
            for row, cells in zip(rows, totals, strict=True):
                x = load(row + WORD * word, I32, 1).spread()
                for cell, own in zip(cells, weights, strict=True):
                    cell.value = in_order(arithmetic.add_bfloat_pairs(cell.value, own, x))


def _add_looked_up(
    format: Format, totals: list[list[Cell]], rows: list[Value], columns: list[Column]
) -> None:
    """Each nibble names one of `format.values`, which is multiplied as a float."""
    rows, sums = list(map(in_order, rows)), [[Cell(constant(0)) for _ in columns] for _ in rows]
    for word in loop(0, format.code_bytes // WORD):
        for index, column in enumerate(columns):
            halves = arithmetic.NibbleSum.split(column.word(word))
            values = [arithmetic.look_up(format.values, half) for half in halves]
            for half, byte in itertools.product(range(2), range(WORD)):
                weight = arithmetic.raised(values[half], byte)
                for row, cells in zip(rows, sums, strict=True):
                    x = load(row + 4 * WORD * word + 4 * (byte + half * GROUP // 2), F32, 1)
                    cells[index].value = multiply_add(weight, x, cells[index].value)
    factors = [column.scale(0) * 2.0**-24 for column in columns]
    for cells, own in zip(totals, sums, strict=True):
        for cell, whole, factor in zip(cells, own, factors, strict=True):
            cell.value = multiply_add(whole.value, factor, cell.value)


def _integer_sums(
    format: Format, rows: list[Value], columns: Columns, halves: Sequence[int], digit: int
) -> list[list[Value]]:
    """The products of those halves of each pair of a group, exactly."""
    kind = arithmetic.ByteSum if format.bits == 8 else arithmetic.NibbleSum
    largest = max(digits(format)[digit], default=2**format.bits - 1)
    sums = [[kind(largest) for _ in columns] for _ in rows]
    for word in range(words_in(format)):
        codes = [column.pair(word, digit) for column in columns]
        places = (8 * word, 8 * word + 4) if format.bits == 8 else (4 * word, 4 * word + GROUP // 2)
        for half in halves:
            for row, each in zip(rows, sums, strict=True):
                x = load(row + places[half], I32, 1).spread()
                for total, own in zip(each, codes, strict=True):
                    total.add(own[half], x)
    return [[total.words() for total in each] for each in sums]


def add_integers(
    format: Format, totals: list[list[Cell]], rows: list[Value], columns: Columns
) -> None:
    spans, tail = GROUP // format.span, integer_bytes(format)
    for span in range(spans):
        halves = [span] if spans > 1 else [0, 1]
        sums = [_integer_sums(format, rows, columns, halves, n) for n in range(len(digits(format)))]
        for index, column in enumerate(columns):
            scale = column.scale(span)
            bias = column.bias(span, scale) if format.biases else None
            for row, cells, *each in zip(rows, totals, *sums, strict=True):
                whole = (each[0][index] << 4) + each[1][index] if each[1:] else each[0][index]
                of_inputs, cell = load(row + tail, F32, 1), cells[index]
                summed = load(row + (tail + WORD + WORD * span), I32, 1)
                if bias:
                    cell.value = multiply_add(bias, summed.view(F32), cell.value)
                elif format.zeros:
                    whole += column.zero(span) * summed
                elif lift(format):
                    whole += summed
                cell.value = multiply_add(whole.to(F32), scale * of_inputs, cell.value)


def lift(format: Format) -> int:
    """What the integers that are multiplied have above their levels."""
    return -min(format.values, default=-format.offset)
