"""What has to happen around `import keras`, whenever it comes, without causing it.

Before it, a backend must be named that is installed. After it, `keras.saving.load_model` must
find our classes, although their modules may not have been imported.
"""

import importlib
import importlib.machinery
import os
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from keras_llm.utils.backend_choice import choose_backend
from keras_llm.utils.collector import collector_paused

LAYERS = (
    "Backbone DecoderBlock DenseAndSparseMLP GatedConvolution GatedDeltaNet GatedMLP "
    "GroupedQueryAttention HyperConnection LatentAttention LayerNorm LearnedPositions "
    "LowRankBypass MLP Mamba2 MixtureOfExperts NGramEmbedding OutputHead PerLayerEmbedding RMSNorm "
    "RepeatedStreams RotaryEmbedding SparseAttention StreamProjections TokenEmbedding "
    "TokenIdsPerBlock TokensBack TokensFirst"
).split()


def prepare_keras(models: list[str]) -> None:
    hook = _KerasHook([_Deferred(name) for name in (*models, *LAYERS)])
    if keras := sys.modules.get("keras"):
        hook.register(keras)
    else:
        sys.meta_path.insert(0, hook)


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
            with collector_paused():
                execute(keras)
            sys.meta_path.remove(self)
            self.register(keras)

        spec.loader.exec_module = exec_module
        return spec
