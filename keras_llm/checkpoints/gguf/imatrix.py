"""llama.cpp's importance matrices: for each tensor, the squares of its inputs over some text."""

import os
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_llm.checkpoints.gguf.header import MAGIC, read_header
from keras_llm.checkpoints.gguf.small_files import gguf_writer

_SUFFIXES = (".gguf", ".gguf_file", ".imatrix", ".dat")


class Squares(NamedTuple):
    """`sums` are [matrices, inputs], over `counts` [matrices] tokens. Only experts are several."""

    sums: np.ndarray
    counts: np.ndarray


def imatrix_named(names: object) -> Path | None:
    """The path, if `names` is one file with an importance matrix's suffix. Else None."""
    name = names[0] if isinstance(names, list | tuple) and len(names) == 1 else names
    is_name = isinstance(name, str | os.PathLike) and Path(name).suffix.lower() in _SUFFIXES
    return Path(str(name)).expanduser() if is_name else None


def read_imatrix(path: Path) -> dict[str, np.ndarray]:
    """Each tensor's sums, flat. An expert that no token chose has zeros."""
    with path.open("rb") as file:
        is_gguf = file.read(len(MAGIC)) == MAGIC
    found = _from_gguf(path) if is_gguf else _from_older_form(path)
    if not found or not all(np.isfinite(own).all() and (own >= 0).all() for own in found.values()):
        raise ValueError(f"{path} is not an importance matrix, or is damaged.")
    return found


def _from_gguf(path: Path) -> dict[str, np.ndarray]:
    tensors, ending = read_header(path).tensors, ".in_sum2"
    return {
        n.removesuffix(ending): t.read().ravel() for n, t in tensors.items() if n.endswith(ending)
    }


def _from_older_form(path: Path) -> dict[str, np.ndarray]:
    """A count, and then for each tensor: its name, a count of batches, and its floats."""
    data, found, at = path.read_bytes(), {}, 4
    try:
        for _ in range(*struct.unpack_from("<I", data)):
            (size,) = struct.unpack_from("<I", data, at)
            name, _, count = struct.unpack_from(f"<{size}sII", data, at + 4)
            found[name.decode()] = np.frombuffer(data, "<f4", count, at + size + 12)
            at += size + 12 + 4 * count
    except (struct.error, ValueError):
        return {}
    return found


def write_imatrix(path: Path, squares: dict[str, Squares], rows: int, length: int) -> None:
    """Write an importance matrix that was measured on `rows` sequences of `length` tokens."""
    with gguf_writer(path, "") as writer:
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["keras_llm"])
        writer.add_uint32("imatrix.chunk_count", rows)
        writer.add_uint32("imatrix.chunk_size", length)
        for name, (sums, counts) in squares.items():
            writer.add_tensor(f"{name}.in_sum2", sums.astype("float32"))
            writer.add_tensor(f"{name}.counts", counts.astype("float32")[:, None])
