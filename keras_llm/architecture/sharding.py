"""The one table from weights' logical axes to a mesh of devices."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from keras_llm.architecture.base import KINDS
from keras_llm.architecture.weights import Weight

# The mesh's axis that splits each logical axis of a weight. So a branch's first projections are
# split by output and its last by input.
MESH_AXES = {
    "heads": "tensor",
    "mlp": "tensor",
    "channels": "tensor",
    "experts": "experts",
    "embed": "fsdp",
    "vocab": "fsdp",
}
BATCH_AXES = ("data", "fsdp", "experts")  # only tensor-parallel devices see the same rows

Mesh = Mapping[str, int]  # the size of each axis. One that is left out is 1
Split = list[list[str]]  # for each axis of a tensor, those of the mesh that split it


def logical_axes() -> dict[str, tuple[str, ...]]:
    """All that the dials declare, by a pattern of variables' paths."""
    return {
        f"(^|.*/){end}": names
        for kind in KINDS.values()
        for end, names in kind.logical_axes.items()
    }


def split_of(path: str, shape: Sequence[int], mesh: Mesh) -> Split:
    """Vectors stay whole. FSDP also splits a matrix that declares no axes."""
    declared = (names for pattern, names in logical_axes().items() if re.fullmatch(pattern, path))
    names = next((names for names in declared if len(names) == len(shape)), [""] * len(shape))
    wanted = [MESH_AXES.get(name, "") for name in names]
    split = [[axis] if axis != "fsdp" and mesh.get(axis, 1) > 1 else [] for axis in wanted]
    for name, size, axes in zip(names, shape, split, strict=True):
        if size % devices_in(axes, mesh):
            raise ValueError(
                f"{devices_in(axes, mesh)} devices cannot divide the {name} axis of {path}, whose "
                f"size is {size}."
            )
    # FSDP gathers a weight before using it, so any axis will do if its own does not divide.
    parts = [devices_in([*axes, "fsdp"], mesh) for axes in split]
    fitting = [index for index, size in enumerate(shape) if size % parts[index] == 0]
    if fitting and len(shape) > 1 and mesh.get("fsdp", 1) > 1:
        split[max(fitting, key=lambda i: (wanted[i] == "fsdp", shape[i]))].append("fsdp")
    return split


def held_by_device(table: Iterable[Weight], mesh: Mesh) -> int:
    """How many of these weights' numbers each device has."""
    alike = Counter((re.sub(r"\.(\d+\.)?", "/", weight.path), weight.shape) for weight in table)
    return sum(
        count * math.prod(shape) // devices_in([*chain(*split_of(path, shape, mesh))], mesh)
        for (path, shape), count in alike.items()
    )


def devices_in(axes: Sequence[str], mesh: Mesh) -> int:
    return math.prod(mesh.get(axis, 1) for axis in axes)
