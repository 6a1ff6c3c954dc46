"""MLX's checkpoints: its quantized matrices, and the tensors that it lays out in its own way."""

import math
import re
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
from keras_llm.checkpoints.quantized.mxfp4 import Mxfp4
from keras_llm.checkpoints.tensors import Computed, Stored
from keras_llm.families import ModelConfig
from keras_llm.quantization import GROUP
from keras_llm.utils.fields import Config

_STACK = re.compile(
    r"\.(switch_mlp|experts(\.switch_glu)?)\.(gate_proj|up_proj|down_proj|fc[12])\."
)
_UNGATED = {"fc1": "up_proj", "fc2": "down_proj"}


def check(settings: Config) -> None:
    settings.choice("mode", [None, "affine", "mxfp4"])
    settings.choice("bits", [2, 3, 4, 5, 6, 8])
    settings.count("group_size")


def read(tensors: Tensors, settings: Config) -> Tensors:
    for stem in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        scales = tensors.pop(f"{stem}.scales")
        words = pop_companion(tensors, scales, f"{stem}.weight", max(len(scales.shape), 2))
        own = settings.get(scales.name.removesuffix(".scales"))  # a layer may have its own
        own = Config(own, settings.fields, settings.prefix) if isinstance(own, dict) else settings
        check(own)
        biases = (
            None
            if scales.dtype == "U8"
            else pop_companion(tensors, words, f"{stem}.biases", len(words.shape))
        )
        tensors[f"{stem}.weight"] = _matrix(words, scales, biases, own)
    return tensors


def _matrix(words: Stored, scales: Stored, biases: Stored | None, settings: Config) -> Stored:
    bits, size = (settings.get("bits"), settings.get("group_size")) if biases else (4, GROUP)
    *lead, inputs = *words.shape[:-1], words.shape[-1] * 32 // bits
    expect(words, ["U32"], (*lead, words_for(inputs, bits)))
    for field in filter(None, (scales, biases)):
        expect(field, FLOATS if biases else ["U8"], (*lead, -(-inputs // size)))
    if not biases:
        pairs = replace(words, shape=(*scales.shape, GROUP // 2), dtype="U8")
        return Mxfp4(words.name, words.file, 0, (*lead, inputs), "MXFP4", pairs, scales)

    def decode(start: int, stop: int) -> Rows:
        codes = numbers_in(words.read_rows(start, stop), bits, inputs)
        return Rows(codes, scales.read_rows(start, stop), biases.read_rows(start, stop))

    return coded(words, (*lead, inputs), bits, size, decode, has_biases=True)


def as_transformers_has_them(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Undo MLX's layout of convolutions, norms and experts. Other tensors pass through."""
    found: Tensors = {}
    convolutions = {name: t.shape for name, t in tensors.items() if ".conv" in name}
    transposed = {
        name for name, shape in convolutions.items() if shape[2:] == (1,) and shape[1] > 1
    }
    has_one = transposed and config.architecture.norm.scale == "one_plus_weight"
    for name, tensor in tensors.items():
        stack = _STACK.search(name)
        if name in transposed:
            found[name] = replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[1]))
        elif has_one and re.search(r"(?<!linear_attn\.)norm\.weight$", name):
            found[name] = _less_one(tensor)
        elif stack and name.endswith(".weight") and len(tensor.shape) == 3:
            leaf = _UNGATED.get(stack[3], stack[3])
            for index in range(tensor.shape[0]):
                found[f"{name[: stack.start()]}.experts.{index}.{leaf}.weight"] = tensor.matrix(
                    index
                )
        elif name.endswith(".experts.down_proj.bias"):
            found[name.replace(".bias", "_bias")] = tensor
        elif name.endswith(".experts.gate_proj.bias"):
            up = pop_companion(dict(tensors), tensor, name.replace("gate_proj", "up_proj"))
            found[name.replace("gate_proj.", "gate_up_proj_")] = _interleaved(tensor, up)
        elif not name.endswith(".experts.up_proj.bias"):
            found[name] = tensor
    return found


def _less_one(norm: Stored) -> Stored:
    expect(norm, FLOATS, (math.prod(norm.shape),))
    return Computed(
        norm.name, norm.file, 0, norm.shape, "F32", lambda: norm.read().astype("f4") - 1
    )


def _interleaved(gate: Stored, up: Stored) -> Stored:
    """Interleave the gate's and the up projection's biases, as gpt-oss stores them."""
    experts, width = expect(gate, [up.dtype], up.shape).shape

    def both() -> np.ndarray:
        return np.stack([gate.read(), up.read()], axis=-1)

    return Computed(gate.name, gate.file, 0, (experts, 2 * width), gate.dtype, both)
