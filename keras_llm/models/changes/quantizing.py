"""Quantizes a decoder's weights, in place."""

import functools
from typing import Any

import numpy as np
from keras import ops

from keras_llm.architecture import Weight
from keras_llm.architecture.quantization import (
    MODES,
    Quantization,
    choose_quantization,
    tower_quantization,
)
from keras_llm.backends import backend
from keras_llm.layers.storage.quantized import DAMAGED
from keras_llm.models.building import make_quantized
from keras_llm.models.decoder import Decoder
from keras_llm.quantization import MXFP4, Q4, Format
from keras_llm.quantization.search import largest_weight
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
    if decoder.lora_layers():
        raise ValueError("This model has adapters. Call merge_lora first, and then quantize.")
    try:
        with decoder.on_its_device():
            _quantize(decoder, name)
    finally:
        decoder.changed()


def _quantize(decoder: Decoder, name: str) -> None:
    refuse_twice(decoder, name)
    quantization = choose_quantization(decoder.architecture, name)
    if decoder.vision_tower:  # else it is quantized when it is read
        quantization |= tower_quantization(decoder.vision_tower.dials, name)
    matrices = [w for w in decoder.table_with_tower() if w.role and not decoder.quantized(w)]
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
    """Whether precision was lost. Not in MXFP4 experts: gpt-oss has no wider original.

    Nor in a matrix that a streamed model does not hold.
    """
    return bool(format.bits) and (weight.role, format) != ("experts", MXFP4)


def rounded_parts(decoder: Decoder) -> Quantization:
    quantization = decoder.quantization()
    return {
        weight.path: parts
        for weight in decoder.table()
        if (parts := quantization.get(weight.path)) and is_rounded(weight, parts[0].format)
    }


def formats_of(decoder: Decoder) -> list[Format]:
    return [*dict.fromkeys(p.format for parts in rounded_parts(decoder).values() for p in parts)]


def mode_of(decoder: Decoder) -> str | None:
    """What the decoder was quantized as, if anything. Of a checkpoint's own mix, the narrowest."""
    if not (rounded := rounded_parts(decoder)):
        return None
    formats = (part.format for parts in rounded.values() for part in parts)
    narrowest = min(formats, key=lambda format: format.bits)
    usual = choose_quantization(decoder.architecture, "q4") if narrowest.bits < 8 else {}
    if rounded.items() <= usual.items():
        return "q4"
    return "q4_0" if narrowest == Q4 else narrowest.name


def cache_dtype_of(decoder: Decoder) -> str:
    """Of the KV cache. A float32 model stays exact, and a quantized one gets float16."""
    dtype = decoder.policy.compute_dtype
    usual = "float16" if dtype == "float32" and rounded_parts(decoder) else dtype
    return decoder.cache_settings.kv_cache_dtype or usual


def is_quantized_as(decoder: Decoder, mode: str) -> bool:
    """Q4_0 passes for `"q4"`, which once meant it."""
    return mode_of(decoder) in (mode, "q4_0" if mode == "q4" else mode)
