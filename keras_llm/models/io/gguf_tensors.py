"""The type that each tensor of a GGUF file gets, and how its bytes are made of our weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from keras_llm.architecture import Weight
from keras_llm.architecture.quantization import choose_quantization
from keras_llm.backends.cpu import panels
from keras_llm.checkpoints.gguf import blocks
from keras_llm.checkpoints.gguf.table import Piece, scale_name
from keras_llm.layers.storage.quantized import refuse_damaged
from keras_llm.models.changes import lora
from keras_llm.models.decoder import Decoder
from keras_llm.models.io.saving import fits
from keras_llm.quantization import BF16, F32, Format, Part
from keras_llm.quantization.formats import NVFP4


class Planned(NamedTuple):
    """A header lists every tensor, so each is planned before any is `read`."""

    name: str
    shape: tuple[int, ...]
    format: Format
    read: Callable[[], np.ndarray]


class Planner:
    """What is quantized already keeps its codes. The rest is rounded, with adapters merged."""

    def __init__(self, decoder: Decoder, quantize: str | None) -> None:
        self._decoder, self._merged = decoder, lora.Merged(decoder)
        wanted = choose_quantization(decoder.architecture, quantize) if quantize else {}
        self._quantization = wanted | decoder.quantization()
        self._latest: dict[Any, Any] = {}  # a weight's pieces come one after the other

    def _kept(self, read: Callable[[Weight], Any], weight: Weight) -> Any:
        if (read, weight.path) not in self._latest:
            self._latest.clear()
            self._latest[read, weight.path] = read(weight)
        return self._latest[read, weight.path]

    def _codes_of(self, weight: Weight) -> list[Any]:
        matrix = self._decoder.quantized(weight)
        assert matrix
        return list(matrix.plain())

    def tensors(self, weight: Weight, piece: Piece) -> Iterator[Planned]:
        """NVFP4 has a second one, with a scale for each matrix."""
        yield (planned := self._tensor(weight, piece))
        if planned.format == NVFP4:
            parts, first = self._quantization[weight.path], int(piece.rows.min())
            index = int(np.searchsorted(np.cumsum([p.outputs for p in parts]), first, "right"))
            row = first - sum(part.outputs for part in parts[:index])
            scales = self._kept(self._codes_of, weight)[index][0][-1][..., row, :].flatten()
            if (scales != 1).any():
                yield Planned(scale_name(piece.name), scales.shape, F32, scales.copy)

    def _tensor(self, weight: Weight, piece: Piece) -> Planned:
        def floats() -> np.ndarray:
            return piece.floats(weight, self._kept(self._merged, weight))

        planned = functools.partial(Planned, piece.name, piece.shape)
        parts = self._quantization.get(weight.path, ())
        starts = np.cumsum([0, *(part.outputs for part in parts)])
        touched = sorted(set(np.searchsorted(starts, piece.rows, "right") - 1)) if parts else []
        format = max((parts[i].format for i in touched), key=lambda f: f.bits, default=None)
        if format in blocks.TYPE_OF and not piece.shape[-1] % blocks.block_size(format):
            if not self._decoder.quantized(weight):
                return planned(format, lambda: rounded(floats(), format, piece.name))
            places = self._blocks(weight, touched[0], piece) if len(touched) == 1 else None
            if places is not None:
                rows = piece.rows - starts[touched[0]]
                return planned(format, lambda: self._copied(weight, touched[0], rows, places))
        return in_floats(weight, piece, floats, format == BF16)

    def _blocks(self, weight: Weight, index: int, piece: Piece) -> np.ndarray | None:
        """Which of a row's blocks goes to each place in the file, if they stay whole."""
        part, inputs = self._quantization[weight.path][index], np.arange(piece.shape[-1])
        order = self._kept(self._codes_of, weight)[index][1] if part.reordered else inputs
        columns = np.argsort(order)[inputs if piece.columns is None else piece.columns]
        by_block = columns.reshape(-1, size := blocks.block_size(part.format))
        places = by_block[:, 0] // size
        return places if (by_block == places[:, None] * size + np.arange(size)).all() else None

    def _copied(self, weight: Weight, index: int, rows: np.ndarray, places: np.ndarray) -> Any:
        quantized, _ = self._kept(self._codes_of, weight)[index]
        chosen = [array.take(rows, axis=-2) for array in quantized]
        format = self._quantization[weight.path][index].format
        return blocks.to_blocks(chosen, format).take(places, -2)


def in_floats(
    weight: Weight, piece: Piece, floats: Callable[[], np.ndarray], narrow: bool = False
) -> Planned:
    """A large matrix is in bfloat16 if that is asked for, or loses nothing."""
    if weight.role and (narrow or fits(floats(), "bfloat16")):
        return Planned(piece.name, piece.shape, BF16, lambda: floats().astype(ml_dtypes.bfloat16))
    return Planned(piece.name, piece.shape, F32, lambda: floats().astype("float32"))


def rounded(matrix: np.ndarray, format: Format, name: str) -> np.ndarray:
    rows = matrix.reshape(-1, matrix.shape[-1])
    part, inputs = Part(format, len(rows)), rows.shape[1]
    arrays = [np.empty(*each) for each in panels.panel_arrays(part, inputs).values()]
    panels.quantize_rows(lambda start, stop: rows[start:stop], 0, part, inputs, arrays)
    refuse_damaged(arrays, name, format)
    return blocks.to_blocks(panels.from_panels(arrays, len(rows)), format)
