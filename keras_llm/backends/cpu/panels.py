"""Moves a quantized matrix between plain rows and the panels that the kernels read."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from keras_llm.backends.cpu import calls
from keras_llm.backends.cpu.layout import BF16_AMX, BF16_DOT, PANEL, WORD
from keras_llm.backends.memory import aligned_zeros
from keras_llm.quantization import BF16, F32, GROUP, Format, Part, QuantizedRows
from keras_llm.quantization.formats import groups_in
from keras_llm.quantization.search import search_for

ReadRows = Callable[[int, int], np.ndarray]  # (start, stop) -> [stop - start, inputs]
_BAND = 2**20  # weights read at a time
_COPIED_BYTES = 2**21
_ROWS = 256  # of a product at a time, which stay in the cache


def panel_arrays(part: Part, inputs: int) -> dict[str, tuple[tuple[int, int], str]]:
    """The shape and dtype of its codes and of each field."""
    format, panels, groups = part.format, -(-part.outputs // PANEL), groups_in(inputs)
    codes = groups * format.code_bytes // np.dtype(format.code_dtype).itemsize
    arrays = {"codes": ((panels, PANEL * codes), format.code_dtype)}
    return arrays | {f.name: ((panels, PANEL * f.entries(groups)), f.dtype) for f in format.fields}


def to_panels(quantized: QuantizedRows) -> list[np.ndarray]:
    """[..., outputs, n] -> [..., panels, 16 n], for each array."""
    return list(map(_to_panels, quantized, _run_bytes(quantized)))


def from_panels(arrays: list[np.ndarray], outputs: int) -> QuantizedRows:
    return [rows[..., :outputs, :] for rows in map(_from_panels, arrays, _run_bytes(arrays))]


def _run_bytes(arrays: list[np.ndarray]) -> list[int]:
    """What lies together of a row: a word of codes, or one number of a field."""
    return [WORD, *(array.itemsize for array in arrays[1:])]


def _runs(array: np.ndarray, size: int) -> np.ndarray:
    return np.ascontiguousarray(array).view(f"uint{8 * size}")


def _to_panels(rows: np.ndarray, run: int) -> np.ndarray:
    *stack, outputs, _ = rows.shape
    runs = _runs(rows, run)
    if outputs % PANEL:
        runs = np.pad(runs, [*[(0, 0)] * len(stack), (0, -outputs % PANEL), (0, 0)])
    panels = runs.reshape(*stack, -1, PANEL, runs.shape[-1]).swapaxes(-1, -2)
    return np.ascontiguousarray(panels).reshape(*panels.shape[:-2], -1).view(rows.dtype)


def _from_panels(panels: np.ndarray, run: int) -> np.ndarray:
    rows = _runs(panels, run).reshape(*panels.shape[:-1], -1, PANEL).swapaxes(-1, -2)
    rows = np.ascontiguousarray(rows).reshape(*panels.shape[:-2], -1, rows.shape[-1])
    return rows.view(panels.dtype)


def quantize_band(
    band: np.ndarray, format: Format, arrays: list[np.ndarray], importance: np.ndarray | None = None
) -> None:
    """Round rows into `arrays`, which are as `panel_arrays` says. `importance` is by input."""
    if band.dtype != ml_dtypes.bfloat16:
        band = band.astype("float32" if format.scales else ml_dtypes.bfloat16, copy=False)
    if band.shape[0] % PANEL or band.shape[1] % GROUP:
        band = np.pad(band, [(0, -band.shape[0] % PANEL), (0, -band.shape[1] % GROUP)])
    (outputs, inputs), search = band.shape, search_for(format, band.shape[1], importance)
    if inputs % format.block:
        raise ValueError(f"{format.name} needs a multiple of {format.block} inputs, not {inputs}.")
    settings = np.append(search.floor, search.tries).astype("float32")
    buffers = np.ascontiguousarray(band), search.importance, settings, *arrays
    call = calls.quantize(format, outputs // PANEL, inputs, band.itemsize, len(search.tries))
    try:
        call.run(*buffers)
    except Exception as error:  # the search for scales has no reference implementation
        if format != BF16:
            raise OSError(
                f"The kernel that rounds to {format.name} cannot be built here ({error}). Load a "
                "file that is quantized already, or the floats."
            ) from error
        arrays[0][...] = to_panels([band.view(format.code_dtype)])[0]


def quantize(
    rows: np.ndarray, format: Format, importance: np.ndarray | None = None
) -> QuantizedRows:
    """[outputs, inputs] -> plain rows of codes and fields"""
    if format == F32:
        return [np.pad(rows.astype("float32"), [(0, 0), (0, -rows.shape[1] % GROUP)])]
    shapes = panel_arrays(Part(format, len(rows)), rows.shape[1]).values()
    quantize_band(rows, format, arrays := [np.empty(*each) for each in shapes], importance)
    return from_panels(arrays, len(rows))


def multiply(x: np.ndarray, format: Format, arrays: list[np.ndarray]) -> np.ndarray:
    """[rows, inputs] -> [rows, 16 panels], for a matrix in panels."""
    part = Part(format, PANEL * len(arrays[0]))
    y = aligned_zeros((len(x), part.outputs), "float32")
    for start in range(0, len(x), _ROWS):
        rows = np.ascontiguousarray(x[start : start + _ROWS], "float32")
        call = calls.multiply((part,), rows.shape[:1], groups_in(x.shape[1]), False)
        call.run(rows, *arrays, y[start:], *(np.empty(*each) for each in call.results[1:]))
    return y


def matmul(x: np.ndarray, matrix: np.ndarray, may_round_inputs: bool = False) -> np.ndarray:
    """`x @ matrix.T`, quicker than NumPy's. Inputs may be rounded to `matrix`'s dtype."""
    format = (
        F32
        if matrix.dtype != ml_dtypes.bfloat16
        else bfloat16_kernel()
        if may_round_inputs
        else BF16
    )
    if short := -x.shape[1] % GROUP:
        x, matrix = (np.pad(each, [(0, 0), (0, short)]) for each in (x, matrix))
    arrays = to_panels([matrix.astype(format.code_dtype, copy=False)])
    return multiply(x, format, arrays)[:, : len(matrix)]


def bfloat16_kernel() -> Format:
    """The quickest on this processor, where the inputs may be rounded too."""
    from keras_llm.backends.cpu.target import target  # LLVM is slow to import

    return BF16_AMX if target().has_amx else BF16_DOT if target().has_bfloat16_dot else BF16


def quantize_rows(
    read: ReadRows, first: int, part: Part, inputs: int, arrays: list[np.ndarray]
) -> None:
    """Round the rows from `first` on into `arrays`, a band at a time."""
    step = max(1, _BAND // (PANEL * inputs))
    for panel in range(0, len(arrays[0]), step):
        band = read(first + panel * PANEL, first + min((panel + step) * PANEL, part.outputs))
        quantize_band(band, part.format, [array[panel : panel + step] for array in arrays])


def copy_rows(
    read: Callable[[int, int], QuantizedRows], part: Part, inputs: int, arrays: list[np.ndarray]
) -> None:
    """The same for rows that are in the part's format already."""
    step = max(1, _COPIED_BYTES // (PANEL * part.format.row_bytes(inputs)))
    for panel in range(0, len(arrays[0]), step):
        band = read(panel * PANEL, min((panel + step) * PANEL, part.outputs))
        for array, laid_out in zip(arrays, to_panels(band), strict=True):
            array[panel : panel + step] = laid_out
