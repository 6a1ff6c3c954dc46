"""Reads the tensors of a safetensors checkpoint, one at a time. Nothing here imports Keras."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from keras_llm.checkpoints.source import Source
from keras_llm.quantization import Format, QuantizedRows
from keras_llm.utils.files import read_json, refuse_lfs_pointer
from keras_llm.utils.links import stays_inside

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SCALE_SUFFIX = "_scale_inv"
_BAND_ROWS = 64
DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_INTEGERS = {"U8": "uint8", "I8": "int8", "U32": "uint32", "I32": "int32", "I64": "int64"}


@dataclass(frozen=True)
class Stored:
    """Where a tensor lies. `dtype` is safetensors' name for it.

    If it `is_optional`, a model that has no place for it loses nothing.
    """

    name: str
    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str
    is_optional: bool = field(default=False, kw_only=True)

    @property
    def _numpy_dtype(self) -> np.dtype:
        return np.dtype((DTYPES | _INTEGERS)[self.dtype])

    @property
    def format(self) -> Format | None:
        """The quantized format that it loads in, or None if it loads as floats."""
        return None

    @property
    def order(self) -> np.ndarray | None:
        """The input index of each quantized column (GPTQ's act-order). None if unpermuted."""
        return None

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        raise NotImplementedError

    def read(self) -> np.ndarray:
        # safetensors' own NumPy reader knows no float8.
        flat = np.fromfile(self.file, self._numpy_dtype, math.prod(self.shape), offset=self.offset)
        return flat.reshape(self.shape)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Of the tensor as one matrix, with its leading axes merged."""
        width = self.shape[-1]
        offset = self.offset + start * width * self._numpy_dtype.itemsize
        flat = np.fromfile(self.file, self._numpy_dtype, (stop - start) * width, offset=offset)
        return flat.reshape(-1, width)

    def read_columns(self, start: int, stop: int) -> np.ndarray:
        return np.array(self.mapped()[:, start:stop])

    def mapped(self) -> np.ndarray:
        return np.memmap(self.file, self._numpy_dtype, "r", self.offset, self.shape)

    def read_into(self, target: np.ndarray) -> None:
        """In bands of rows, which need no second copy, and are transposed within the cache."""
        target = np.atleast_1d(target)
        rows = {1: len(target), 2: _BAND_ROWS}.get(target.ndim, 1)
        with self.file.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, len(target), rows):
                band = target[start : start + rows]
                stored = file.read(band.size * self._numpy_dtype.itemsize)
                band[...] = np.frombuffer(stored, self._numpy_dtype).reshape(band.shape)

    def matrix(self, index: int) -> Stored:
        """One of a stack."""
        return _OneOf(self.name, self.file, index * self.shape[1], self.shape[1:], self.dtype, self)


class Derived(Stored):
    """A tensor that is made of others. It has their floats' shape, and gives `read_rows`."""

    def read(self) -> np.ndarray:
        return self.read_rows(0, math.prod(self.shape[:-1])).reshape(self.shape)

    def read_into(self, target: np.ndarray) -> None:
        if target.ndim != 2:
            target[...] = self.read()
            return
        for start in range(0, len(target), 4 * _BAND_ROWS):
            stop = min(start + 4 * _BAND_ROWS, len(target))
            target[start:stop] = self.read_rows(start, stop)


@dataclass(frozen=True)
class Computed(Derived):
    """A small tensor that `compute` builds in full on each read."""

    compute: Callable[[], np.ndarray]

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        return self.compute().reshape(-1, self.shape[-1])[start:stop]


@dataclass(frozen=True)
class _OneOf(Derived):
    """One matrix of a stack. Its `offset` is in the stack's rows, not in bytes."""

    stack: Stored

    @property
    def format(self) -> Format | None:
        return self.stack.format

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        return self.stack.read_rows(self.offset + start, self.offset + stop)

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        return self.stack.read_quantized(self.offset + start, self.offset + stop)


def dequantize(weight: np.ndarray, scales: np.ndarray, block: tuple[int, ...] | None) -> np.ndarray:
    values, scales = weight.astype("float32"), scales.astype("float32")
    if block is None:
        return values * scales
    rows, columns = block
    for index in range(scales.shape[-2]):
        band = np.repeat(scales[..., index, None, :], columns, axis=-1)[..., : values.shape[-1]]
        values[..., index * rows : (index + 1) * rows, :] *= band
    return values


def find_tensors(source: Source) -> dict[str, Stored]:
    """Download the weights if need be, and read and check the header of each file."""
    names = [_weights_file(source)]
    if names[0].endswith(".json"):
        names = shard_names(source.folder / names[0])
        source.fetch(names, required=True)
    tensors: dict[str, Stored] = {}
    for name in names:
        for tensor in read_header(source.folder / name):
            if tensor.name in tensors:
                raise ValueError(
                    f"{tensor.name} is in both {tensors[tensor.name].file} and {name}."
                )
            tensors[tensor.name] = tensor
    return tensors


def _weights_file(source: Source) -> str:
    """In transformers' order, which leaves an index behind when it saves one file over shards."""
    config = source.folder / "config.json"
    named = read_json(config).get("transformers_weights")
    wanted = [_inside(config, str(named))] if named else [SINGLE, INDEX]
    for required, name in [*((False, name) for name in wanted), (True, wanted[0])]:
        source.fetch([name], required)
        if (source.folder / name).is_file():
            return name
    source.refuse_other_formats(source.file_names())
    raise FileNotFoundError(f"{source.name} has no weights: no {' or '.join(wanted)}.")


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(v, str) for v in shards.values()):
        raise ValueError(f"{index} needs a weight_map from tensor names to file names.")
    return [_inside(index, name) for name in sorted(set(shards.values()))]


def _inside(file: Path, name: str) -> str:
    if not stays_inside(name):
        raise ValueError(f"{file} names {name}, which is outside the checkpoint's folder.")
    return name


def read_header(path: Path) -> list[Stored]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, but {INDEX} lists it. Download it again.")
    refuse_lfs_pointer(path)
    try:
        with safetensors.safe_open(path, "numpy"):  # checks every offset against the file's size
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return [
        Stored(name, path, start + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
        for name, entry in header.items()
    ]
