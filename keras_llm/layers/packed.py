"""A large matrix in 16, 8 or 4 bits."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm import packing
from keras_llm.backends import Tensor, backend
from keras_llm.backends.native import panels
from keras_llm.backends.native.layout import PANEL
from keras_llm.packing import GROUP, Format, Part

DAMAGED = "{} has values that are NaN, infinite or too large for {}. The weights are damaged."
OTHER_PACKING = (
    "The file's weights are not packed as this model's are. Make the model with the `quantize` "
    "that the saved one had, and then load them."
)


def weights_of(format: Format, codes: Tensor, scales: Tensor | None = None) -> Tensor:
    """The definition of each format: rows of codes and of scales -> rows of float32 weights."""
    if scales is None:
        return ops.cast(codes, "float32")
    codes = ops.reshape(codes, (*ops.shape(scales), format.code_bytes))
    if format.bits == 4:
        codes = ops.concatenate([ops.bitwise_and(codes, 15), ops.right_shift(codes, 4)], axis=-1)
    weights = (ops.cast(codes, "float32") - format.offset) * ops.cast(scales, "float32")[..., None]
    return ops.reshape(weights, (*ops.shape(scales)[:-1], scales.shape[-1] * GROUP))


def _rows_of(array: Tensor) -> Tensor:
    """Panels [..., 16 n] -> [..., 16, n]"""
    lead, width = ops.shape(array)[:-1], array.shape[-1] // PANEL
    run = panels.run_length(keras.backend.standardize_dtype(array.dtype))
    runs = ops.reshape(array, (*lead, width // run, PANEL, run))
    return ops.reshape(ops.swapaxes(runs, -3, -2), (*lead, PANEL, width))


@functools.cache
def _look_up(format: Format) -> Callable[..., Tensor]:
    def look_up(ids: Tensor, *arrays: Tensor) -> Tensor:
        flat = ops.reshape(ids, (-1,))
        places = ops.arange(ops.shape(flat)[0], dtype="int32") * PANEL + flat % PANEL
        rows = [_rows_of(ops.take(array, flat // PANEL, axis=0)) for array in arrays]
        chosen = [ops.take(ops.reshape(x, (-1, x.shape[-1])), places, axis=0) for x in rows]
        weights = weights_of(format, *chosen)
        return ops.reshape(weights, (*ops.shape(ids), weights.shape[-1]))

    # A prompt looks its tokens up outside any step, where JAX would compile each operation alone.
    return backend.subroutine(look_up) if backend.subroutine else look_up


class PackedMatrix(keras.layers.Layer):
    """`[outputs, inputs]`, or a stack of such. It has no `parts` while its owner holds floats.

    It is a layer that is never called or built, because Keras lets only such a layer gain weights
    later. They lie in the kernels' panels. Files hold plain rows, so that the panels can change.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.parts: tuple[Part, ...] = ()
        self.built = True

    def allocate(self, parts: Sequence[Part], inputs: int, stack: tuple[int, ...]) -> None:
        self.parts, self.inputs, self.stack = tuple(parts), inputs, stack
        for index, part in enumerate(parts):
            for name, (shape, dtype) in panels.panel_arrays(part, inputs).items():
                self.add_weight(
                    (*stack, *shape),
                    lambda shape, dtype: backend.blank(shape, dtype),
                    dtype,
                    trainable=False,
                    autocast=False,
                    name=f"{part.format.name}_{name}_{index}",
                )

    def _variables_by_part(self) -> Iterator[tuple[Part, list[keras.Variable]]]:
        variables = iter(self.weights)
        for part in self.parts:
            yield part, [next(variables) for _ in panels.panel_arrays(part, self.inputs)]

    def _each(self) -> Iterator[tuple[Part, list[Tensor]]]:
        for part, variables in self._variables_by_part():
            yield part, [variable.value for variable in variables]

    def fill(self, read: panels.ReadRows) -> None:
        """Pack the floats that `read` gives. It counts the rows through the whole stack."""
        first = 0
        for part, (codes, *scaled) in self._variables_by_part():
            scales = [np.empty(variable.shape, variable.dtype) for variable in scaled]
            backend.fill(codes, functools.partial(self._pack_part, read, first, part, scales))
            for variable, array in zip(scaled, scales, strict=True):
                if not np.isfinite(array).all():
                    raise ValueError(DAMAGED.format(codes.path.rsplit("/", 2)[0], part.format.name))
                backend.assign(variable, array)
            first += part.outputs

    def _pack_part(
        self,
        read: panels.ReadRows,
        first: int,
        part: Part,
        scales: list[np.ndarray],
        codes: np.ndarray,
    ) -> None:
        outputs = sum(part.outputs for part in self.parts)
        for number, index in enumerate(np.ndindex(self.stack)):
            own = [array[index] for array in (codes, *scales)]
            panels.pack_rows(read, number * outputs + first, part, self.inputs, own)

    def unpacked(self, dtype: str, after: Tensor | None = None) -> Tensor:
        """A compiler would unpack a whole model at once, unless each matrix waits for its input."""
        parts = []
        for part, (codes, *scales) in self._each():
            if after is not None:
                zero = 0.0 * ops.cast(ops.any(ops.isnan(after)), "float32")
                codes = ops.add(codes, ops.cast(zero, part.format.code_dtype))
            weights = weights_of(part.format, *map(_rows_of, (codes, *scales)))
            weights = ops.reshape(weights, (*self.stack, -1, weights.shape[-1]))
            parts.append(weights[..., : part.outputs, : self.inputs])
        return ops.cast(ops.concatenate(parts, axis=-2) if parts[1:] else parts[0], dtype)

    def multiply(self, x: Tensor, owners: Tensor | None = None) -> Tensor:
        """`x @ matrixᵀ`. For a stack, `x` is [N, inputs], and the sorted `owners` [N] choose."""
        arrays = [variable.value for variable in self.weights]
        if (y := backend.multiply_packed(x, self.parts, arrays, owners)) is not None:
            return y
        matrix = self.unpacked(x.dtype, after=x)
        if owners is None:
            return backend.project(x, matrix, transposed=True)
        return backend.grouped_matmul(x, matrix, owners)

    def rows(self, ids: Tensor, dtype: str) -> Tensor:
        """[...] -> [..., inputs]"""
        ((part, arrays),) = self._each()
        weights = _look_up(part.format)(ops.cast(ids, "int32"), *arrays)
        return ops.cast(weights[..., : self.inputs] if self.inputs % GROUP else weights, dtype)

    def _plain(self) -> Iterator[list[np.ndarray]]:
        for part, arrays in self._each():
            yield [panels.from_panels(backend.to_numpy(array), part.outputs) for array in arrays]

    def to_numpy(self) -> np.ndarray:
        """The weights, in float32."""
        pairs = zip(self.parts, self._plain(), strict=True)
        parts = [packing.unpack(packing.Packed(*a), part.format, self.inputs) for part, a in pairs]
        return np.concatenate(parts, axis=-2) if parts[1:] else parts[0]

    def save_own_variables(self, store: Any) -> None:
        if self.parts:
            for variable, rows in zip(self.weights, itertools.chain(*self._plain()), strict=True):
                store[variable.name] = rows

    def load_own_variables(self, store: Any) -> None:
        if set(store.keys()) != {variable.name for variable in self.weights}:
            raise ValueError(OTHER_PACKING)
        for variable in self.weights:
            laid_out = panels.to_panels(store[variable.name])
            if laid_out.shape != variable.shape:
                raise ValueError(f"The file's {variable.path} belongs to a model of other sizes.")
            backend.fill(variable, functools.partial(np.copyto, src=laid_out))


def pack_weight(
    owner: keras.Layer, name: str, parts: Sequence[Part], shape: tuple[int, ...]
) -> PackedMatrix:
    """Replace the floats `name`, of `shape` [..., outputs, inputs], by blank `packed_{name}`."""
    floats = (name, f"lora_{name}_a", f"lora_{name}_b")
    for attribute, value in list(vars(owner).items()):
        if isinstance(value, keras.Variable) and value.name in floats:
            delattr(owner, attribute)
    matrix = getattr(owner, f"packed_{name}")
    with keras.name_scope(owner.name, caller=owner):
        matrix.allocate(parts, shape[-1], shape[:-2])
    return matrix
