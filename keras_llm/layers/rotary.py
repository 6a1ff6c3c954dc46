"""Rotary position embedding."""

from __future__ import annotations

import numpy as np
from keras import ops

from keras_llm.architecture import Rope
from keras_llm.backends import Tensor, backend
from keras_llm.layers.base import DialledLayer, register


@register
class RotaryEmbedding(DialledLayer[Rope]):
    """Turns each pair of channels by an angle proportional to the token's position.

    The product of a query and a key then depends on their distance only. The input is
    `[batch, length, channels]` or `[batch, heads, length, channels]`; `positions`, which default
    to 0, 1, 2, ..., are `[batch, length]`. Two kinds depend on each text's whole length. That is
    `lengths` `[batch]`, and by default ends with the last position.
    """

    dials_class = Rope

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.dials.check(input_shape[-1])
        self.channels = self.dials.channels(input_shape[-1])
        # A pair (a, b) becomes (a cos - b sin, b cos + a sin). With the angle negated for a, both
        # are `own * cos + partner * sin`.
        short, long = (self.dials.frequencies(self.channels, long) for long in (False, True))
        self.frequencies, self.long = self._paired(-short, short), self._paired(-long, long)

    def _paired(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.stack([first, second], axis=int(self.dials.interleaved)).ravel()

    def call(
        self, x: Tensor, positions: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        if positions is None:
            positions = ops.arange(ops.shape(x)[-2])[None]
        rates = backend.constant(self.frequencies)
        if self.dials.follows_length:
            lengths = ops.max(positions, axis=1) + 1 if lengths is None else lengths
            rates = self._stretched(rates, ops.cast(lengths, "float32")[:, None, None])
            rates = rates[:, None] if len(x.shape) == 4 else rates
        if len(x.shape) == 4:
            positions = positions[:, None]
        angles = ops.cast(positions, "float32")[..., None] * rates
        cos = ops.cast(ops.cos(angles) * self.dials.amplitude, x.dtype)
        sin = ops.cast(ops.sin(angles) * self.dials.amplitude, x.dtype)
        if self.channels == x.shape[-1]:
            if not self.dials.interleaved and (y := backend.rotate_halves(x, cos, sin)) is not None:
                return y
            return x * cos + self._partners(x) * sin
        x, rest = x[..., : self.channels], x[..., self.channels :]
        return ops.concatenate([x * cos + self._partners(x) * sin, rest], axis=-1)

    def _stretched(self, rates: Tensor, lengths: Tensor) -> Tensor:
        limit, factor = self.dials.original_context, self.dials.factor
        if self.dials.kind == "longrope":
            return ops.where(lengths > limit, backend.constant(self.long), rates)
        # The base grows so that the slowest pair is stretched fully, and the fastest not at all.
        share = np.linspace(0, -1, self.channels // 2, dtype="float32")
        stretch = 1 + factor * ops.relu(lengths - limit) / limit
        return rates * ops.power(stretch, backend.constant(self._paired(share, share)))

    def _partners(self, x: Tensor) -> Tensor:
        if self.dials.interleaved:
            return ops.take(
                x, backend.constant(np.arange(self.channels, dtype="int32") ^ 1), axis=-1
            )
        return ops.concatenate(ops.split(x, 2, axis=-1)[::-1], axis=-1)
