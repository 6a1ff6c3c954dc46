"""The vision tower in `.keras` and `.weights.h5` files.

It is no layer of the Keras model, whose weights and compiled steps are the text model's alone. So
the model stores it as its own variables, which Keras leaves to a model to define.
"""

import json
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_llm.architecture.vision import TOWER
from keras_llm.backends import backend
from keras_llm.families.vision.config import VisionConfig
from keras_llm.layers.storage import alterations
from keras_llm.layers.storage.quantized import OTHER_QUANTIZATION, QuantizedMatrix
from keras_llm.models.decoder import Decoder
from keras_llm.models.io.tower import build_tower, tower_of, vision_to_save
from keras_llm.utils.fields import Config


def describe(decoder: Decoder) -> str | None:
    if not (vision := vision_to_save(decoder)):
        return None
    altered = {path: alterations.describe(layer) for path, layer in _top_layers(decoder)}
    own = {"fields": vision.fields, "files": vision.files, "alterations": altered}
    return json.dumps(own | {"trainable": decoder.vision_tower.trainable})


def restore(decoder: Decoder, description: str, is_blank: bool) -> None:
    """A tower like the one described, without its weights' values."""
    own, config = json.loads(description), decoder.config
    text = Config(config.fields, config.family.defaults)
    decoder.vision = VisionConfig(own["fields"], text, own["files"])
    build_tower(decoder, {}, is_blank)
    decoder.vision_tower.trainable = own["trainable"]
    for path, layer in _top_layers(decoder):
        layer.trainable = True  # as `describe` assumes of a layer without a parent
        alterations.restore(layer, own["alterations"][path])
    backend.retrack(decoder.vision_tower)


def _top_layers(decoder: Decoder) -> Iterator[tuple[str, keras.Layer]]:
    return iter(decoder.vision_tower.top_layers().items())


def _layers(decoder: Decoder) -> Iterator[tuple[str, keras.Layer]]:
    for top, root in _top_layers(decoder):
        yield from (
            (path, layer) for path, layer, _ in alterations.named_layers(root, f"{TOWER}.{top}")
        )


def arrays_of(decoder: Decoder) -> Iterator[tuple[str, np.ndarray]]:
    for path, layer in _layers(decoder):
        own: dict[str, np.ndarray] = {}
        if not isinstance(layer, QuantizedMatrix):
            own = {v.name: backend.to_numpy(v) for v in alterations.own_weights(layer)}
        elif layer.parts:
            layer.save_own_variables(own)
        yield from ((f"{path}.{name}", array) for name, array in own.items())


def save(decoder: Decoder, store: Any) -> None:
    if vision_to_save(decoder):
        for key, array in arrays_of(decoder):
            store[key] = array


def load(decoder: Decoder, store: Any) -> None:
    """A file without a tower leaves the model's as it is."""
    keys = {key for key in store.keys() if key.startswith(f"{TOWER}.")}  # noqa: SIM118
    if not (keys and decoder.vision):
        return
    tower_of(decoder)
    owned = {path: alterations.own_weights(layer) for path, layer in _layers(decoder)}
    if keys != {f"{path}.{v.name}" for path, variables in owned.items() for v in variables}:
        raise ValueError(f"The file's vision tower is not like this model's. {OTHER_QUANTIZATION}")
    for path, layer in _layers(decoder):
        arrays = {v.name: np.array(store[f"{path}.{v.name}"]) for v in owned[path]}
        if not isinstance(layer, QuantizedMatrix):
            for variable in owned[path]:
                variable.assign(arrays[variable.name])
        elif layer.parts:
            layer.load_own_variables(arrays)
