"""Swaps a layer of a model for the user's own."""

import re
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_llm.architecture import Body
from keras_llm.backends import backend
from keras_llm.layers import patches
from keras_llm.layers.linear import Linear
from keras_llm.layers.storage import alterations, replacement
from keras_llm.layers.storage.alterations import named_layers
from keras_llm.models.decoder import Decoder


def replace_layer(decoder: Decoder, given: str, new: keras.Layer) -> None:
    if not isinstance(new, keras.Layer):
        raise TypeError(f"layer is {new!r:.60}, but must be a Keras layer.")
    path = _own_path(decoder, given)
    known = {p: (one, parent) for p, one, parent in decoder.all_layers()}
    old, parent = known.get(path, (None, None))
    if old is None or (not hasattr(parent, replacement.HOLDER) and parent is not None):
        examples = [p for p in known if re.fullmatch(r"\w+|layers\.0(\.\w+)?", p)]
        raise ValueError(f"{given!r} is no layer that can be replaced. Some are {examples}.")
    if any(one is new and not f"{p}.".startswith(f"{path}.") for p, (one, _) in known.items()):
        raise ValueError(f"This layer is in the model already. Make another for {given!r}.")
    with decoder.on_its_device():
        is_fresh = not new.built
        replacement.build_like(old, new)
        if is_fresh:
            _take_weights(old, new)
    patches.note_replacement(old, new)
    if parent is None:
        put_top_layer(decoder, path, new)
    else:
        replacement.swap(parent, path.rpartition(".")[2], new)
    follow_dials(decoder)
    decoder.changed()


def _own_path(decoder: Decoder, given: str) -> str:
    """Keras' `block_0/mlp` and transformers' `model.layers.0.mlp` are our `layers.0.mlp`."""
    path = re.sub(
        r"^block_(\d+)", r"layers.\1", str(given).replace("/", ".").removeprefix("model.")
    )
    is_plain = getattr(decoder.top_layers().get(path.rpartition(".")[0]), "is_plain", False)
    return path.replace("post_attention", "pre_feedforward") if is_plain else path


def put_top_layer(decoder: Decoder, path: str, new: keras.Layer) -> None:
    if path.startswith("layers."):
        decoder.layers[int(path.removeprefix("layers."))] = new
    else:
        setattr(decoder, path, new)
    decoder.backbone = None


def follow_dials(decoder: Decoder) -> None:
    """Update the architecture from new layers' dials, which say what they cache and hold."""

    def followed(block: Any, layer: keras.Layer) -> Any:
        def own(branch: Any) -> Any:
            dials = getattr(getattr(layer, branch.name, None), "dials", None)
            return replace(branch, body=dials) if isinstance(dials, Body) else branch

        return replace(block, stages=[[*map(own, stage)] for stage in block.stages])

    blocks = map(followed, decoder.config.architecture.blocks, decoder.layers)
    decoder.architecture = replace(decoder.architecture, blocks=tuple(blocks))


def _take_weights(old: keras.Layer, new: keras.Layer) -> None:
    """Copy the weights whose paths and shapes agree, still frozen, quantized or with LoRA."""
    theirs = {path: layer for path, layer, _ in named_layers(old)}
    pairs = {path: (theirs[path], layer) for path, layer, _ in named_layers(new) if path in theirs}

    def holds_alike(before: Any, after: Any) -> bool:
        if type(before) is not type(after):
            return False
        if isinstance(before, Linear):
            return before.matrix() == after.matrix()
        return getattr(before, "dials", None) == getattr(after, "dials", None)

    kept = {
        path: found
        for path, found in alterations.describe(old, replacements=False).items()
        if path in pairs
        and (not found.keys() & {"packed", "lora"} or holds_alike(*pairs[path.rpartition(".")[0]]))
    }
    alterations.restore(new, kept)
    for before, after in pairs.values():
        if isinstance(after, Linear) and not after.quantized():
            backend.lay_out(after.kernel)
        stored = {variable.name: variable for variable in alterations.own_weights(before)}
        for variable in alterations.own_weights(after):
            # A quantized layer gives its floats as an attribute.
            value = stored.get(variable.name, getattr(before, variable.name, None))
            if tuple(getattr(value, "shape", ())) == tuple(variable.shape) and value is not None:
                backend.assign(variable, np.array(backend.to_numpy(value)))


def replaced_paths(decoder: Decoder) -> list[str]:
    return [path for path, layer, _ in decoder.all_layers() if patches.is_replacement(layer)]


def refuse_replaced(decoder: Decoder, format: str) -> None:
    if paths := replaced_paths(decoder):
        raise ValueError(
            f"{format} cannot hold the layer that you put at {paths[0]}. Save a .keras file."
        )
