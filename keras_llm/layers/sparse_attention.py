"""Qwen4's sparse attention: an indexer picks the groups of tokens that each query attends to."""

from dataclasses import replace
from typing import Any

from keras import ops

from keras_llm.architecture import IndexedAttention, Indexer
from keras_llm.backends import Tensor
from keras_llm.layers.attention import GroupedQueryAttention, causal_mask, dot_products
from keras_llm.layers.base import DialledLayer, built, register, split, to_heads
from keras_llm.layers.context import ForwardContext, context_for
from keras_llm.layers.norm import add_norm
from keras_llm.layers.recurrent.convolution import shifted


class TokenIndexer(DialledLayer[Indexer]):
    """Gives the mask [B, T, S] of the keys that each query attends to.

    Each token gets the key of the group that would end with it, and only the real ends compete. So
    the cache has an entry for each token, and a chunk or a packed sequence may start anywhere.
    """

    dials_class = Indexer

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        self.index_qk_proj = self.dense("index_qk_proj", width, (d.num_heads + 1) * d.head_dim)
        self.q_layernorm = add_norm(self, "q_layernorm", d.norm, d.head_dim)
        self.k_layernorm = add_norm(self, "k_layernorm", d.norm, d.head_dim)

    def call(self, x: Tensor, context: Any, rope: Any) -> Tensor:
        d, positions = self.dials, context.positions
        query, key = split(self.index_qk_proj(x), [d.num_heads * d.head_dim, d.head_dim])
        query = self.q_layernorm(to_heads(query, d.num_heads))
        key = self.k_layernorm(sum(shifted("recent", key, d.group - 1, context)) / d.group)
        if rope:  # a group stands where its first token does
            lengths = ops.max(positions, axis=1) + 1 if context.lengths is None else context.lengths
            own, of_group = _rope_positions(context, d.group - 1)
            query = rope(query, positions=own, lengths=lengths)
            key = rope(key, positions=of_group, lengths=lengths)
        keys, key_positions = key[:, None], positions
        if context.cache is not None:
            keys, key_positions = context.cache.extend("index_keys", keys)

        batch, heads, length, _ = ops.shape(query)
        query = ops.reshape(ops.cast(query, "float32"), (batch, heads * length, d.head_dim))
        scores = ops.relu(dot_products(query, ops.cast(keys[:, 0], "float32")))
        scores = ops.sum(ops.reshape(scores, (batch, heads, length, -1)), axis=1)  # [B, T, S]

        causal, key_positions = causal_mask(context, key_positions), key_positions[:, None]
        is_end = causal & ops.equal(key_positions % d.group, d.group - 1)
        ends = is_end & _is_in_top_k(ops.where(is_end, ops.stop_gradient(scores), -1.0), d.top_k)
        is_unfinished = key_positions >= (positions[..., None] + 1) // d.group * d.group
        return causal & (_with_their_groups(ends, d.group) | is_unfinished)


def _rope_positions(context: Any, back: int) -> tuple[Tensor, Tensor]:
    """Each token's, and those of the token so far `back`, which an earlier chunk may have held."""
    positions, axes = context.positions, context.rope_positions
    if axes is None:  # no image has come yet, so the cache's shifts stay 0
        if context.cache is not None and back:
            context.cache.put("recent_shifts", ops.copy(context.cache.get("recent_shifts")))
        return positions, positions - back
    shifts = ops.cast(axes - positions[..., None], "float32")
    earlier = shifted("recent_shifts", shifts, back, context)[0]
    return axes, positions[..., None] - back + ops.cast(earlier, "int32")


def _is_in_top_k(scores: Tensor, k: int) -> Tensor:
    """Of equal scores, the earliest are taken. None is below -1."""
    padded = ops.pad(scores, [(0, 0), (0, 0), (0, k)], constant_values=-1.0)
    last = ops.top_k(padded, k)[0][..., -1:]
    above, ties = scores > last, ops.equal(scores, last)
    room = k - ops.sum(ops.cast(above, "int32"), axis=-1, keepdims=True)
    return above | (ties & (ops.cumsum(ops.cast(ties, "int32"), axis=-1) <= room))


def _with_their_groups(ends: Tensor, group: int) -> Tensor:
    seen = ops.shape(ends)[-1]
    padded = ops.pad(ops.cast(ends, "int32"), [(0, 0), (0, 0), (0, group - 1)])
    return sum(padded[..., ahead : ahead + seen] for ahead in range(group)) > 0


@register
class SparseAttention(GroupedQueryAttention):
    """`GroupedQueryAttention`, under the mask that its indexer gives."""

    dials_class = IndexedAttention
    dials: IndexedAttention

    def build(self, input_shape: tuple[int, ...]) -> None:
        super().build(input_shape)
        options = self.options("indexer") | {"trainable": False}  # a choice has no gradient
        self.indexer = built(TokenIndexer(**vars(self.dials.indexer), **options), input_shape[-1])

    def call(
        self, x: Tensor, context: ForwardContext | None = None, training: bool | None = None
    ) -> Tensor:
        context = context_for(x, context)
        mask = self.indexer(x, context=context, rope=self.rope)
        return super().call(x, replace(context, key_mask=mask), training)
