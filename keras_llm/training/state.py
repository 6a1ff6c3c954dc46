"""A training checkpoint: one safetensors file, so that one rename replaces it whole."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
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
_KEPT = "kept/"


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
    kept: dict[str, np.ndarray] = field(default_factory=dict)


def _variables(step: keras.Model) -> dict[str, keras.Variable]:
    """What training changes."""
    return {v.path: v for v in (*step.trainable_weights, *step.optimizer.variables)}


def save_state(path: Path, step: keras.Model, progress: Progress) -> None:
    tensors = {name: backend.to_numpy(v) for name, v in _variables(step).items()}
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise FloatingPointError("The weights are no longer finite")
    if backend.is_first_process():
        about = {"format_version": FORMAT_VERSION, **vars(progress)}
        tensors |= {_KEPT + name: array for name, array in about.pop("kept").items()}
        with staged_file(path) as new:
            write_file(new, tensors, {"keras_llm": json.dumps(about)})


def read_progress(path: Path) -> Progress:
    kept = {
        t.name.removeprefix(_KEPT): t.read() for t in read_header(path) if t.name.startswith(_KEPT)
    }
    with safetensors.safe_open(path, "numpy") as file:
        about = json.loads((file.metadata() or {}).get("keras_llm", "{}"))
    if about.pop("format_version", None) != FORMAT_VERSION:
        raise ValueError(f"{path} is not a checkpoint, or is a later keras_llm's.")
    return Progress(**about, kept=kept)


def restore_state(path: Path, step: keras.Model) -> None:
    stored = {tensor.name: tensor for tensor in read_header(path)}
    for name, variable in _variables(step).items():
        if name not in stored or stored[name].shape != tuple(variable.shape):
            raise ValueError(f"{path} has no tensor {name} of the shape {list(variable.shape)}.")
        backend.assign(variable, stored[name].read())
