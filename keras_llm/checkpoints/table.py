"""The one table between our weights and a checkpoint's tensors, for import and for export."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_llm.architecture import Architecture, Weight
from keras_llm.architecture.parameters import weights
from keras_llm.families.family import TensorNames

HEAD, SCORE = "lm_head.weight", "score.weight"  # a language model's, and a classifier's
PREFIX = re.compile(r"^((model|language_model|transformer)\.)+")
OTHER_MODALITY = re.compile(
    r"(vision_tower|vision_model|visual|multi_modal_projector|audio_tower|embed_(vision|audio))\."
)


@dataclass(frozen=True)
class Link:
    """A checkpoint's tensor is `weight[region]`, transposed or not. `name` has no prefix."""

    name: str
    shape: tuple[int, ...]
    region: Any = ...
    transposed: bool = False

    def view(self, weight: np.ndarray) -> np.ndarray:
        """The tensor within the weight: read it to export, and write to it to import."""
        return weight[self.region].T if self.transposed else weight[self.region]


def embedding_link(
    architecture: Architecture, names: TensorNames, present: Collection[str] | None = None
) -> Link:
    return next(weight_table(architecture, names, present))[1][0]


def weight_table(
    architecture: Architecture, names: TensorNames, present: Collection[str] | None = None
) -> Iterator[tuple[Weight, list[Link]]]:
    """Each weight and its tensors. `present` tells how a checkpoint at hand stores its experts."""

    def rename(path: str) -> str:
        plain = path = re.sub(r"\.(kernel|(table\.)?embeddings)$", ".weight", path)
        for pattern, replacement in names.renames.items():
            path = re.sub(pattern, replacement, path)
        # transformers can also save under its own, more regular, names.
        return plain if present and path not in present and plain in present else path

    def links(weight: Weight) -> Iterator[Link]:
        owner, _, leaf = weight.path.rpartition(".")
        if weight.role == "head" and weight.transposed:
            yield Link(HEAD, weight.shape[::-1], transposed=True)
        elif weight.role == "experts":
            if names.stacked_experts if present is None else rename(weight.path) in present:
                yield Link(rename(weight.path), weight.shape)
                return
            count, rows, columns = weight.shape
            parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            height = rows // len(parts)
            for expert in range(count):
                for index, part in enumerate(parts):
                    region = (expert, slice(index * height, (index + 1) * height))
                    yield Link(rename(f"{owner}.{expert}.{part}.kernel"), (height, columns), region)
        elif names.conv1d or not (weight.parts or leaf == "kernel"):
            yield Link(rename(weight.path), weight.shape)
        else:
            parent, _, layer = owner.rpartition(".")
            start = 0
            for part, width in (weight.parts or {layer: weight.shape[-1]}).items():
                name, shape = rename(f"{parent}.{part}.{leaf}"), (width, *weight.shape[:-1])
                yield Link(name, shape, (..., slice(start, start + width)), transposed=True)
                start += width

    return ((weight, list(links(weight))) for weight in weights(architecture))
