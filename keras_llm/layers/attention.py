"""Causal softmax attention with grouped queries."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_llm.architecture import Attention
from keras_llm.backends import Tensor
from keras_llm.layers.base import DialledLayer, built, from_heads, register, split, to_heads
from keras_llm.layers.context import ForwardContext, context_for
from keras_llm.layers.kernel import kernel
from keras_llm.layers.norm import add_norm
from keras_llm.layers.rotary import RotaryEmbedding
from keras_llm.layers.variants import attention as variants


@register
class GroupedQueryAttention(DialledLayer[Attention]):
    """Causal self-attention over `[batch, length, width]`, with RoPE unless `rope=None`.

    `GroupedQueryAttention(num_heads=8, num_kv_heads=2, head_dim=64, window=128)(x)`
    """

    dials_class = Attention

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        # transformers' q_proj, k_proj and v_proj, side by side in one matrix.
        self.qkv_proj = self.dense("qkv_proj", width, sum(d.projections.values()), d.qkv_bias)
        self.q_norm = add_norm(self, "q_norm", *d.norms["q_norm"])  # None without QK-norm
        self.k_norm = add_norm(self, "k_norm", *d.norms["k_norm"])
        self.v_norm = add_norm(self, "v_norm", *d.norms["v_norm"])
        self.rope = None
        if d.rope:
            self.rope = built(RotaryEmbedding(**vars(d.rope), **self.options("rope")), d.head_dim)
        self.weight_dropout = self.dropout(d.dropout)
        self.o_proj = self.dense("o_proj", d.num_heads * d.head_dim, width, d.output_bias)
        self.sinks = self.add_weight((d.num_heads,), "zeros", name="sinks") if d.sinks else None

    def call(
        self, x: Tensor, context: ForwardContext | None = None, training: bool | None = None
    ) -> Tensor:
        d, context = self.dials, context_for(x, context)  # the dials are this layer's config
        if variants.are_used(d):  # Llama, Mistral and Qwen3 go on below
            return variants.call(self, x, context, training)

        query, key, value = split(self.qkv_proj(x), list(d.projections.values()))
        query = to_heads(query, d.num_heads)  # [B, heads, T, D]
        key, value = to_heads(key, d.num_kv_heads), to_heads(value, d.num_kv_heads)
        if d.qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = self.apply_rope(query, context), self.apply_rope(key, context)
        query = context.head_site("attention.query", query)  # a hook may read or replace it
        key = context.head_site("attention.key", key)
        value = context.head_site("attention.value", value)

        past = context.update_cache(key, value, d.window)  # with the earlier tokens'
        y = self.attend_to(query, past, context, training)
        return self.o_proj(from_heads(context.head_site("attention.heads", y)))

    def apply_rope(self, x: Tensor, context: ForwardContext) -> Tensor:
        if self.rope is None:
            return x
        positions = context.positions if context.rope_positions is None else context.rope_positions
        return self.rope(x, positions=positions, lengths=context.lengths)

    def attend_to(
        self, query: Tensor, past: Any, context: ForwardContext, training: bool | None
    ) -> Tensor:
        d = self.dials
        scale = d.head_dim**-0.5 if d.scale is None else d.scale
        sinks = ops.convert_to_tensor(self.sinks) if d.sinks else None
        dropout = self.weight_dropout if training else None
        rarer = d.window, d.chunked, d.soft_cap, sinks, dropout
        return causal_attention(query, past, context, scale, *rarer)


def causal_mask(
    context: Any, key_positions: Tensor, window: int | None = None, chunked: bool = False
) -> Tensor:
    """[B or 1, T, S]: whether each query may see each key."""
    queries, keys = context.positions[:, :, None], key_positions[:, None, :]
    ahead = context.ahead(window)  # None, but for images
    mask = keys <= (queries if ahead is None else queries + ahead[..., None])
    if window:
        mask = mask & variants.within_window(queries, keys, window, chunked, context.lookbehind)
    if context.segment_ids is not None:
        mask = mask & (context.segment_ids[:, :, None] == context.segment_ids[:, None, :])
    return mask if context.key_mask is None else mask & context.key_mask


@kernel("dot_products")
def dot_products(queries: Tensor, keys: Tensor) -> Tensor:
    """[N, T, D] and [N, S, D] -> [N, T, S]"""
    if keras.backend.standardize_dtype(keys.dtype) == "float16":  # Qwen2's would overflow
        queries, keys = ops.cast(queries, "float32"), ops.cast(keys, "float32")
    return ops.einsum("ntd,nsd->nts", queries, keys)


@kernel("attention")
def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    dropout: keras.Layer | None = None,
    site: Callable[..., Tensor] | None = None,
) -> Tensor:
    """`softmax(query keysᵀ * scale) values`, for query [B, heads, T, D] and fewer key heads.

    It is transformers' `eager_attention_forward`.
    """
    batch, heads, length, width = ops.shape(query)
    kv_heads, seen = keys.shape[1], ops.shape(keys)[2]
    # The queries that share a key head become its rows, so keys and values are never repeated.
    # One batch axis is several times as fast as two under XLA on a CPU.
    flat, rows = batch * kv_heads, heads // kv_heads * length
    query = ops.reshape(query, (flat, rows, width))
    keys, values = (ops.reshape(x, (flat, seen, width)) for x in (keys, values))

    scores = ops.cast(dot_products(query, keys), "float32") * scale
    scores = ops.reshape(scores, (batch, heads, length, seen))
    if soft_cap:
        scores = soft_cap * ops.tanh(scores / soft_cap)
    scores = ops.where(mask[:, None], scores, -1e30)
    if site:
        scores = site("attention.scores", scores, hidden=-1e30)
    weights = ops.softmax(scores, axis=-1)
    if sinks is not None:
        weights = weights * variants.share_left_by(sinks, scores)
    weights = ops.cast(weights, values.dtype)
    if site:
        weights = site("attention.weights", weights, hidden=0.0)
    if dropout:
        weights = dropout(weights, training=True)
    y = ops.einsum("nts,nsd->ntd", ops.reshape(weights, (flat, rows, seen)), values)
    return ops.reshape(y, (batch, heads, length, width))


@kernel("causal_attention")
def causal_attention(
    query: Tensor,
    past: Any,
    context: ForwardContext,
    scale: float,
    window: int | None = None,
    chunked: bool = False,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    dropout: keras.Layer | None = None,
) -> Tensor:
    """A kernel stands in, which reads the KV cache where it lies, until you edit or hook this."""
    keys, values, key_positions = past  # [B, kv_heads, S, D], gathered from the cache's blocks
    mask = causal_mask(context, key_positions, window, chunked)
    site = context.score_site(mask, key_positions)
    return attend(query, keys, values, mask, scale, soft_cap, sinks, dropout, site)
