"""GPTQ and AWQ. Both hold `qweight`, `qzeros` and `scales`, with outputs along the last axis."""

from dataclasses import replace

import numpy as np

from keras_llm.checkpoints.quantized.coded import (
    FLOATS,
    Rows,
    Tensors,
    coded,
    expect,
    numbers_in,
    pop_companion,
    words_for,
)
from keras_llm.checkpoints.tensors import Stored
from keras_llm.utils.fields import Config

_BITS = (2, 3, 4, 8)
_AWQ_PLACES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # where in a word each of eight outputs lies


def check_gptq(settings: Config) -> None:
    settings.choice("bits", _BITS)
    settings.choice(settings.spelling("checkpoint_format", "format"), [None, "gptq", "gptq_v2"])
    settings.choice("is_marlin_format", [None, False])
    settings.choice("pack_dtype", [None, "int32"])
    settings.choice("rotation", [None])


def check_awq(settings: Config) -> None:
    settings.choice(settings.spelling("w_bit", "bits"), [4])
    settings.choice(settings.spelling("version", "format"), [None, "gemm", "GEMM"])
    settings.choice("zero_point", [None, True, False])


def read_gptq(tensors: Tensors, settings: Config) -> Tensors:
    for stem in _stems(tensors):
        tensors[f"{stem}.weight"] = _of_gptq(tensors, stem, settings)
        bias = tensors.get(f"{stem}.bias")
        if bias and bias.dtype in FLOATS and not bias.read().any():  # AutoGPTQ gave one to all
            tensors[f"{stem}.bias"] = replace(bias, is_optional=True)
    return tensors


def read_awq(tensors: Tensors, settings: Config) -> Tensors:
    for stem in _stems(tensors):
        tensors[f"{stem}.weight"] = _of_awq(tensors, stem, settings)
    return tensors


def _stems(tensors: Tensors) -> list[str]:
    return [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]


def _three(tensors: Tensors, stem: str) -> list[Stored]:
    owner = tensors[f"{stem}.qweight"]
    return [
        pop_companion(tensors, owner, f"{stem}.{leaf}") for leaf in ("qweight", "qzeros", "scales")
    ]


def _group_size(settings: Config, inputs: int, scales: Stored) -> int:
    """A layer may have its own, and -1 is a whole row."""
    groups, size = scales.shape[0], settings.get("group_size")
    fits = type(size) is int and size > 0 and -(-inputs // size) == groups
    size = size if fits else -(-inputs // groups)
    expect(scales, FLOATS, (-(-inputs // size), scales.shape[1]))
    return size


def _of_gptq(tensors: Tensors, stem: str, settings: Config) -> Stored:
    (words, zeros, scales), groups = _three(tensors, stem), tensors.pop(f"{stem}.g_idx", None)
    count, outputs = scales.shape
    fitting = (b for b in (settings.get("bits"), *_BITS) if words_for(outputs, b) == zeros.shape[1])
    bits = next(fitting, settings.get("bits"))
    inputs = groups.shape[0] if groups and groups.shape else words.shape[0] * 32 // bits
    expect(words, ["I32"], (words_for(inputs, bits), outputs))
    expect(zeros, ["I32"], (count, words_for(outputs, bits)))
    is_first_version = settings.get(settings.spelling("checkpoint_format", "format")) != "gptq_v2"
    # That stores each zero less one. GPTQModel subtracts from whole words, so a 0 borrows.
    borrows = "gptqmodel" in str(settings.get("meta")).lower() and not 32 % bits

    def decode(start: int, stop: int) -> Rows:
        stored, above = zeros.read().view("uint32"), int(is_first_version)
        if above and borrows:
            stored, above = stored + np.uint32(0xFFFFFFFF // (2**bits - 1)), 0
        own = numbers_in(stored, bits, stop)[:, start:].astype("int16") + above
        codes = numbers_in(words.read_columns(start, stop).T, bits, inputs)
        return Rows(codes, scales.read_columns(start, stop).T, own.T)

    size = _group_size(settings, inputs, scales)
    return coded(words, (outputs, inputs), bits, size, decode, groups)


def _of_awq(tensors: Tensors, stem: str, settings: Config) -> Stored:
    words, zeros, scales = _three(tensors, stem)
    inputs, (count, outputs) = words.shape[0], scales.shape
    expect(words, ["I32"], (inputs, words_for(outputs, 4)))
    expect(zeros, ["I32"], (count, words_for(outputs, 4)))

    def decode(start: int, stop: int) -> Rows:
        def rows_of(tensor: Stored) -> np.ndarray:
            by_word = np.ascontiguousarray(tensor.read_columns(start // 8, -(-stop // 8)).T)
            rows = np.empty((len(by_word), 8, by_word.shape[1]), "uint8")
            for output, place in enumerate(_AWQ_PLACES.tolist()):
                rows[:, output] = by_word >> 4 * place & 15
            return rows.reshape(-1, rows.shape[-1])[start % 8 :][: stop - start]

        return Rows(rows_of(words), scales.read_columns(start, stop).T, rows_of(zeros))

    return coded(words, (outputs, inputs), 4, _group_size(settings, inputs, scales), decode)
