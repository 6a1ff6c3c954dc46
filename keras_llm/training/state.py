"""A training checkpoint: one safetensors file, so that one rename replaces it whole."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors

from keras_llm.backends import backend
from keras_llm.checkpoints.tensors import read_header
from keras_llm.checkpoints.writer import write_file
from keras_llm.support.outputs import staged_file

FORMAT_VERSION = 1


@dataclass
class Progress:
    """How far a run has come. The schedule and the place in the data follow from `step`.

    Attributes:
        identity: What must be the same for a run to be this one.
    """

    identity: dict[str, Any]
    step: int = 0
    best_loss: float | None = None


def _variables(objective: keras.Model) -> dict[str, keras.Variable]:
    """What training changes."""
    return {v.path: v for v in (*objective.trainable_weights, *objective.optimizer.variables)}


def save_state(path: Path, objective: keras.Model, progress: Progress) -> None:
    tensors = {name: backend.to_numpy(v) for name, v in _variables(objective).items()}
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise FloatingPointError("The weights are no longer finite")
    if backend.is_first_process():
        about = {"format_version": FORMAT_VERSION, **asdict(progress)}
        with staged_file(path) as new:
            write_file(new, tensors, {"keras_llm": json.dumps(about)})


def read_progress(path: Path) -> Progress:
    read_header(path)  # names a damaged file
    with safetensors.safe_open(path, "numpy") as file:
        about = json.loads((file.metadata() or {}).get("keras_llm", "{}"))
    if about.pop("format_version", None) != FORMAT_VERSION:
        raise ValueError(f"{path} is not a checkpoint, or is a later keras_llm's.")
    return Progress(**about)


def restore_state(path: Path, objective: keras.Model) -> None:
    stored = {tensor.name: tensor for tensor in read_header(path)}
    for name, variable in _variables(objective).items():
        if name not in stored or stored[name].shape != tuple(variable.shape):
            raise ValueError(f"{path} has no tensor {name} of the shape {list(variable.shape)}.")
        backend.assign(variable, stored[name].read())
