"""What was done to a built layer and those inside it, as JSON: freezing, LoRA and so on."""

from collections.abc import Iterator
from typing import Any

import keras

from keras_llm.backends import backend
from keras_llm.layers.patches import is_replacement, note_replacement
from keras_llm.layers.storage import replacement
from keras_llm.layers.storage.lora import LowRank, TokenRows
from keras_llm.layers.storage.quantized import QuantizedMatrix, quantize_weight
from keras_llm.quantization import Part

Alterations = dict[str, dict[str, Any]]  # by the attributes that lead to a layer


def named_layers(layer: keras.Layer, path: str = "", parent: Any = None) -> Iterator[Any]:
    """The path of each layer, the layer and its parent. Parents come first."""
    yield path, layer, parent
    for name, child in backend.children(layer).items():
        if name != replacement.HOLDER:
            yield from named_layers(child, f"{path}.{name}".lstrip("."), layer)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    inner = {id(v) for child in backend.children(layer).values() for v in child.weights}
    return [variable for variable in layer.weights if id(variable) not in inner]


def describe(root: keras.Layer, storage: bool = True, replacements: bool = True) -> Alterations:
    """Without `storage`, how the weights are quantized is left out."""
    described: Alterations = {}
    replaced: tuple[str, ...] = ()  # each one's config describes all that is inside it
    for path, layer, parent in named_layers(root):
        if path.startswith(replaced):
            continue
        if replacements and hasattr(parent, replacement.HOLDER) and is_replacement(layer):
            described[path] = {"replaced": keras.saving.serialize_keras_object(layer)}
            replaced += (f"{path}.",)
            continue
        found: dict[str, Any] = {}
        if isinstance(layer, QuantizedMatrix):
            if layer.parts and storage:
                parts = [part.describe() for part in layer.parts]
                described[path] = {"packed": [parts, [*layer.stack, 0, layer.inputs]]}
            continue
        if isinstance(layer, LowRank | TokenRows) and layer.weights:
            found["lora"] = layer.settings()
        if layer.trainable != (parent is None or parent.trainable):
            found["trainable"] = layer.trainable
        if unlike := [v.name for v in own_weights(layer) if v.trainable != layer.trainable]:
            found["unlike"] = unlike
        if found:
            described[path] = found
    return described


def load_replacement(old: keras.Layer, config: dict[str, Any]) -> keras.Layer:
    """The layer that took the place of `old`."""
    with replacement.scope_of(old):
        new = keras.saving.deserialize_keras_object(config)
    replacement.build_like(old, new)
    note_replacement(old, new)
    return new


def restore(root: keras.Layer, described: Alterations) -> None:
    altered = [
        (p, described[p], one, over) for p, one, over in named_layers(root) if p in described
    ]
    for path, found, layer, parent in altered:
        if "packed" in found:
            parts = [Part.described(*part) for part in found["packed"][0]]
            quantize_weight(
                parent, layer.name.removeprefix("packed_"), parts, (*found["packed"][1],)
            )
        if "replaced" in found:
            replacement.swap(
                parent, path.rpartition(".")[2], load_replacement(layer, found["replaced"])
            )
        if "lora" in found:
            layer.allocate(**found["lora"])
    for _, found, layer, _ in altered:
        if "trainable" in found:
            layer.trainable = found["trainable"]
        for variable in own_weights(layer):
            if variable.name in found.get("unlike", ()):
                variable.trainable = not layer.trainable
    if altered:
        backend.retrack(root)
