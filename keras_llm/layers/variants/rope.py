"""RoPE with positions in several axes, or with frequencies that follow a sequence's length."""

from typing import Any

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend


def by_axis(layer: Any, positions: Tensor) -> Tensor:
    """[B, T, axes] -> [B, T, channels]: each channel's position, along its own axis."""
    axes = layer.dials.axes(layer.channels).astype("int32")
    return ops.take(positions, backend.constant(layer.by_channel(axes, axes)), axis=-1)


def stretched(layer: Any, frequencies: Tensor, lengths: Tensor) -> Tensor:
    """[channels] and [B] -> [B, 1, channels]"""
    d, lengths = layer.dials, ops.cast(lengths, "float32")[:, None, None]
    if d.kind == "longrope":
        long = d.frequencies(layer.channels, True)
        long = backend.constant(layer.by_channel(-long, long))
        return ops.where(lengths > d.original_context, long, frequencies)
    # The base grows so that the slowest pair is stretched fully, and the fastest not at all.
    share = np.linspace(0, -1, layer.channels // 2, dtype="float32")
    stretch = 1 + d.factor * ops.relu(lengths - d.original_context) / d.original_context
    return frequencies * ops.power(stretch, backend.constant(layer.by_channel(share, share)))
