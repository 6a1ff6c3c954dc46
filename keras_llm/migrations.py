"""Brings what earlier releases stored into today's form. Nothing else knows the older ones."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_llm.architecture import Norm, Weight
from keras_llm.architecture.base import decode, encode
from keras_llm.architecture.block import sequential_stages
from keras_llm.checkpoints.quantized.coded import Coded, Rows
from keras_llm.quantization.formats import BY_NAME, F32, GROUP, Q4, Q4_K, Q5_0, Q6_K, Q8, Part
from keras_llm.quantization.stored import StoredPart

Store = dict[str, np.ndarray]  # a layer's arrays in a weights file, by their number


def block_with_stages(config: dict[str, Any]) -> dict[str, Any]:
    """The first release saved a block as an attention, an MLP and one kind of norm."""
    if "stages" in (config := dict(config)):
        return config
    norm: Norm = decode(config.pop("norm"))
    after = norm if config.pop("output_norms") else None
    stages = sequential_stages(config.pop("attention"), config.pop("mlp"), norm, after)
    if stages[1][0].body["class_name"] == "DenseAndSparseMLP":  # it normalizes its own input
        stages = stages[0], sequential_stages(None, stages[1][0].body, None, after)[1]
    return config | {"stages": encode(stages)}


# Keras' own int8 and int4 become the formats that GPTQ's checkpoints have here.


def formats_of_keras_quantized(config: dict[str, Any], table: Iterable[Weight]) -> dict[str, Any]:
    """Placeholder formats for Keras-quantized matrices. The weights file has the real ones."""
    owners = config.get("quantized", ())
    matrices = (w for w in table if w.role and w.path.rpartition(".")[0] in owners)
    return {w.path: [["q4", w.matrix_shape[0]]] for w in matrices}


def is_keras_quantized(store: Store) -> bool:
    return "0" in store.keys() and store["0"].dtype == "int8"  # noqa: SIM118


def from_keras_quantized(
    store: Store, name: str, shape: tuple[int, int], has_bias: bool
) -> tuple[StoredPart, Store]:
    """The matrix `name`, of `shape` [outputs, inputs], and a store that has only the bias."""
    arrays = [np.asarray(store[str(index)]) for index in range(len(store.keys()))]
    rest = {"0": arrays.pop(1)} if has_bias else {}
    codes, scales, *grouped = (array.T if name == "kernel" else array for array in arrays)
    bits = 8 if codes.shape == shape else 4
    if bits == 4:  # two to a byte, the low half first, along an axis that depends on Keras' version
        axis = int(codes.shape[0] == shape[0])
        codes = np.stack([codes << 4 >> 4, codes >> 4], axis + 1)
        codes = codes.reshape((shape[0], -1) if axis else (-1, shape[1]))[: shape[0], : shape[1]]
    if grouped:  # zero points, and the group of each input
        zeros, size = grouped[0].astype("int16"), int((grouped[1] == 0).sum())
    else:
        scales = 1 / scales.astype("float32").reshape(-1, 1)
        zeros, size = np.zeros(scales.shape, "int16"), shape[1]
    middle = 2 ** (bits - 1)
    rows = Rows((codes.astype("int16") + middle).astype("uint8"), scales, zeros + middle)

    def band(start: int, stop: int) -> Rows:
        return Rows(*(array[start:stop] for array in rows))

    coded = Coded(name, Path(), 0, shape, f"int{bits}", bits, False, size, None, band)
    if not coded.format:
        return _in_floats(coded.read_rows(0, shape[0])[None]), rest
    return StoredPart(coded.format, shape[0], lambda _, *span: coded.read_quantized(*span)), rest


def split_off_float_experts(store: Store) -> tuple[list[StoredPart], Store]:
    """Keras left experts in floats, where `"int8"` and `"int4"` now make room for codes."""
    arrays = [np.asarray(store[str(index)]) for index in range(len(store.keys()))]
    biases = (array for array in arrays if array.ndim < 3)
    stacks = [_in_floats(array) for array in arrays if array.ndim == 3]
    return stacks, {str(index): array for index, array in enumerate(biases)}


def _in_floats(stack: np.ndarray) -> StoredPart:
    padded = np.pad(stack.astype("float32"), [(0, 0), (0, 0), (0, -stack.shape[2] % GROUP)])
    return StoredPart(F32, stack.shape[1], lambda matrix, start, stop: [padded[matrix, start:stop]])


def parts_of_older_q4(store: Store, parts: Sequence[Part]) -> list[Part]:
    """The file's own parts, if it was saved when `"q4"` meant Q4_0 and is loaded as `"q4"`."""
    names = sorted((name for name in store.keys() if "_codes_" in name), key=lambda n: n[-1])  # noqa: SIM118
    saved = [Part(BY_NAME[name.partition("_codes")[0]], store[name].shape[-2]) for name in names]
    formats, was = {part.format for part in parts}, {part.format for part in saved}
    fits = sum(part.outputs for part in saved) == sum(part.outputs for part in parts)
    is_older = was <= {Q4, Q8} and (Q4 in was or formats == {Q6_K})  # a head was Q8
    return saved if fits and is_older and formats <= {Q4_K, Q5_0, Q6_K, Q8} else []


# Training checkpoints.


def quantize_of_older_run(quantize: str | None, identity: dict[str, Any]) -> str | None:
    """`"q4"` meant Q4_0 before a run noted its quantization."""
    return "q4_0" if quantize == "q4" and identity and "quantization" not in identity else quantize


def tokens_of_older_run(about: dict[str, Any], key: dict[str, Any]) -> dict[str, Any]:
    """Its tokens.json, marked as current: a run ends on the tokens that it began with."""
    return key | about | {name: key[name] for name in ("encoding", "version")}
