"""Chooses each tensor's GGUF type: the least estimated KL divergence within the budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import gguf
import numpy as np

from keras_llm.architecture import Weight
from keras_llm.backends.cpu import panels
from keras_llm.calibration.sensitivity import Sensitivity
from keras_llm.calibration.streaming import StreamedModel
from keras_llm.checkpoints.gguf import blocks
from keras_llm.checkpoints.gguf.table import Piece
from keras_llm.quantization import Format, dequantize

_SAMPLED = 64  # rows of a tensor, on which each type is tried


class Choice(NamedTuple):
    format: Format
    bytes: int
    harm: float


def tensor_bytes(shape: Sequence[int], format: Format) -> int:
    size, each = gguf.GGML_QUANT_SIZES[blocks.gguf_type(format)]
    return math.prod(shape) // size * each


def measure(
    model: StreamedModel,
    weight: Weight,
    piece: Piece,
    sensitivity: Sensitivity,
    formats: Sequence[Format],
) -> list[Choice]:
    """The KL divergence that each format would add, from rows drawn by how much they matter."""
    (*stack, outputs, inputs), own = weight.matrix_shape, sensitivity.outputs[piece.rows]
    counts = own.sum() * sensitivity.inputs + sensitivity.entries
    shares = np.cumsum(own + own.mean() / 100 + 1e-30)
    drawn = piece.rows[np.searchsorted(shares, (np.arange(_SAMPLED) + 0.5) / _SAMPLED * shares[-1])]
    drawn = drawn + outputs * (np.arange(_SAMPLED) * math.prod(stack) // _SAMPLED)
    read = model.checkpoint.row_reader(weight)
    rows = np.concatenate([read(row, row + 1) for row in drawn.tolist()]).astype("float32")

    def harm(format: Format) -> float:
        rounded = dequantize(panels.quantize(rows, format, counts), format, inputs)
        of_inputs = own.sum() * np.square(rows).mean() * sensitivity.noise * (format.block == 256)
        return float(np.square(rounded - rows).mean(0) @ counts + of_inputs)

    return [Choice(format, tensor_bytes(piece.shape, format), harm(format)) for format in formats]


def choose(choices: dict[str, list[Choice]], budget: int) -> dict[str, Format]:
    """Greedy: start from the smallest types, and take the best gain per byte while any fits."""
    every = [(index, one) for index, own in enumerate(choices.values()) for one in own]
    tensors = np.array([index for index, _ in every])
    sizes, harms = np.array([(one.bytes, one.harm) for _, one in every]).T
    chosen = np.lexsort((harms, sizes, tensors))[np.searchsorted(tensors, range(len(choices)))]
    while True:
        more, gain = sizes - sizes[chosen][tensors], harms[chosen][tensors] - harms
        worth = np.where(more <= budget - sizes[chosen].sum(), gain / np.maximum(more, 1), 0)
        if worth.max() <= 0:
            return {name: every[i][1].format for name, i in zip(choices, chosen, strict=True)}
        chosen[tensors[worth.argmax()]] = worth.argmax()
