"""Which format each matrix of a quantized model gets, and what the model then weighs."""

import math

from keras_llm.architecture import Architecture, Weight
from keras_llm.architecture.parameters import weights
from keras_llm.architecture.vision import Tower
from keras_llm.quantization.formats import BF16, Q4, Q4_K, Q5_0, Q6_K, Q8, Format, Part
from keras_llm.utils.units import size_of

Quantization = dict[str, tuple[Part, ...]]  # by the weight's path
# What `quantize` takes, and the format that most matrices then get.
MODES = {"bf16": BF16, "q8": Q8, "q4": Q4_K, "q4_0": Q4}
SCALED = ("q8", "q4", "q4_0")  # to `inspect`, bf16 is short for bfloat16
_IN_GROUPS = {Q4_K: Q5_0, Q6_K: Q8}  # for rows that are not whole blocks of 256


def choose_quantization(architecture: Architecture, mode: str) -> Quantization:
    """In 4 bits, what does the most harm for its size gets a wider format."""
    depth, matrices = len(architecture.blocks), (w for w in weights(architecture) if w.role)
    early = tuple(f"layers.{index}." for index in range(depth // 3))
    late = tuple(f"layers.{index}." for index in range(depth - depth // 8, depth))
    if mode == "q4":
        return {w.path: _in_q4_k(w, w.path.startswith(early + late)) for w in matrices}
    if mode == "q4_0":
        return {w.path: _in_q4_0(w, w.path.startswith(early)) for w in matrices}
    return {w.path: (Part(MODES[mode], w.matrix_shape[-2]),) for w in matrices}


def tower_quantization(tower: Tower, mode: str | None) -> Quantization:
    """Beside a text model in `mode`. A tower is small, and gets no fewer than 8 bits."""
    format, matrices = BF16 if mode == "bf16" else Q8, (w for w in tower.weights() if w.role)
    return {w.path: (Part(format, w.matrix_shape[-2]),) for w in matrices} if mode else {}


def _in_q4_k(weight: Weight, is_outer: bool) -> tuple[Part, ...]:
    """Q4_K, but Q6_K for the head, v_proj, and down_proj in the first and last blocks."""
    usual, wider = (fitting(each, weight.matrix_shape[-1]) for each in (Q4_K, Q6_K))
    if weight.role == "head" or (is_outer and ".down_proj" in weight.path):
        usual = wider
    elif ".out_proj" in weight.path:  # GGUF may reorder its inputs, which would split a block
        usual = Q5_0
    return _parts(weight, usual, wider)


def _in_q4_0(weight: Weight, is_early: bool) -> tuple[Part, ...]:
    """Q4_0, but Q8_0 for the head, and for v_proj if early or shared by 3 or more query heads."""
    is_shared = 3 * weight.parts.get("v_proj", 0) <= weight.parts.get("q_proj", 0)
    return _parts(weight, Q8 if weight.role == "head" else Q4, Q8 if is_early or is_shared else Q4)


def _parts(weight: Weight, usual: Format, of_values: Format) -> tuple[Part, ...]:
    outputs, values = weight.matrix_shape[-2], weight.parts.get("v_proj", 0)
    if values and of_values != usual:
        return Part(usual, outputs - values), Part(of_values, values)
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
