"""The formulas of a packed matrix. `arrays` are the codes and any scales of one part, in panels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.backends.native.layout import PANEL, WORD
from keras_llm.packing import GROUP, Format
from keras_llm.packing.rounding import POWERS_OF_TWO

_FEW_ROWS = 8
_BANDS, _SMALLEST_BAND, _LARGEST_BAND = 4, 2**18, 2**26  # weights


def weights_of(format: Format, codes: Tensor, scales: Tensor | None = None) -> Tensor:
    """The definition of each format: rows of codes and of scales -> rows of float32 weights."""
    if scales is None:
        return ops.cast(codes, "float32")
    codes = ops.reshape(codes, (*ops.shape(scales), format.code_bytes))
    codes = ops.concatenate(_halves(format, codes), axis=-1)
    weights = _values(format, codes) * _factors(format, scales)[..., None]
    return ops.reshape(weights, (*ops.shape(scales)[:-1], scales.shape[-1] * GROUP))


def _halves(format: Format, codes: Tensor) -> list[Tensor]:
    return [ops.bitwise_and(codes, 15), ops.right_shift(codes, 4)] if format.bits == 4 else [codes]


def _values(format: Format, codes: Tensor) -> Tensor:
    if format.values:
        return _entries(np.array(format.values, "float32"), codes)
    return ops.cast(codes, "float32") - format.offset


def _factors(format: Format, scales: Tensor) -> Tensor:
    return _entries(POWERS_OF_TWO, scales) if format.values else ops.cast(scales, "float32")


def _entries(table: np.ndarray, indices: Tensor) -> Tensor:
    return ops.take(backend.constant(table), ops.cast(indices, "int32"), axis=0)


def _runs_of(format: Format) -> tuple[int, int]:
    """How many of a row's codes, and of its scales, lie together in a panel."""
    return WORD // np.dtype(format.code_dtype).itemsize, 1


def _rows_of(array: Tensor, run: int) -> Tensor:
    """Panels [..., 16 n] -> [..., 16, n]"""
    lead, width = ops.shape(array)[:-1], array.shape[-1] // PANEL
    runs = ops.reshape(array, (*lead, width // run, PANEL, run))
    return ops.reshape(ops.swapaxes(runs, -3, -2), (*lead, PANEL, width))


def unpacked(format: Format, arrays: list[Tensor]) -> Tensor:
    """[..., 16 panels, 32 groups]"""
    weights = weights_of(format, *map(_rows_of, arrays, _runs_of(format)))
    return ops.reshape(weights, (*arrays[0].shape[:-2], -1, weights.shape[-1]))


@functools.cache
def look_up(format: Format) -> Callable[..., Tensor]:
    def rows(ids: Tensor, *arrays: Tensor) -> Tensor:
        flat = ops.reshape(ids, (-1,))
        places = ops.arange(ops.shape(flat)[0], dtype="int32") * PANEL + flat % PANEL
        panels = [ops.take(array, flat // PANEL, axis=0) for array in arrays]
        rows = map(_rows_of, panels, _runs_of(format))
        chosen = [ops.take(ops.reshape(x, (-1, x.shape[-1])), places, axis=0) for x in rows]
        weights = weights_of(format, *chosen)
        return ops.reshape(weights, (*ops.shape(ids), weights.shape[-1]))

    # A prompt looks its tokens up outside any step, where JAX would compile each operation alone.
    return backend.subroutine(rows) if backend.subroutine else rows


def product(
    format: Format, arrays: list[Tensor], x: Tensor, owners: Tensor | None, most: int | None
) -> Tensor:
    """`PackedMatrix.multiply`, padded to whole groups and panels."""
    known = all(isinstance(length, int) for length in x.shape)
    rows = math.prod(x.shape[:-1]) if known else math.inf
    few = rows <= (_FEW_ROWS if owners is None else arrays[0].shape[0])
    if few and owners is not None:
        arrays = [ops.take(array, owners, axis=0) for array in arrays]
    if few and backend.fuses_sums():
        return _as_one_sum(format, x, *arrays)

    bands = [x]
    for codes, *scales in _in_bands(format, arrays):
        # A compiler would unpack a whole model at once, unless each band waits for the last.
        zero = 0.0 * ops.cast(ops.any(ops.isnan(bands[-1])), "float32")
        codes = ops.add(codes, ops.cast(zero, format.code_dtype))
        matrix = ops.cast(unpacked(format, [codes, *scales]), x.dtype)
        if owners is None:
            bands.append(backend.project(x, matrix, transposed=True))
        elif few:
            bands.append(ops.einsum("ni,noi->no", x, matrix))
        else:
            bands.append(backend.grouped_matmul(x, matrix, owners, most))
    return ops.concatenate(bands[1:], axis=-1) if bands[2:] else bands[1]


def _in_bands(format: Format, arrays: list[Tensor]) -> list[list[Tensor]]:
    """Some of the outputs at a time, so that the matrix never exists in floats."""
    size, total = math.prod(arrays[0].shape) * (2 if format.bits == 4 else 1), arrays[0].shape[-2]
    count = max(min(_BANDS, size // _SMALLEST_BAND), -(-size // _LARGEST_BAND))
    step = -(-total // count)
    return [[array[..., at : at + step, :] for array in arrays] for at in range(0, total, step)]


def _as_one_sum(format: Format, x: Tensor, codes: Tensor, scales: Tensor | None = None) -> Tensor:
    """Elementwise work in the panels' own order, which a compiler fuses into the sum."""
    run, count, groups = _runs_of(format)[0], codes.shape[-2], x.shape[-1] // GROUP
    # The axes are rows, panels, groups, a group's words, a panel's outputs and a word's numbers.
    halves = _halves(format, ops.reshape(codes, (-1, count, groups, format.bits, PANEL, run)))
    inputs = ops.reshape(ops.cast(x, "float32"), (-1, 1, groups, len(halves), format.bits, 1, run))
    terms = sum(_values(format, half) * inputs[:, :, :, i] for i, half in enumerate(halves))
    if scales is not None:
        terms = terms * ops.reshape(_factors(format, scales), (-1, count, groups, 1, PANEL, 1))
    y = ops.sum(terms, axis=(2, 3, 5))  # after a reshape, XLA would store the terms
    return ops.cast(ops.reshape(y, (*x.shape[:-1], count * PANEL)), x.dtype)
