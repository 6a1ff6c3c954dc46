"""Quantizes a decoder's weights, in place."""

import functools
from typing import Any

import numpy as np
from keras import ops

from keras_llm.architecture import Weight
from keras_llm.backends import backend
from keras_llm.layers.storage.quantized import DAMAGED
from keras_llm.models.building import make_quantized
from keras_llm.models.decoder import Decoder
from keras_llm.quantization import MXFP4, Format
from keras_llm.quantization.search import largest_weight
from keras_llm.sizing.quantized import MODES, choose_quantization
from keras_llm.utils.progress import if_slow

_KERAS_MODES = {"int8": "q8", "int4": "q4"}
TWICE = (
    "This model is quantized as {} already, and {} would round it a second time. Start from the "
    "original checkpoint."
)


def format_named(mode: Any) -> str:
    if mode not in (names := (*MODES, *_KERAS_MODES)):
        raise ValueError(f"quantize is {mode!r}, but must be one of {', '.join(names)}.")
    return _KERAS_MODES.get(mode, mode)


def quantize(decoder: Decoder, name: str) -> None:
    """In place, a matrix at a time."""
    owners = (decoder.owner(weight.path) for weight in decoder.table() if weight.adapted)
    if any(owner.adapter.parts for owner in owners):
        raise ValueError("This model has adapters. Call merge_lora first, and then quantize.")
    try:
        with decoder.beside():
            _quantize(decoder, name)
    finally:
        decoder.changed()


def _quantize(decoder: Decoder, name: str) -> None:
    refuse_twice(decoder, name)
    quantization = choose_quantization(decoder.architecture, name)
    matrices = [w for w in decoder.table() if w.role and not decoder.quantized(w)]
    for weight in matrices:  # first, so that a refusal leaves the model as it was
        scaled = [part.format for part in quantization[weight.path] if part.format.scales]
        peak = ops.max(ops.abs(ops.cast(decoder.weight(weight.path), "float32")))
        if any(not float(backend.to_numpy(peak)) < largest_weight(format) for format in scaled):
            raise ValueError(DAMAGED.format(weight.path, name))
    for weight in if_slow(matrices, "Quantizing", "weight"):
        value = decoder.value(weight)
        rows = value.T if weight.transposed else value.reshape(-1, value.shape[-1])
        matrix = make_quantized(decoder, weight, quantization[weight.path])
        matrix.fill(functools.partial(_between, rows))


def _between(rows: np.ndarray, start: int, stop: int) -> np.ndarray:
    return rows[start:stop]


def refuse_twice(decoder: Decoder, mode: str | None) -> None:
    if earlier := mode_of(decoder):
        raise ValueError(TWICE.format(earlier, mode))


def is_rounded(weight: Weight, format: Format) -> bool:
    """Experts in MXFP4 are not: gpt-oss was trained for it, and has no wider original."""
    return (weight.role, format) != ("experts", MXFP4)


def mode_of(decoder: Decoder) -> str | None:
    """What the decoder was quantized as, if anything. Some matrices may be wider than that."""
    quantization, table = decoder.quantization(), decoder.table()
    every = [
        (weight, part.format) for weight in table for part in quantization.get(weight.path, ())
    ]
    if formats := [format for weight, format in every if is_rounded(weight, format)]:
        return min(formats, key=lambda format: format.bits).name
    return None
