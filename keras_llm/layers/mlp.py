"""Feed-forward layers."""

from __future__ import annotations

from statistics import NormalDist

from keras import ops

from keras_llm.architecture import Activation, Bypass, FeedForward, GatedFeedForward
from keras_llm.backends import Tensor, backend
from keras_llm.layers.base import ACTIVATIONS, DialledLayer, maybe, register, split
from keras_llm.layers.norm import add_norm


def gated(gate_and_up: Tensor, activation: Activation, sparsity: float = 0.0) -> Tensor:
    if not sparsity and (y := backend.gate_rows(gate_and_up, activation)) is not None:
        return y
    gate, up = split(gate_and_up, [gate_and_up.shape[-1] // 2] * 2)
    return ACTIVATIONS[activation](_upper_tail(gate, sparsity) if sparsity else gate) * up


def _upper_tail(x: Tensor, sparsity: float) -> Tensor:
    """How far each channel lies above that quantile, if a token's channels are taken as normal."""
    centred = ops.cast(x, "float32") - ops.mean(ops.cast(x, "float32"), axis=-1, keepdims=True)
    # The floor keeps the root's gradient finite where all the channels are equal.
    variance = ops.maximum(ops.mean(centred * centred, axis=-1, keepdims=True), 1e-30)
    return ops.cast(ops.relu(centred - NormalDist().inv_cdf(sparsity) * variance**0.5), x.dtype)


@register
class MLP(DialledLayer[FeedForward]):
    """`down(activation(up(x)))`"""

    dials_class = FeedForward

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        self.up_proj = self.dense("up_proj", width, d.width, d.bias)
        self.down_proj = self.dense("down_proj", d.width, width, d.bias)

    def call(self, x: Tensor) -> Tensor:
        return self.down_proj(ACTIVATIONS[self.dials.activation](self.up_proj(x)))


@register
class GatedMLP(DialledLayer[GatedFeedForward]):
    """`down(activation(gate(x)) * up(x))`: SwiGLU with `"silu"`, GeGLU with `"gelu_tanh"`.

    `GatedMLP(width=2048, activation="silu", bias=False)(x)`
    """

    dials_class = GatedFeedForward

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        self.gate_up_proj = self.dense("gate_up_proj", width, 2 * d.width, d.bias)
        self.down_proj = self.dense("down_proj", d.width, width, d.bias)

    def call(self, x: Tensor) -> Tensor:
        return self.down_proj(
            gated(self.gate_up_proj(x), self.dials.activation, self.dials.sparsity)
        )


@register
class LowRankBypass(DialledLayer[Bypass]):
    """`x + norm(right(left(x)))`"""

    dials_class = Bypass

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        self.linear_left = self.dense("linear_left", width, d.rank)
        self.linear_right = self.dense("linear_right", d.rank, width)
        self.norm = add_norm(self, "norm", d.norm, width)

    def call(self, x: Tensor) -> Tensor:
        return x + maybe(self.norm, self.linear_right(self.linear_left(x)))
