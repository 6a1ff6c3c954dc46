"""Builds the layers of an `Architecture` and walks them.

The one walk makes the functional graph, given a symbolic input, and decodes, given caches.
"""

from __future__ import annotations

import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

from keras_llm import architecture as dials
from keras_llm import layers
from keras_llm.backends import Tensor, backend
from keras_llm.layers.base import Blank, built, make_dropout, maybe
from keras_llm.layers.cache import Cache, CacheSpec
from keras_llm.layers.embeddings import (
    LearnedPositions,
    OutputHead,
    PerLayerEmbedding,
    TokenEmbedding,
)
from keras_llm.layers.experts import DenseAndSparseMLP
from keras_llm.layers.norm import make_norm
from keras_llm.parameters import weights

_LAYER_FOR = {
    layer.dials_class: layer
    for layer in (
        layers.GroupedQueryAttention,
        layers.LatentAttention,
        layers.GatedDeltaNet,
        layers.MLP,
        layers.GatedMLP,
        layers.MixtureOfExperts,
        DenseAndSparseMLP,
    )
}
_random_weights = ContextVar("random_weights", default=True)


@contextmanager
def zero_weights() -> Iterator[None]:
    """Decoders built in here start from zeros, which is quicker when weights are about to load."""
    token = _random_weights.set(False)
    try:
        yield
    finally:
        _random_weights.reset(token)


class Decoder:
    """The layers of a model. The paths in `keras_llm.parameters` start from here."""

    def __init__(self, architecture: dials.Architecture, dtype: Any) -> None:
        self.architecture = a = architecture

        def initializer() -> keras.Initializer:
            if _random_weights.get():
                return keras.initializers.RandomNormal(stddev=a.initializer_range)
            return Blank()

        def options(name: str) -> dict[str, Any]:
            return {"name": name, "dtype": dtype, "kernel_initializer": initializer()}

        def make(d: Any, name: str) -> keras.Layer:
            return _LAYER_FOR[type(d)](**vars(d), **options(name))

        self.embed_tokens = TokenEmbedding(
            a.vocab_size, a.hidden_size, a.embedding_scale, **options("embed_tokens")
        )
        self.embed_positions = self.per_layer = None
        if a.learned_positions:
            self.embed_positions = LearnedPositions(a.context, **options("embed_positions"))
        self.embed_dropout = make_dropout(a.embedding_dropout, dtype=dtype, name="embed_dropout")
        if a.per_layer_inputs:
            self.per_layer = PerLayerEmbedding(
                len(a.blocks), **vars(a.per_layer_inputs), **options("per_layer")
            )
        self.layers = [
            layers.DecoderBlock(
                make(block.attention, "self_attn"),
                make(block.mlp, "mlp"),
                norm=a.norm,
                output_norms=block.output_norms,
                per_layer_inputs=a.per_layer_inputs,
                output_scalar=block.output_scalar,
                dropout=block.dropout,
                **options(f"block_{index}"),
            )
            for index, block in enumerate(a.blocks)
        ]
        self.norm = make_norm(a.norm, **options("norm"))
        tied = self.embed_tokens.score if a.tied else None
        self.lm_head = OutputHead(a.vocab_size, tied, a.logit_soft_cap, **options("lm_head"))

        stem = filter(None, (self.embed_tokens, self.embed_positions, self.per_layer))
        for layer in (*stem, *self.layers, self.norm, self.lm_head):
            built(layer, a.hidden_size)
        for weight in weights(a):
            if weight.path.endswith(".kernel"):
                backend.lay_out(self.weight(weight.path))

    def weight(self, path: str) -> keras.Variable:
        def step(owner: Any, name: str) -> Any:
            return owner[int(name)] if name.isdigit() else getattr(owner, name)

        return functools.reduce(step, path.split("."), self)

    def walk(
        self,
        token_ids: Tensor,
        positions: Tensor | None = None,
        caches: Sequence[Cache] | None = None,
        run: Callable[..., Any] = operator.call,
    ) -> Iterator[Tensor]:
        """Yield the residual stream [B, T, width] as it enters the blocks and as it leaves each.

        `run(block, x, **inputs)` calls each block.
        """
        x = maybe(self.embed_positions, self.embed_tokens(token_ids), positions=positions)
        x = maybe(self.embed_dropout, x)
        per_layer_inputs = self.per_layer and self.per_layer(x, token_ids)
        yield x

        sources = [block.borrows_from for block in self.architecture.blocks]
        memories: dict[int | None, Any] = {}
        for index, layer in enumerate(self.layers):
            x = run(
                layer,
                x,
                positions=positions,
                cache=caches and caches[index],
                per_layer_input=per_layer_inputs and per_layer_inputs[index],
                memory=memories.get(sources[index]),
                return_memory=index in sources,
            )
            if index in sources:
                x, memories[index] = x
            yield x

    def hidden(self, token_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The end of `walk`."""
        return deque(self.walk(token_ids, *args, **kwargs), maxlen=1).pop()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.norm(hidden))

    def cache_spec(self, batch: int, slots: int) -> list[CacheSpec]:
        dtype = self.norm.compute_dtype
        return [
            {
                name: ((batch, *shape), "float32" if name == "state" else dtype)
                for name, shape in block.attention.cache_shapes(slots).items()
            }
            for block in self.architecture.blocks
        ]
