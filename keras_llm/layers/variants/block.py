"""A block of any stages: output norms, parallel branches, per-layer inputs and several streams."""

from dataclasses import replace
from itertools import chain
from typing import Any

import keras
from keras import ops

from keras_llm.architecture import Branch, Streams
from keras_llm.architecture.block import ATTENTION, MLP
from keras_llm.architecture.hyper_connections import CONNECTED
from keras_llm.backends import Tensor
from keras_llm.layers.base import built, maybe
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.variants.hyper_connections import HyperConnection
from keras_llm.layers.variants.per_layer import PerLayerGate
from keras_llm.layers.variants.streams import StreamMixer


def build(block: Any, width: int) -> None:
    """What a block has besides its branches and their norms."""
    block.output_dropout = block.dropout(block.dropout_rate)
    if block.per_layer_inputs:
        gate = PerLayerGate(**vars(block.per_layer_inputs), **block.options("per_layer"))
        block.per_layer = built(gate, width)
    if block.output_scalar:
        block.layer_scalar = block.add_weight((1,), "ones", trainable=False, name="layer_scalar")
    if isinstance(block.streams, Streams):
        block.altup = built(StreamMixer(**vars(block.streams), **block.options("altup")), width)
    elif block.streams:
        for name in filter(None, (CONNECTED.get(branch.name) for branch in chain(*block.stages))):
            connection = HyperConnection(True, **vars(block.streams), **block.options(name))
            setattr(block, name, built(connection, block.streams.count * width))


def call(block: Any, x: Tensor, context: ForwardContext, training: bool | None) -> Tensor:
    """`DecoderBlock.call`, with every dial."""
    if has_altup := isinstance(block.streams, Streams):
        predicted = block.altup.predict(x, training)
        x = predicted[block.streams.active]

    for stage in block.stages:
        stream, inputs = x, dict[Any, Tensor]()
        for branch in stage:
            before, after = (getattr(block, name) for name in branch.norms)
            connection = getattr(block, CONNECTED.get(branch.name, ""), None)
            read, shares = connection(stream) if connection else (stream, None)
            inputs[branch.name] = maybe(before, inputs.get(branch.before, read))
            y, name = _body(block, branch, inputs[branch.name], context), site_name(block, branch)
            y = maybe(after, context.site(f"{name}.output", y))
            y = maybe(block.output_dropout, y, training=training)
            y = y if branch.scale == 1 else y * branch.scale
            y = connection.to_streams(y, shares) if connection else y
            is_altered = after or connection or branch.scale != 1
            x = x + (context.site(f"{name}.added", y) if is_altered else y)
            x = x if branch.stream_scale == 1 else x * branch.stream_scale

    if has_altup:
        streams = block.altup.correct(predicted, x, training)
        if block.per_layer_inputs:  # every stream but the first gains it
            gain = block.per_layer(block.altup.for_the_gate(streams), context.per_layer_input)
            streams = [streams[0], *(stream + gain for stream in streams[1:])]
        x = ops.concatenate(streams, axis=-1)
    elif block.per_layer_inputs:
        x = x + block.per_layer(x, context.per_layer_input)
    return ops.multiply(x, block.layer_scalar) if block.output_scalar else x


def mixer_name(block: Any) -> str:
    """How the names of its sites begin. A recurrent layer has a `site_name` of its own."""
    return getattr(block.self_attn, "site_name", "attention")


def site_name(block: Any, branch: Branch) -> str:
    return mixer_name(block) if branch.name == ATTENTION else branch.name


def _body(block: Any, branch: Branch, x: Tensor, context: ForwardContext) -> Tensor:
    body = getattr(block, branch.name)
    if branch.name == ATTENTION:
        return call_in(context, body, x)
    own = replace(context, cache=context.cache and context.cache.within(branch.cache_prefix))
    own = own if branch.name == MLP else own.within(f"{branch.name}.")
    return call_in(own, body, x, mixes=getattr(getattr(body, "dials", None), "mixes_tokens", False))


# A Keras graph has only tensors for edges, so there a block takes its context as keywords.
# Saved graphs hold their names.


def connect(context: ForwardContext, block: Any, x: Tensor) -> Tensor:
    """Make a block a node of a Keras graph."""
    edges = {"per_layer_input": context.per_layer_input, "lengths": context.lengths}
    edges |= {"memory": context.shared_kv, "return_memory": context.lends_kv or None}
    if not hasattr(block, "stages"):  # a layer of the user's, in a block's place
        return block(x)
    x = block(x, **{name: edge for name, edge in edges.items() if edge is not None})
    if context.lends_kv:
        x, context.shared_kv = x
    return x


def context_in_graph(edges: dict[str, Any], training: bool | None) -> ForwardContext:
    fields = {name: edge for name, edge in edges.items() if name != "memory"}
    return ForwardContext(**fields, shared_kv=edges.get("memory"), training=training)


def shared_kv_spec(x: Tensor) -> tuple[Tensor, ...]:
    keys, values = (keras.KerasTensor((x.shape[0], None, x.shape[1], None), x.dtype) for _ in "kv")
    return keys, values, keras.KerasTensor((None, x.shape[1]), "int32")
