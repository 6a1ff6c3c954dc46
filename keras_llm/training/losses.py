"""Next-token cross-entropy without all the logits, and the experts' balancing loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.sizing.training import LOGITS_AT_ONCE


@dataclass(frozen=True)
class CrossEntropy:
    """The weighted sum of `-log softmax(hidden @ head)[target]`, a few positions at a time.

    A chunk's gradients are taken while its logits exist, so they are neither kept nor recomputed.

    Attributes:
        head_axes: `"vh"` for an embedding, and `"hv"` for a kernel.
        trains: The tensors whose gradients are wanted: none, the hidden states, or the head too.
    """

    head_axes: str
    soft_cap: float | None
    trains: int

    def __call__(self, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        if not self.trains:
            return self._in_chunks(hidden, head, targets, weights)[0]

        @ops.custom_gradient
        def loss(hidden: Tensor, *trained_head: Tensor) -> Any:
            total, *gradients = self._in_chunks(hidden, *trained_head or [head], targets, weights)

            def backward(*arguments: Tensor, upstream: Tensor | None = None) -> Any:
                scale = arguments[0] if upstream is None else upstream
                return tuple(ops.cast(scale * gradient, hidden.dtype) for gradient in gradients)

            return total, backward

        return loss(*(hidden, head)[: self.trains])

    def _in_chunks(self, hidden: Tensor, head: Tensor, *labels: Tensor) -> list[Tensor]:
        """The loss, then the wanted gradients."""
        batch, length, width = ops.shape(hidden)
        # With Keras 3.13, TensorFlow does not know the size of a batch.
        logits = (hidden.shape[0] or 8) * length * head.shape[self.head_axes.index("v")]
        chunks = min(-(-logits // LOGITS_AT_ONCE), length)
        if chunks == 1:
            return self._chunk(head, hidden, *labels)

        def chunked(x: Tensor) -> Tensor:  # along time, so that a sharded batch stays sharded
            x = ops.pad(x, [(0, 0), (0, -length % chunks), (0, 0)][: len(x.shape)])
            x = ops.reshape(x, (batch, chunks, x.shape[1] // chunks, *x.shape[2:]))
            return ops.swapaxes(x, 0, 1)

        def step(sums: list[Tensor], chunk: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            loss, *gradients = self._chunk(head, *chunk)
            sums = [a + b for a, b in zip(sums, [loss, *gradients[1:]], strict=True)]
            return sums, gradients[0] if gradients else loss

        zeros = [ops.zeros(shape, "float32") for shape in [(), head.shape][: max(self.trains, 1)]]
        (loss, *of_head), of_hidden = backend.scan(
            step, zeros, [chunked(x) for x in (hidden, *labels)]
        )
        if not self.trains:
            return [loss]
        of_hidden = ops.reshape(ops.swapaxes(of_hidden, 0, 1), (batch, -1, width))[:, :length]
        return [loss, of_hidden, *of_head]

    def _chunk(
        self, head: Tensor, hidden: Tensor, targets: Tensor, weights: Tensor
    ) -> list[Tensor]:
        axes, cap = self.head_axes, self.soft_cap
        logits = ops.cast(ops.einsum(f"bth,{axes}->btv", hidden, head), "float32")
        if cap:
            logits = cap * ops.tanh(logits / cap)
        normalizer = ops.logsumexp(logits, axis=-1, keepdims=True)
        surprise = normalizer - ops.take_along_axis(logits, targets[..., None], axis=-1)
        results = [ops.sum(surprise[..., 0] * weights)]
        if not self.trains:
            return results

        is_target = targets[..., None] == ops.arange(logits.shape[-1], dtype="int32")
        error = ops.exp(logits - normalizer) - ops.cast(is_target, "float32")
        if cap:
            error = error * (1 - ops.square(logits / cap))
        # The weights are tiny, so they wait for float32: 16 bits could round them away.
        error, unit = ops.cast(error, hidden.dtype), ops.maximum(ops.max(weights), 1e-30)
        of_hidden = ops.cast(ops.einsum(f"btv,{axes}->bth", error, head), "float32")
        results.append(of_hidden * weights[..., None])
        if self.trains > 1:
            weighted = hidden * ops.cast(weights / unit, hidden.dtype)[..., None]
            results.append(
                ops.cast(ops.einsum(f"btv,bth->{axes}", error, weighted), "float32") * unit
            )
        return results


def balancing_loss(routings: Sequence[tuple[Tensor, Tensor]], real: Tensor) -> Tensor:
    """`experts * sum(share of choices * mean score)` over all layers. It is least when even.

    Each routing is scores [N, experts] and choices [N, top_k]. `real` [N] is 0 for padding.
    """
    experts = routings[0][0].shape[-1]
    share = real[:, None] / ops.maximum(ops.sum(real) * len(routings), 1)
    chosen = mean_score = 0
    for scores, choices in routings:
        chosen += ops.sum(ops.sum(ops.one_hot(choices, experts), axis=1) * share, axis=0)
        mean_score += ops.sum(scores / ops.sum(scores, axis=-1, keepdims=True) * share, axis=0)
    return experts * ops.sum(chosen * mean_score)
