"""Multi-head latent attention."""

import functools
from dataclasses import replace
from typing import Any

from keras import ops

from keras_llm.architecture import Latent
from keras_llm.backends import Tensor
from keras_llm.layers.attention import causal_attention, causal_mask
from keras_llm.layers.base import DialledLayer, Kernel, built, from_heads, register, split, to_heads
from keras_llm.layers.context import ForwardContext, context_for
from keras_llm.layers.norm import RMSNorm
from keras_llm.layers.rotary import RotaryEmbedding
from keras_llm.layers.variants.attention import scale_by_position


@register
class LatentAttention(DialledLayer[Latent]):
    """Causal self-attention that caches one latent per token in place of keys and values.

    A head's key is `latent @ K` and its value `latent @ V`. Only a hook has them formed: `K` moves
    over to the query and `V` to the output, so every head attends to the latents themselves.
    """

    dials_class = Latent

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, width = self.dials, input_shape[-1]
        queries = d.num_heads * (d.content_dim + d.rope_dim)
        if d.query_rank:
            self.q_a_proj = self.dense("q_a_proj", width, d.query_rank, d.bias)
            self.q_a_layernorm = built(RMSNorm(**self.options("q_a_layernorm")), d.query_rank)
            self.q_b_proj = self.dense("q_b_proj", d.query_rank, queries)
        else:
            self.q_proj = self.dense("q_proj", width, queries)
        self.kv_a_proj_with_mqa = self.dense(
            "kv_a_proj_with_mqa", width, d.kv_rank + d.rope_dim, d.bias
        )
        self.kv_a_layernorm = built(RMSNorm(**self.options("kv_a_layernorm")), d.kv_rank)
        self.kv_b_proj = built(
            Kernel(d.num_heads * (d.content_dim + d.value_dim), **self.options("kv_b_proj")),
            d.kv_rank,
        )
        self.rope = built(RotaryEmbedding(**vars(d.rope), **self.options("rope")), d.rope_dim)
        self.weight_dropout = self.dropout(d.dropout)
        self.o_proj = self.dense("o_proj", d.num_heads * d.value_dim, width, d.bias)

    def call(
        self, x: Tensor, context: ForwardContext | None = None, training: bool | None = None
    ) -> Tensor:
        d, context = self.dials, context_for(x, context)
        rotate = functools.partial(self.rope, positions=context.positions, lengths=context.lengths)
        if d.query_rank:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        else:
            query = self.q_proj(x)
        query = scale_by_position(to_heads(query, d.num_heads), d, context.positions)
        content, rotary = split(query, [d.content_dim, d.rope_dim])
        rotary = rotate(rotary)

        latent, shared_key = split(self.kv_a_proj_with_mqa(x), [d.kv_rank, d.rope_dim])
        parts = [self.kv_a_layernorm(latent), rotate(shared_key)]
        latents = ops.concatenate(parts, axis=-1)[:, None]  # [B, 1, T, kv_rank + rope_dim]
        past: Any = latents, latents, context.positions
        if context.cache is not None:
            past = context.cache.store({"latents": latents})

        attention = functools.partial(
            causal_attention,
            context=context,
            scale=d.scale or (d.content_dim + d.rope_dim) ** -0.5,
            dropout=self.weight_dropout if training else None,
        )
        if context.is_hooked("attention.query", "attention.key", "attention.value"):
            query = context.head_site("attention.query", ops.concatenate([content, rotary], -1))
            latents, _, positions = past
            mask = causal_mask(context, positions)
            keys, values = self._by_head(latents, mask, replace(context, positions=positions))
            query, keys, values = _equally_wide(query, keys, values)
            y = attention(query, (keys, values, positions))[..., : d.value_dim]
        else:
            to_key, to_value = self._up()
            query = ops.concatenate([ops.einsum("bhtd,rhd->bhtr", content, to_key), rotary], -1)
            y = ops.einsum("bhtr,rhd->bhtd", attention(query, past)[..., : d.kv_rank], to_value)
        return self.o_proj(from_heads(context.head_site("attention.heads", y)))

    def _up(self) -> list[Tensor]:
        """`K` and `V`, each [kv_rank, heads, D]."""
        d = self.dials
        up = ops.reshape(self.kv_b_proj.kernel, (d.kv_rank, d.num_heads, -1))
        return split(up, [d.content_dim, d.value_dim])

    def _by_head(self, latents: Tensor, mask: Tensor, context: ForwardContext) -> list[Tensor]:
        """The keys and values of all that is in view. No cache has them, so hooks see them all."""
        latent, shared_key = split(latents, [self.dials.kv_rank, self.dials.rope_dim])
        content, values = (ops.einsum("bsr,rhd->bhsd", latent[:, 0], up) for up in self._up())
        keys = ops.concatenate([content, ops.repeat(shared_key, self.dials.num_heads, 1)], -1)
        keys = context.head_site("attention.key", keys)
        values = context.head_site("attention.value", values)
        is_filled = ops.any(mask, axis=1)[:, None, :, None]  # a hook may make NaN of an empty place
        return [ops.where(is_filled, x, ops.zeros((), x.dtype)) for x in (keys, values)]


def _equally_wide(*heads: Tensor) -> list[Tensor]:
    width = max(x.shape[-1] for x in heads)
    return [ops.pad(x, [(0, 0)] * 3 + [(0, width - x.shape[-1])]) for x in heads]
