"""The one table between our weights and a checkpoint's tensors, for import and for export."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any

import numpy as np

from keras_llm.architecture import Architecture, Weight
from keras_llm.architecture.parameters import weights
from keras_llm.families.family import TensorNames

HEAD, SCORE = "lm_head.weight", "score.weight"  # a language model's, and a classifier's
PREFIX = re.compile(r"^((model|language_model|transformer|gpt_neox|backbone)\.)+")
OTHER_MODALITY = re.compile(
    r"(vision_(tower|model|embedder)|visual|multi_modal_projector|audio_tower|embed_(vision|audio))\."
)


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
        return part.swapaxes(-1, -2) if self.transposed and part.ndim > 1 else part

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
        steps = [re.sub(r"\.(kernel|(table\.)?embeddings)$", ".weight", path)]
        for pattern, replacement in names.renames.items():
            steps.append(re.sub(pattern, replacement, steps[-1]))
        # transformers can also save experts under its own, more regular, names.
        known = steps if present and re.search(r"\.(experts|gate)\.", path) else []
        return next((name for name in reversed(known) if name in (present or ())), steps[-1])

    def links(weight: Weight) -> Iterator[Link]:
        owner, _, leaf = weight.path.rpartition(".")
        if weight.role == "head" and weight.transposed:
            yield Link(HEAD, weight.shape[::-1], transposed=True)
        elif weight.role == "experts":
            yield from of_experts(weight)
        elif weight.shards and rename(weight.path) not in (present or ()):
            (rows, width), stem = weight.shape, rename(weight.path).removesuffix(".weight")
            for index, start in enumerate(range(0, rows, height := -(-rows // weight.shards))):
                shape = min(height, rows - start), width
                yield Link(f"{stem}.shard_{index}.weight", shape, slice(start, start + height))
        elif names.conv1d or not (weight.parts or leaf == "kernel"):
            yield Link(rename(weight.path), weight.shape, axis=-1)
        else:
            parent, _, layer = owner.rpartition(".")
            widths: Counter[str] = Counter()
            for part, width in (weight.parts or {layer: weight.shape[-1]}).items():
                widths[rename(f"{parent}.{part}.{leaf}")] += width
            for name, end in zip(widths, accumulate(widths.values()), strict=True):
                region = (..., slice(end - widths[name], end))
                yield Link(name, (widths[name], *weight.shape[:-1]), region, transposed=True)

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

    def ordered(link: Link) -> Link:
        order = next((order for word, order in orders.items() if word in link.name), None)
        return link if order is None else replace(link, order=order)

    orders = names.orders(architecture)
    return ((weight, list(map(ordered, links(weight)))) for weight in weights(architecture))
