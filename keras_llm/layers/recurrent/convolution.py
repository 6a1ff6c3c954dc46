"""Causal convolution over a few tokens, each channel by itself."""

from typing import Any

from keras import ops

from keras_llm.architecture import ShortConv
from keras_llm.backends import Tensor
from keras_llm.layers.base import DialledLayer, Layer, register, split
from keras_llm.layers.context import ForwardContext


def add_conv1d(layer: Layer, channels: int, conv_width: int, bias: bool = False) -> None:
    layer.conv1d = layer.add_weight((channels, 1, conv_width), layer.initializer(), name="conv1d")
    layer.conv1d_bias = layer.add_weight((channels,), "zeros", name="conv1d_bias") if bias else None


def shifted(
    name: str, x: Tensor, past: int, context: ForwardContext, step: int = 1
) -> list[Tensor]:
    """`x` [B, T, C] as it was `past` tokens ago, `step` tokens later, and so on up to now.

    The cache keeps them as `name`. Before a sequence starts they are zeros, in a packed row too.
    They come in float32.
    """
    cache, positions, length = context.cache, context.positions, ops.shape(x)[1]
    if past:
        x = ops.pad(x, [(0, 0), (past, 0), (0, 0)]) if cache is None else cache.slide(name, x)
    x = ops.cast(x, "float32")
    seen = {past - at: x[:, at : at + length] for at in range(0, past + 1, step)}
    if positions is None or context.segment_ids is None:
        return [*seen.values()]
    return [ops.where(positions[..., None] >= ago, one, 0.0) for ago, one in seen.items()]


def convolve(layer: Any, x: Tensor, context: ForwardContext, dilation: int = 1) -> Tensor:
    """Each channel of `x` [B, T, C] mixes its last few values, by `add_conv1d`'. Gives float32."""
    taps = ops.cast(layer.conv1d, "float32")
    seen = shifted("recent", x, (taps.shape[-1] - 1) * dilation, context, dilation)
    mixed = sum(one * taps[:, 0, tap] for tap, one in enumerate(seen))
    return mixed if layer.conv1d_bias is None else mixed + ops.cast(layer.conv1d_bias, "float32")


@register
class GatedConvolution(DialledLayer[ShortConv]):
    """`out(c * convolve(b * x))` over `[batch, length, width]`, for three projections of it.

    `GatedConvolution(channels=512, conv_width=3)(x)`
    """

    dials_class = ShortConv
    site_name = "convolution"

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        self.in_proj = self.dense("in_proj", width, 3 * d.channels, d.bias)
        add_conv1d(self, d.channels, d.conv_width, d.bias)
        self.out_proj = self.dense("out_proj", d.channels, width, d.bias)

    def call(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        before, after, x = split(self.in_proj(x), [self.dials.channels] * 3)
        context = context or ForwardContext()
        mixed = convolve(self, context.site("convolution.input", before * x), context)
        return self.out_proj(context.site("convolution.hidden", after * ops.cast(mixed, x.dtype)))
