"""Normalisation. It is computed in float32 whatever the layer's dtype."""

from __future__ import annotations

from typing import Any, Self

import keras
from keras import ops

from keras_llm.architecture import Norm
from keras_llm.backends import Tensor, backend
from keras_llm.layers.base import DialledLayer, Layer, built, register


@register
class RMSNorm(DialledLayer[Norm]):
    """`x / sqrt(mean(x²) + epsilon) * weight`, over the last axis."""

    dials_class = Norm
    kind = "rms"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.dials.kind != self.kind:
            raise ValueError(f"kind is {self.dials.kind!r}. For that, use LayerNorm.")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(config | {"kind": cls.kind})  # a file may have the other

    def build(self, input_shape: tuple[int, ...]) -> None:
        if self.dials.scale != "none":
            initializer = "ones" if self.dials.scale == "weight" else "zeros"
            self.weight = self.add_weight(input_shape[-1:], initializer, name="weight")

    def call(self, x: Tensor) -> Tensor:
        if self.dials.scale != "none" and self.dials.groups == 1:
            weight, offset = ops.convert_to_tensor(self.weight), int(self.dials.scale != "weight")
            if (y := backend.normalize_rows(x, weight, offset, self.dials.epsilon)) is not None:
                return y
            if backend.fused_rms_norm and not offset:
                return backend.fused_rms_norm(x, self.weight, self.dials.epsilon)
        return ops.cast(self.normalize(ops.cast(x, "float32")), self.compute_dtype)

    def normalize(self, x: Tensor) -> Tensor:
        x = x * ops.rsqrt(self.mean(x * x) + self.dials.epsilon)
        if self.dials.scale == "none":
            return x
        weight = ops.cast(self.weight, "float32")
        return x * (1 + weight if self.dials.scale == "one_plus_weight" else weight)

    def mean(self, x: Tensor) -> Tensor:
        """For each channel, that of its group."""
        if self.dials.groups == 1:
            return ops.mean(x, axis=-1, keepdims=True)
        parts = ops.reshape(x, (-1, x.shape[-1] // self.dials.groups))
        return ops.reshape(
            ops.mean(parts, axis=-1, keepdims=True) * ops.ones_like(parts), ops.shape(x)
        )


@register
class LayerNorm(RMSNorm):
    """RMSNorm of `x - mean(x)`, plus a bias."""

    kind = "layer"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"kind": self.kind})

    def build(self, input_shape: tuple[int, ...]) -> None:
        super().build(input_shape)
        self.bias = self.add_weight(input_shape[-1:], "zeros", name="bias")

    def call(self, x: Tensor) -> Tensor:
        x = ops.cast(x, "float32")
        x = self.normalize(x - self.mean(x))
        return ops.cast(x + ops.cast(self.bias, "float32"), self.compute_dtype)


def make_norm(dials: Norm, **options: Any) -> keras.Layer:
    return {"rms": RMSNorm, "layer": LayerNorm}[dials.kind](**vars(dials), **options)


def add_norm(parent: Layer, name: str, dials: Norm | None, width: int) -> keras.Layer | None:
    return built(make_norm(dials, **parent.options(name)), width) if dials else None
