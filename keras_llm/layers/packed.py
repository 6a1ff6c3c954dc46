"""A large matrix in 16, 8 or 4 bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm import packing
from keras_llm.backends import Tensor, backend
from keras_llm.backends.native import panels
from keras_llm.backends.native.layout import PANEL
from keras_llm.layers import unpacking
from keras_llm.packing import GROUP, Packed, Part

DAMAGED = "{} has values that are NaN, infinite or too large for {}. The weights are damaged."
OTHER_PACKING = (
    "The file's weights are not packed as this model's are. Make the model with the `quantize` "
    "that the saved one had, and then load them."
)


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

    def fill_stack(self, read: Callable[[int], Packed]) -> None:
        """Take each matrix of a stack that is in this format already."""
        ((_, (codes, scaled)),) = self._variables_by_part()
        scales = np.empty(scaled.shape, scaled.dtype)

        def write(stack: np.ndarray) -> None:
            for index in range(len(stack)):
                stack[index], scales[index] = panels.to_panels(read(index))

        backend.fill(codes, write)
        backend.assign(scaled, scales)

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

    def unpacked(self, dtype: str) -> Tensor:
        parts = [
            unpacking.unpacked(part.format, arrays)[..., : part.outputs, : self.inputs]
            for part, arrays in self._each()
        ]
        return ops.cast(ops.concatenate(parts, axis=-2) if parts[1:] else parts[0], dtype)

    def multiply(self, x: Tensor, owners: Tensor | None = None, most: int | None = None) -> Tensor:
        """`x @ matrixᵀ`. For a stack, the arguments are those of `Backend.grouped_matmul`."""
        if self.inputs % GROUP:
            x = ops.pad(x, [*[(0, 0)] * (len(x.shape) - 1), (0, -self.inputs % GROUP)])
        arrays = [variable.value for variable in self.weights]
        if (y := backend.multiply_packed(x, self.parts, arrays, owners)) is not None:
            return y
        parts = []
        for part, arrays in self._each():
            if (y := backend.multiply_packed_on_gpu(x, part.format, arrays, owners)) is None:
                y = unpacking.product(part.format, arrays, x, owners, most)
            parts.append(y[..., : part.outputs] if part.outputs % PANEL else y)
        return ops.concatenate(parts, axis=-1) if parts[1:] else parts[0]

    def rows(self, ids: Tensor, dtype: str) -> Tensor:
        """[...] -> [..., inputs]"""
        ((part, arrays),) = self._each()
        weights = unpacking.look_up(part.format)(ops.cast(ids, "int32"), *arrays)
        return ops.cast(weights[..., : self.inputs] if self.inputs % GROUP else weights, dtype)

    def plain(self) -> Iterator[Packed]:
        """The rows of each part."""
        for part, arrays in self._each():
            yield panels.from_panels(list(map(backend.to_numpy, arrays)), part.outputs)

    def to_numpy(self) -> np.ndarray:
        """The weights, in float32."""
        pairs = zip(self.parts, self.plain(), strict=True)
        parts = [packing.unpack(rows, part.format, self.inputs) for part, rows in pairs]
        return np.concatenate(parts, axis=-2) if parts[1:] else parts[0]

    def save_own_variables(self, store: Any) -> None:
        arrays = (array for rows in self.plain() for array in rows.arrays)
        for variable, array in zip(self.weights, arrays, strict=True):
            store[variable.name] = array

    def load_own_variables(self, store: Any) -> None:
        if set(store.keys()) != {variable.name for variable in self.weights}:
            raise ValueError(OTHER_PACKING)
        for _, variables in self._variables_by_part():
            arrays = panels.to_panels(Packed(*(store[variable.name] for variable in variables)))
            for variable, laid_out in zip(variables, arrays, strict=True):
                if laid_out.shape != variable.shape:
                    raise ValueError(
                        f"The file's {variable.path} belongs to a model of other sizes."
                    )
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
