"""Rotary position embedding."""

from __future__ import annotations

import math

import numpy as np
from keras import ops

from keras_llm.architecture import Rope
from keras_llm.backends import Tensor, backend
from keras_llm.layers.base import DialledLayer, register


def frequencies(rope: Rope, channels: int, long: bool = False) -> np.ndarray:
    """The angle by which each pair of channels turns from one position to the next."""
    pair = np.arange(channels // 2, dtype="float32")
    # Rounded where transformers rounds: at position 100,000, the last bit is 0.01 radians.
    periods = (rope.theta ** (2 * pair / channels).astype("float64")).astype("float32")
    base = 1 / periods
    stretched = base / rope.factor
    match rope.kind:
        case "default" | "dynamic":
            return base
        case "longrope":
            factors = rope.long_factors if long else rope.short_factors
            return 1 / (np.array(factors, "float32") * periods)
        case "linear":
            return stretched
        case "proportional":
            return stretched * (pair < int(rope.fraction * channels // 2))
        case "llama3":
            turns = rope.original_context * base / (2 * math.pi)
            blended = rope.fast_turns - rope.slow_turns or 1e-9  # Llama 4 blends none
            kept = np.clip((turns - rope.slow_turns) / blended, 0, 1)
        case "yarn":
            first, last = (
                channels / 2 * math.log(rope.original_context / (2 * math.pi * n), rope.theta)
                for n in (rope.fast_turns, rope.slow_turns)
            )
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, channels - 1)
            kept = 1 - np.clip((pair - first) / (last - first or 0.001), 0, 1)
        case unknown:
            raise ValueError(f"The RoPE kind {unknown!r} is not supported.")
    return kept * base + (1 - kept) * stretched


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
        short, long = (frequencies(self.dials, self.channels, long) for long in (False, True))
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
