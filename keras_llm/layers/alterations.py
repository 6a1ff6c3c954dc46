"""What was done to a built layer and those inside it, as JSON: freezing, LoRA and quantising."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from keras_llm.backends import backend
from keras_llm.layers.lora import LowRank, TokenRows
from keras_llm.layers.packed import PackedMatrix, pack_weight
from keras_llm.packing import Part

Alterations = dict[str, dict[str, Any]]  # by the attributes that lead to a layer


@contextmanager
def quick_collections() -> Iterator[None]:
    """Keras collects garbage whenever a layer gives up a weight, which is slow over a process."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def within(layer: keras.Layer, path: str = "", parent: Any = None) -> Iterator[Any]:
    """The path of each layer, the layer and its parent. Parents come first."""
    yield path, layer, parent
    for name, child in backend.children(layer).items():
        yield from within(child, f"{path}.{name}".lstrip("."), layer)


def _own_weights(layer: keras.Layer) -> list[keras.Variable]:
    inner = {id(v) for child in backend.children(layer).values() for v in child.weights}
    return [variable for variable in layer.weights if id(variable) not in inner]


def describe(root: keras.Layer, storage: bool = True) -> Alterations:
    """Without `storage`, how the weights are packed or quantised is left out."""
    described: Alterations = {}
    for path, layer, parent in within(root):
        found: dict[str, Any] = {}
        if isinstance(layer, PackedMatrix):
            if layer.parts and storage:
                parts = [part.describe() for part in layer.parts]
                described[path] = {"packed": [parts, [*layer.stack, 0, layer.inputs]]}
            continue
        if isinstance(layer, LowRank | TokenRows) and layer.weights:
            found["lora"] = layer.settings()
        if storage and getattr(layer, "quantization_config", None):
            found["quantized"] = keras.saving.serialize_keras_object(layer.quantization_config)
        if layer.trainable != (parent is None or parent.trainable):
            found["trainable"] = layer.trainable
        if unlike := [v.name for v in _own_weights(layer) if v.trainable != layer.trainable]:
            found["unlike"] = unlike
        if found:
            described[path] = found
    return described


def restore(root: keras.Layer, described: Alterations) -> None:
    altered = [(described[p], layer, parent) for p, layer, parent in within(root) if p in described]
    with quick_collections():
        for found, layer, parent in altered:
            if "packed" in found:
                parts = [Part.described(*part) for part in found["packed"][0]]
                pack_weight(
                    parent, layer.name.removeprefix("packed_"), parts, (*found["packed"][1],)
                )
            if "quantized" in found:
                layer.quantize(config=keras.saving.deserialize_keras_object(found["quantized"]))
            if "lora" in found:
                layer.allocate(**found["lora"])
    for found, layer, _ in altered:
        if "trainable" in found:
            layer.trainable = found["trainable"]
        for variable in _own_weights(layer):
            if variable.name in found.get("unlike", ()):
                variable.trainable = not layer.trainable
    if altered:
        backend.retrack(root)
