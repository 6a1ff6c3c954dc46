"""What the recurrent layers share to read many tokens: products in a chunk, and a loop across."""

from __future__ import annotations

import numpy as np
from keras import ops

from keras_llm.architecture.convolution import CHUNK
from keras_llm.backends import Tensor, backend


def to_chunks(x: Tensor) -> Tensor:
    """[B, H, T, D] -> [chunks, B, H, CHUNK, D], padded with zeros."""
    batch, _, length, _ = ops.shape(x)
    padded = ops.pad(x, [(0, 0), (0, 0), (0, -length % CHUNK), (0, 0)])
    return ops.moveaxis(ops.reshape(padded, (batch, x.shape[1], -1, CHUNK, x.shape[3])), 2, 0)


def from_chunks(x: Tensor, like: Tensor) -> Tensor:
    batch, _, length, _ = ops.shape(like)
    whole = ops.reshape(ops.moveaxis(x, 0, 2), (batch, like.shape[1], -1, like.shape[3]))
    return whole[:, :, :length]


def transposed(x: Tensor) -> Tensor:
    return ops.swapaxes(x, -1, -2)


def decay_between(faded: Tensor) -> Tensor:
    """From the summed log decay [..., CHUNK, 1]: what is left at token i of what token j wrote."""
    causal = backend.constant(np.tri(CHUNK, dtype=bool))
    return ops.exp(ops.where(causal, faded - transposed(faded), -1e30))
