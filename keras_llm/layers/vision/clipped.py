"""Gemma 4's projections, which keep their inputs and outputs within stored bounds."""

import math
from typing import Any

import keras
from keras import ops

from keras_llm.architecture.vision import BOUNDS, parts_of
from keras_llm.backends import Tensor
from keras_llm.layers.base import DialledLayer, Layer, built
from keras_llm.layers.mlp import GatedMLP
from keras_llm.layers.vision.attention import PatchAttention


class ClippedLinear(Layer):
    def __init__(self, outputs: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.outputs = outputs

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.linear = self.dense("linear", input_shape[-1], self.outputs)
        for name in BOUNDS:
            none = keras.initializers.Constant(-math.inf if name.endswith("min") else math.inf)
            setattr(self, name, self.add_weight((), none, trainable=False, name=name))

    def call(self, x: Tensor) -> Tensor:
        y = self.linear(ops.minimum(ops.maximum(x, self.input_min), self.input_max))
        return ops.minimum(ops.maximum(y, self.output_min), self.output_max)


class ClippedParts(Layer):
    """Stands for a fused projection, with a `ClippedLinear` for each of its parts."""

    def __init__(self, widths: dict[str, int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.widths = tuple(widths.items())

    def build(self, input_shape: tuple[int, ...]) -> None:
        for name, width in self.widths:
            setattr(self, name, built(ClippedLinear(width, **self.options(name)), input_shape[-1]))

    def call(self, x: Tensor) -> Tensor:
        return ops.concatenate([getattr(self, name)(x) for name, _ in self.widths], axis=-1)


def _clipped(layer: DialledLayer[Any], name: str, inputs: int, outputs: int, _: bool) -> Layer:
    kernel = next(w for w in layer.dials.weights(outputs) if w.path == f"{name}.kernel")
    return built(ClippedParts(parts_of(kernel), **layer.options(name)), inputs)


class ClippedAttention(PatchAttention):
    dense = _clipped  # type: ignore[assignment]


class ClippedMLP(GatedMLP):
    dense = _clipped  # type: ignore[assignment]
