"""Rotary position embedding."""

from __future__ import annotations

import math

import numpy as np
from keras import ops

from keras_llm.architecture import Rope
from keras_llm.backends import Tensor
from keras_llm.layers.base import DialledLayer, register


def frequencies(rope: Rope, channels: int) -> np.ndarray:
    """The angle by which each pair of channels turns from one position to the next."""
    pair = np.arange(channels // 2, dtype="float32")
    # Rounded where transformers rounds: at position 100,000, the last bit is 0.01 radians.
    base = 1 / (rope.theta ** (2 * pair / channels).astype("float64")).astype("float32")
    stretched = base / rope.factor
    match rope.kind:
        case "default":
            return base
        case "linear":
            return stretched
        case "proportional":
            return stretched * (pair < int(rope.fraction * channels // 2))
        case "llama3":
            turns = rope.original_context * base / (2 * math.pi)
            kept = np.clip((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns), 0, 1)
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
    to 0, 1, 2, ..., are `[batch, length]`.
    """

    dials_class = Rope

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.channels = self.dials.channels(input_shape[-1])
        if self.channels % 2:
            raise ValueError(f"RoPE needs an even number of channels, not {self.channels}.")
        self.frequencies = frequencies(self.dials, self.channels)

    def call(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        if positions is None:
            positions = ops.arange(ops.shape(x)[-2])[None]
        if len(x.shape) == 4:
            positions = positions[:, None]
        angles = ops.cast(positions, "float32")[..., None] * ops.convert_to_tensor(self.frequencies)
        cos = ops.cast(ops.cos(angles) * self.dials.amplitude, x.dtype)
        sin = ops.cast(ops.sin(angles) * self.dials.amplitude, x.dtype)

        end = self.channels
        if self.dials.interleaved:
            a, b = x[..., 0:end:2], x[..., 1:end:2]
            pairs = ops.stack([a * cos - b * sin, b * cos + a * sin], axis=-1)
            parts = [ops.reshape(pairs, (*ops.shape(x)[:-1], end))]
        else:
            a, b = x[..., : end // 2], x[..., end // 2 : end]
            parts = [a * cos - b * sin, b * cos + a * sin]
        return ops.concatenate([*parts, x[..., end:]] if end < x.shape[-1] else parts, axis=-1)
