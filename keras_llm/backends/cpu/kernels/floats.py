"""`x @ matrix` for a float32 matrix: in strips for a few rows, and in tiles for a batch."""

from collections.abc import Callable

import numpy as np

from keras_llm.backends.cpu.kernels.arithmetic import sum_each
from keras_llm.backends.cpu.kernels.vectors import (
    F32,
    LANES,
    Cell,
    Value,
    constant,
    load,
    loop,
    minimum,
    multiply_add,
    numbers,
    prefetch,
    stack,
    store,
    vectorised,
    when,
)
from keras_llm.backends.cpu.layout import LINE, PANEL, STRIP
from keras_llm.backends.cpu.target import target

_DEPTH = 32  # the inputs that a tile takes before it stores its sums
# The outputs of a tile. With only one vector of them, loading the inputs would set its pace.
_WIDTHS = (2 * LANES, PANEL) if 2 * LANES > PANEL else (PANEL,)
_HEIGHTS = (3, 1) if target().registers == 32 else (1,)  # the rows that meet a strip at once


def dot_strip(strip: Value, xs: list[Value], width: Value) -> list[Value]:
    """The products of each of `xs` [width] with the rows of `strip` [8, width]."""
    sums = [[Cell(constant(0)) for _ in range(STRIP)] for _ in xs]
    for at in loop(0, 4 * width, 4 * LANES):
        inputs = [load(x + at) for x in xs]
        for row in range(STRIP):
            weights = load(strip + 4 * row * width + at)
            for own, cells in zip(inputs, sums, strict=True):
                cells[row].value = multiply_add(weights, own, cells[row].value)
    return [sum_each([cell.value for cell in cells]) for cells in sums]


def add_strip(
    strip: Value, width: Value, x: Value, x_step: Value, y: Value, y_step: Value, rows: Value
) -> None:
    """`y` [rows, width] += `x` [rows, 8] @ `strip` [8, width]. Rows lie a step of bytes apart."""
    for at in loop(0, 4 * width, 4 * LANES):
        weights = [load(strip + 4 * i * width + at) for i in range(STRIP)]
        for row in loop(0, rows):
            total = load(y + row * y_step + at)
            for i, weight in enumerate(weights):
                total = multiply_add(weight, load(x + row * x_step + 4 * i, F32, 1), total)
            store(y + row * y_step + at, total)


def clear(y: Value, count: Value) -> None:
    for at in loop(0, 4 * count, 4 * LANES):
        store(y + at, constant(0))


@vectorised
def _dot_band(
    x: Value, matrix: Value, y: Value, rows: Value, inputs: Value, outputs: Value, band: Value
) -> None:
    for output in loop(0, band, STRIP):
        strip, done = matrix + 4 * output * inputs, rows.like(0)
        for height in _HEIGHTS:
            for first in loop(done, done := rows // height * height, height):
                xs = [x + 4 * (first + row) * inputs for row in range(height)]
                for row, sums in enumerate(dot_strip(strip, xs, inputs)):
                    store(y + 4 * ((first + row) * outputs + output), sums)


def by_outputs(
    task: int, x: int, matrix: int, y: int, rows: int, inputs: int, outputs: int, band: int
) -> None:
    """The matrix is [outputs, inputs], and a task is a band of outputs."""
    first = task * band
    band = min(band, outputs - first)
    _dot_band(x, matrix + 4 * first * inputs, y + 4 * first, rows, inputs, outputs, band)


def by_expert(
    task: int,
    x: int,
    matrices: int,
    expert_ids: int,
    y: int,
    rows: int,
    inputs: int,
    outputs: int,
    band: int,
) -> None:
    """`by_outputs`, where `expert_ids` names each row's own of the `matrices`."""
    expert_of, row, first = numbers(expert_ids, np.int32), 0, task * band
    band = min(band, outputs - first)
    while row < rows:
        count, matrix = 1, matrices + 4 * (expert_of[row] * outputs + first) * inputs
        while row + count < rows and expert_of[row + count] == expert_of[row]:
            count += 1
        own_x, own_y = x + 4 * row * inputs, y + 4 * (row * outputs + first)
        _dot_band(own_x, matrix, own_y, count, inputs, outputs, band)
        row += count


@vectorised
def _sum_band(
    x: Value, matrix: Value, y: Value, rows: Value, inputs: Value, outputs: Value, band: Value
) -> None:
    clear(y, rows * outputs)
    for i in loop(0, band, STRIP):
        add_strip(matrix + 4 * i * outputs, outputs, x + 4 * i, 4 * inputs, y, 4 * outputs, rows)


def by_inputs(
    task: int, x: int, matrix: int, parts: int, rows: int, inputs: int, outputs: int, band: int
) -> None:
    """The matrix is [inputs, outputs]. A task is a band of inputs, and gives a part of the sum."""
    first, part = task * band, parts + 4 * task * rows * outputs
    band = min(band, inputs - first)
    _sum_band(x + 4 * first, matrix + 4 * first * outputs, part, rows, inputs, outputs, band)


def _add_tile(
    xs: list[Value],
    block: Value,
    ys: list[Value],
    depth: Value,
    width: int,
    ahead: Callable[[Value], Value],
) -> None:
    """Each of `ys` [width] += its `xs` [depth] @ `block` [depth, width]."""
    lanes = range(0, 4 * width, 4 * LANES)
    sums = [[Cell(load(y + at)) for at in lanes] for y in ys]
    for i in loop(0, depth):
        for line in range(0, 4 * width, LINE):
            prefetch(ahead(i) + line)
        weights = [load(block + i * (4 * width) + at) for at in lanes]
        for x, cells in zip(xs, sums, strict=True):
            value = load(x + 4 * i, F32, 1).spread()
            for cell, weight in zip(cells, weights, strict=True):
                cell.value = multiply_add(weight, value, cell.value)
    for y, cells in zip(ys, sums, strict=True):
        for at, cell in zip(lanes, cells, strict=True):
            store(y + at, cell.value)


def _add_block(
    x: Value, source: Value, y: Value, rows: Value, depth: Value, width: int, steps: list[Value]
) -> None:
    """`y` [rows, width] += `x` [rows, depth] @ `source`. `steps` are the bytes in their rows."""
    block, (x_step, step) = stack(4 * _DEPTH * width), steps
    tallest = min(target().registers * 3 // 4 * LANES // width, 8)
    tiles = (rows + (tallest - 1)) // tallest
    for i in loop(0, depth):  # its rows lie far apart, and would evict each other
        store(block + i * (4 * width), load(source + i * step, F32, width))
    for tile in loop(0, tiles):
        start, stop = rows * tile // tiles, rows * (tile + 1) // tiles
        # Each tile asks for its share of the block that lies below this one.
        below = source + (depth + depth * tile // tiles) * step
        share = (tiles + (2**16 - 1)) // tiles  # in 65,536ths
        for height in range(1, tallest + 1):
            with when((stop - start).equals(height)):
                xs = [x + (start + row) * x_step for row in range(height)]
                ys = [y + (start + row) * step for row in range(height)]
                _add_tile(xs, block, ys, depth, width, lambda i: below + (i * share >> 16) * step)  # noqa: B023


@vectorised
def _tile_band(
    x: Value, matrix: Value, y: Value, rows: Value, inputs: Value, outputs: Value, band: Value
) -> None:
    steps = [4 * inputs, 4 * outputs]
    for row in loop(0, rows):
        clear(y + 4 * row * outputs, band)
    for first in loop(0, inputs, _DEPTH):
        depth, done = minimum(inputs - first, _DEPTH), band.like(0)
        for width in _WIDTHS:
            for at in loop(done, done := band // width * width, width):
                source = matrix + 4 * (first * outputs + at)
                _add_block(x + 4 * first, source, y + 4 * at, rows, depth, width, steps)


def in_tiles(
    task: int, x: int, matrix: int, y: int, rows: int, inputs: int, outputs: int, band: int
) -> None:
    """The matrix is [inputs, outputs], and a task is a band of outputs."""
    first = task * band
    band = min(band, outputs - first)
    _tile_band(x, matrix + 4 * first, y + 4 * first, rows, inputs, outputs, band)


@vectorised
def _add_parts(parts: Value, y: Value, count: Value, step: Value, size: Value) -> None:
    clear(y, size)
    for part in loop(0, count):
        for at in loop(0, 4 * size, 4 * LANES):
            store(y + at, load(y + at) + load(parts + 4 * part * step + at))


def add_bands(task: int, parts: int, y: int, count: int, size: int, share: int) -> None:
    first = task * share
    _add_parts(parts + 4 * first, y + 4 * first, count, size, min(share, size - first))
