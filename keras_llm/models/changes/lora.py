"""Gives a decoder's projections adapters, and merges adapters into its weights."""

import random
from collections.abc import Collection, Iterator, Sequence

import keras
import numpy as np

from keras_llm.architecture import Weight
from keras_llm.backends import backend
from keras_llm.checkpoints.adapters import Adapter, Change, merged
from keras_llm.checkpoints.table import HEAD, VISION, Link, tower_table, weight_table
from keras_llm.families import ModelConfig
from keras_llm.families.vision.config import VisionConfig
from keras_llm.layers.storage.lora import TokenRows
from keras_llm.layers.storage.quantized import quick_collections
from keras_llm.models.changes import quantizing, vocabulary
from keras_llm.models.decoder import Decoder
from keras_llm.utils.fields import Config


def _table(decoder: Decoder) -> Iterator[tuple[Weight, list[Link]]]:
    there = {weight.path for weight in decoder.table_with_tower()}
    table = _links(decoder.config, decoder.vision if decoder.vision_tower else None)
    return ((weight, links) for weight, links in table if weight.path in there)


def _links(config: ModelConfig, vision: VisionConfig | None) -> Iterator[tuple[Weight, list[Link]]]:
    yield from weight_table(config.architecture, config.family.tensors)
    yield from tower_table(vision) if vision else ()


def refuse_more(decoder: Decoder) -> None:
    if decoder.lora_layers():
        quantized = (
            "Start from what save_pretrained writes, which is also in a run's output folder."
        )
        advice = quantized if quantizing.mode_of(decoder) else "Call merge_lora first."
        raise ValueError(f"This model has adapters already. {advice}")


def checked_targets(
    config: ModelConfig, targets: Collection[str] | None, vision: VisionConfig | None = None
) -> Collection[str]:
    table = _links(config, vision)
    known = [*dict.fromkeys(_part(link) for w, links in table if w.adapted for link in links)]
    targets = known if targets is None else [targets] if isinstance(targets, str) else targets
    if not targets or set(targets) - set(known):
        raise ValueError(f"targets is {targets!r}, but must list some of {', '.join(known)}.")
    return targets


def enable(
    decoder: Decoder,
    rank: int,
    alpha: float | None = None,
    targets: Collection[str] | None = None,
    seed: int | None = None,
    token_ids: Sequence[int] = (),
) -> None:
    """Add LoRA, and freeze the rest. The embeddings of `token_ids` are trained too."""
    given = Config({"rank": rank, "alpha": alpha})
    rank = given.count("rank", most=4096)
    scale = (given.optional_number("alpha") or 2.0 * rank) / rank
    refuse_more(decoder)
    projections = [(weight, links) for weight, links in _table(decoder) if weight.adapted]
    targets = checked_targets(
        decoder.config, targets, decoder.vision if decoder.vision_tower else None
    )

    floats = {
        w.path: decoder.weight(w.path) for w, _ in _table(decoder) if not decoder.quantized(w)
    }
    trained = [path for path, variable in floats.items() if variable.trainable]
    blocks = [variable for block in decoder.layers for variable in block.weights]
    if not any(variable.trainable for variable in blocks):  # frozen by hand, to make way for LoRA
        for layer in (*decoder.models(), *decoder.layers):
            layer.trainable = True
    chosen = [
        (weight, links)
        for weight, links in projections
        if decoder.owner(weight.path).trainable and any(_part(link) in targets for link in links)
    ]
    if not chosen:
        raise ValueError(f"Every layer that has {', '.join(targets)} is frozen.")
    decoder.frozen_for_lora = trained
    for variable in floats.values():
        variable.trainable = False
    draws = np.random.default_rng(random.getrandbits(32) if seed is None else seed)
    for weight, links in chosen:
        adapter, inputs = decoder.owner(weight.path).adapter, weight.shape[0]
        widths = [link.shape[0 if link.transposed else 1] for link in links]
        names = [link.name if _part(link) in targets else None for link in links]
        with decoder.on_its_device():
            adapter.allocate(inputs, rank, scale, widths, names)
        for *_, a, _ in adapter.pairs():
            backend.assign(a, draws.uniform(-1, 1, a.shape) * inputs**-0.5)  # as PEFT starts
    for weight, own in zip(vocabulary.tables(decoder), decoder.token_rows(), strict=True):
        if token_ids:
            _hold_rows(
                decoder, weight, own, token_ids, vocabulary.rows_of(decoder, weight, token_ids)
            )
    decoder.changed()


def _hold_rows(
    decoder: Decoder, weight: Weight, own: TokenRows, ids: Sequence[int], rows: np.ndarray
) -> None:
    own.trainable = True
    with decoder.on_its_device():
        own.allocate(ids, rows.shape[1], weight.path.partition(".")[0] + "_rows")
    backend.assign(own.rows, np.array(rows))


def _part(link: Link) -> str:
    return link.name.replace(".linear.", ".").split(".")[-2]  # Gemma 4's tower wraps each


def snapshot(decoder: Decoder) -> Adapter:
    table, value = {weight.path: links for weight, links in _table(decoder)}, backend.to_numpy
    links, found = {link.name: link for own in table.values() for link in own}, Adapter()
    for adapter in decoder.lora_layers():
        for _, name, a, b in adapter.pairs():
            theirs, by_input = links[name].in_their_order(value(b).T, 0), not links[name].transposed
            found[name] = Change(value(a).T, theirs, adapter.scale, by_input=by_input)
    for weight, own in zip(vocabulary.tables(decoder), decoder.token_rows(), strict=True):
        if own.ids:
            found[table[weight.path][0].name] = Change(ids=own.ids, rows=value(own.rows))
    return found


def remove(decoder: Decoder) -> None:
    with quick_collections():
        rows: list[keras.Layer] = [own for own in decoder.token_rows() if own.ids]
        for adapter in decoder.lora_layers() + rows:
            adapter.clear()
    for path in decoder.frozen_for_lora:
        decoder.weight(path).trainable = decoder.owner(path).trainable
    decoder.frozen_for_lora = []
    decoder.changed()


def merge(decoder: Decoder, adapter: Adapter) -> None:
    """Add an adapter into the weights. One that changes a tied head alone unties it."""
    if quantizing.mode_of(decoder):
        raise ValueError(
            "Merging would round this quantized model again. save_pretrained and save_gguf write "
            "it with its adapter merged, and save keeps the two apart."
        )
    _make_room(decoder, adapter)
    decoder.provenance.sample = None
    if decoder.architecture.tied and HEAD in adapter:
        decoder.untie()
    for weight, links in _table(decoder):
        if any(link.name in adapter for link in links):
            variable = decoder.weight(weight.path)
            backend.assign(variable, merged(backend.to_numpy(variable), links, adapter))


def _make_room(decoder: Decoder, adapter: Adapter) -> None:
    """Grow the vocabulary for the tokens that came with an adapter."""
    a, tables = decoder.architecture, vocabulary.tables(decoder)
    names = {HEAD, *(links[0].name for weight, links in _table(decoder) if weight in tables)}
    size = max((adapter[name].height for name in names & adapter.keys()), default=0)
    if ids := range(a.vocab_size, size):
        vocabulary.set_rows(decoder, ids, np.zeros((len(tables), len(ids), a.hidden_size), "f4"))


def attach(decoder: Decoder, adapter: Adapter) -> None:
    """Load an adapter without merging it, as if it had been trained here."""
    table = {weight.path: links for weight, links in _table(decoder)}
    projections = {link.name: link for w, links in _table(decoder) if w.adapted for link in links}
    ends = [table[weight.path][0].name for weight in vocabulary.tables(decoder)]
    pairs = {name: change for name, change in adapter.items() if name in projections}
    if not pairs or any(
        change.base is not None
        or change.magnitude is not None
        or (name not in pairs and (name not in ends or change.a is not None))
        for name, change in adapter.items()
    ):
        raise ValueError(
            "A quantized model takes only plain LoRA on its blocks. Load this adapter first, and "
            "then quantize."
        )
    _make_room(decoder, adapter)
    if any(map(VISION.match, pairs)):
        decoder.vision_tower.trainable = True
    rank = max(len(change.a) for change in pairs.values() if change.a is not None)
    enable(decoder, rank, rank, {_part(projections[name]) for name in pairs})
    for own in decoder.lora_layers():
        for _, name, a, b in own.pairs():
            if (change := pairs.get(name)) and change.a is not None and change.b is not None:
                padding = 0, rank - len(change.a)
                ours = projections[name].in_our_order(change.b, 0)
                backend.assign(a, np.pad(change.a.T, [(0, 0), padding]))
                backend.assign(b, np.pad(ours.T * np.float32(change.scale), [padding, (0, 0)]))
    tables = vocabulary.tables(decoder)
    for name, weight, rows in zip(ends, tables, decoder.token_rows(), strict=True):
        if (change := adapter.get(name)) and change.rows is not None:
            _hold_rows(decoder, weight, rows, change.ids, change.rows)
    decoder.changed()


class Merged:
    """Reads weights with the adapters added, and leaves the model as it is."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.adapter = decoder, snapshot(decoder)
        self.links = {weight.path: links for weight, links in _table(decoder)}

    def __call__(self, weight: Weight) -> np.ndarray:
        return merged(self.decoder.value(weight), self.links[weight.path], self.adapter)
