"""Builds the layers of an `Architecture` and walks them.

The one walk makes the functional graph, given a symbolic input, and decodes, given caches.
"""

from __future__ import annotations

import functools
import gc
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np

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
from keras_llm.layers.packed import PackedMatrix, pack_weight
from keras_llm.packing import Part
from keras_llm.parameters import Weight, weights
from keras_llm.sizing.packed import Packing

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
_about_to_load: ContextVar[Packing | None] = ContextVar("about_to_load", default=None)


@contextmanager
def zero_weights(packing: Packing | None = None) -> Iterator[None]:
    """Decoders built in here start from zeros, which is quicker when weights are about to load.

    The matrices that `packing` names are packed as each layer is built.
    """
    token = _about_to_load.set(packing or {})
    try:
        yield
    finally:
        _about_to_load.reset(token)


def coming_packing() -> Packing:
    return _about_to_load.get() or {}


@contextmanager
def quick_collections() -> Iterator[None]:
    """Keras collects garbage whenever a layer gives up a weight, which is slow over a process."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class Decoder:
    """The layers of a model. The paths in `keras_llm.parameters` start from here."""

    attached: Any = None  # the adapters that its projections add, while those are trained

    def __init__(self, architecture: dials.Architecture, dtype: Any) -> None:
        self.architecture = a = architecture

        def initializer() -> keras.Initializer:
            if _about_to_load.get() is None:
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

        blocks = [f"layers.{index}" for index in range(len(self.layers))]
        table, packing = list(weights(a)), coming_packing()
        for path in ("embed_tokens", "embed_positions", "per_layer", *blocks, "norm", "lm_head"):
            if layer := self.weight(path):
                built(layer, a.hidden_size)
            # Layer by layer, because on an accelerator even blank floats take their memory.
            if own := [w for w in table if w.path in packing and w.path.startswith(f"{path}.")]:
                for weight in own:
                    self.pack(weight, packing[weight.path])
                backend.retrack(layer)
        for weight in table:
            if weight.transposed and weight.path not in packing:
                backend.lay_out(self.weight(weight.path))

    def weight(self, path: str) -> keras.Variable:
        def step(owner: Any, name: str) -> Any:
            return owner[int(name)] if name.isdigit() else getattr(owner, name)

        return functools.reduce(step, path.split("."), self)

    def packed(self, weight: Weight) -> PackedMatrix | None:
        owner, _, name = weight.path.rpartition(".")
        matrix = weight.role and self.weight(f"{owner}.packed_{name}")
        return matrix if matrix and matrix.parts else None

    def packing(self) -> Packing:
        matrices = {weight.path: self.packed(weight) for weight in weights(self.architecture)}
        return {path: tuple(matrix.parts) for path, matrix in matrices.items() if matrix}

    def pack(self, weight: Weight, parts: Sequence[Part]) -> PackedMatrix:
        """Replace a weight by a blank packed one."""
        owner, _, name = weight.path.rpartition(".")
        with quick_collections():
            return pack_weight(self.weight(owner), name, parts, weight.matrix_shape)

    def value(self, weight: Weight) -> np.ndarray:
        """A packed weight is unpacked, to float32."""
        if matrix := self.packed(weight):
            return matrix.to_numpy().T if weight.transposed else matrix.to_numpy()
        return backend.to_numpy(self.weight(weight.path))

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
