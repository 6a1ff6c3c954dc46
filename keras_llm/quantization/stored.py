"""The parts of a matrix that a checkpoint holds quantized, and how to read them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from keras_llm.quantization.formats import Format, Part, QuantizedRows


class StoredPart(NamedTuple):
    """A reader of a matrix's quantized rows. Its functions take an expert's index, or 0.

    Attributes:
        read: Gives that matrix's rows from a start to a stop.
        order: Gives the input that each of its columns meets, if it is reordered.
    """

    format: Format
    outputs: int
    read: Callable[[int, int, int], QuantizedRows]
    order: Callable[[int], np.ndarray] | None = None

    @property
    def part(self) -> Part:
        return Part(self.format, self.outputs, bool(self.order))


def joined(parts: Iterable[StoredPart]) -> list[StoredPart]:
    """Neighbours in one format become one part, which is multiplied in one go."""
    runs = itertools.groupby(parts, key=lambda part: (part.format, part.order))
    return [
        StoredPart(format, sum(p.outputs for p in run), functools.partial(_read, run), order)
        for (format, order), run in ((key, list(group)) for key, group in runs)
    ]


def _read(parts: Sequence[StoredPart], matrix: int, start: int, stop: int) -> QuantizedRows:
    bands, first = [], 0
    for part in parts:
        if start < first + part.outputs and first < stop:
            bands.append(part.read(matrix, max(start - first, 0), min(stop - first, part.outputs)))
        first += part.outputs
    return [np.concatenate(each) for each in zip(*bands, strict=True)] if bands[1:] else bands[0]


def gather_rows(read: Callable[[int, int], QuantizedRows], rows: np.ndarray) -> QuantizedRows:
    """Gather `rows`, in that order, with one call of `read(start, stop)`."""
    band = read(first := int(rows.min()), int(rows.max()) + 1)
    return band if (np.diff(rows) == 1).all() else [array[rows - first] for array in band]
