"""Several residual streams, which every branch mixes anew (hyper-connections: Zhu et al., 2024)."""

from dataclasses import replace
from typing import Any

import keras
from keras import ops

from keras_llm.architecture import HyperConnections
from keras_llm.backends import Tensor
from keras_llm.layers.base import DialledLayer, Kernel, Layer, Shape, built, register, split
from keras_llm.layers.norm import add_norm


@register
class RepeatedStreams(Layer):
    """[B, T, width] -> [B, T, count * width]"""

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count = count

    def call(self, x: Tensor) -> Tensor:
        return ops.concatenate([x] * self.count, axis=-1)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> Shape:
        return (*input_shape[:-1], self.count * input_shape[-1])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"count": self.count}


@register
class HyperConnection(DialledLayer[HyperConnections]):
    """Reads one vector from the streams. If it `writes`, it also gives `to_streams` its shares."""

    dials_class = HyperConnections

    def __init__(self, writes: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.writes = writes

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, total = self.dials, input_shape[-1]
        self.hc_norm = add_norm(self, "hc_norm", replace(d.norm, groups=d.count), total)
        self.input_mix_weight_down = self.dense("input_mix_weight_down", total, d.rank)
        self.input_mix_weight_up = self.dense("input_mix_weight_up", d.rank, total)
        if self.writes:
            self.block_inject_weight = built(Kernel(d.count, **self.options("inject")), total)

    def call(self, x: Tensor) -> Any:
        count, x = self.dials.count, self.hc_norm(x)
        gates = self.input_mix_weight_up(ops.silu(self.input_mix_weight_down(x) / count))
        read = sum(split(ops.sigmoid(gates) * x, [x.shape[-1] // count] * count)) / count
        if not self.writes:
            return read
        logits = ops.matmul(x, ops.cast(self.block_inject_weight.kernel, x.dtype))
        return read, 2 * ops.sigmoid(logits / count)  # [B, T, width] and [B, T, count]

    def to_streams(self, y: Tensor, shares: Tensor) -> Tensor:
        """What each stream gains of a branch's output."""
        return ops.concatenate([y * own for own in split(shares, [1] * self.dials.count)], axis=-1)

    def compute_output_spec(self, x: Tensor) -> Any:
        widths = x.shape[-1] // self.dials.count, self.dials.count
        read, shares = (keras.KerasTensor((*x.shape[:-1], n), self.compute_dtype) for n in widths)
        return (read, shares) if self.writes else read

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"writes": self.writes}
