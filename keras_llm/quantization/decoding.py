"""From codes and fields to floats."""

import functools

import numpy as np

from keras_llm.quantization import grids
from keras_llm.quantization.bits import widening
from keras_llm.quantization.formats import ENCODINGS, Field, Format, QuantizedRows


def levels(quantized: QuantizedRows, format: Format) -> np.ndarray:
    """What each code stands for, in float32."""
    codes = quantized[0]
    if format.grid:
        codes = grids.looked_up(format, *quantized[: 1 + len(format.high_bits)])
    elif format.bits < 8:
        codes = widening(format.bits)(codes)
    if format.values:
        return np.array(format.values, "float32").take(codes)
    return codes.astype("float32") - format.offset if format.offset else codes.astype("float32")


def product(quantized: QuantizedRows, format: Format, factors: tuple[Field, ...]) -> np.ndarray:
    """The product of `factors`, such as a group's scale and its block's: [..., outputs, spans]."""
    arrays = dict(zip(format.fields, quantized[1:], strict=True))
    spans = quantized[0].shape[-1] * 8 // format.bits // format.span

    def numbers(field: Field) -> np.ndarray:
        entries = arrays[field]
        if field.encoding:
            entries = ENCODINGS[field.encoding][entries].reshape(*entries.shape[:-1], -1)
        return entries.astype("float32").repeat(spans // entries.shape[-1], -1)

    return functools.reduce(np.multiply, map(numbers, factors))


def dequantize(
    quantized: QuantizedRows, format: Format, inputs: int, order: np.ndarray | None = None
) -> np.ndarray:
    """[..., outputs, inputs] in float32. `order` [..., inputs] is that of a reordered part."""
    weights = levels(quantized, format)
    spans = weights.reshape(*weights.shape[:-1], -1, format.span)
    if format.zeros:
        spans -= product(quantized, format, format.zeros)[..., None]
    if format.scales:
        spans *= format.unit * product(quantized, format, format.scales)[..., None]
    if format.biases:
        spans += product(quantized, format, format.biases)[..., None]
    weights = spans.reshape(weights.shape)[..., :inputs]
    if order is None:
        return weights
    return np.take_along_axis(weights, np.argsort(order)[..., None, :], axis=-1)
