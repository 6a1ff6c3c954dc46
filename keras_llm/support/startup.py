"""What has to happen around `import keras`, whenever it comes, without causing it.

Before it, a backend must be named that is installed. After it, `keras.saving.load_model` must
find our classes, although their modules may not have been imported.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

BACKENDS = ("jax", "torch", "tensorflow")
LAYERS = (
    "DecoderBlock",
    "GatedConvolution",
    "GatedDeltaNet",
    "GatedMLP",
    "GroupedQueryAttention",
    "LatentAttention",
    "LayerNorm",
    "MLP",
    "Mamba2",
    "MixtureOfExperts",
    "RMSNorm",
    "RotaryEmbedding",
)
_OTHERS = (
    "Backbone DenseAndSparseMLP LearnedPositions LowRankBypass OutputHead PerLayerEmbedding "
    "StreamProjections TokenEmbedding TokensBack TokensFirst"
).split()


def prepare_keras(models: list[str]) -> None:
    hook = _KerasHook([_Deferred(name) for name in (*models, *LAYERS, *_OTHERS)])
    if keras := sys.modules.get("keras"):
        hook.register(keras)
    else:
        sys.meta_path.insert(0, hook)


def is_installed(backend: str) -> bool:
    try:
        return importlib.util.find_spec(backend) is not None
    except ImportError:
        return False


def choose_backend() -> str:
    """KERAS_BACKEND; else the one chosen in keras.json, if installed; else the first that is."""
    if named := os.environ.get("KERAS_BACKEND"):
        return named
    file = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser() / "keras.json"
    preferred = []
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        settings = json.loads(text := file.read_text(encoding="utf-8-sig"))
        # Keras writes this file on its first import. Until it is edited, nobody has chosen.
        if settings["backend"] != "tensorflow" or text != json.dumps(settings, indent=4):
            preferred = [settings["backend"]]
    return next(filter(is_installed, [*preferred, *BACKENDS]), BACKENDS[0])


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A quarter of the time to import Keras would go to looking for garbage that is not there."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class _Deferred:
    """Stands for a class in Keras' registry until importing the models puts the class there."""

    name: str

    def from_config(self, config: dict[str, Any]) -> Any:
        importlib.import_module("keras_llm.models")
        # Not `get_registered_object`, which prefers the scope of this load, where we still stand.
        registered = sys.modules["keras"].saving.get_custom_objects()
        return registered[f"keras_llm>{self.name}"].from_config(config)


@dataclass(frozen=True)
class _KerasHook:
    classes: list[_Deferred]

    def register(self, keras: ModuleType) -> None:
        for deferred in self.classes:
            keras.saving.get_custom_objects().setdefault(f"keras_llm>{deferred.name}", deferred)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "keras" else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(keras: ModuleType) -> None:
            os.environ["KERAS_BACKEND"] = choose_backend()
            with _collector_paused():
                execute(keras)
            sys.meta_path.remove(self)
            self.register(keras)

        spec.loader.exec_module = exec_module
        return spec
