"""Makes the layers that an `Architecture` describes."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import keras

from keras_llm import layers
from keras_llm.architecture import Branch, HyperConnections, Streams, Weight
from keras_llm.architecture.parameters import weights
from keras_llm.architecture.quantization import Quantization
from keras_llm.backends import backend
from keras_llm.layers.base import built, make_dropout
from keras_llm.layers.embeddings import LearnedPositions, OutputHead, TokenEmbedding
from keras_llm.layers.experts import DenseAndSparseMLP
from keras_llm.layers.norm import make_norm
from keras_llm.layers.sparse_attention import SparseAttention
from keras_llm.layers.storage.blank import Blank
from keras_llm.layers.storage.quantized import QuantizedMatrix, quantize_weight
from keras_llm.layers.variants.hyper_connections import HyperConnection, RepeatedStreams
from keras_llm.layers.variants.mlp import LowRankBypass
from keras_llm.layers.variants.ngrams import NGramEmbedding, TokenIdsPerBlock
from keras_llm.layers.variants.per_layer import PerLayerEmbedding
from keras_llm.layers.variants.streams import StreamProjections
from keras_llm.quantization import Part
from keras_llm.utils.context_variables import setting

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
        NGramEmbedding,
        SparseAttention,
    )
}
_about_to_load: ContextVar[Quantization | None] = ContextVar("about_to_load", default=None)


def zero_weights(quantization: Quantization | None = None) -> AbstractContextManager[None]:
    """Layers built in here start from zeros, which is quicker when weights are about to load.

    The matrices that `quantization` names are quantized as each layer is built.
    """
    return setting(_about_to_load, quantization or {})


def is_about_to_load() -> bool:
    return _about_to_load.get() is not None


def coming_quantization() -> Quantization:
    return _about_to_load.get() or {}


def build_layers(model: Any) -> None:
    """Give a `Transformer` its layers. Seeded weights depend on the order."""
    a, options = model.architecture, functools.partial(_options, model)

    def with_layer(branch: Branch) -> Branch:
        if (kind := type(branch.body)) not in LAYER_FOR:
            raise ValueError(f"No layer has the dials {kind.__name__}. Give register_family one.")
        return replace(branch, body=LAYER_FOR[kind](**vars(branch.body), **options(branch.name)))

    model.embed_tokens = make_embedding(model)
    if a.learned_positions:
        model.embed_positions = LearnedPositions(a.context, **options("embed_positions"))
    model.embed_dropout = make_dropout(
        a.embedding_dropout, dtype=model.policy, name="embed_dropout"
    )
    if dials := a.per_layer_inputs:
        model.per_layer = PerLayerEmbedding(len(a.blocks), **vars(dials), **options("per_layer"))
    elif a.blocks_read_token_ids:
        model.per_layer = TokenIdsPerBlock(len(a.blocks), **options("per_layer"))
    if isinstance(a.streams, Streams):
        model.spread = StreamProjections(False, **vars(a.streams), **options("spread"))
        model.merge = StreamProjections(True, **vars(a.streams), **options("merge"))
    model.layers = [
        layers.DecoderBlock(
            stages=[[with_layer(branch) for branch in stage] for stage in block.stages],
            per_layer_inputs=a.per_layer_inputs,
            output_scalar=block.output_scalar,
            dropout=block.dropout,
            streams=a.streams,
            **options(f"block_{index}"),
        )
        for index, block in enumerate(a.blocks)
    ]
    if isinstance(a.streams, HyperConnections):
        model.spread = RepeatedStreams(a.streams.count, **options("spread"))
        model.norm = built(
            HyperConnection(False, **vars(a.streams), **options("norm")), a.stream_width
        )
    else:
        model.norm = make_norm(a.norm, **options("norm"))
    model.lm_head = None if a.headless else make_head(model)

    table, coming = list(weights(a)), coming_quantization()
    for path, layer in model.top_layers().items():
        built(layer, a.stream_width if path.startswith(("layers", "merge")) else a.hidden_size)
        # Layer by layer, because on an accelerator even blank floats take their memory.
        if own := [w for w in table if w.path in coming and w.path.startswith(f"{path}.")]:
            for weight in own:
                make_quantized(model, weight, coming[weight.path])
            backend.retrack(layer)
    for weight in table:
        if weight.transposed and weight.path not in coming:
            backend.lay_out(model.layer(weight.path))


def make_embedding(model: Any) -> TokenEmbedding:
    a, options = model.architecture, _options(model, "embed_tokens")
    return TokenEmbedding(a.vocab_size, a.hidden_size, a.embedding_scale, **options)


def make_head(model: Any) -> OutputHead:
    a, options = model.architecture, _options(model, "lm_head")
    head = OutputHead(a.vocab_size, a.tied, a.logit_soft_cap, a.logit_scale, **options)
    if a.tied:  # for those who call it with hidden states alone. No graph relies on this.
        head.project = functools.partial(model.embed_tokens.__call__, reverse=True)
    return head


def make_quantized(model: Any, weight: Weight, parts: Sequence[Part]) -> QuantizedMatrix:
    """Replace a weight by a blank quantized one."""
    owner, _, name = weight.path.rpartition(".")
    return quantize_weight(model.layer(owner), name, parts, weight.matrix_shape)


def _options(model: Any, name: str) -> dict[str, Any]:
    kind = Blank if is_about_to_load() else keras.initializers.RandomNormal
    initializer = kind(stddev=model.architecture.initializer_range)
    return {"name": name, "dtype": model.policy, "kernel_initializer": initializer}
