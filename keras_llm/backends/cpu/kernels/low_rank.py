"""`layers.storage.lora_stacks.add_low_rank`. A task is one token, with its row's adapter."""

from collections.abc import Callable

import numpy as np

from keras_llm.backends.cpu.kernels.arithmetic import from_float16, sum_each
from keras_llm.backends.cpu.kernels.vectors import (
    F32,
    I16,
    LANES,
    Cell,
    Value,
    constant,
    load,
    loop,
    multiply_add,
    numbers,
    prefetch,
    store,
    vectorised,
)
from keras_llm.backends.cpu.layout import STRIP

_AHEAD = 8192  # bytes


def add(dtype: str) -> Callable[..., None]:
    """For adapters in float32 or float16."""
    size = np.dtype(dtype).itemsize

    def weights(matrix: Value, at: Value) -> Value:
        """They are read in order, but are too few for the processor to see what comes next."""
        prefetch(matrix + size * at + _AHEAD)
        address = matrix + size * at
        return load(address) if dtype == "float32" else from_float16(load(address, I16))

    @vectorised
    def shrink(x: Value, a: Value, low: Value, inputs: Value, rows: Value) -> None:
        """`low` [rows] = `a` [rows, inputs] @ `x`"""
        for first in loop(0, rows, STRIP):
            sums = [Cell(constant(0)) for _ in range(STRIP)]
            for row, cell in enumerate(sums):
                for at in loop(0, inputs, LANES):
                    own = weights(a, (first + row) * inputs + at)
                    cell.value = multiply_add(own, load(x + 4 * at), cell.value)
            store(low + 4 * first, sum_each([cell.value for cell in sums]))

    @vectorised
    def add_row(factor: Value, b: Value, y: Value, first: Value, end: Value) -> None:
        """`y[first:end] += factor * b[first:end]`"""
        spread = load(factor, F32, 1).spread()
        for at in loop(first, end, LANES):
            store(y + 4 * at, multiply_add(weights(b, at), spread, load(y + 4 * at)))

    @vectorised
    def copy(source: Value, y: Value, width: Value) -> None:
        for at in loop(0, 4 * width, 4 * LANES):
            store(y + at, load(source + at))

    def kernel(
        task: int,
        base: int,
        x: int,
        a: int,
        b: int,
        chosen: int,
        y: int,
        scratch: int,
        length: int,
        inputs: int,
        outputs: int,
        parts: int,
        widest: int,
        second: int,
        third: int,
        fourth: int,
    ) -> None:
        """The last three are the outputs at which those parts begin."""
        own = numbers(chosen + 8 * (task // length), np.int32)
        low = scratch + 4 * task * widest * parts
        start, rank, y = np.int64(own[0]), np.int64(own[1]), y + 4 * task * outputs
        copy(base + 4 * task * outputs, y, outputs)
        shrink(x + 4 * task * inputs, a + size * start * parts * inputs, low, inputs, rank * parts)
        starts = 0, second, third, fourth, outputs
        for row in range(rank):
            for part in range(parts):
                factor, own_b = low + 4 * (row * parts + part), b + size * (start + row) * outputs
                add_row(factor, own_b, y, starts[part], starts[part + 1])

    return kernel
