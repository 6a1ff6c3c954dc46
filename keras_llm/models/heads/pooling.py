"""From a vector for each token to one for each row."""

from keras import ops

from keras_llm.backends import Tensor
from keras_llm.layers.padding import take_tokens


def pool(hidden: Tensor, counted: Tensor, mode: str, positions: Tensor | None = None) -> Tensor:
    """[B, T, width] -> [B, width] in float32, over the `counted` tokens [B, T], or else zeros.

    The modes are sentence-transformers'. `"weightedmean"` weighs by `positions`, from 1.
    """
    hidden, weights = ops.cast(hidden, "float32"), ops.cast(counted, "float32")
    count = ops.sum(weights, axis=1, keepdims=True)
    if mode in ("cls", "lasttoken"):
        scores = weights if mode == "cls" else weights * ops.cumsum(weights, axis=1)
        pooled = take_tokens(hidden, ops.argmax(scores, axis=1)[:, None])[:, 0]
    elif mode == "max":
        pooled = ops.max(ops.where(counted[..., None], hidden, -1e30), axis=1)
    else:
        weights = weights * ops.cast(positions, "float32") if mode == "weightedmean" else weights
        total = ops.maximum(ops.sum(weights, axis=1, keepdims=True), 1.0)
        pooled = ops.sum(hidden * weights[..., None], axis=1)
        pooled = pooled / (ops.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
    return ops.where(count > 0, pooled, 0.0)
