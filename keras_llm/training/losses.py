"""The targets' log-probabilities without all the logits, and the experts' balancing loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.layers.storage.quantized import QuantizedMatrix
from keras_llm.models.decoder import Decoder
from keras_llm.models.distribution import parts_of_batch
from keras_llm.sizing.training import LOGITS_AT_ONCE


@dataclass(frozen=True)
class ChunkedLogSoftmax:
    """`log softmax(hidden @ head)[target]`, a few positions at a time, so no logits are kept.

    Attributes:
        head_axes: `"vh"` for an embedding, and `"hv"` for a kernel.
        temperature: Divides the logits, after any `soft_cap`.
        trains: The tensors whose gradients are wanted: none, the hidden states, or the head too.
    """

    head_axes: str
    soft_cap: float | None
    temperature: float
    gradient_count: int

    def logprobs(self, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        """[B, T]. Their gradient computes the logits again."""

        def forward(hidden: Tensor, head: Tensor) -> Any:
            def backward(upstream: Tensor) -> list[Tensor]:
                return self._in_chunks(hidden, head, targets, -upstream)[1:]

            return self._in_chunks(hidden, head, targets)[0], backward

        return self._with_gradient(forward, hidden, head)

    def cross_entropy(
        self, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor
    ) -> Tensor:
        """`-sum(weights * logprobs)`. A chunk's gradients are taken while its logits exist."""

        def forward(hidden: Tensor, head: Tensor) -> Any:
            labels = (targets, weights) if self.gradient_count else (targets,)
            logprobs, *gradients = self._in_chunks(hidden, head, *labels)
            return -ops.sum(logprobs * weights), lambda scale: [scale * g for g in gradients]

        return self._with_gradient(forward, hidden, head)

    def _with_gradient(self, forward: Callable[..., Any], hidden: Tensor, head: Tensor) -> Tensor:
        if not self.gradient_count:
            return forward(hidden, head)[0]

        @ops.custom_gradient
        def function(hidden: Tensor, *trained_head: Tensor) -> Any:
            result, pull = forward(hidden, *trained_head or [head])

            def backward(*arguments: Tensor, upstream: Tensor | None = None) -> Any:
                gradients = pull(arguments[0] if upstream is None else upstream)
                return tuple(ops.cast(gradient, hidden.dtype) for gradient in gradients)

            return result, backward

        return function(*(hidden, head)[: self.gradient_count])

    def _in_chunks(self, hidden: Tensor, head: Tensor, *labels: Tensor) -> list[Tensor]:
        """The log-probabilities. Given weights too, then the cross-entropy's wanted gradients."""
        batch, length, _ = hidden.shape
        is_quantized = isinstance(head, QuantizedMatrix)
        vocabulary = (
            head.parts[0].outputs if is_quantized else head.shape[self.head_axes.index("v")]
        )
        rows = batch if backend.averages_processes else batch / parts_of_batch()  # of one device
        if (chunks := min(math.ceil(rows * length * vocabulary / LOGITS_AT_ONCE), length)) == 1:
            return self._like_head(self._chunk(head, hidden, *labels))

        def chunked(x: Tensor) -> Tensor:  # along time, so that a sharded batch stays sharded
            x = ops.pad(x, [(0, 0), (0, -length % chunks), (0, 0)][: len(x.shape)])
            x = ops.reshape(x, (batch, chunks, x.shape[1] // chunks, *x.shape[2:]))
            return ops.swapaxes(x, 0, 1)

        def step(of_head: Tensor, chunk: list[Tensor]) -> tuple[Tensor, Tensor]:
            logprobs, *gradients = self._chunk(head, *chunk)
            by_token = ops.concatenate([logprobs[..., None], *gradients[:1]], axis=-1)
            return sum(gradients[1:], of_head), by_token

        wanted = self.gradient_count if labels[1:] else 0
        zeros = ops.zeros((hidden.shape[-1], vocabulary) if wanted > 1 else (), "float32")
        of_head, by_token = backend.scan(step, zeros, [chunked(x) for x in (hidden, *labels)])
        width = 1 + hidden.shape[-1] if wanted else 1
        by_token = ops.reshape(ops.swapaxes(by_token, 0, 1), (batch, -1, width))[:, :length]
        return self._like_head([by_token[..., 0], by_token[..., 1:], of_head][: 1 + wanted])

    def _like_head(self, results: list[Tensor]) -> list[Tensor]:
        return results[:2] + [ops.einsum(f"hv->{self.head_axes}", g) for g in results[2:]]

    def _chunk(
        self, head: Tensor, hidden: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> list[Tensor]:
        axes, cap = self.head_axes, self.soft_cap
        is_quantized = isinstance(head, QuantizedMatrix)
        raw = (
            head.multiply(hidden) if is_quantized else ops.einsum(f"bth,{axes}->btv", hidden, head)
        )
        capped = ops.cast(raw, "float32")
        capped = cap * ops.tanh(capped / cap) if cap else capped
        logits = capped if self.temperature == 1 else capped / self.temperature
        logprobs, error = backend.log_softmax_at(logits, targets, weights is not None)
        if weights is None:
            return [logprobs]

        error = error * (1 - ops.square(capped / cap)) if cap else error
        # The weights are tiny, so they wait for float32: 16 bits could round them away.
        error, weights = ops.cast(error, hidden.dtype), weights / self.temperature
        raw = (
            head.pulled_back(error) if is_quantized else ops.einsum(f"btv,{axes}->bth", error, head)
        )
        of_hidden = ops.cast(raw, "float32")
        if self.gradient_count < 2:
            return [logprobs, of_hidden * weights[..., None]]
        unit = ops.maximum(ops.max(ops.abs(weights)), 1e-30)
        weighted = hidden * ops.cast(weights / unit, hidden.dtype)[..., None]
        # For the other order of axes, XLA on a CPU would first transpose all the errors.
        of_head = ops.cast(ops.einsum("bth,btv->hv", weighted, error), "float32")
        return [logprobs, of_hidden * weights[..., None], of_head * unit]


def head_matrix(decoder: Decoder, dtype: str) -> tuple[str, Tensor, bool]:
    """Its axes, `"vh"` or `"hv"`, its values, and whether any are trained.

    A quantized one stays a `QuantizedMatrix`, unless some of its rows are trained.
    """
    weight = next(w for w in decoder.table() if w.role == "head")
    own = decoder.token_rows()[-1]
    if (quantized := decoder.quantized(weight)) and not own.ids:
        return "vh", quantized, False
    if quantized:
        axes, matrix, is_trained = "vh", quantized.dequantized(dtype), False
    else:
        variable, axes = decoder.weight(weight.path), "hv" if weight.transposed else "vh"
        matrix, is_trained = ops.cast(ops.convert_to_tensor(variable), dtype), variable.trainable
    if not own.ids:
        return axes, matrix, is_trained
    matrix = matrix if axes == "vh" else ops.transpose(matrix)
    return "vh", own.looked_up(ops.arange(matrix.shape[0], dtype="int32"), matrix), True


def balancing_loss(routings: Sequence[Tensor], real: Tensor) -> Tensor:
    """`experts * sum(share of choices * mean score)` over all layers. It is least when even.

    Each router gives scores [N, experts], and then choices [N, top_k]. `real` [N] is 0 for padding.
    """
    experts = routings[0].shape[-1]
    count = backend.mean_over_processes(ops.sum(real)) * (len(routings) // 2)
    share = real[:, None] / ops.maximum(count, 1e-6)
    chosen = mean_score = 0
    for scores, choices in zip(routings[::2], routings[1::2], strict=True):
        chosen += ops.sum(ops.sum(ops.one_hot(choices, experts), axis=1) * share, axis=0)
        mean_score += ops.sum(scores / ops.sum(scores, axis=-1, keepdims=True) * share, axis=0)
    chosen, mean_score = map(backend.mean_over_processes, (chosen, mean_score))
    return experts * ops.sum(chosen * mean_score)
