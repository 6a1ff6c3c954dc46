"""Which format each matrix of a packed model gets, and what the model then weighs."""

from __future__ import annotations

import math

from keras_llm.architecture import Architecture
from keras_llm.packing import FORMATS, Q4, Q8, Part
from keras_llm.parameters import Weight, weights
from keras_llm.sizing.units import size_of

Packing = dict[str, tuple[Part, ...]]  # by the weight's path


def choose_packing(architecture: Architecture, name: str) -> Packing:
    """The head's error goes straight into the logits, so in a q4 model it keeps 8 bits."""
    asked = FORMATS[name]
    return {
        weight.path: (
            Part(Q8 if asked is Q4 and weight.role == "head" else asked, weight.matrix_shape[-2]),
        )
        for weight in weights(architecture)
        if weight.role
    }


def weight_bytes(weight: Weight, packing: Packing, dtype: str) -> int:
    """`dtype` is that of a weight that is not packed."""
    if weight.path not in packing:
        return size_of(math.prod(weight.shape), "float32" if weight.float32 else dtype)
    *stack, _, inputs = weight.matrix_shape
    parts = packing[weight.path]
    return math.prod(stack) * sum(part.outputs * part.format.row_bytes(inputs) for part in parts)


def model_bytes(architecture: Architecture, packing: Packing, dtype: str = "float32") -> int:
    return sum(weight_bytes(weight, packing, dtype) for weight in weights(architecture))
