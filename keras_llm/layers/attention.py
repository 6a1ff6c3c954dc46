"""Causal softmax attention with grouped queries."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_llm.architecture import Attention
from keras_llm.backends import Tensor, backend
from keras_llm.layers import probes
from keras_llm.layers.base import (
    DialledLayer,
    built,
    from_heads,
    maybe,
    positions_or_default,
    register,
    split,
    to_heads,
)
from keras_llm.layers.cache import Cache
from keras_llm.layers.norm import add_norm
from keras_llm.layers.rotary import RotaryEmbedding

# Keys and values [B, kv_heads, S, D], and their positions [B or 1, S].
Memory = tuple[Tensor, Tensor, Tensor]


def causal_mask(
    positions: Tensor, key_positions: Tensor, window: int | None = None, chunked: bool = False
) -> Tensor:
    """[B or 1, T, S]: whether each query may see each key."""
    queries, keys = positions[:, :, None], key_positions[:, None, :]
    if window is None:
        return keys <= queries
    if chunked:
        return (keys <= queries) & (keys >= queries // window * window)
    return (keys <= queries) & (keys > queries - window) & (keys >= 0)


def same_text(positions: Tensor) -> Tensor:
    """[B, T, T], for rows that hold several texts. Each starts at position 0."""
    texts = ops.cumsum(ops.cast(positions == 0, "int32"), axis=1)
    return texts[:, :, None] == texts[:, None, :]


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    soft_cap: float | None = None,
    dropout: keras.Layer | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`softmax(query keysᵀ * scale) values`, for query [B, heads, T, D] and fewer key heads.

    Each of `sinks` [heads] is one more score in its head's softmax.
    """
    if not (dropout or probes.is_recording("attention")):
        y = backend.attend_to_filled(query, keys, values, mask, scale, soft_cap or 0.0, sinks)
        if y is None and not soft_cap and sinks is None:
            y = backend.fused_attention(query, keys, values, mask, scale)
        if y is not None:
            return y

    batch, heads, length, width = ops.shape(query)
    kv_heads, slots = keys.shape[1], ops.shape(keys)[2]
    # The queries that share a key head become its rows, so keys and values are never repeated.
    # One batch axis is several times as fast as two under XLA on a CPU.
    flat, rows = batch * kv_heads, heads // kv_heads * length
    query = ops.reshape(query, (flat, rows, width))
    keys, values = (ops.reshape(x, (flat, slots, width)) for x in (keys, values))

    scores = ops.cast(backend.score(query, keys), "float32") * scale
    if soft_cap:
        scores = soft_cap * ops.tanh(scores / soft_cap)
    scores = ops.where(mask[:, None], ops.reshape(scores, (batch, heads, length, slots)), -1e30)
    weights = ops.softmax(scores, axis=-1)
    if sinks is not None:  # a sink takes its share, and the keys divide the rest as before
        total = ops.logsumexp(scores, axis=-1, keepdims=True)
        weights = weights * ops.sigmoid(total - ops.cast(sinks, "float32")[:, None, None])
    weights = ops.cast(weights, values.dtype)
    probes.record("attention", weights)
    weights = ops.reshape(maybe(dropout, weights, training=True), (flat, rows, slots))
    return ops.reshape(ops.einsum("nts,nsd->ntd", weights, values), (batch, heads, length, width))


@register
class GroupedQueryAttention(DialledLayer[Attention]):
    """Causal self-attention over `[batch, length, width]`, with RoPE unless `rope=None`.

    `GroupedQueryAttention(num_heads=8, num_kv_heads=2, head_dim=64, window=128)(x)`
    """

    dials_class = Attention

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        own_keys = d.values != "borrowed"
        self.qkv_proj = self.dense("qkv_proj", width, sum(d.projections.values()), d.qkv_bias)
        self.q_norm = add_norm(self, "q_norm", d.qk_norm, d.normalized_width(d.num_heads))
        key_norm, key_width = d.qk_norm if own_keys else None, d.normalized_width(d.num_kv_heads)
        self.k_norm = add_norm(self, "k_norm", key_norm, key_width)
        self.v_norm = add_norm(self, "v_norm", d.value_norm if own_keys else None, d.head_dim)
        self.rope = d.rope and built(
            RotaryEmbedding(**vars(d.rope), **self.options("rope")), d.head_dim
        )
        self.weight_dropout = self.dropout(d.dropout)
        self.o_proj = self.dense("o_proj", d.num_heads * d.head_dim, width, d.output_bias)
        self.sinks = self.add_weight((d.num_heads,), "zeros", name="sinks") if d.sinks else None

    def call(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        cache: Cache | None = None,
        memory: Memory | None = None,
        return_memory: bool = False,
        training: bool | None = None,
        lengths: Tensor | None = None,
        several_texts: bool = False,
    ) -> Any:
        """`memory` is what another layer returned with `return_memory`, for `values="borrowed"`."""
        d, positions = self.dials, positions_or_default(positions, x)
        query, *keys_and_values = split(self.qkv_proj(x), list(d.projections.values()))
        query = to_heads(query, d.num_heads)
        if d.output_gate:
            query, gate = split(query, [d.head_dim, d.head_dim])
        query = self._turned(query, self.q_norm, positions, lengths)
        if d.query_growth:
            query = query * ops.cast(self._growth(positions), query.dtype)

        memory = memory or self._remember(keys_and_values, positions, lengths, cache)
        keys, values, key_positions = memory
        mask = causal_mask(positions, key_positions, d.window, d.chunked)
        mask = mask & same_text(positions) if several_texts else mask
        dropout = self.weight_dropout if training else None
        scale = d.scale or d.head_dim**-0.5
        sinks = ops.convert_to_tensor(self.sinks) if d.sinks else None
        y = attend(query, keys, values, mask, scale, d.soft_cap, dropout, sinks)
        if d.output_gate:
            y = y * ops.sigmoid(gate)
        y = self.o_proj(from_heads(y))
        return (y, memory) if return_memory else y

    def _turned(
        self, x: Tensor, norm: keras.Layer | None, positions: Tensor, lengths: Tensor | None
    ) -> Tensor:
        if norm and self.dials.norm_across_heads:
            x = to_heads(norm(from_heads(x)), x.shape[1])
        else:
            x = maybe(norm, x)
        return maybe(self.rope, x, positions=positions, lengths=lengths)

    def _growth(self, positions: Tensor) -> Tensor:
        d, epochs = self.dials, 0 * positions
        if d.rope:
            epochs = positions // d.rope.original_context
        elif d.growth_period:
            epochs = (positions + 1) // d.growth_period
        return 1 + d.query_growth * ops.log1p(ops.cast(epochs, "float32"))[:, None, :, None]

    def _remember(
        self,
        projected: list[Tensor],
        positions: Tensor,
        lengths: Tensor | None,
        cache: Cache | None,
    ) -> Memory:
        if not projected:
            raise ValueError(f'{self.name} has values="borrowed", so it needs `memory`.')
        # With values="keys" there is one projection, which serves as both.
        keys, values = (to_heads(projected[i], self.dials.num_kv_heads) for i in (0, -1))
        keys = self._turned(keys, self.k_norm, positions, lengths)
        values = maybe(self.v_norm, values)
        if cache is not None:
            keys, positions = cache.extend("keys", keys, self.dials.window)
            values, _ = cache.extend("values", values, self.dials.window)
        return keys, values, positions

    def compute_output_spec(self, x: Tensor, return_memory: bool = False, **_: Any) -> Any:
        y = keras.KerasTensor(x.shape, self.compute_dtype)
        if not return_memory:
            return y
        shape = (x.shape[0], self.dials.num_kv_heads, x.shape[1], self.dials.head_dim)
        keys, values = (keras.KerasTensor(shape, self.compute_dtype) for _ in range(2))
        return y, (keys, values, keras.KerasTensor((None, x.shape[1]), "int32"))
