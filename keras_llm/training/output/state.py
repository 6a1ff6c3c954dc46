"""A training checkpoint's files, which any backend reads on any mesh.

`state.safetensors` is written last, and one rename replaces it whole. In format 1 it holds every
tensor. In format 2 it also lists files in a folder beside it, and a tensor may be a shard: its
name then ends in `@` and its offsets, as in `kernel@0,512`.
"""

import json
import math
import re
import secrets
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors

from keras_llm.backends import backend
from keras_llm.backends.sharding import Region, whole_of
from keras_llm.checkpoints.tensors import Stored, read_header
from keras_llm.checkpoints.writer import write_file
from keras_llm.utils.outputs import staged_file
from keras_llm.utils.swap import flush

_KEPT = "kept/"
_SHARD_FOLDER = "shards-[0-9a-f]{8}"
Tensors = dict[str, np.ndarray]


@dataclass
class Progress:
    """How far a run has come. The schedule and the place in the data follow from `step`.

    Attributes:
        identity: What must be the same for a run to be this one.
        best_loss: The lowest validation loss, or the highest reward with its sign turned.
        kept: What was learned of the starting model, which a resumed run may no longer have.
    """

    identity: dict[str, Any]
    step: int = 0
    best_loss: float | None = None
    kept: Tensors = field(default_factory=dict)


def variables_of(step: keras.Model) -> dict[str, keras.Variable]:
    """What training changes."""
    # Keras may number an optimizer's name, by how many the process has made.
    own = {re.sub(r"^([a-z_]+)_\d+/", r"\1/", v.path): v for v in step.optimizer.variables}
    return {v.path: v for v in step.trainable_weights} | own


def shard_name(name: str, region: Region) -> str:
    return f"{name}@{','.join(str(own.start) for own in region)}"


def new_shard_folder() -> str:
    return f"shards-{secrets.token_hex(4)}"


def shard_folders(path: Path) -> list[Path]:
    """Beside a checkpoint: its own, and any that a killed run has left."""
    return [one for one in path.parent.glob("shards-*") if re.fullmatch(_SHARD_FOLDER, one.name)]


def write_shards(file: Path, tensors: Tensors) -> None:
    """Nothing reads them until they are committed."""
    file.parent.mkdir(exist_ok=True)
    _write(file, tensors, "")
    flush(file)


def commit(path: Path, progress: Progress, tensors: Tensors, shard_files: Sequence[str]) -> None:
    about = {"format_version": 1, **vars(progress)}
    about |= {"format_version": 2, "shard_files": shard_files} if shard_files else {}
    tensors = tensors | {_KEPT + name: array for name, array in about.pop("kept").items()}
    with staged_file(path) as new:
        _write(new, tensors, json.dumps(about))
    for folder in shard_folders(path):
        if not any(name.startswith(folder.name) for name in shard_files):
            shutil.rmtree(folder, ignore_errors=True)


def _write(file: Path, tensors: Tensors, about: str) -> None:
    checksum = _checksum(about, (tensors[name] for name in sorted(tensors)))
    write_file(file, tensors, {"keras_llm": about, "crc32": checksum})


def _checksum(about: str, tensors: Iterable[np.ndarray]) -> str:
    value = zlib.crc32(about.encode())
    for tensor in tensors:
        value = zlib.crc32(np.ravel(tensor).view("uint8").data, value)
    return f"{value:08x}"


def _metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata() or {}


def _about(path: Path) -> dict[str, Any]:
    about = json.loads(_metadata(path).get("keras_llm", "{}"))
    names = about.get("shard_files", [])
    are_beside = all(re.fullmatch(rf"{_SHARD_FOLDER}/[\d-]+\.safetensors", name) for name in names)
    if about.get("format_version") not in (1, 2) or not are_beside:
        raise ValueError(f"{path} is not a checkpoint, or is a later keras_llm's.")
    return about


def _shard_files(path: Path) -> list[Path]:
    return [path.parent / name for name in _about(path).get("shard_files", [])]


def check_whole(path: Path) -> None:
    """Verify a checkpoint's checksums. Each process checks a share of its files."""
    _check_file(path)
    for file in _shard_files(path)[backend.process_index() :: backend.process_count()]:
        _check_file(file)


def _check_file(path: Path) -> None:
    """An earlier release's has no checksum, so only its size is checked."""
    advice = "Restore it from a copy, or start anew with --overwrite."
    if not path.is_file():
        raise FileNotFoundError(f"{path} is a part of the checkpoint, and is missing. {advice}")
    try:
        stored = sorted(read_header(path), key=lambda tensor: tensor.name)
    except ValueError as error:
        raise ValueError(f"{path} is truncated or damaged. {advice}") from error
    found, tensors = _metadata(path), (tensor.read() for tensor in stored)
    if "crc32" in found and found["crc32"] != _checksum(found.get("keras_llm", ""), tensors):
        raise ValueError(f"{path} is damaged: its checksum differs. {advice}")


def read_progress(path: Path) -> Progress:
    kept = {
        t.name.removeprefix(_KEPT): t.read() for t in read_header(path) if t.name.startswith(_KEPT)
    }
    about = _about(path)
    return Progress(about["identity"], about["step"], about["best_loss"], kept)


def restore_state(path: Path, step: keras.Model) -> None:
    """Each process reads only what it is to hold."""
    stored = defaultdict[str, list[tuple[Region, Stored]]](list)
    for tensor in (one for file in (path, *_shard_files(path)) for one in read_header(file)):
        name, _, offsets = tensor.name.partition("@")
        starts = map(int, offsets.split(",")) if offsets else [0] * len(tensor.shape)
        region = tuple(slice(at, at + size) for at, size in zip(starts, tensor.shape, strict=True))
        stored[name].append((region, tensor))
    for name, variable in variables_of(step).items():
        shards, shape = stored[name], tuple(variable.shape)
        ends = zip(*([own.stop for own in region] for region, _ in shards), strict=True)
        count = sum(math.prod(tensor.shape) for _, tensor in shards)
        if tuple(map(max, ends)) != shape or count != math.prod(shape):
            raise ValueError(f"{path} has no tensor {name} of the shape {list(shape)}.")
        if backend.is_sharded(variable):
            values = [_read(shards, region) for region in backend.own_regions(variable)]
            backend.assign_regions(variable, values)
        else:
            backend.assign(variable, _read(shards, whole_of(shape)))


def _read(shards: list[tuple[Region, Stored]], wanted: Region) -> np.ndarray:
    """From shards that another mesh may have cut."""
    if same := next((tensor for region, tensor in shards if region == wanted), None):
        return same.read()
    value = np.empty([own.stop - own.start for own in wanted], shards[0][1].mapped().dtype)
    for region, tensor in shards:
        value[_overlap(wanted, region)] = tensor.mapped()[_overlap(region, wanted)]
    return value


def _overlap(box: Region, other: Region) -> Region:
    """Counted from the corner of `box`. It may be empty."""
    each = zip(box, other, strict=True)
    return tuple(slice(max(b.start - a.start, 0), max(b.stop - a.start, 0)) for a, b in each)
