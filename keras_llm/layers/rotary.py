"""Rotary position embedding."""

import numpy as np
from keras import ops

from keras_llm.architecture import Rope
from keras_llm.backends import Tensor, backend
from keras_llm.layers.base import DialledLayer, register
from keras_llm.layers.kernel import kernel
from keras_llm.layers.variants import rope as variants


@register
class RotaryEmbedding(DialledLayer[Rope]):
    """Turns each pair of channels by an angle proportional to the token's position.

    The product of a query and a key then depends on their distance only. The input is
    `[batch, length, channels]` or `[batch, heads, length, channels]`; `positions`, which default
    to 0, 1, 2, ..., are `[batch, length]`, or for M-RoPE `[batch, length, axes]`. Two kinds depend
    on each text's whole length. That is `lengths` `[batch]`, and by default ends with the last
    position.
    """

    dials_class = Rope

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.dials.check(input_shape[-1])
        self.channels = self.dials.channels(input_shape[-1])  # those that rotate
        inv_freq = self.dials.frequencies(self.channels, False)
        self.frequencies = self.by_channel(-inv_freq, inv_freq)

    def by_channel(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """One value for each channel, from those of the first and the second of each pair."""
        return np.stack([first, second], axis=int(self.dials.interleaved)).ravel()

    def call(
        self, x: Tensor, positions: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        d, frequencies = self.dials, backend.constant(self.frequencies)
        if positions is None:
            positions = ops.arange(ops.shape(x)[-2])[None]
        if d.follows_length:
            lengths = ops.max(positions, axis=1) + 1 if lengths is None else lengths
            frequencies = variants.stretched(self, frequencies, lengths)
        has_axes = len(positions.shape) == 3
        positions = variants.by_axis(self, positions) if has_axes else positions[..., None]
        angles = ops.cast(positions, "float32") * frequencies  # [B, T, channels]
        if len(x.shape) == 4:
            angles = angles[:, None]  # the same for each head
        cos = ops.cast(ops.cos(angles) * d.amplitude, x.dtype)
        sin = ops.cast(ops.sin(angles) * d.amplitude, x.dtype)
        if self.channels == x.shape[-1]:
            return rotate(x, cos, sin, d.interleaved)
        rotated = rotate(x[..., : self.channels], cos, sin, d.interleaved)
        return ops.concatenate([rotated, x[..., self.channels :]], axis=-1)


@kernel("rope")
def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """A pair (a, b) becomes (a cos - b sin, b cos + a sin). The angle of a is negated already."""
    if interleaved:  # pairs are neighbours
        partners = ops.take(x, backend.constant(np.arange(x.shape[-1], dtype="int32") ^ 1), axis=-1)
    else:  # transformers' rotate_half
        partners = ops.concatenate(ops.split(x, 2, axis=-1)[::-1], axis=-1)
    return x * cos + partners * sin
