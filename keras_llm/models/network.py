"""Builds the layers of an `Architecture` and walks them.

The one walk makes the functional graph, given a symbolic input, and decodes, given caches.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm import architecture as dials
from keras_llm import layers
from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import weights
from keras_llm.backends import Tensor, backend
from keras_llm.layers.alterations import quick_collections
from keras_llm.layers.base import Blank, built, make_dropout, maybe
from keras_llm.layers.cache import Cache, CacheSpec
from keras_llm.layers.embeddings import (
    LearnedPositions,
    OutputHead,
    PerLayerEmbedding,
    TokenEmbedding,
)
from keras_llm.layers.experts import DenseAndSparseMLP
from keras_llm.layers.lora import TokenRows
from keras_llm.layers.mlp import LowRankBypass
from keras_llm.layers.norm import make_norm
from keras_llm.layers.packed import PackedMatrix, pack_weight
from keras_llm.layers.streams import StreamProjections
from keras_llm.packing import Part
from keras_llm.sizing.packed import Packing

LAYER_FOR: dict[type, Any] = {
    layer.dials_class: layer
    for layer in (
        layers.GroupedQueryAttention,
        layers.LatentAttention,
        layers.GatedDeltaNet,
        layers.GatedConvolution,
        layers.Mamba2,
        layers.MLP,
        layers.GatedMLP,
        layers.MixtureOfExperts,
        DenseAndSparseMLP,
        LowRankBypass,
    )
}
_about_to_load: ContextVar[Packing | None] = ContextVar("about_to_load", default=None)


@contextmanager
def zero_weights(packing: Packing | None = None) -> Iterator[None]:
    """Networks built in here start from zeros, which is quicker when weights are about to load.

    The matrices that `packing` names are packed as each layer is built.
    """
    token = _about_to_load.set(packing or {})
    try:
        yield
    finally:
        _about_to_load.reset(token)


def coming_packing() -> Packing:
    return _about_to_load.get() or {}


class Network:
    """The layers of a model. The path of each `Weight` starts from here."""

    def __init__(self, architecture: dials.Architecture, dtype: Any) -> None:
        self.architecture = a = architecture
        self.policy = keras.dtype_policies.get(dtype)
        options = self._options

        def made(branch: dials.Branch) -> dials.Branch:
            if (kind := type(branch.body)) not in LAYER_FOR:
                raise ValueError(
                    f"No layer has the dials {kind.__name__}. Give register_family one."
                )
            return replace(
                branch, body=LAYER_FOR[kind](**vars(branch.body), **options(branch.name))
            )

        self.embed_tokens = self.make_embedding()
        self.embed_positions = self.per_layer = self.spread = self.merge = None
        if a.learned_positions:
            self.embed_positions = LearnedPositions(a.context, **options("embed_positions"))
        self.embed_dropout = make_dropout(a.embedding_dropout, dtype=dtype, name="embed_dropout")
        if a.per_layer_inputs:
            self.per_layer = PerLayerEmbedding(
                len(a.blocks), **vars(a.per_layer_inputs), **options("per_layer")
            )
        if a.streams:
            self.spread = StreamProjections(False, **vars(a.streams), **options("spread"))
            self.merge = StreamProjections(True, **vars(a.streams), **options("merge"))
        self.layers = [
            layers.DecoderBlock(
                stages=[[made(branch) for branch in stage] for stage in block.stages],
                per_layer_inputs=a.per_layer_inputs,
                output_scalar=block.output_scalar,
                dropout=block.dropout,
                streams=a.streams,
                **options(f"block_{index}"),
            )
            for index, block in enumerate(a.blocks)
        ]
        self.norm = make_norm(a.norm, **options("norm"))
        self.lm_head = None if a.headless else self.make_head()

        table, packing = list(weights(a)), coming_packing()
        for path, layer in self.top_layers().items():
            built(layer, a.stream_width if path.startswith(("layers", "merge")) else a.hidden_size)
            # Layer by layer, because on an accelerator even blank floats take their memory.
            if own := [w for w in table if w.path in packing and w.path.startswith(f"{path}.")]:
                for weight in own:
                    self.pack(weight, packing[weight.path])
                backend.retrack(layer)
        for weight in table:
            if weight.transposed and weight.path not in packing:
                backend.lay_out(self.weight(weight.path))

    def _options(self, name: str) -> dict[str, Any]:
        kind = keras.initializers.RandomNormal if _about_to_load.get() is None else Blank
        initializer = kind(stddev=self.architecture.initializer_range)
        return {"name": name, "dtype": self.policy, "kernel_initializer": initializer}

    def make_embedding(self) -> TokenEmbedding:
        a, options = self.architecture, self._options("embed_tokens")
        return TokenEmbedding(a.vocab_size, a.hidden_size, a.embedding_scale, **options)

    def make_head(self) -> OutputHead:
        a = self.architecture
        options = self._options("lm_head")
        head = OutputHead(a.vocab_size, a.tied, a.logit_soft_cap, a.logit_scale, **options)
        if a.tied:  # for those who call it with hidden states alone. No graph relies on this.
            head.project = functools.partial(self.embed_tokens.__call__, reverse=True)
        return head

    def top_layers(self) -> dict[str, keras.Layer]:
        """Those with weights, by path."""
        blocks = [f"layers.{index}" for index in range(len(self.layers))]
        first = ("embed_tokens", "embed_positions", "per_layer", "spread")
        paths = (*first, *blocks, "merge", "norm", "lm_head")
        return {path: layer for path in paths if (layer := self.layer(path)) is not None}

    def keeps_texts_apart(self, longest: int) -> bool:
        """Whether texts that share a row get the results that they would get alone."""
        bodies = (LAYER_FOR[type(body)] for body in self.architecture.bodies if body.mixes_tokens)
        knows = all("several_texts" in inspect.signature(each.call).parameters for each in bodies)
        ropes = self.architecture.ropes_that_follow_length
        return knows and not any(rope.regime(longest) for rope in ropes)

    def weight(self, path: str) -> keras.Variable:
        return self._reached(path)

    def layer(self, path: str) -> keras.Layer:
        return self._reached(path)

    def owner(self, path: str) -> keras.Layer:
        """The layer that has the weight of this path."""
        return self._reached(path.rpartition(".")[0])

    def _reached(self, path: str) -> Any:
        def step(owner: Any, name: str) -> Any:
            return owner[int(name)] if name.isdigit() else getattr(owner, name)

        return functools.reduce(step, path.split("."), self)

    def packed(self, weight: Weight) -> PackedMatrix | None:
        owner, _, name = weight.path.rpartition(".")
        matrix = weight.role and self.layer(f"{owner}.packed_{name}")
        return matrix if matrix and matrix.parts else None

    def packing(self) -> Packing:
        matrices = {weight.path: self.packed(weight) for weight in weights(self.architecture)}
        return {path: tuple(matrix.parts) for path, matrix in matrices.items() if matrix}

    def pack(self, weight: Weight, parts: Sequence[Part]) -> PackedMatrix:
        """Replace a weight by a blank packed one."""
        owner, _, name = weight.path.rpartition(".")
        with quick_collections():
            return pack_weight(self.layer(owner), name, parts, weight.matrix_shape)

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
        lengths: Tensor | None = None,
        training: bool | None = None,
    ) -> Iterator[Tensor]:
        """Yield the residual stream [B, T, width] as it enters the blocks and as it leaves each.

        `run(block, x, **inputs)` calls each block. `lengths` [B] are those of the whole texts, if
        they may not end with the last of these tokens. `training` overrules Keras' for the
        embedding's dropout.
        """
        x = maybe(self.embed_positions, self.embed_tokens(token_ids), positions=positions)
        x = maybe(self.embed_dropout, x, **{} if training is None else {"training": training})
        per_layer_inputs = self.per_layer and self.per_layer(x, token_ids)
        yield (x := maybe(self.spread, x))

        given = {"lengths": lengths} if self.architecture.ropes_that_follow_length else {}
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
                **given,
            )
            if index in sources:
                x, memories[index] = x
            yield x

    def hidden(self, token_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The end of `walk`."""
        return deque(self.walk(token_ids, *args, **kwargs), maxlen=1).pop()

    def normalized(self, hidden: Tensor) -> Tensor:
        """What the head reads."""
        return self.norm(maybe(self.merge, hidden))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.normalized(hidden))

    def head(self, x: Tensor) -> Tensor:
        assert self.lm_head
        if self.architecture.tied:
            return self.lm_head(x, scores=self.embed_tokens(x, reverse=True))
        return self.lm_head(x)

    def head_matrix(self, dtype: str) -> tuple[str, Tensor, bool]:
        """For a loss: its axes, `"vh"` or `"hv"`, its values, and whether any are trained.

        A packed one stays a `PackedMatrix`, unless some of its rows are trained.
        """
        weight = next(w for w in weights(self.architecture) if w.role == "head")
        own = self.token_rows()[-1]
        if (packed := self.packed(weight)) and not own.ids:
            return "vh", packed, False
        if packed:
            axes, matrix, is_trained = "vh", packed.unpacked(dtype), False
        else:
            variable, axes = self.weight(weight.path), "hv" if weight.transposed else "vh"
            matrix, is_trained = (
                ops.cast(ops.convert_to_tensor(variable), dtype),
                variable.trainable,
            )
        if not own.ids:
            return axes, matrix, is_trained
        matrix = matrix if axes == "vh" else ops.transpose(matrix)
        return "vh", own.looked_up(ops.arange(matrix.shape[0], dtype="int32"), matrix), True

    def token_rows(self) -> list[TokenRows]:
        """The embedding's, and those of a head that has a matrix of its own."""
        own = [self.lm_head.token_rows] if self.lm_head and not self.architecture.tied else []
        return [self.embed_tokens.table.token_rows, *own]

    def cache_spec(self, batch: int, slots: int) -> list[CacheSpec]:
        dtype = self.norm.compute_dtype
        return [
            {
                name: ((batch, *kept.shape(slots)), "float32" if kept.float32 else dtype)
                for name, kept in block.cache().items()
            }
            for block in self.architecture.blocks
        ]
