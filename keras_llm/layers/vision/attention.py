"""Attention among a tile's patches, of which there can be tens of thousands."""

from typing import Any

from keras import ops

from keras_llm.backends import Tensor
from keras_llm.layers.attention import GroupedQueryAttention, attend
from keras_llm.layers.context import ForwardContext
from keras_llm.layers.kernel import kernel

_MOST_SCORES = 2**28  # that are held at once


class PatchAttention(GroupedQueryAttention):
    """A patch sees its whole tile or window: `positions` patches back, and `lookahead` on."""

    def attend_to(
        self, query: Tensor, past: Any, context: ForwardContext, training: bool | None
    ) -> Tensor:
        d, (keys, values, _) = self.dials, past
        slots = ops.arange(query.shape[2], dtype="int32")
        first, last = slots - context.positions, slots + context.lookahead
        return span_attention(query, keys, values, first, last, d.scale or d.head_dim**-0.5)


@kernel("span_attention")
def span_attention(
    query: Tensor, keys: Tensor, values: Tensor, first: Tensor, last: Tensor, scale: float
) -> Tensor:
    """Each query attends to the keys from its `first` to its `last` [B, N]."""
    batch, heads, length, _ = query.shape
    slots, step = ops.arange(length, dtype="int32"), _MOST_SCORES // (batch * heads * length) + 1
    parts = []
    for some in (slice(start, start + step) for start in range(0, length, step)):
        mask = (first[:, some, None] <= slots) & (slots <= last[:, some, None])
        parts.append(attend(query[:, :, some], keys, values, mask, scale))
    return ops.concatenate(parts, axis=2)
