"""Each piece of native work, described for given shapes: its kernels, its tasks and its results."""

import functools
import itertools
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_llm.backends.cpu.layout import (
    BLOCK,
    CACHE_DTYPES,
    DIGIT_BITS,
    LINE,
    MOST_FIELDS,
    NOTES,
    PANEL,
    QUERIES,
    STRIP,
    WIDEST_HEAD,
    WIDEST_TILE,
    input_bytes,
    rounds_inputs,
)
from keras_llm.backends.cpu.runtime import KERNELS, runtime, thread_count
from keras_llm.quantization import Format, Part

XLA_TARGET = "keras_llm_kernels"
Result = tuple[tuple[int, ...], str]
_CACHED_BYTES = 2**18  # of weights, which stay in a core's own cache while every row meets them
_NARROWEST_ROW = 64  # below this a model is a toy, and not worth compiling kernels for
_STRIP_ROWS, _WIDEST_BAND = 3, 1024  # of a float product. More rows go in tiles
_VOCABULARIES = range(2**10, 2**24)  # a smaller one is a toy's, and a float holds each id
_FEW_CANDIDATES = 256  # are kept in order as they are met. For more, all are sorted
_ROUNDED = 512  # groups of inputs in a task
_TASKS_PER_THREAD = 3  # more would balance better, but read memory in shorter runs


class Stage(NamedTuple):
    """The kernel is called with a task's number, the addresses of `buffers`, and then `sizes`."""

    kernel: str
    tasks: int
    buffers: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """Buffers are counted through the operands and then the results, which are all contiguous.

    The first result is the answer, and any other is scratch.
    """

    stages: tuple[Stage, ...]
    results: tuple[Result, ...] = ()

    @functools.cached_property
    def plan(self) -> np.ndarray:
        """The stages as `pool.run` reads them. Their kernels are loaded now."""
        runtime().prepare(*(stage.kernel for stage in self.stages))
        words = [len(self.stages)]
        for kernel, tasks, buffers, sizes in self.stages:
            words += [KERNELS.index(kernel), tasks, len(buffers), len(buffers + sizes)]
            words += buffers + sizes
        return np.array(words, "int32")

    def runner(self, buffers: int) -> Callable[..., None]:
        """A function that does the work at once, given the address of each of so many buffers."""
        plan, table, pool = self.plan.tobytes(), struct.Struct(f"{buffers}Q").pack, runtime()

        def run(*addresses: int) -> None:
            if not pool.has_workers:
                pool.prepare()
            pool.run(plan, table(*addresses))

        return run

    def run(self, *buffers: np.ndarray) -> None:
        self.runner(len(buffers))(*(array.ctypes.data for array in buffers))


def _bits(*numbers: float) -> list[int]:
    return np.array(numbers, "float32").view("int32").tolist()


def _ceil(size: int, step: int) -> int:
    return -(-size // step)


@functools.lru_cache(maxsize=1024)
def multiply(parts: tuple[Part, ...], lead: tuple[int, ...], groups: int, stacked: bool) -> Call:
    """(x, each part's codes and fields, expert ids if `stacked`) -> [*lead, outputs]

    Each part's outputs are padded to whole panels.
    """
    rows, widths = math.prod(lead), [_ceil(part.outputs, PANEL) for part in parts]
    y = 1 + sum(1 + len(part.format.fields) for part in parts) + stacked
    results, stages = [((*lead, sum(widths) * PANEL), "float32")], []
    codes = 1
    for index, ((format, *_), panels) in enumerate(zip(parts, widths, strict=True)):
        x, last = 0, codes + len(format.fields)
        arrays = [min(codes + index, last) for index in range(1 + MOST_FIELDS)]
        if rounds_inputs(format):
            x, count = y + len(results), rows * groups
            results.append(((count * input_bytes(format),), "uint8"))
            kernel = f"products.round_inputs.{format.name}"
            stages.append(Stage(kernel, _ceil(count, _ROUNDED), (0, x), (count, _ROUNDED)))
        share = _panels_per_task(panels, groups * PANEL * format.code_bytes, rows)
        sizes = rows, groups, panels, share, stacked, sum(widths[:index]) * LINE, sum(widths) * LINE
        kernel = f"products.multiply.{format.name}"
        stages.append(Stage(kernel, _ceil(panels, share), (x, *arrays, y - 1, y), sizes))
        codes = last + 1
    return Call(tuple(stages), tuple(results))


def _panels_per_task(panels: int, panel_bytes: int, rows: int) -> int:
    share = _ceil(panels, _TASKS_PER_THREAD * thread_count())
    if rows > 1:
        share = min(share, _ceil(_CACHED_BYTES, panel_bytes))
    return _ceil(share, WIDEST_TILE) * WIDEST_TILE


@functools.lru_cache(maxsize=1024)
def multiply_floats(
    lead: tuple[int, ...], inputs: int, outputs: int, transposed: bool
) -> Call | None:
    """(x, matrix) -> [*lead, outputs]. The matrix is [outputs, inputs] if `transposed`."""
    if inputs % PANEL or outputs % PANEL:
        return None
    rows = math.prod(lead)
    y, sizes = ((*lead, outputs), "float32"), (rows, inputs, outputs)
    if transposed:
        band = STRIP * max(1, 2**12 // inputs * 2)
        stage = Stage("floats.by_outputs", _ceil(outputs, band), (0, 1, 2), (*sizes, band))
        return Call((stage,), (y,))
    if rows > _STRIP_ROWS:
        tasks = thread_count() * _ceil(outputs, thread_count() * _WIDEST_BAND)
        band = 2 * PANEL * _ceil(outputs, 2 * PANEL * tasks)
        stage = Stage("floats.in_tiles", _ceil(outputs, band), (0, 1, 2), (*sizes, band))
        return Call((stage,), (y,))
    band, share = STRIP * max(4, inputs // 256), 2**11
    bands, size = _ceil(inputs, band), rows * outputs
    stages = (
        Stage("floats.by_inputs", bands, (0, 1, 3), (*sizes, band)),
        Stage("floats.add_bands", _ceil(size, share), (3, 2), (bands, size, share)),
    )
    return Call(stages, (y, ((bands * size,), "float32")))


@functools.lru_cache(maxsize=1024)
def multiply_stacked_floats(rows: int, inputs: int, outputs: int) -> Call | None:
    """(x, matrices [E, outputs, inputs], expert ids) -> [rows, outputs]"""
    if inputs % PANEL or outputs % PANEL:
        return None
    band = STRIP * _ceil(outputs, STRIP * _TASKS_PER_THREAD * thread_count())
    sizes = rows, inputs, outputs, band
    stage = Stage("floats.by_expert", _ceil(outputs, band), (0, 1, 2, 3), sizes)
    return Call((stage,), (((rows, outputs), "float32"),))


@functools.lru_cache(maxsize=1024)
def add_low_rank(
    shape: tuple[int, ...], parts: tuple[int, ...], widest: int, dtype: str
) -> Call | None:
    """(y, x of that shape, a, b, chosen) -> y's shape. A prompt is better off as matrices."""
    batch, length, inputs = shape
    if length > STRIP or any(size % PANEL for size in (inputs, *parts)):
        return None
    tokens, outputs, starts = batch * length, sum(parts), itertools.accumulate(parts, initial=0)
    sizes = length, inputs, outputs, len(parts), widest, *[*starts, *[outputs] * 3][1:4]
    stage = Stage(f"low_rank.add.{dtype}", tokens, tuple(range(7)), sizes)
    results = ((batch, length, outputs), "float32"), ((tokens * widest * len(parts),), "float32")
    return Call((stage,), results) if len(parts) <= 4 else None


def can_attend(width: int, dtype: str) -> bool:
    return width % PANEL == 0 and width <= WIDEST_HEAD and dtype in CACHE_DTYPES.values()


@functools.lru_cache(maxsize=1024)
def attend(
    query: tuple[int, ...],
    pages: tuple[int, ...],
    dtype: str,
    scale: float,
    cap: float,
    sinks: bool,
) -> Call | None:
    """(query, keys, values, table, bounds, any sinks) -> the query's shape

    `pages` is how many a row's table lists, and the key heads and the slots of one.
    """
    (batch, heads, length, width), (listed, kv_heads, slots) = query, pages
    if not can_attend(width, dtype) or slots % BLOCK or (length > QUERIES and length % QUERIES):
        return None
    y, last = (query, "float32"), 4 + sinks  # the last operand
    paging, numbers = (kv_heads, slots, width, listed), _bits(scale, cap)
    if length >= QUERIES:
        tasks, buffers = batch * heads * length // QUERIES, (*range(5), last, last + 1)
        stage = Stage(
            f"flash.attend.{dtype}", tasks, buffers, (heads, *paging, length, *numbers, sinks)
        )
        return Call((stage,), (y,))
    # They do not depend on the batch, so neither does the rounding.
    segments, queries = 4 * thread_count(), batch * heads * length
    share, sizes = _ceil(2**15, segments * width), (heads // kv_heads * length, length, segments)
    stages = (
        Stage(
            f"segments.attend.{dtype}",
            batch * segments,
            (*range(5), last + 2),
            (batch, *paging, *sizes, *numbers),
        ),
        Stage(
            "segments.join_segments",
            _ceil(queries, share),
            (last + 2, last, last + 1),
            (queries, share, heads, length, segments, width, sinks),
        ),
    )
    return Call(stages, (y, ((queries * segments * (BLOCK + width + NOTES),), "float32")))


def _by_rows(kernel: str, operands: int, result: tuple[int, ...], *sizes: int) -> Call | None:
    rows, width = math.prod(result[:-1]), result[-1]
    if width % (2 * PANEL) or width < _NARROWEST_ROW:
        return None
    share, buffers = _ceil(2**14, width), tuple(range(operands + 1))
    stage = Stage(kernel, _ceil(rows, share), buffers, (rows, share, width, *sizes))
    return Call((stage,), ((result, "float32"),))


def rms_norm(shape: tuple[int, ...], offset: int, epsilon: float) -> Call | None:
    """(x, weight) -> x's shape"""
    return _by_rows("rows.rms_norm", 2, shape, offset, *_bits(epsilon))


def gate(shape: tuple[int, ...], activation: str) -> Call | None:
    """(gates and ups) -> half as wide"""
    if activation not in ("silu", "gelu_tanh"):
        return None
    return _by_rows("rows.gate", 1, (*shape[:-1], shape[-1] // 2), activation != "silu")


def rotate(shape: tuple[int, ...], table: tuple[int, ...]) -> Call | None:
    """(x, cos, sin) -> x's shape, [B, heads, T, width]"""
    if len(shape) != 4 or table != (shape[0], 1, *shape[2:]):
        return None
    return _by_rows("rows.rotate", 3, shape, *shape[1:3])


def likeliest(rows: int, vocab: int, count: int) -> Call | None:
    """(logits, penalty, bias, seen, lowered) -> [rows, 2 count]"""
    if vocab not in _VOCABULARIES:
        return None
    best: Result = (rows, 2 * count), "float32"
    if count <= _FEW_CANDIDATES:
        return Call((Stage("logits.likeliest", rows, tuple(range(6)), (vocab, count)),), (best,))
    scratch: Result = (rows, 8 * (2 * vocab + 2**DIGIT_BITS)), "uint8"
    return Call((Stage("logits.ranked", rows, tuple(range(7)), (vocab, count)),), (best, scratch))


@functools.lru_cache(maxsize=1024)
def quantize(format: Format, panels: int, inputs: int, itemsize: int, tries: int) -> Call:
    """(matrix, importance, the search's floor and tries, codes, fields): it fills the last."""
    buffers = tuple(min(index, 3 + len(format.fields)) for index in range(4 + MOST_FIELDS))
    sizes = inputs // format.block, itemsize, tries
    return Call((Stage(f"rounding.quantize.{format.name}", panels, buffers, sizes),))
