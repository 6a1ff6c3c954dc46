"""Qwen4's hashed n-gram embeddings, which transformers calls per-layer embeddings (PLE)."""

import itertools
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm.architecture import NGrams
from keras_llm.backends import Tensor, backend
from keras_llm.layers.base import DialledLayer, Layer, built, register, split
from keras_llm.layers.context import ForwardContext, context_for
from keras_llm.layers.embeddings import TokenEmbedding
from keras_llm.layers.norm import add_norm
from keras_llm.layers.recurrent.convolution import add_conv1d, convolve, shifted

# JAX has no integers of 64 bits, so a hash is held as its hexadecimal digits, the lowest first.
_DIGITS = 16


@register
class TokenIdsPerBlock(Layer):
    """Gives each block the token ids, as its `per_layer_input`."""

    def __init__(self, blocks: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.blocks = blocks

    def call(self, x: Tensor, token_ids: Tensor) -> list[Tensor]:
        return [ops.cast(token_ids, "int32") for _ in range(self.blocks)]

    def compute_output_spec(self, x: Tensor, token_ids: Tensor) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(token_ids.shape, "int32") for _ in range(self.blocks)]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"blocks": self.blocks}


@register
class NGramEmbedding(DialledLayer[NGrams]):
    """Each stream of `x` [B, T, streams * width] takes as much of the n-grams as suits it."""

    dials_class = NGrams

    def build(self, input_shape: tuple[int, ...]) -> None:
        d, total = self.dials, self.dials.streams * self.dials.width
        table = TokenEmbedding(d.rows, d.head_dim, **self.options("ngram_embedding"))
        self.ngram_embedding = built(table, d.head_dim)
        self.kv_proj = self.dense("kv_proj", len(d.primes) * d.head_dim, total + d.width)
        for name in ("norm_key", "norm_query", "norm_conv"):
            setattr(self, name, add_norm(self, name, replace(d.norm, groups=d.streams), total))
        add_conv1d(self, total, d.conv_width)

    def call(self, x: Tensor, context: ForwardContext) -> Tensor:
        d, context, (batch, length, _) = self.dials, context_for(x, context), ops.shape(x)
        rows = hashed(d, last_tokens(d, context))  # [B, T, heads]
        found = self.ngram_embedding(ops.reshape(rows, (batch, -1)))
        found = context.site(
            "embed", ops.reshape(found, (batch, length, len(d.primes) * d.head_dim))
        )
        key, value = split(self.kv_proj(found), [d.streams * d.width, d.width])

        gated = []
        for products in split(self.norm_key(key) * self.norm_query(x), [d.width] * d.streams):
            score = ops.sum(products, axis=-1, keepdims=True) * d.width**-0.5
            score = ops.sign(score) * ops.sqrt(ops.maximum(ops.abs(score), 1e-6))
            gated.append(ops.sigmoid(score) * value)
        y = ops.concatenate(gated, axis=-1)
        mixed = convolve(self, self.norm_conv(y), context, dilation=d.longest)
        return y + ops.cast(ops.silu(mixed), y.dtype)


def last_tokens(d: NGrams, context: Any) -> Tensor:
    """[B, T, longest]: each token, the one before it, and so on, within its own text."""
    as_floats = ops.cast(context.per_layer_input, "float32")[..., None]  # as the cache has them
    own, *earlier = reversed(shifted("token_ids", as_floats, d.longest - 1, context))
    tokens = [ops.cast(own, "int32")]
    for ago, token in enumerate(earlier, 1):
        is_cut = context.positions[..., None] < ago
        is_cut = is_cut | ops.equal(tokens[-1], d.boundary) if ago > 1 else is_cut
        tokens.append(ops.where(is_cut, d.boundary, ops.cast(token, "int32")))
    return ops.concatenate(tokens, axis=-1)


def hashed(d: NGrams, tokens: Tensor) -> Tensor:
    """[B, T, longest] -> each head's row of the table, [B, T, heads]"""
    digits, carry = [], 0 * tokens
    for place in range(_DIGITS):  # a long multiplication, of each token by its multiplier
        carry = carry + tokens * _int32([m >> 4 * place & 15 for m in d.multipliers])
        digits.append(carry % 16)
        carry = carry // 16
    products = ops.stack(digits, axis=-1)  # [B, T, longest, 16]
    hashes = itertools.accumulate((products[:, :, n] for n in range(d.longest)), ops.bitwise_xor)
    hashes = ops.stack([*hashes][1:], axis=2)  # of the bigrams, the trigrams and so on

    primes = np.reshape(d.primes, (d.longest - 1, -1))
    powers = 16 ** np.arange(_DIGITS, dtype="int64") % primes[..., None]
    terms = hashes[:, :, :, None] * _int32(powers) % _int32(primes[..., None])
    rows = ops.reshape(ops.sum(terms, axis=-1) % _int32(primes), (*ops.shape(tokens)[:2], -1))
    return rows + _int32(d.offsets)


def _int32(values: Any) -> Tensor:
    return backend.constant(np.array(values, "int32"))
