"""A large matrix in 16 bits or fewer."""

import functools
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm import migrations, quantization
from keras_llm.backends import Tensor, backend
from keras_llm.backends.cpu import panels
from keras_llm.backends.cpu.layout import PANEL
from keras_llm.backends.memory import aligned_zeros
from keras_llm.layers.storage import dequantization
from keras_llm.layers.storage.blank import Blank
from keras_llm.quantization import GROUP, Format, Part, QuantizedRows
from keras_llm.quantization.stored import StoredPart

DAMAGED = "{} has values that are NaN, infinite or too large for {}. The weights are damaged."
OTHER_QUANTIZATION = (
    "The file's weights are not quantized as this model's are. Make the model with the `quantize` "
    "that the saved one had, and then load them."
)


def refuse_damaged(arrays: Sequence[np.ndarray], name: str, format: Format) -> None:
    """Rounding leaves a damaged weight's mark in the floats that it makes, such as its scales."""
    if not all(array.dtype.kind in "iu" or np.isfinite(array).all() for array in arrays):
        raise ValueError(DAMAGED.format(name, format.name))


@contextmanager
def quick_collections() -> Iterator[None]:
    """Keras collects garbage whenever a layer gives up a weight, which is slow over a process."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class QuantizedMatrix(keras.layers.Layer):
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
            order = {"order": ((inputs,), "int32")} if part.reordered else {}
            for name, (shape, dtype) in (panels.panel_arrays(part, inputs) | order).items():
                array = self.add_weight(
                    (*stack, *shape),
                    Blank(),
                    dtype,
                    trainable=False,
                    autocast=False,
                    name=f"{part.format.name}_{name}_{index}",
                )
                setattr(self, array.name, array)

    def adopt(self, stored: StoredPart) -> None:
        """While a file loads: become this matrix, which it holds in an older form."""
        self._reallocate([stored.part])
        self.take([stored])
        self._is_loaded = True

    def _reallocate(self, parts: Sequence[Part]) -> None:
        with quick_collections():
            for variable in self.weights:
                delattr(self, variable.name)
        self.allocate(parts, self.inputs, self.stack)

    def _variables_by_part(self) -> Iterator[tuple[Part, list[keras.Variable], Any]]:
        """With the codes and fields, and the input that each column meets if it is reordered."""
        variables = iter(self.weights)
        for part in self.parts:
            arrays = [next(variables) for _ in range(1 + len(part.format.fields))]
            yield part, arrays, next(variables) if part.reordered else None

    def _each(self) -> Iterator[tuple[Part, list[Tensor], Tensor | None]]:
        for part, variables, order in self._variables_by_part():
            yield part, [v.value for v in variables], order.value if part.reordered else None

    def fill(self, read: panels.ReadRows) -> None:
        """Quantize the floats that `read` gives. It counts the rows through the whole stack."""
        first, outputs = 0, sum(part.outputs for part in self.parts)
        for part, variables, _ in self._variables_by_part():
            self._write(
                part, variables, functools.partial(self._quantize, read, first, outputs, part)
            )
            first += part.outputs

    def _quantize(
        self,
        read: panels.ReadRows,
        first: int,
        step: int,
        part: Part,
        matrix: int,
        arrays: QuantizedRows,
    ) -> None:
        panels.quantize_rows(read, matrix * step + first, part, self.inputs, arrays)

    def take(self, stored: Sequence[StoredPart]) -> None:
        """Copy parts that are in these formats already."""
        for own, (part, variables, order) in zip(stored, self._variables_by_part(), strict=True):
            self._write(part, variables, functools.partial(self._copy, own))
            if own.order:
                orders = np.stack([own.order(matrix) for matrix in range(math.prod(self.stack))])
                backend.assign(order, orders.reshape(order.shape).astype("int32"))

    def _copy(self, stored: StoredPart, matrix: int, arrays: QuantizedRows) -> None:
        panels.copy_rows(functools.partial(stored.read, matrix), stored.part, self.inputs, arrays)

    def _write(
        self,
        part: Part,
        variables: list[keras.Variable],
        write: Callable[[int, QuantizedRows], None],
    ) -> None:
        """`write` fills the arrays of one matrix of the stack."""
        fields = [aligned_zeros(variable.shape, variable.dtype) for variable in variables[1:]]

        def write_all(codes: np.ndarray) -> None:
            for matrix, index in enumerate(np.ndindex(self.stack)):
                write(matrix, [array[index] for array in (codes, *fields)])

        backend.fill(variables[0], write_all)
        for variable, array in zip(variables[1:], fields, strict=True):
            refuse_damaged([array], variable.path.rsplit("/", 2)[0], part.format)
            backend.assign(variable, array)

    def dequantized(self, dtype: str) -> Tensor:
        parts = []
        for part, arrays, order in self._each():
            padded = dequantization.dequantized(part.format, arrays)
            weights = padded[..., : part.outputs, : self.inputs]
            if order is not None:
                weights = ops.take_along_axis(weights, ops.argsort(order)[..., None, :], axis=-1)
            parts.append(weights)
        return ops.cast(ops.concatenate(parts, axis=-2) if parts[1:] else parts[0], dtype)

    def multiply(
        self, x: Tensor, expert_ids: Tensor | None = None, capacity: int | None = None
    ) -> Tensor:
        """`x @ matrixᵀ`. For a stack, the arguments are those of `Backend.grouped_matmul`."""
        if not any(part.reordered for part in self.parts):
            return self._multiply(
                x, [(p, arrays) for p, arrays, _ in self._each()], expert_ids, capacity
            )
        ys = []
        for part, arrays, order in self._each():
            own = x
            if order is not None and expert_ids is None:
                own = ops.take(x, order, axis=-1)
            elif order is not None:
                own = ops.take_along_axis(x, ops.take(order, expert_ids, axis=0), axis=-1)
            ys.append(self._multiply(own, [(part, arrays)], expert_ids, capacity))
        return ops.concatenate(ys, axis=-1) if ys[1:] else ys[0]

    def pulled_back(self, y: Tensor) -> Tensor:
        """`y @ matrix`, for a matrix of one part."""
        ((part, arrays, order),) = self._each()
        if part.outputs % PANEL:
            y = ops.pad(y, [*[(0, 0)] * (len(y.shape) - 1), (0, -part.outputs % PANEL)])
        x = dequantization.pulled_back(part.format, arrays, y, None, None)[..., : self.inputs]
        return x if order is None else ops.take(x, ops.argsort(order), axis=-1)

    def _multiply(
        self,
        x: Tensor,
        held: list[tuple[Part, list[Tensor]]],
        expert_ids: Tensor,
        capacity: int | None,
    ) -> Tensor:
        if self.inputs % GROUP:
            x = ops.pad(x, [*[(0, 0)] * (len(x.shape) - 1), (0, -self.inputs % GROUP)])
        parts, every = [part for part, _ in held], [a for _, arrays in held for a in arrays]
        if (y := backend.multiply_quantized(x, parts, every, expert_ids)) is not None:
            return y
        ys = []
        for part, arrays in held:
            y = dequantization.differentiable(part.format, arrays, x, expert_ids, capacity)
            ys.append(y[..., : part.outputs] if part.outputs % PANEL else y)
        return ops.concatenate(ys, axis=-1) if ys[1:] else ys[0]

    def rows(self, ids: Tensor, dtype: str) -> Tensor:
        """[...] -> [..., inputs]"""
        ((part, arrays, order),) = self._each()
        weights = dequantization.look_up(part.format)(ops.cast(ids, "int32"), *arrays)
        weights = weights[..., : self.inputs] if self.inputs % GROUP else weights
        weights = weights if order is None else ops.take(weights, ops.argsort(order), axis=-1)
        return ops.cast(weights, dtype)

    def plain(self) -> Iterator[tuple[QuantizedRows, np.ndarray | None]]:
        """The rows of each part, and the order of its columns."""
        for part, arrays, order in self._each():
            rows = panels.from_panels(list(map(backend.to_numpy, arrays)), part.outputs)
            yield rows, None if order is None else backend.to_numpy(order)

    def to_numpy(self) -> np.ndarray:
        """The weights, in float32."""
        pairs = zip(self.parts, self.plain(), strict=True)
        parts = [
            quantization.dequantize(rows, part.format, self.inputs, order)
            for part, (rows, order) in pairs
        ]
        return np.concatenate(parts, axis=-2) if parts[1:] else parts[0]

    def save_own_variables(self, store: Any) -> None:
        arrays = (a for rows, order in self.plain() for a in (*rows, order) if a is not None)
        for variable, array in zip(self.weights, arrays, strict=True):
            store[variable.name] = array

    def _is_like(self, store: Any) -> bool:
        return set(store.keys()) == {variable.name for variable in self.weights}

    def load_own_variables(self, store: Any) -> None:
        if self.__dict__.pop("_is_loaded", False):
            return
        if not self._is_like(store) and (older := migrations.parts_of_older_q4(store, self.parts)):
            self._reallocate(older)
        if not self._is_like(store):
            raise ValueError(OTHER_QUANTIZATION)
        for part, variables, order in self._variables_by_part():
            arrays = panels.to_panels([store[variable.name] for variable in variables])
            if part.reordered:
                variables, arrays = [*variables, order], [*arrays, np.array(store[order.name])]
            for variable, laid_out in zip(variables, arrays, strict=True):
                if laid_out.shape != variable.shape:
                    raise ValueError(
                        f"The file's {variable.path} belongs to a model of other sizes."
                    )
                backend.fill(variable, functools.partial(np.copyto, src=laid_out))


def quantize_weight(
    owner: keras.Layer, name: str, parts: Sequence[Part], shape: tuple[int, ...]
) -> QuantizedMatrix:
    """Replace the floats `name`, of `shape` [..., outputs, inputs], by blank `packed_{name}`."""
    floats = (name, f"lora_{name}_a", f"lora_{name}_b")
    with quick_collections():
        for attribute, value in list(vars(owner).items()):
            if isinstance(value, keras.Variable) and value.name in floats:
                delattr(owner, attribute)
    matrix = getattr(owner, f"packed_{name}")
    with keras.name_scope(owner.name, caller=owner):
        matrix.allocate(parts, shape[-1], shape[:-2])
    return matrix
