"""TensorFlow: XLA, with the cache in variables so that it is updated where it lies."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.backend import is_float_dtype
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.client import device_lib

from keras_llm.backends.base import Step, Tensor, Tree
from keras_llm.backends.cpu.calls import Call
from keras_llm.backends.cpu.self_check import POOL, passes_self_check
from keras_llm.backends.devices import Device
from keras_llm.backends.kernel_calls import in_step
from keras_llm.backends.memory import aligned_zeros
from keras_llm.backends.tensorflow import kernels
from keras_llm.backends.xla.backend import UNROLLED_ROWS, XlaBackend

_PROBE = np.float32(0)
_SUMMED = 1024
_FACTORS = np.random.default_rng(0).integers(2**63, size=_SUMMED, dtype="uint64") * 2 + 1


def _adopt(array: np.ndarray) -> Tensor:
    """A tensor in the memory of an aligned array. NumPy exports no bfloat16, but its bits do."""
    bits = tf.experimental.dlpack.from_dlpack(array.view(f"int{8 * array.itemsize}").__dlpack__())
    return tf.bitcast(bits, array.dtype)


def _here() -> str:
    """Where an operation runs. Only an eager one says so."""
    with tf.init_scope():
        return tf.raw_ops.Identity(input=_PROBE).device


def _as_argument(leaf: Any) -> Any:
    return leaf if leaf is None or isinstance(leaf, tf.Variable) else tf.convert_to_tensor(leaf)


def _as_spec(leaf: Any) -> Any:
    """A trace keeps the variables that it was given, which would be a cache for each shape."""
    return tf.type_spec_from_value(leaf) if isinstance(leaf, tf.Variable) else leaf


def _outline(tree: Tree) -> object:
    """Equal for arguments that one program serves."""
    if isinstance(tree, dict):
        return tuple((name, _outline(value)) for name, value in tree.items())
    if isinstance(tree, list | tuple):
        return tuple(map(_outline, tree))
    return tree if tree is None else (type(tree), tree.dtype.name, *tree.shape)


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """On a CPU they are read where they lie."""
    return np.asarray(memoryview(tf.bitcast(tensor, "uint8"))).ravel()


def _checksum(tensor: Tensor) -> bytes:
    """It depends on the order of the values."""
    flat = _bytes_of(tensor)
    whole = len(flat) // (8 * _SUMMED) * (8 * _SUMMED)
    sums = flat[:whole].view("uint64").reshape(-1, _SUMMED) @ _FACTORS
    return hashlib.sha1(sums.tobytes() + flat[whole:].tobytes()).digest()


class TensorFlow(XlaBackend):
    revision_is_free = False

    def device(self) -> str:
        return tf.DeviceSpec.from_string(_here()).device_type.lower()

    def describe_device(self) -> Device:
        here, kind = _here(), self.device()
        if kind != "gpu":
            return Device(kind, kind)
        listed = next(each for each in device_lib.list_local_devices() if here.endswith(each.name))
        details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
        generation = details.get("compute_capability", (0, 0))[0]
        free = listed.memory_limit - tf.config.experimental.get_memory_info(here)["current"]
        name = details.get("device_name", "GPU")
        return Device(kind, name, generation, not 0 < generation < 8, free)

    def list_devices(self) -> list[str]:
        return [device.name.removeprefix("/device:") for device in tf.config.list_logical_devices()]

    def place_of(self, variable: keras.Variable) -> Any:
        return None if variable.value.device == _here() else variable.value.device

    @contextmanager
    def exact_products(self) -> Iterator[None]:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)

    def compile(self, step: Step, variables: Sequence[keras.Variable]) -> Step:
        @tf.function(jit_compile=True, autograph=False)
        def in_place(state: Tree, *inputs: Tensor) -> Tensor:
            in_step.set(True)
            new_state, output = step(tf.nest.map_structure(tf.convert_to_tensor, state), *inputs)
            tf.nest.map_structure(lambda buffer, new: buffer.assign(new), state, new_state)
            return output

        programs: dict[object, Any] = {}

        # Calling `in_place` would take as long to look over its arguments as a small model's step.
        def run(state: Tree, *inputs: Tree) -> tuple[Tree, Tree]:
            inputs = tf.nest.map_structure(_as_argument, inputs)
            leaves = [leaf for leaf in tf.nest.flatten((state, inputs)) if leaf is not None]
            key = _outline((state, inputs))
            if key not in programs:
                self.compilations += 1
                specs = tf.nest.map_structure(_as_spec, (state, *inputs))
                programs[key] = copy_context().run(in_place.get_concrete_function, *specs)
            program = programs[key]
            arguments = [getattr(leaf, "handle", leaf) for leaf in leaves]
            outputs = program.inference_fn.call_flat(*arguments, *program.captured_inputs)
            return state, tf.nest.pack_sequence_as(program.structured_outputs, list(outputs))

        return run

    def gradients(self, scalar: Callable[[list[Tensor]], Tensor], at: list[Tensor]) -> list[Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(at)
            y = scalar(at)
        return [*map(tf.convert_to_tensor, tape.gradient(y, at, unconnected_gradients="zero"))]

    def has_kernels(self) -> bool:
        return super().has_kernels() and passes_self_check(POOL) and kernels.register()

    def call_kernels(self, call: Call, *operands: Tensor) -> Tensor:
        if not tf.executing_eagerly():
            return kernels.call_kernels(call, *operands)
        results = [aligned_zeros(*result) for result in call.results]
        call.run(*map(_bytes_of, operands), *results)
        return _adopt(results[0])

    def is_traced(self, x: Tensor) -> bool:
        return not tf.executing_eagerly()

    def with_known_shapes(
        self, function: Callable[..., Tensor], operands: Sequence[Tensor], shape: tuple[Any, ...]
    ) -> Tensor:
        if tf.executing_eagerly():
            return function(*operands)
        return tf.ensure_shape(tf.py_function(function, operands, operands[0].dtype), shape)

    def revision(self, variables: Sequence[keras.Variable]) -> object:
        """A variable keeps no count of its changes, so this reads them all, as a step does."""
        return [_checksum(tf.convert_to_tensor(variable)) for variable in variables]

    def subroutine(self, step: Step) -> Step:
        functions: dict[object, Any] = {}  # one for each outline, or TensorFlow warns of retracing

        def call(*arguments: Tree) -> Tree:
            key = _outline(tf.nest.map_structure(_as_argument, arguments))
            if key not in functions:
                functions[key] = tf.function(functools.partial(step), autograph=False)
            return functions[key](*arguments)

        return call

    def assign(self, variable: keras.Variable, value: np.ndarray) -> None:
        value = value.astype(variable.dtype, copy=False)
        adoptable = value.flags.carray and value.ctypes.data % 64 == 0 and self.device() == "cpu"
        variable.assign(_adopt(value) if adoptable else value)

    def blank(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        if self.device() != "cpu":
            return super().blank(shape, dtype)
        return _adopt(aligned_zeros(shape, dtype))

    def feed(self, batches: Callable[[], Iterator[Tree]], first: Tree, count: int | None) -> Any:
        # Keras would take a size that the first two batches share to be that of all.
        def spec(array: np.ndarray, varying: int) -> Any:
            return tf.TensorSpec([*[None] * varying, *array.shape[varying:]], array.dtype)

        inputs = {name: spec(array, array.ndim) for name, array in first[0].items()}
        signature = (inputs, *(spec(array, 1) for array in first[1:]))
        dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
        return dataset.apply(tf.data.experimental.assert_cardinality(count)) if count else dataset

    def buffer(self, tensor: Tensor) -> Tensor:
        return tf.Variable(tensor, trainable=False)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return self.buffer(tf.raw_ops.Empty(shape=shape, dtype=dtype))

    def put(self, array: Tensor, indices: tuple[Tensor, ...], new: Tensor) -> Tensor:
        each = [tf.broadcast_to(index, new.shape[: index.shape.rank]) for index in indices]
        return tf.tensor_scatter_nd_update(array, tf.stack(each, axis=-1), new)

    def dynamic_slice(self, x: Tensor, start: tuple[Tensor, ...], shape: tuple[int, ...]) -> Tensor:
        return xla.dynamic_slice(x, start, shape)  # tf.slice would compile again for each start

    def grouped_matmul(
        self, rows: Tensor, kernels: Tensor, groups: Tensor, capacity: int | None = None
    ) -> Tensor:
        if (y := self.multiply_stacked_floats(rows, kernels, groups)) is not None:
            return y
        # That slice has no gradient, and runs only under XLA.
        if in_step.get() and self.reads_in_place(rows, kernels, UNROLLED_ROWS):
            return self.multiply_in_place(rows, kernels, groups)
        return super().grouped_matmul(rows, kernels, groups, capacity)

    def remat(self, function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        def call(*tensors: Tensor) -> list[Tensor]:
            """It would warn of each integer among the arguments."""
            floats = {index: x for index, x in enumerate(tensors) if is_float_dtype(x.dtype)}

            def of_floats(*own: Tensor) -> list[Tensor]:
                now = dict(enumerate(tensors)) | dict(zip(floats, own, strict=True))
                return function(*now.values())

            return keras.remat(of_floats)(*floats.values())

        return call

    def use_dense_gradients(self, optimizer: keras.Optimizer) -> None:
        def apply(grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
            dense = [None if grad is None else tf.convert_to_tensor(grad) for grad in grads]
            type(optimizer).apply(optimizer, dense, trainable_variables)

        optimizer.apply = apply

    def step_function(self, step: Callable[..., Tree], compiled: bool) -> Callable[..., Tree]:
        # After two shapes, Keras' own would trace again with none, which XLA then compiles anyway.
        function = tf.function(step, jit_compile=compiled, autograph=False)
        return lambda batches: function(tf.nest.map_structure(_as_argument, next(iter(batches))))

    def scan(
        self, step: Callable[..., Any], carry: Tree, inputs: list[Tensor]
    ) -> tuple[Tree, Tensor]:
        # Keras' own takes neither an unknown length nor an output shaped unlike the carry.
        count = inputs[0].shape[0] or tf.shape(inputs[0])[0]
        arrays = [tf.TensorArray(x.dtype, count).unstack(x) for x in inputs]

        def body(index: Tensor, carry: Tree, outputs: Any) -> Any:
            new, output = step(carry, [array.read(index) for array in arrays])
            new = tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), new, carry)
            return index + 1, new, outputs.write(index, output)

        start = (0, carry, tf.TensorArray(tf.float32, count))
        _, carry, outputs = tf.while_loop(
            lambda i, *_: i < count, body, start, maximum_iterations=count
        )
        return carry, outputs.stack()


BACKEND = TensorFlow()
