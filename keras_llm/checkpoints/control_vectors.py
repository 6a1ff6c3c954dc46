"""Steering vectors in a file. `direction.N` is added to the output of block N, as in llama.cpp."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from keras_llm.checkpoints.gguf.header import is_gguf, read_header
from keras_llm.checkpoints.gguf.small_files import gguf_writer
from keras_llm.utils.outputs import staged_file

_KIND, _HINT = "controlvector", "controlvector.model_hint"


def write_vectors(path: Path, vectors: Mapping[int, Any], model_type: str) -> None:
    tensors = {f"direction.{n}": np.array(vector, "float32") for n, vector in vectors.items()}
    _checked(tensors, path)
    if path.suffix.lower() == ".safetensors":
        with staged_file(path) as new:
            new.write_bytes(safetensors.numpy.save(tensors, {_HINT: model_type}))
        return
    if path.suffix.lower() != ".gguf":
        raise ValueError(f"{path} must end in .safetensors or .gguf.")
    if 0 in vectors:
        raise ValueError("llama.cpp cannot steer layer 0. Leave it out, or write .safetensors.")
    with gguf_writer(path, _KIND) as writer:
        writer.add_string(_HINT, model_type)
        writer.add_int32(f"{_KIND}.layer_count", len(tensors))
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor)


def read_vectors(path: Path) -> tuple[dict[int, np.ndarray], str]:
    """With the type of the model that they were made for, if the file names it."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file.")
    if is_gguf(path):
        settings, stored = read_header(path)
        _layers(stored, path)  # before a whole model's tensors are read
        tensors = {name: tensor.read() for name, tensor in stored.items()}
        return _checked(tensors, path), str(settings.get(_HINT, ""))
    try:
        with safetensors.safe_open(path, "numpy") as file:
            _layers(names := file.keys(), path)
            tensors = {name: file.get_tensor(name).astype("float32") for name in names}
            return _checked(tensors, path), (file.metadata() or {}).get(_HINT, "")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is neither safetensors nor GGUF: {error}.") from error


def _layers(names: Any, path: Path) -> list[int]:
    if not names or not all(re.fullmatch(r"direction\.[0-9]{1,4}", name) for name in names):
        raise ValueError(f"{path} must hold steering vectors alone, each named direction.LAYER.")
    return [int(name.partition(".")[2]) for name in names]


def _checked(tensors: Mapping[str, np.ndarray], path: Path) -> dict[int, np.ndarray]:
    vectors = dict(zip(_layers(tensors, path), tensors.values(), strict=True))
    shapes = {vector.shape for vector in vectors.values()}
    if len(shapes) > 1 or len(min(shapes)) != 1 or not np.isfinite([*vectors.values()]).all():
        raise ValueError(f"The steering vectors of {path} must be finite, and of one width.")
    return {layer: vectors[layer] for layer in sorted(vectors)}
