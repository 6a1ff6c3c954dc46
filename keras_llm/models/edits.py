"""What a user has done to a model's code, and so how it has to run."""

from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm.backends import backend
from keras_llm.generation.cache.layout import CacheLayout
from keras_llm.generation.cache.manager import CacheManager
from keras_llm.generation.cache.paged import PagedCache, Rows, rows_of
from keras_llm.layers import patches
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.models.decoder import Decoder, decoder_of
from keras_llm.models.hooks.scope import scope_of
from keras_llm.models.hooks.trial import compilable
from keras_llm.utils.reference import in_reference


@dataclass(frozen=True)
class Edits:
    """A compiled step serves for as long as this stays equal.

    Attributes:
        eager: Nothing may be compiled or padded: a patch may read anything, at any position.
        own_call: The model's `call` is the user's, so logits come only from calling it.
        own_layers: The paths of the layers whose classes are the user's.
        key: All that a compiled step depends on, but for the weights' values.
    """

    eager: bool = False
    own_call: bool = False
    own_layers: tuple[str, ...] = ()
    key: Any = None


def edits_of(model: keras.Model) -> Edits:
    """`edits_of_code`, and the hooks that this thread has on the model."""
    edits, scope = edits_of_code(model), scope_of(decoder := decoder_of(model))
    if edits.eager or not (scope and scope.hooks):
        return edits
    with decoder.on_its_device():
        frozen = compilable(scope)
    return replace(edits, eager=not frozen, key=frozen and [edits.key, frozen])


def has_own_call(model: keras.Model) -> bool:
    methods = (getattr(type(model), name) for name in ("call", "__call__"))
    return patches.is_patched(model) or not all(map(patches.is_ours, methods))


def edits_of_code(model: keras.Model) -> Edits:
    own_call = has_own_call(model)
    eager = in_reference() or own_call or patches.is_our_code_patched()
    own, key = list[str](), list[Any]()
    for path, layer, _ in decoder_of(model).all_layers():
        eager |= patches.is_patched(layer)
        key.append(patches.settings_of(layer))
        if patches.is_users(layer):
            own.append(path)
            key.append(outside := patches.outside_values(layer))
            eager |= outside is None or not path.startswith("layers.")
    return Edits(eager, own_call, tuple(own), None if eager else key)


def can_use_cache(decoder: Decoder, edits: Edits) -> bool:
    """Whether a user's layers work with a KV cache. A block of each class is tried."""
    layers = {type(layer := decoder.layer(path)): (path, layer) for path in edits.own_layers}
    if edits.own_call or any(patches.outside_values(one) is None for _, one in layers.values()):
        return False
    blocks = {int(path.split(".")[1]) for path, _ in layers.values() if path.startswith("layers.")}
    with decoder.on_its_device(), backend.no_gradients():
        return all(_steps_agree(decoder, index) for index in blocks)


def _steps_agree(decoder: Decoder, index: int) -> bool:
    """Whether three tokens give the same in padded steps with a KV cache as they do together."""
    a, dtype, draw = decoder.architecture, decoder.policy.compute_dtype, np.random.default_rng(0)
    if a.blocks[index].borrows_from is not None:
        return False
    x = ops.cast(draw.normal(size=(1, 8, a.stream_width)), dtype)
    layout = CacheLayout(replace(a, blocks=a.blocks[index : index + 1]), dtype, dtype)
    cache = CacheManager().new_cache(layout)

    def run(start: int, count: int, width: int, is_cached: bool) -> np.ndarray:
        cache.length = start
        rows = Rows(*map(ops.convert_to_tensor, rows_of([cache], [count], 2)))
        view = PagedCache(cache.state[0], layout.layers[0], dtype, rows)
        context = ForwardContext(ops.arange(start, start + width, dtype="int32")[None])
        context.cache = view if is_cached else None
        if a.per_layer_inputs:
            context.per_layer_input = ops.ones((1, width, a.per_layer_inputs.width), dtype)
        elif a.blocks_read_token_ids:
            context.per_layer_input = context.positions
        y = call_in(context, decoder.layers[index], x[:, start : start + width])
        cache.state[0] = view.arrays
        return backend.to_numpy(ops.cast(y, "float32"))[0, :count]

    together, stepped = run(0, 3, 3, False), np.vstack([run(0, 2, 8, True), run(2, 1, 1, True)])
    tolerance = 1e-5 if dtype == "float32" else 2e-2
    return bool(np.abs(stepped - together).max() <= tolerance * np.abs(together).max())
