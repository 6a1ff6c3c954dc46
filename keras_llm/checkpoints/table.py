"""The one table between our weights and a checkpoint's tensors, for import and for export."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any

import numpy as np

from keras_llm.architecture import Architecture, Weight
from keras_llm.architecture.parameters import weights
from keras_llm.families.family import TensorNames
from keras_llm.families.vision.config import VisionConfig

HEAD, SCORE = "lm_head.weight", "score.weight"  # a language model's, and a classifier's
PREFIX = re.compile(r"^((model|language_model|text_model|transformer|gpt_neox|backbone)\.)+")
VISION = re.compile(
    r"(vision_(tower|model|embedder)|visual|multi_modal_projector|connector|embed_vision)\."
)
AUDIO = re.compile(r"(audio_tower|embed_audio)\.")


@dataclass(frozen=True)
class Link:
    """A checkpoint's tensor is `weight[region]`, transposed or not. `name` has no prefix.

    With an `order`, the tensor's entry i along `axis` is the region's entry `order[i]`.
    """

    name: str
    shape: tuple[int, ...]
    region: Any = ...
    transposed: bool = False
    order: np.ndarray | None = None
    axis: int = 0

    def view(self, weight: np.ndarray) -> np.ndarray:
        """The tensor within the weight, but in our order."""
        part = weight[self.region]
        part = part.swapaxes(-1, -2) if self.transposed and part.ndim > 1 else part
        return part.reshape(self.shape) if len(self.shape) > part.ndim else part  # a convolution's

    def in_their_order(self, array: np.ndarray, axis: int) -> np.ndarray:
        return array if self.order is None else array.take(self.order, axis)

    def in_our_order(self, array: np.ndarray, axis: int) -> np.ndarray:
        return array if self.order is None else array.take(np.argsort(self.order), axis)


def embedding_link(
    architecture: Architecture, names: TensorNames, present: Collection[str] | None = None
) -> Link:
    return next(weight_table(architecture, names, present))[1][0]


def weight_table(
    architecture: Architecture, names: TensorNames, present: Collection[str] | None = None
) -> Iterator[tuple[Weight, list[Link]]]:
    """Each weight and its tensors. `present` tells how a checkpoint at hand stores its experts."""

    def rename(path: str) -> str:
        steps = [_as_in_torch(path)]
        for pattern, replacement in names.renames.items():
            steps.append(re.sub(pattern, replacement, steps[-1]))
        # transformers can also save experts under its own, more regular, names.
        known = steps if present and re.search(r"\.(experts|gate)\.", path) else []
        return next((name for name in reversed(known) if name in (present or ())), steps[-1])

    def links(weight: Weight) -> Iterator[Link]:
        if weight.role == "head" and weight.transposed:
            yield Link(HEAD, weight.shape[::-1], transposed=True)
        elif weight.role == "experts":
            yield from of_experts(weight)
        elif weight.shards and rename(weight.path) not in (present or ()):
            (rows, width), stem = weight.shape, rename(weight.path).removesuffix(".weight")
            for index, start in enumerate(range(0, rows, height := -(-rows // weight.shards))):
                shape = min(height, rows - start), width
                yield Link(f"{stem}.shard_{index}.weight", shape, slice(start, start + height))
        else:
            yield from _plain_links(weight, rename, by_input=names.conv1d)

    def of_experts(weight: Weight) -> Iterator[Link]:
        (owner, _, leaf), name = weight.path.rpartition("."), rename(weight.path)
        count, rows, columns = weight.shape
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        stacked = names.stacked_experts
        if present and (name in present or rename(f"{owner}.0.{parts[0]}.kernel") in present):
            stacked = name in present
        if stacked and names.experts_by_input:
            yield Link(name, (count, columns, rows), transposed=True, axis=2)
        elif stacked:
            yield Link(name, weight.shape, axis=1)
        else:
            height = rows // len(parts)
            for expert, (index, part) in product(range(count), enumerate(parts)):
                region = (expert, slice(index * height, (index + 1) * height))
                yield Link(rename(f"{owner}.{expert}.{part}.kernel"), (height, columns), region)

    orders = names.orders(architecture)
    return ((weight, _ordered(links(weight), orders)) for weight in weights(architecture))


def tower_table(
    vision: VisionConfig, present: Collection[str] = ()
) -> Iterator[tuple[Weight, list[Link]]]:
    """`weight_table`, for a tower. A checkpoint at hand may have the names of its modules."""
    names = vision.family.tensors

    def rename(path: str) -> str:
        name = names.name_of(_as_in_torch(path))
        return names.module_of(name) if names.module_of(name) in present else name

    orders = names.orders(vision.tower)
    for weight in vision.tower.weights():
        by_input = bool(names.by_input and names.by_input in rename(weight.path))
        yield weight, _ordered(_plain_links(weight, rename, by_input), orders)


def _as_in_torch(path: str) -> str:
    return re.sub(r"\.(kernel|(table\.)?embeddings)$", ".weight", path)


def _plain_links(weight: Weight, rename: Callable[[str], str], by_input: bool) -> Iterator[Link]:
    """One for each part of a fused projection, unless it is stored `by_input`, as we hold it."""
    if by_input or not (weight.parts or weight.transposed):
        yield Link(rename(weight.path), weight.shape, axis=-1)
        return
    owner, _, leaf = weight.path.rpartition(".")
    parent, _, layer = owner.rpartition(".")
    widths: Counter[str] = Counter()
    for part, width in (weight.parts or {layer: weight.shape[-1]}).items():
        widths[rename(f"{parent}.{part}.{leaf}")] += width
    for name, end in zip(widths, accumulate(widths.values()), strict=True):
        shape = widths[name], *(weight.input_shape or weight.shape[:-1])
        yield Link(name, shape, (..., slice(end - widths[name], end)), transposed=True)


def _ordered(links: Iterable[Link], orders: Mapping[str, np.ndarray]) -> list[Link]:
    def order_of(link: Link) -> np.ndarray | None:
        return next((order for word, order in orders.items() if word in link.name), None)

    return [replace(link, order=order_of(link)) if orders else link for link in links]
