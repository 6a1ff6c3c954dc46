"""Runs the vision tower for inference, a compiled layer at a time, and keeps recent results."""

import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm.backends import Tensor, Tree, backend
from keras_llm.backends.kernel_calls import rounds_to_bfloat16
from keras_llm.layers import patches
from keras_llm.layers.storage.alterations import named_layers
from keras_llm.layers.vision.tower import VisionTower, finish
from keras_llm.utils.context_variables import setting
from keras_llm.utils.reference import in_reference
from keras_llm.vision.patches import patch_sequence
from keras_llm.vision.processor import PreparedImage

KEPT_BYTES = 2**28  # of features


def key_of(tower: VisionTower) -> list[Any] | None:
    """All that its compiled layers depend on. None if it is patched, and has to run eagerly."""
    layers = [layer for top in tower.top_layers().values() for _, layer, _ in named_layers(top)]
    is_edited = any(patches.is_patched(layer) or patches.is_users(layer) for layer in layers)
    if is_edited or in_reference() or patches.is_our_code_patched():
        return None
    return [*map(id, tower.weights), *map(patches.settings_of, layers)]


class ImageEncoder:
    """Encodes images with a tower as it is now, and caches their features.

    Args:
        is_rough: Inputs may be rounded to bfloat16 where the weights are, as in a prefill.
    """

    def __init__(self, tower: VisionTower, key: list[Any] | None, may_round_inputs: bool) -> None:
        self.tower, self.dials, self.key, self.may_round_inputs = (
            tower,
            tower.dials,
            key,
            may_round_inputs,
        )
        self._variables, self._lock = tower.weights, threading.Lock()
        self._weights: tuple[object, object] = None, None
        self._kept = OrderedDict[tuple[object, bytes], np.ndarray]()
        self._digests: dict[object, bytes] = {}
        self._program = functools.cache(_program)
        # On a backend that compiles slowly, the blocks share one program.
        first: dict[object, keras.Layer] = {}
        self._alike = {
            id(layer): first.setdefault(patches.blueprint(layer), layer)
            for layer in tower.top_layers().values()
            if backend.subroutine
        }

    def revision(self) -> object:
        """Another object once a weight has changed."""
        if (now := backend.revision(self._variables)) != self._weights[0]:
            self._weights = now, object()
        return self._weights[1]

    def digest(self) -> bytes:
        """A hash of the tower's weights, for the prompt cache."""
        if (revision := self._weights[1]) not in self._digests:
            digest = hashlib.sha256(repr(self.dials).encode())
            for variable in self._variables:
                digest.update(backend.to_numpy(variable).tobytes())
            self._digests = {revision: digest.digest()}
        return self._digests[revision]

    def encode(self, image: PreparedImage) -> np.ndarray:
        """[tokens, features], in float32."""
        with backend.on_device_of(self._variables[0]):
            return finish(self.steps(image))

    def steps(self, image: PreparedImage) -> Generator[None, None, np.ndarray]:
        """`encode`, with a pause after each block."""
        key, parts = (self._weights[1], image.digest), []
        if (features := self._kept.get(key)) is None:
            for tile in image.tiles():
                arrays, order = patch_sequence(tile, image.processor.levels, self.dials)
                tensors = {name: ops.convert_to_tensor(x[None]) for name, x in arrays.items()}
                output = yield from self.tower.steps(tensors, self._run)
                parts.append(backend.to_numpy(output)[0, order].astype("float32"))
            features = np.concatenate(parts)
        self._keep(key, features)
        return features

    def _keep(self, key: tuple[object, bytes], features: np.ndarray) -> None:
        with self._lock:
            self._kept[key] = features
            self._kept.move_to_end(key)
            while len(self._kept) > 1 and sum(x.nbytes for x in self._kept.values()) > KEPT_BYTES:
                self._kept.popitem(last=False)

    def _run(self, layer: keras.Layer, x: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        if self.key is None:
            with backend.no_gradients():
                return layer(x, **tensors)
        program = self._program(self._alike.get(id(layer), layer), (*tensors,))
        values = [variable.value for variable in layer.weights] if backend.subroutine else []
        backend.wait_for(x)  # or else all the blocks would be queued, and none would pause
        with setting(rounds_to_bfloat16, self.may_round_inputs):
            return program([], x, *tensors.values(), *values)[1]


def _program(layer: keras.Layer, names: tuple[str, ...]) -> Callable[..., Any]:
    """It takes the tensors of these names, and then any weights to use for the layer's own."""
    variables = layer.weights

    def step(nothing: Tree, x: Tensor, *rest: Tensor) -> tuple[Tree, Tensor]:
        tensors, values = dict(zip(names, rest, strict=False)), rest[len(names) :]
        if not values:
            return nothing, layer(x, **tensors)
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return nothing, layer(x, **tensors)

    return backend.compile(step, [] if backend.subroutine else variables)
