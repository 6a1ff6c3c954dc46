"""Attention's rarer dials: output gates, query growth, shared keys, windows and sinks."""

from dataclasses import replace
from typing import Any

from keras import ops

from keras_llm.architecture import Attention
from keras_llm.backends import Tensor
from keras_llm.layers.base import from_heads, maybe, split, to_heads
from keras_llm.layers.context import ForwardContext


def are_used(d: Attention) -> bool:
    used = d.output_gate, d.query_growth, d.value_norm, d.norm_across_heads, d.two_way
    return any(used) or d.values != "projected"


def call(layer: Any, x: Tensor, context: ForwardContext, training: bool | None) -> Tensor:
    """`GroupedQueryAttention.call`, with every dial."""
    d = layer.dials

    def normalized(heads: Tensor, norm: Any) -> Tensor:
        if norm and d.norm_across_heads:
            return to_heads(norm(from_heads(heads)), heads.shape[1])
        return maybe(norm, heads)

    query, *projected = split(layer.qkv_proj(x), list(d.projections.values()))
    query = to_heads(query, d.num_heads)
    if d.output_gate:
        query, gate = split(query, [d.head_dim, d.head_dim])
    query = layer.apply_rope(normalized(query, layer.q_norm), context)
    query = context.head_site("attention.query", scale_by_position(query, d, context.positions))

    if projected:  # with values="keys" there is one projection, which serves as both
        key, value = (to_heads(projected[i], d.num_kv_heads) for i in (0, -1))
        key = layer.apply_rope(normalized(key, layer.k_norm), context)
        key = context.head_site("attention.key", key)
        value = context.head_site("attention.value", maybe(layer.v_norm, value))
        context.update_cache(key, value, d.window)
    if context.shared_kv is None:
        raise ValueError(f'{layer.name} has values="borrowed", so its context needs `shared_kv`.')
    seeing = _both_ways(context, d.window) if d.two_way else context
    y = layer.attend_to(query, context.shared_kv, seeing, training)
    y = y * ops.sigmoid(gate) if d.output_gate else y
    return layer.o_proj(from_heads(context.head_site("attention.heads", y)))


def _both_ways(context: ForwardContext, window: int | None) -> ForwardContext:
    """A context for bidirectional attention. Padding comes last, and stays unseen."""
    if context.cache is not None:
        raise ValueError("Two-way attention cannot use a KV cache.")
    length = ops.shape(context.positions)[1]
    ends = length if context.lengths is None else ops.cast(context.lengths, "int32")[:, None]
    ahead = ops.maximum(ends - 1 - context.positions, 0)
    return replace(context, lookahead=ops.minimum(ahead, window - 1) if window else ahead)


def scale_by_position(query: Tensor, d: Any, positions: Tensor) -> Tensor:
    """Later queries are made longer, so that attention stays sharp over many keys."""
    if not d.query_growth:
        return query
    epochs = 0 * positions
    if d.rope:
        epochs = positions // (d.growth_period or d.rope.original_context)
    elif d.growth_period:
        epochs = (positions + 1) // d.growth_period
    growth = 1 + d.query_growth * ops.log1p(ops.cast(epochs, "float32"))
    return query * ops.cast(growth[:, None, :, None], query.dtype)


def within_window(
    queries: Tensor, keys: Tensor, window: int, chunked: bool, lookbehind: Tensor | None
) -> Tensor:
    """By their positions. Padding may have a negative one."""
    if chunked:
        return keys >= queries // window * window
    reach = window - 1 if lookbehind is None else ops.maximum(lookbehind[..., None], window - 1)
    return (keys >= queries - reach) & (keys >= 0)


def share_left_by(sinks: Tensor, scores: Tensor) -> Tensor:
    """Each of `sinks` [heads] is one more score in its head's softmax. The keys divide the rest."""
    total = ops.logsumexp(scores, axis=-1, keepdims=True)
    return ops.sigmoid(total - ops.cast(sinks, "float32")[:, None, None])
