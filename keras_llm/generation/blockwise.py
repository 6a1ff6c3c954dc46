"""Lets all the blocks of a kind share one traced or compiled program, whatever their weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np

from keras_llm.backends import Step, Tensor, Tree
from keras_llm.layers.cache import Cache

_NO_EFFECT_ON_A_CALL = ("_", "name", "build", "quantize", "quantization_config")


def blueprint(value: Any) -> object:
    """Equal for layers that differ only in their weights' values. In doubt, it is unequal."""
    if isinstance(value, keras.Variable):
        return tuple(value.shape), value.dtype
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(blueprint, value))
    if isinstance(value, keras.Initializer):
        return None
    if not isinstance(value, keras.Layer):
        return value if isinstance(value, Hashable) else id(value)
    if not type(value).__module__.startswith(("keras.", "keras_llm.")):
        return id(value)
    if isinstance(value, keras.layers.Dropout):  # each has its own seed, and is idle here
        return type(value)
    fields = {k: v for k, v in vars(value).items() if not k.startswith(_NO_EFFECT_ON_A_CALL)}
    return type(value), value.dtype_policy.name, blueprint([*fields.items(), value.weights])


class Blockwise:
    """A `run` for `Decoder.walk`, which calls `prepare` once for each kind of block."""

    def __init__(
        self,
        prepare: Callable[[Step], Step],
        blocks: Sequence[keras.Layer],
        variables: Sequence[keras.Variable],
    ) -> None:
        # A block that was changed by hand may read weights that lie outside it.
        owned = {id(weight) for block in blocks for weight in block.weights}
        outside = [variable for variable in variables if id(variable) not in owned]
        programs: dict[object, Step] = {}
        self._programs = {}
        for block in blocks:
            weights, kind = [*block.weights, *outside], blueprint(block)
            if kind not in programs:
                programs[kind] = prepare(_as_function(block, weights))
            self._programs[id(block)] = programs[kind], weights

    def __call__(
        self, block: keras.Layer, x: Tensor, cache: Cache, return_memory: bool, **inputs: Tree
    ) -> Any:
        program, weights = self._programs[id(block)]
        values = [weight.value for weight in weights]
        flag = [()] * return_memory  # a bool would become a tensor, but a tree's shape is static
        cache.arrays, y = program(cache.arrays, values, x, cache.start, cache.count, inputs, flag)
        return y


def _as_function(block: keras.Layer, weights: list[keras.Variable]) -> Step:
    def step(
        arrays: Tree,
        values: list[Tensor],
        x: Tensor,
        start: Tensor,
        count: Tensor,
        inputs: Tree,
        return_memory: list[Any],
    ) -> tuple[Tree, Any]:
        cache = Cache(arrays, start, count)
        with keras.StatelessScope(list(zip(weights, values, strict=True))):
            y = block(x, cache=cache, return_memory=bool(return_memory), **inputs)
        return cache.arrays, y

    return step
