"""How recurrent layers take many tokens at once: products in a chunk, and a loop across."""

import numpy as np
from keras import ops

from keras_llm.architecture.convolution import CHUNK
from keras_llm.backends import Tensor, backend
from keras_llm.layers.context import ForwardContext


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


def starts_of_segments(context: ForwardContext) -> Tensor | None:
    """[B, T]: true at the first token of each sequence, if a row packs several."""
    return None if context.segment_ids is None else context.positions == 0


def decay_factors(
    log_decay: Tensor, segment_starts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """What is left of the state within each chunk, from `log_decay` [B, H, T, R].

    Nothing is left at `segment_starts` [B, T].

    Returns:
        At each token, of the state at the chunk's start, [chunks, B, H, CHUNK, R]. At the chunk's
        end, of what each token wrote, likewise. At token i, of what token j wrote,
        [chunks, B, H, R * CHUNK, CHUNK].
    """
    faded, heads = ops.cumsum(to_chunks(log_decay), axis=-2), log_decay.shape[-1]
    from_start, to_end = ops.exp(faded), ops.exp(faded[..., -1:, :] - faded)
    # TensorFlow broadcasts over at most five axes.
    flat = ops.reshape(transposed(faded), (-1, log_decay.shape[1] * heads, CHUNK, 1))
    seen = backend.constant(np.tri(CHUNK, dtype=bool))
    if segment_starts is not None:
        starts = to_chunks(ops.cast(segment_starts, "float32")[:, None, :, None])
        texts = ops.cumsum(starts, axis=-2)
        from_start = ops.where(texts == 0, from_start, 0.0)
        to_end = ops.where(texts == texts[..., -1:, :], to_end, 0.0)
        texts = ops.reshape(texts, (-1, 1, CHUNK, 1))
        seen = seen & (texts == transposed(texts))
    between = ops.exp(ops.where(seen, flat - transposed(flat), -1e30))
    return from_start, to_end, ops.reshape(between, (*ops.shape(faded)[:3], heads * CHUNK, CHUNK))
