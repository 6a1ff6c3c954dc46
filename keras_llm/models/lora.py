"""Gives a decoder's projections adapters, and merges adapters into its weights."""

from __future__ import annotations

import random
from collections.abc import Collection, Iterator

import keras
import numpy as np

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import weights
from keras_llm.backends import backend
from keras_llm.checkpoints.adapters import Adapter, Pair, merged
from keras_llm.checkpoints.table import HEAD, Link, weight_table
from keras_llm.layers.alterations import quick_collections
from keras_llm.layers.lora import LowRank
from keras_llm.models import quantizing
from keras_llm.models.decoder import Decoder
from keras_llm.support.fields import Config


def _table(decoder: Decoder) -> Iterator[tuple[Weight, list[Link]]]:
    return weight_table(decoder.architecture, decoder.config.family.tensors)


def _owner(decoder: Decoder, weight: Weight) -> keras.Layer:
    return decoder.weight(weight.path.rpartition(".")[0])


def in_use(decoder: Decoder) -> list[LowRank]:
    owners = (_owner(decoder, w) for w in weights(decoder.architecture) if w.adapted)
    return [owner.adapter for owner in owners if owner.adapter.parts]


def enable(
    decoder: Decoder,
    rank: int,
    alpha: float | None = None,
    targets: Collection[str] | None = None,
    seed: int | None = None,
) -> None:
    given = Config({"rank": rank, "alpha": alpha}, {})
    rank = given.count("rank", most=4096)
    scale = (given.optional_number("alpha") or 2.0 * rank) / rank
    if in_use(decoder):
        raise ValueError("This model has adapters already. Call merge_lora first.")
    if quantizing.describe_quantization(decoder):
        raise ValueError("Keras' int8 and int4 take no adapters. Use q8 or q4.")
    projections = [(weight, links) for weight, links in _table(decoder) if weight.adapted]
    known = list(dict.fromkeys(_part(link) for _, links in projections for link in links))
    targets = known if targets is None else [targets] if isinstance(targets, str) else targets
    if not targets or set(targets) - set(known):
        raise ValueError(f"targets is {targets!r}, but must list some of {', '.join(known)}.")

    floats = {w.path: decoder.weight(w.path) for w, _ in _table(decoder) if not decoder.packed(w)}
    trained = [path for path, variable in floats.items() if variable.trainable]
    blocks = [variable for block in decoder.layers for variable in block.weights]
    if not any(variable.trainable for variable in blocks):  # frozen by hand, to make way for LoRA
        for layer in (*decoder.models(), *decoder.layers):
            layer.trainable = True
    chosen = [
        (weight, links)
        for weight, links in projections
        if _owner(decoder, weight).trainable and any(_part(link) in targets for link in links)
    ]
    if not chosen:
        raise ValueError(f"Every layer that has {', '.join(targets)} is frozen.")
    decoder.frozen_for_lora = trained
    for variable in floats.values():
        variable.trainable = False
    draws = np.random.default_rng(random.getrandbits(32) if seed is None else seed)
    for weight, links in chosen:
        adapter, inputs = _owner(decoder, weight).adapter, weight.shape[0]
        widths = [link.shape[0 if link.transposed else 1] for link in links]
        names = [link.name if _part(link) in targets else None for link in links]
        with decoder.beside():
            adapter.allocate(inputs, rank, scale, widths, names)
        for *_, a, _ in adapter.pairs():
            backend.assign(a, draws.uniform(-1, 1, a.shape) * inputs**-0.5)  # as PEFT starts
    decoder.changed()


def _part(link: Link) -> str:
    return link.name.split(".")[-2]


def snapshot(decoder: Decoder) -> Adapter:
    links = {link.name: link for weight, own in _table(decoder) if weight.adapted for link in own}
    value = backend.to_numpy
    return {
        name: Pair(value(a).T, links[name].in_their_order(value(b).T, 0), adapter.scale)
        for adapter in in_use(decoder)
        for _, name, a, b in adapter.pairs()
    }


def remove(decoder: Decoder) -> None:
    with quick_collections():
        for adapter in in_use(decoder):
            adapter.clear()
    for path in decoder.frozen_for_lora:
        decoder.weight(path).trainable = decoder.weight(path.rpartition(".")[0]).trainable
    decoder.frozen_for_lora = []
    decoder.changed()


def merge(decoder: Decoder, adapter: Adapter) -> None:
    """An adapter on a tied head unties it."""
    if quantizing.mode_of(decoder):
        raise ValueError("A quantised model takes no adapter. Load it first, then quantise.")
    decoder.provenance.sample = None
    if decoder.architecture.tied and HEAD in adapter:
        decoder.untie()
    for weight, links in _table(decoder):
        if any(link.name in adapter for link in links):
            variable = decoder.weight(weight.path)
            backend.assign(variable, merged(backend.to_numpy(variable), links, adapter))


class Merged:
    """Reads weights with the adapters added, and leaves the model as it is."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.adapter = decoder, snapshot(decoder)
        self.links = {weight.path: links for weight, links in _table(decoder)}

    def __call__(self, weight: Weight) -> np.ndarray:
        return merged(self.decoder.value(weight), self.links[weight.path], self.adapter)
