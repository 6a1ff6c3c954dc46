"""Adapters that are kept apart under names, so that each request can choose one."""

import hashlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_llm.backends.cpu.layout import STRIP
from keras_llm.checkpoints import adapters
from keras_llm.checkpoints.source import Source
from keras_llm.checkpoints.table import Link, weight_table
from keras_llm.families.generation_fields import end_ids_in
from keras_llm.layers.linear import Linear
from keras_llm.layers.storage.lora_stacks import LoraStacks, Stack
from keras_llm.models.decoder import Decoder
from keras_llm.text.tokenizer import codec_of


@dataclass(frozen=True, eq=False)
class NamedAdapter:
    """Plain LoRA on a model's blocks.

    Attributes:
        pairs: A and B as a `Stack` has them, by the path of the kernel that they add to.
        digest: Of its name and its weights. Prefixes are kept under it.
        ends: The tokens that it was taught to stop at.
        templates: The chat templates that it was trained with, if it names any.
    """

    rank: int
    pairs: Mapping[str, tuple[np.ndarray, np.ndarray]]
    digest: bytes
    ends: frozenset[int]
    templates: Mapping[str, str]


def named(decoder: Decoder, name: Any) -> NamedAdapter:
    if not isinstance(name, str) or name not in decoder.adapters:
        loaded = ", ".join(decoder.adapters) or "none"
        raise ValueError(
            f"adapter is {name!r:.60}, but those with a name are: {loaded}. Call "
            "load_adapter(source, name=...) first."
        )
    return decoder.adapters[name]


def chosen(decoder: Decoder, given: Any, prompts: int) -> list[NamedAdapter | None]:
    """The option `adapter`, for each prompt."""
    names = given if isinstance(given, list | tuple) else [given] * prompts
    if len(names) != prompts:
        raise ValueError(f"There are {prompts} prompts, and adapter lists {len(names)}.")
    return [None if name is None else named(decoder, name) for name in names]


def _projections(decoder: Decoder) -> dict[str, list[Link]]:
    table = weight_table(decoder.architecture, decoder.config.family.tensors)
    return {w.path: links for w, links in table if w.adapted and w.path.startswith("layers.")}


def _sizes(link: Link) -> tuple[int, int]:
    """Its outputs and its inputs."""
    return (link.shape[0], link.shape[1]) if link.transposed else (link.shape[1], link.shape[0])


def read(decoder: Decoder, files: Source, name: str) -> NamedAdapter:
    if not (isinstance(name, str) and name):
        raise ValueError(f"An adapter's name is a string that is not empty, and not {name!r}.")
    changes = adapters.read_adapter(files, decoder.config, decoder.vision)
    projections = _projections(decoder)
    plain = {link.name for links in projections.values() for link in links}
    for tensor, change in changes.items():
        if tensor not in plain or change.base is not None or change.magnitude is not None:
            raise ValueError(
                f"Only plain LoRA on the text model's blocks can have a name, and {files.name} "
                f"changes {tensor} otherwise. Without a name, it is merged into the weights."
            )
    rank = max(len(change.a) for change in changes.values() if change.a is not None)
    rank, pairs, digest = rank + -rank % STRIP, {}, hashlib.sha256(name.encode())
    for path, links in projections.items():
        if any(link.name in changes for link in links):
            halves = [_halves(changes.get(link.name), link, rank) for link in links]
            pairs[path] = np.stack([a for a, _ in halves], 1), np.hstack([b for _, b in halves])
            digest.update(b"".join([path.encode(), *(half.tobytes() for half in pairs[path])]))
    templates = codec_of(tokenizer).templates if (tokenizer := files.tokenizer()) else {}
    own_ends = frozenset(end_ids_in(files.generation_config()))
    return NamedAdapter(rank, pairs, digest.digest(), own_ends, templates)


def _halves(change: adapters.Change | None, link: Link, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """[rank, in] and [rank, out], with zeros for the ranks that it lacks."""
    b, a = (np.zeros((rank, size), "float32") for size in _sizes(link))
    if change and change.a is not None and change.b is not None:
        a[: len(change.a)] = change.a
        b[: len(change.a)] = link.in_our_order(change.b, 0).T * np.float32(change.scale)
    return a, b


def stacks_of(decoder: Decoder, is_exact: bool) -> LoraStacks | None:
    """Of its named adapters, for its layers as they are now.

    A step reads all of each row's adapter, so float16 makes it quicker.
    """
    if not (every := list(decoder.adapters.values())):
        return None
    starts = itertools.accumulate((each.rank for each in every), initial=0)
    places = {each.digest: (at, each.rank) for each, at in zip(every, starts, strict=False)}
    by_layer, by_block = dict[int, Stack](), dict[int, dict[str, Stack]]()
    dtype = "float32" if is_exact else "float16"
    there = {weight.path for weight in decoder.table()}
    for path, links in _projections(decoder).items():
        if not any(path in each.pairs for each in every):
            continue
        if path not in there or not isinstance(layer := decoder.owner(path), Linear):
            raise ValueError(f"A named adapter changes {path}, which this model has replaced.")
        halves = [each.pairs.get(path) or _zeros(links, each.rank) for each in every]
        joined = (np.concatenate(own, dtype=dtype) for own in zip(*halves, strict=True))
        a, b = (keras.Variable(own, dtype=dtype, trainable=False, autocast=False) for own in joined)
        _, index, inner = path.split(".", 2)
        by_layer[id(layer)] = stack = Stack(a, b, tuple(_sizes(link)[0] for link in links))
        by_block.setdefault(id(decoder.layers[int(index)]), {})[inner] = stack
    return LoraStacks(by_layer, by_block, places)


def _zeros(links: list[Link], rank: int) -> tuple[np.ndarray, np.ndarray]:
    outputs, inputs = zip(*map(_sizes, links), strict=True)
    return np.zeros((rank, len(links), inputs[0]), "f4"), np.zeros((rank, sum(outputs)), "f4")
