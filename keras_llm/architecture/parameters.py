"""Every weight of an architecture, as its dials declare them."""

import math
from collections.abc import Iterator

from keras_llm.architecture.decoder import Architecture
from keras_llm.architecture.hyper_connections import CONNECTED, HyperConnections
from keras_llm.architecture.streams import Streams
from keras_llm.architecture.weights import Weight, under

_PER_LAYER, _STREAMS = "per-layer embeddings", "streams"


def count_parameters(architecture: Architecture) -> int:
    return sum(math.prod(weight.shape) for weight in weights(architecture) if weight.learned)


def weights(a: Architecture) -> Iterator[Weight]:
    width, side = a.hidden_size, a.per_layer_inputs
    scores = a.tied and not a.headless
    table = Weight("embeddings", (a.vocab_size, width), role="head" if scores else "embedding")
    yield from under("embed_tokens.table", [table], "embeddings")
    if not (a.tied or a.headless):
        head = Weight("kernel", (width, a.vocab_size), role="head")
        yield from under("lm_head.project", [head], "output head")
    if a.learned_positions:
        yield Weight("embed_positions.embeddings", (a.context, width), component="embeddings")
    if side:
        yield from under("per_layer", side.embedding_weights(width, len(a.blocks)), _PER_LAYER)
    if isinstance(a.streams, Streams):
        for end in ("spread", "merge"):
            yield from under(end, a.streams.projection_weights(width), _STREAMS)
    for index, block in enumerate(a.blocks):
        yield from under(f"layers.{index}", block.weights(width))
        if side:
            yield from under(f"layers.{index}.per_layer", side.gate_weights(width), _PER_LAYER)
        if isinstance(a.streams, Streams):
            yield from under(f"layers.{index}.altup", a.streams.mixing_weights(width), _STREAMS)
        elif a.streams:
            for name in filter(None, (CONNECTED.get(branch.name) for branch in block.branches)):
                yield from under(f"layers.{index}.{name}", a.streams.weights(width, True), _STREAMS)
    if isinstance(a.streams, HyperConnections):
        yield from under("norm", a.streams.weights(width, False), _STREAMS)
    else:
        yield from a.norm.weights("norm", width)
