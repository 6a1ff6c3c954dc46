"""Which format each matrix of a quantized model gets, and what the model then weighs."""

import math

from keras_llm.architecture import Architecture, Weight
from keras_llm.architecture.parameters import weights
from keras_llm.quantization.formats import BF16, Q4, Q4_K, Q5_0, Q5_K, Q6_K, Q8, Format, Part
from keras_llm.utils.units import size_of

Quantization = dict[str, tuple[Part, ...]]  # by the weight's path
# What `quantize` takes, and the format that most matrices then get.
MODES = {"bf16": BF16, "q8": Q8, "q4": Q4_K, "q4_0": Q4}
SCALED = ("q8", "q4", "q4_0")  # to `inspect`, bf16 is short for bfloat16
_WIDER = {Q4: Q8, Q4_K: Q6_K}
_IN_GROUPS = {Q4_K: Q5_0, Q5_K: Q5_0, Q6_K: Q8}  # for rows that are not whole blocks of 256


def choose_quantization(architecture: Architecture, mode: str) -> Quantization:
    matrices = (weight for weight in weights(architecture) if weight.role)
    early = tuple(f"layers.{index}." for index in range(len(architecture.blocks) // 3))
    return {w.path: _parts(w, MODES[mode], w.path.startswith(early)) for w in matrices}


def _parts(weight: Weight, format: Format, early: bool) -> tuple[Part, ...]:
    """In 4 bits, what does the most harm for its size gets a wider format.

    That is the head, and values that are in the first third of the blocks or that three or more
    query heads share.
    """
    (*_, outputs, inputs), values = weight.matrix_shape, weight.parts.get("v_proj", 0)
    usual, wider = (fitting(each, inputs) for each in (format, _WIDER.get(format, format)))
    if weight.path.endswith(".out_proj.kernel"):  # GGUF reorders its inputs, and would split blocks
        usual = _IN_GROUPS.get(usual, usual)
    if weight.role == "head":
        return (Part(wider, outputs),)
    if usual != wider and values and (early or 3 * values <= weight.parts["q_proj"]):
        return Part(usual, outputs - values), Part(wider, values)
    return (Part(usual, outputs),)


def fitting(format: Format, inputs: int) -> Format:
    return _IN_GROUPS.get(format, format) if inputs % format.block else format


def weight_bytes(weight: Weight, quantization: Quantization, dtype: str) -> int:
    """`dtype` is that of a weight that is not quantized."""
    if weight.path not in quantization:
        return size_of(math.prod(weight.shape), "float32" if weight.float32 else dtype)
    *stack, _, inputs = weight.matrix_shape
    parts = quantization[weight.path]
    return math.prod(stack) * sum(part.outputs * part.format.row_bytes(inputs) for part in parts)


def model_bytes(
    architecture: Architecture, quantization: Quantization, dtype: str = "float32"
) -> int:
    return sum(weight_bytes(weight, quantization, dtype) for weight in weights(architecture))
