"""Narrows a decoder's weights, in our packed formats or Keras' own, and describes the result."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import weights
from keras_llm.backends import backend
from keras_llm.layers.alterations import quick_collections
from keras_llm.layers.linear import Linear, Table
from keras_llm.layers.packed import DAMAGED
from keras_llm.models.decoder import Decoder
from keras_llm.packing import FORMATS, MXFP4, Format
from keras_llm.packing.rounding import largest_weight
from keras_llm.sizing.packed import choose_packing
from keras_llm.support.progress import if_slow

MODES = (*FORMATS, "int8", "int4")
TWICE = (
    "This model is quantised as {} already, and {} would round it a second time. Start from the "
    "original checkpoint."
)
# Older versions, known by their arguments, pass over every layer that holds another.
KERAS_REACHES_OUR_LAYERS = "verbose" in signature(keras.Model.quantize).parameters


def quantize(decoder: Decoder, mode: Any, config: Any = None, **others: Any) -> None:
    refuse_adapters(decoder)
    if mode in FORMATS and (extra := ["config"] * (config is not None) + list(others)):
        raise TypeError(f"{extra[0]} applies to Keras' own modes, not to {mode}.")
    if others:
        raise TypeError(f"{next(iter(others))} needs a CausalLM, and Keras 3.16 or later.")
    try:
        with decoder.beside():
            if mode in FORMATS:
                return _pack(decoder, mode)
            refuse_twice(decoder, mode)
            with keras_quantizing():
                for layer in map(decoder.layer, _owners(decoder)):
                    if isinstance(layer, Linear | Table):
                        layer.quantize(mode, config=config)
    finally:
        decoder.changed()


def refuse_adapters(decoder: Decoder) -> None:
    layers = map(decoder.layer, _owners(decoder))
    if any(isinstance(layer, Linear) and layer.adapter.parts for layer in layers):
        raise ValueError("This model has adapters. Call merge_lora first, and then quantise.")


def _pack(decoder: Decoder, name: str) -> None:
    """In place, a matrix at a time."""
    refuse_twice(decoder, name)
    packing = choose_packing(decoder.architecture, name)
    matrices = [w for w in weights(decoder.architecture) if w.role and not decoder.packed(w)]
    for weight in matrices:  # first, so that a refusal leaves the model as it was
        scaled = [part.format for part in packing[weight.path] if part.format.scales]
        peak = ops.max(ops.abs(ops.cast(decoder.weight(weight.path), "float32")))
        if any(not float(backend.to_numpy(peak)) < largest_weight(format) for format in scaled):
            raise ValueError(DAMAGED.format(weight.path, name))
    for weight in if_slow(matrices, "Packing", "weight"):
        value = decoder.value(weight)
        rows = value.T if weight.transposed else value.reshape(-1, value.shape[-1])
        decoder.pack(weight, packing[weight.path]).fill(functools.partial(_between, rows))


def _between(rows: np.ndarray, start: int, stop: int) -> np.ndarray:
    return rows[start:stop]


def refuse_twice(decoder: Decoder, mode: str | None) -> None:
    if earlier := mode_of(decoder):
        raise ValueError(TWICE.format(earlier, mode))


def is_rounded(weight: Weight, format: Format) -> bool:
    """Experts in MXFP4 are not: gpt-oss was trained for it, and has no wider original."""
    return (weight.role, format) != ("experts", MXFP4)


def mode_of(decoder: Decoder) -> str | None:
    """What the decoder was quantised as, if anything. Some matrices may be wider than that."""
    packing, table = decoder.packing(), weights(decoder.architecture)
    every = [(weight, part.format) for weight in table for part in packing.get(weight.path, ())]
    if formats := [format for weight, format in every if is_rounded(weight, format)]:
        return min(formats, key=lambda format: format.bits).name
    layers = map(decoder.layer, describe_quantization(decoder))
    return next((layer.quantization_mode for layer in layers), None)


# Keras' own int8 and int4.


@contextmanager
def keras_quantizing() -> Iterator[None]:
    with quick_collections(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*skipped")  # norms and containers, as intended
        yield


def _owners(decoder: Decoder) -> list[str]:
    paths = [weight.path.rpartition(".") for weight in weights(decoder.architecture)]
    return [owner for owner, _, leaf in paths if leaf in ("kernel", "embeddings")]


def is_keras_quantized(decoder: Decoder) -> bool:
    return any(decoder.layer(owner).quantization_mode for owner in _owners(decoder))


def describe_quantization(decoder: Decoder) -> dict[str, Any]:
    """How each quantised layer is quantised, by its path."""
    return {
        owner: keras.saving.serialize_keras_object(layer.quantization_config)
        for owner in _owners(decoder)
        if (layer := decoder.layer(owner)).quantization_mode
    }


def restore_quantization(decoder: Decoder, description: dict[str, Any]) -> None:
    with keras_quantizing():
        for path, saved in description.items():
            decoder.layer(path).quantize(config=keras.saving.deserialize_keras_object(saved))
