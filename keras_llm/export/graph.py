"""Writes model.onnx: a traced graph, with a model's weights put in one at a time."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx

import keras_llm
from keras_llm.backends import backend
from keras_llm.export.int8 import shrink
from keras_llm.families import ModelConfig
from keras_llm.models import CausalLM
from keras_llm.parameters import weights
from keras_llm.support.files import write_json

MODEL, DATA = "model.onnx", "model.onnx_data"
LARGEST_FILE = 2 * 10**9  # Protocol Buffers stops at 2 GiB
_PAGE = 2**16  # runtimes can map a tensor into memory if it starts on one


def write_model(model: CausalLM, folder: Path, int8: bool) -> None:
    proto = trace_in_torch(model._config)
    proto.producer_name, proto.producer_version = "keras_llm", keras_llm.__version__
    paths = {weight.path for weight in weights(model._config.architecture)}
    read = [value.name for value in proto.graph.input if value.name in paths]
    for index in reversed(range(len(proto.graph.input))):
        if proto.graph.input[index].name in paths:
            del proto.graph.input[index]
    tensors: Iterable[tuple[str, np.ndarray]] = (
        (path, backend.to_numpy(model._decoder.weight(path)).astype("float32", copy=False))
        for path in read
    )
    stored = _write_data(shrink(proto.graph, tensors) if int8 else tensors, folder / DATA)
    proto.graph.initializer.extend(stored)
    if (folder / DATA).stat().st_size + proto.ByteSize() < LARGEST_FILE:
        onnx.load_external_data_for_model(proto, str(folder))
        (folder / DATA).unlink()
    (folder / MODEL).write_bytes(proto.SerializeToString())


def trace_in_torch(config: ModelConfig) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as scratch:
        fields, graph = Path(scratch, "config.json"), Path(scratch, "graph.onnx")
        write_json(fields, config.fields)
        result = subprocess.run(
            [sys.executable, "-P", "-m", "keras_llm.export.tracing", fields, graph],
            env=os.environ | {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": "cpu"},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if result.returncode:
            raise OSError(f"Torch could not trace the model:\n{result.stderr[-2000:]}")
        return onnx.load(graph)


def _write_data(tensors: Iterable[tuple[str, np.ndarray]], path: Path) -> list[onnx.TensorProto]:
    references = []
    with path.open("wb") as file:
        for name, value in tensors:
            kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            tensor = onnx.TensorProto(name=name, dims=value.shape, data_type=kind)
            if value.nbytes > 1024:
                file.write(bytes(-file.tell() % (_PAGE if value.nbytes > 2**20 else 64)))
                place = {"location": path.name, "offset": file.tell(), "length": value.nbytes}
                for key, entry in place.items():
                    tensor.external_data.add(key=key, value=str(entry))
                tensor.data_location = onnx.TensorProto.EXTERNAL
                file.write(np.ascontiguousarray(value).data)
            else:
                tensor.raw_data = value.tobytes()
            references.append(tensor)
    return references
