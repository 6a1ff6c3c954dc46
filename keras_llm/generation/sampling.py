"""Chooses the next token on the device. Every setting is a tensor, so none causes a recompile."""

from __future__ import annotations

from keras import ops

from keras_llm.backends import Tensor, backend

INVALID = -1  # chosen where the logits are NaN or infinite


def penalize_repeats(logits: Tensor, seen: Tensor, penalty: Tensor) -> Tensor:
    return ops.where(seen, ops.where(logits > 0, logits / penalty, logits * penalty), logits)


# The filters take probabilities [B, N], sorted from the largest, and set some of them to zero.


def keep_top_k(probabilities: Tensor, k: Tensor) -> Tensor:
    return ops.where(ops.arange(probabilities.shape[-1], dtype="float32") < k, probabilities, 0.0)


def keep_top_p(probabilities: Tensor, p: Tensor) -> Tensor:
    """The fewest tokens that hold a share `p` of what is left."""
    running = ops.cumsum(probabilities, axis=-1)
    return ops.where(running - probabilities < p * running[:, -1:], probabilities, 0.0)


def keep_min_p(probabilities: Tensor, p: Tensor) -> Tensor:
    return ops.where(probabilities >= p * probabilities[:, :1], probabilities, 0.0)


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """The index [B, 1] at which the running sum passes a share `uniform` [B] of the total."""
    running = ops.cumsum(probabilities, axis=-1)
    passed = (running > uniform[:, None] * running[:, -1:]) & (probabilities > 0)
    return ops.argmax(ops.cast(passed, "int32"), axis=-1)[:, None]


def choose(
    seen: Tensor, logits: Tensor, settings: Tensor, uniform: Tensor, *, candidates: int
) -> tuple[Tensor, Tensor]:
    """Pick a token [B] among the best `candidates`, and add it to `seen` [B, vocab].

    The random numbers come from the host, so a seed gives the same text on every backend.
    """
    temperature, top_k, top_p, min_p, penalty = (settings[index] for index in range(5))
    logits = penalize_repeats(ops.cast(logits, "float32"), seen, penalty)
    best, ids = backend.top_k(logits, candidates)
    # Not best[:, :1]: XLA would sort the whole vocabulary for a top_k that is sliced again.
    largest = ops.max(best, axis=-1, keepdims=True)
    probabilities = ops.exp((best - largest) / ops.maximum(temperature, 1e-20))
    probabilities = keep_min_p(keep_top_p(keep_top_k(probabilities, top_k), top_p), min_p)
    drawn = ops.take_along_axis(ids, draw(probabilities, uniform), axis=-1)[:, 0]
    token = ops.where(temperature > 0, ops.cast(drawn, "int32"), ops.argmax(logits, axis=-1))
    seen = seen | ops.equal(ops.arange(logits.shape[-1], dtype="int32"), token[:, None])
    return seen, ops.where(ops.isfinite(ops.sum(logits * 0, axis=-1)), token, INVALID)
