"""What a file is to hold: its tensors, the bytes that they may take, and each one's type."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import count_parameters
from keras_llm.calibration import widths
from keras_llm.calibration.sensitivity import Sensitivity
from keras_llm.calibration.streaming import StreamedModel
from keras_llm.calibration.widths import Choice
from keras_llm.checkpoints.base import Checkpoint
from keras_llm.checkpoints.gguf.table import Piece
from keras_llm.models.changes import quantizing
from keras_llm.models.decoder import Decoder
from keras_llm.models.io.gguf_files import GgufFile
from keras_llm.models.io.gguf_tensors import Planned, in_floats
from keras_llm.quantization import MXFP4, Format
from keras_llm.quantization.stored import StoredPart, joined

_BITS = 4.5  # by default, or the fewest that the model can have


@dataclass
class Plan:
    """`formats` are chosen among the `candidates`. Both are by the tensor's name.

    Attributes:
        pieces: The tensors of each matrix that is rounded, by its path.
        plain: For a tied head, how much its errors count as an embedding's: see `Feedback`.
    """

    model: StreamedModel
    file: GgufFile
    allowed: Sequence[Format]
    formats: dict[str, Format] = field(default_factory=dict)
    plain: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        rounded = (pair for pair in self.file.table if pair[0].path in self.model.matrices)
        self.pieces = {weight.path: pieces for weight, pieces in rounded}
        self.candidates = {piece.name: self._fitting(w) for w, piece in self._each()}
        self.formats = {
            piece.name: min(self.candidates[piece.name], key=lambda f: f.row_bytes(256))
            for _, piece in self._each()
        }

    def _each(self) -> list[tuple[Weight, Piece]]:
        return [(self.model.matrices[path], p) for path, own in self.pieces.items() for p in own]

    @staticmethod
    def kept(weight: Weight, checkpoint: Checkpoint) -> StoredPart | None:
        """The stored MXFP4 data of gpt-oss's experts, or None. Refuses other quantized weights."""
        parts = [part for part in checkpoint.parts(weight) if isinstance(part, StoredPart)]
        if rounded := [part for part in parts if quantizing.is_rounded(weight, part.format)]:
            raise ValueError(quantizing.TWICE.format(rounded[0].format.name, "this"))
        return joined(parts)[0] if parts else None

    def _fitting(self, weight: Weight) -> list[Format]:
        if self.kept(weight, self.model.checkpoint):
            return [MXFP4]
        inputs = weight.matrix_shape[-1]
        if not (found := [format for format in self.allowed if not inputs % format.block]):
            raise ValueError(
                f"{weight.path} has {inputs} inputs, and these types need a multiple of "
                f"{min(format.block for format in self.allowed)}."
            )
        return found

    def tensors(self, read: Callable[[Weight, int], np.ndarray]) -> list[Planned]:
        """All of the file's. `read` gives the bytes of a matrix's piece with that number."""
        decoder, found = self.model.decoder, []
        for weight, pieces in self.file.table:
            for index, piece in enumerate(pieces):
                if format := self.formats.get(piece.name):
                    own = functools.partial(read, weight, index)
                    found.append(Planned(piece.name, piece.shape, format, own))
                else:
                    floats = functools.partial(_floats, decoder, weight, piece)
                    found.append(in_floats(weight, piece, floats))
        return found

    def budget(self, bits: float | None, gigabytes: float | None) -> int:
        """The bytes for the tensors that are rounded."""
        tensors = self.tensors(lambda *_: np.zeros(0))
        sizes = {
            tensor.name: widths.tensor_bytes(tensor.shape, tensor.format) for tensor in tensors
        }
        least, header = sum(sizes.values()), self.file.overhead(tensors)
        parameters = count_parameters(self.model.decoder.architecture)
        allowed = gigabytes * 1e9 - header if gigabytes else (bits or _BITS) * parameters / 8
        if not (bits or gigabytes):
            allowed = max(allowed, least)
        if allowed < least:
            narrow = any(weight.matrix_shape[-1] % 256 for weight, _ in self._each())
            why = " Types below 4.5 bits need rows of a multiple of 256 weights."
            why = why if narrow else ""
            raise ValueError(
                f"The smallest file of this model has {math.ceil(800 * least / parameters) / 100} "
                f"bits for each weight, or {math.ceil((least + header) / 1e5) / 1e4} GB.{why}"
            )
        return int(allowed) - sum(size for name, size in sizes.items() if name not in self.formats)

    def importance_from(self, sums: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
        """An importance matrix's, as [matrices, inputs] by the path of each that it has."""
        found = {}
        for weight, piece in (pair for pair in self._each() if pair[1].name in sums):
            *stack, _, inputs = weight.matrix_shape
            if sums[piece.name].size != math.prod(stack) * inputs:
                raise ValueError(f"{name} is of another model: {piece.name} has another size.")
            found[weight.path] = sums[piece.name].reshape(-1, inputs)
        if 2 * len(found) < len(self.pieces):
            raise ValueError(f"{name} is of another model: it lacks most of this one's tensors.")
        return found

    def choose(self, sensitivities: dict[str, Sensitivity], budget: int) -> None:
        choices = {
            piece.name: [Choice(MXFP4, widths.tensor_bytes(piece.shape, MXFP4), 0)]
            if self.candidates[piece.name] == [MXFP4]
            else widths.measure(
                self.model, weight, piece, sensitivities[weight.path], self.candidates[piece.name]
            )
            for weight, piece in self._each()
        }
        self.formats = widths.choose(choices, budget)
        for path, (outputs, inputs, entries, _) in sensitivities.items():
            if entries and outputs.any():
                self.plain[path] = entries * len(inputs) / outputs.sum()


def _floats(decoder: Decoder, weight: Weight, piece: Piece) -> np.ndarray:
    return piece.floats(weight, decoder.value(weight))
