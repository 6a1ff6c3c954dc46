"""The formulas of a quantized matrix. `arrays` are the codes and fields of one part, in panels."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.backends.cpu.layout import PANEL, WORD
from keras_llm.layers.storage.products import grouped_matmul, project
from keras_llm.quantization import bits, grids
from keras_llm.quantization.formats import ENCODINGS, GROUP, Field, Format

_FEW_ROWS = 8
_BANDS, _SMALLEST_BAND, _LARGEST_BAND = 4, 2**18, 2**26  # weights


def weights_of(format: Format, codes: Tensor, *fields: Tensor) -> Tensor:
    """The definition of each format: rows of codes and of fields -> rows of float32 weights."""
    if not fields:
        return ops.cast(codes, "float32")
    lead, groups = ops.shape(codes)[:-1], codes.shape[-1] // format.code_bytes
    high_bits = [ops.reshape(array, (-1, 1, 1)) for array in fields[: len(format.high_bits)]]
    halves = _halves(format, ops.reshape(codes, (-1, format.bits, 1, WORD)), *high_bits)
    count = groups * GROUP // format.span
    spans = ops.reshape(ops.concatenate(halves, axis=1), (*lead, count, format.span))
    by_entry = [array[..., None] for array in fields]
    weights = _weights(format, spans, **_terms(format, by_entry, count))
    return ops.reshape(weights, (*lead, groups * GROUP))


def _halves(format: Format, codes: Tensor, high_bits: Tensor | None = None) -> list[Tensor]:
    """Groups [..., words, outputs, 4] -> their first 16 codes and their last, or else all 32."""
    if format.bits >= 8:
        return [codes]
    halves = []
    for half in range(2):
        if format.grid:
            signs = _plane(codes, format.bits - 1, 1, half)
            planes = [_from_grid(format, codes, high_bits, half), ops.left_shift(signs, 3)]
        else:
            planes = [
                ops.left_shift(plane, lowest) if lowest else plane
                for lowest, width in bits.planes(format.bits)
                for plane in [_plane(codes, lowest, width, half)]
            ]
        halves.append(functools.reduce(ops.bitwise_or, planes))
    return halves


def _plane(codes: Tensor, first_word: int, width: int, half: int) -> Tensor:
    """Its bits of 16 codes: [..., 4, outputs, 4]."""
    words, shifts = np.array([bits.quad_place(width, 4 * half + quad) for quad in range(4)]).T
    own = codes[..., first_word + int(words[0]) : first_word + int(words[-1]) + 1, :, :]
    if width == 4:
        return ops.right_shift(own, 4) if half else ops.bitwise_and(own, 15)
    own = ops.right_shift(own, backend.constant(shifts.astype("uint8")[:, None, None]))
    return ops.bitwise_and(own, 2**width - 1)


def _from_grid(format: Format, codes: Tensor, high_bits: Tensor | None, half: int) -> Tensor:
    """16 codes without their signs: [..., 4, outputs, 4]. `high_bits` is [..., 1, outputs]."""
    grid, quads = grids.grid_of(format), np.arange(4 * half, 4 * half + 4, dtype="int32")
    runs, parts = np.divmod(quads, per_run := grid.shape[1] // 4)
    word = ops.swapaxes(codes[..., int(runs[0]) // 4, :, :], -1, -2)
    indices = ops.cast(ops.take(word, backend.constant(runs % 4), axis=-2), "int32")
    if high_bits is not None:
        high = ops.cast(high_bits, "int32") // backend.constant(2 ** (runs * per_run)[:, None])
        indices = indices + high * 256 % len(grid)
    return _entries(grid.reshape(-1, 4), indices * per_run + backend.constant(parts[:, None]))


def _terms(format: Format, fields: Sequence[Tensor], spans: int) -> dict[str, Tensor]:
    """Fields [..., entries, n] -> the scale, and any bias and zero: [..., spans, n]."""
    arrays = dict(zip(format.fields, fields, strict=True))

    def factor(field: Field) -> Tensor:
        array = arrays[field]
        if field.encoding:
            numbers = ops.swapaxes(_entries(ENCODINGS[field.encoding], array), -1, -2)
            count = array.shape[-2] * field.span // field.reach
            array = ops.reshape(numbers, (*ops.shape(array)[:-2], count, array.shape[-1]))
        array, (*lead, entries, n) = ops.cast(array, "float32"), ops.shape(array)
        if entries == spans:
            return array
        repeated = ops.broadcast_to(array[..., None, :], (*lead, entries, spans // entries, n))
        return ops.reshape(repeated, (*lead, spans, n))

    roles = {"scale": format.scales, "bias": format.biases, "zero": format.zeros}
    return {k: functools.reduce(ops.multiply, map(factor, own)) for k, own in roles.items() if own}


def _weights(
    format: Format, codes: Tensor, scale: Tensor = None, bias: Tensor = None, zero: Tensor = None
) -> Tensor:
    if format.values:
        return _entries(np.array(format.values, "float32") * np.float32(format.unit), codes) * scale
    values = ops.cast(codes, "float32")
    if format.offset or zero is not None:
        values = values - (format.offset or zero)
    values = values if scale is None else values * scale
    return values if bias is None else values + bias


def _entries(table: np.ndarray, indices: Tensor) -> Tensor:
    return ops.take(backend.constant(table), ops.cast(indices, "int32"), axis=0)


def _runs_of(format: Format) -> list[int]:
    """How many numbers of a row lie together in a panel, for each array."""
    return [WORD // np.dtype(format.code_dtype).itemsize, *(1 for _ in format.fields)]


def _rows_of(array: Tensor, run: int) -> Tensor:
    """Panels [..., 16 n] -> [..., 16, n]"""
    lead, width = ops.shape(array)[:-1], array.shape[-1] // PANEL
    runs = ops.reshape(array, (*lead, width // run, PANEL, run))
    return ops.reshape(ops.swapaxes(runs, -3, -2), (*lead, PANEL, width))


def dequantized(format: Format, arrays: list[Tensor]) -> Tensor:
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


def differentiable(
    format: Format, arrays: list[Tensor], x: Tensor, expert_ids: Tensor | None, capacity: int | None
) -> Tensor:
    """`product`. A gradient dequantizes the matrix again, so that its floats are not kept."""
    if backend.is_inference():
        y = backend.multiply_in_plain_call(x, format, arrays, expert_ids)
        return product(format, arrays, x, expert_ids, capacity) if y is None else y

    @ops.custom_gradient
    def multiply(x: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        def backward(*arguments: Tensor, upstream: Tensor | None = None) -> Tensor:
            gradient = arguments[0] if upstream is None else upstream
            return run(pulled_back, ops.reshape(gradient, shape))  # which makes a sparse one dense

        y = backend.multiply_in_plain_call(x, format, arrays, expert_ids)
        shape = ops.shape(y := run(product, x) if y is None else y)
        return y, backward

    def run(formula: Callable[..., Tensor], x: Tensor) -> Tensor:
        if backend.subroutine and expert_ids is None and all(isinstance(n, int) for n in x.shape):
            return _traced_once(formula, format)(x, *arrays)
        return formula(format, arrays, x, expert_ids, capacity)

    return multiply(x)


@functools.cache
def _traced_once(formula: Callable[..., Tensor], format: Format) -> Callable[..., Tensor]:
    """For each shape. Tracing every matrix's bands anew would take TensorFlow minutes."""
    assert backend.subroutine
    return backend.subroutine(lambda x, *arrays: formula(format, list(arrays), x, None, None))


def pulled_back(
    format: Format, arrays: list[Tensor], y: Tensor, expert_ids: Tensor | None, capacity: int | None
) -> Tensor:
    """`y @ matrix`"""
    total, first = None, 0
    for band in _in_bands(format, arrays):
        matrix = _after(y if total is None else total, format, band)
        own, first = y[..., first : first + matrix.shape[-2]], first + matrix.shape[-2]
        if expert_ids is None:
            own = ops.matmul(own, matrix)
        else:
            own = grouped_matmul(own, ops.swapaxes(matrix, 1, 2), expert_ids, capacity)
        total = own if total is None else total + own
    return total


def _after(earlier: Tensor, format: Format, arrays: list[Tensor]) -> Tensor:
    """Dequantize a band only once `earlier` exists, or a compiler would make all at once."""
    if (matrix := backend.dequantize(format, arrays, earlier.dtype)) is not None:
        return matrix
    zero = 0.0 * ops.cast(ops.any(ops.isnan(earlier[..., :1])), "float32")
    codes = ops.add(arrays[0], ops.cast(zero, format.code_dtype))
    return ops.cast(dequantized(format, [codes, *arrays[1:]]), earlier.dtype)


def product(
    format: Format, arrays: list[Tensor], x: Tensor, expert_ids: Tensor | None, capacity: int | None
) -> Tensor:
    """`QuantizedMatrix.multiply`, padded to whole groups and panels."""
    known = all(isinstance(length, int) for length in x.shape)
    rows = math.prod(x.shape[:-1]) if known else math.inf
    few = rows <= (_FEW_ROWS if expert_ids is None else arrays[0].shape[0])
    if few and expert_ids is not None:
        arrays = [ops.take(array, expert_ids, axis=0) for array in arrays]
    if few and backend.fuses_sums():
        return _as_one_sum(format, x, *arrays)

    bands = [x]
    for band in _in_bands(format, arrays):
        matrix = _after(bands[-1], format, band)
        if expert_ids is None:
            bands.append(project(x, matrix, transposed=True))
        elif few:
            bands.append(ops.einsum("ni,noi->no", x, matrix))
        else:
            bands.append(grouped_matmul(x, matrix, expert_ids, capacity))
    return ops.concatenate(bands[1:], axis=-1) if bands[2:] else bands[1]


def _in_bands(format: Format, arrays: list[Tensor]) -> list[list[Tensor]]:
    """Some of the outputs at a time, so that the matrix never exists in floats."""
    size, total = math.prod(arrays[0].shape) * 8 // min(format.bits, 8), arrays[0].shape[-2]
    count = max(min(_BANDS, size // _SMALLEST_BAND), -(-size // _LARGEST_BAND))
    step = -(-total // count)
    return [[array[..., at : at + step, :] for array in arrays] for at in range(0, total, step)]


def _as_one_sum(format: Format, x: Tensor, codes: Tensor, *fields: Tensor) -> Tensor:
    """Elementwise work in the panels' own order, which a compiler fuses into the sum."""
    run, count, groups = _runs_of(format)[0], codes.shape[-2], x.shape[-1] // GROUP
    # The axes are rows, panels, groups, a group's words, a panel's outputs and a word's numbers.
    by_entry = [ops.reshape(f, (-1, count, f.shape[-1] // PANEL, PANEL)) for f in fields]
    high_bits = [array[:, :, :, None] for array in by_entry[: len(format.high_bits)]]
    codes = ops.reshape(codes, (-1, count, groups, format.bits, PANEL, run))
    halves = _halves(format, codes, *high_bits)
    words, spans = halves[0].shape[3], GROUP // format.span
    inputs = ops.reshape(ops.cast(x, "float32"), (-1, 1, groups, len(halves), words, 1, run))
    terms = {
        role: ops.reshape(term, (-1, count, groups, spans, PANEL, 1))
        for role, term in _terms(format, by_entry, groups * spans).items()
    }
    products = []
    for index, half in enumerate(halves):
        own = {role: term[:, :, :, index % spans, None] for role, term in terms.items()}
        products.append(_weights(format, half, **own) * inputs[:, :, :, index])
    y = ops.sum(sum(products), axis=(2, 3, 5))  # after a reshape, XLA would store the terms
    return ops.cast(ops.reshape(y, (*x.shape[:-1], count * PANEL)), x.dtype)
