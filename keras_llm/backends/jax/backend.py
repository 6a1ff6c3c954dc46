"""JAX: jit with the weights as arguments and the cache donated."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from keras_llm.backends.base import Step, Tensor, Tree
from keras_llm.backends.cpu.calls import XLA_TARGET, Call
from keras_llm.backends.cpu.runtime import runtime
from keras_llm.backends.cpu.self_check import POOL, passes_self_check
from keras_llm.backends.devices import Device
from keras_llm.backends.jax.sharding import JaxSharding, rematerialized
from keras_llm.backends.kernel_calls import in_step
from keras_llm.backends.memory import aligned_zeros
from keras_llm.backends.xla.backend import UNROLLED_ROWS, XlaBackend
from keras_llm.utils.files import cache_folder

_DECODED_ROWS = 64
_LONE_QUERIES = 4


@functools.cache
def _keep_programs_between_runs() -> None:
    def count(event: str, **_: Any) -> None:  # the first of these comes with each program
        gain = {"compile_requests_use_cache": 1, "cache_hits": -1}
        BACKEND.compilations += gain.get(event.removeprefix("/jax/compilation_cache/"), 0)

    jax.monitoring.register_event_listener(count)
    if jax.config.jax_compilation_cache_dir is None:
        compilation_cache.set_cache_dir(str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # JAX looks at the setting only once


@functools.cache
def _register_kernels() -> None:
    handler = ctypes.CFUNCTYPE(None)(runtime().load("pool.handle"))
    jax.ffi.register_ffi_target(XLA_TARGET, jax.ffi.pycapsule(handler), platform="cpu")


def _here() -> jax.Device:
    """`keras.device` sets this, for one thread."""
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


class _Identity:
    """Equal for one array, which cannot change. It does not keep the array alive."""

    def __init__(self, array: Tensor) -> None:
        self.array = weakref.ref(array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.array() is other.array() is not None


class Jax(JaxSharding, XlaBackend):
    kernels_under_jit = True

    def device(self) -> str:
        return jax.default_backend() if jax.config.jax_default_device is None else _here().platform

    def describe_device(self) -> Device:
        kind, device = self.device(), _here()
        capability = str(getattr(device, "compute_capability", ""))  # AMD's are such as gfx90a
        generation = int(capability.partition(".")[0]) if capability[:1].isdigit() else 0
        computes_bfloat16 = kind != "gpu" or generation >= 8 or capability.startswith("gfx")
        memory = device.memory_stats() or {}
        free = memory["bytes_limit"] - memory["bytes_in_use"] if "bytes_limit" in memory else None
        return Device(kind, device.device_kind, generation, computes_bfloat16, free)

    def list_devices(self) -> list[str]:
        return [device.device_kind for device in jax.local_devices()]

    def place_of(self, variable: keras.Variable) -> Any:
        first, *others = variable.value.sharding.device_set
        return None if others or first == _here() else first

    def exact_products(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    def queues_steps(self) -> bool:
        return True

    def wait_for(self, tensor: Tensor) -> None:
        if self.device() == "cpu":
            jax.block_until_ready(tensor)

    def gradients(self, scalar: Callable[[list[Tensor]], Tensor], at: list[Tensor]) -> list[Tensor]:
        return jax.grad(scalar)(at)

    def compile(self, step: Step, variables: Sequence[keras.Variable]) -> Step:
        _keep_programs_between_runs()
        # XLA leaves AVX-512 unused by default. It makes decoding a tenth faster.
        options = {"xla_cpu_prefer_vector_width": 512} if self.device() == "cpu" else {}

        @functools.partial(jax.jit, donate_argnums=1, compiler_options=options)
        def pure(values: list[Tensor], state: Tree, *inputs: Tensor) -> tuple[Tree, Tensor]:
            in_step.set(True)
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return step(state, *inputs)

        return lambda *arguments: copy_context().run(pure, [v.value for v in variables], *arguments)

    def call_kernels(self, call: Call, *operands: Tensor) -> Tensor:
        _register_kernels()
        results = [jax.ShapeDtypeStruct(*result) for result in call.results]
        function = jax.ffi.ffi_call(XLA_TARGET, results, vmap_method="sequential")
        return function(call.plan, *operands)[0]

    def is_traced(self, x: Tensor) -> bool:
        return isinstance(x, jax.core.Tracer)

    def revision(self, variables: Sequence[keras.Variable]) -> object:
        return [_Identity(variable.value) for variable in variables]

    def subroutine(self, step: Step) -> Step:
        return jax.jit(step)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        is_lazy = self.has_kernels() and passes_self_check(POOL)
        return self._unwritten(shape, dtype) if is_lazy else super().empty(shape, dtype)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def _unwritten(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        # `lax.empty` writes zeros, and NumPy's memory cannot be donated. This call does nothing.
        return self.call_kernels(Call((), ((shape, dtype),)))

    def put(self, array: Tensor, indices: tuple[Tensor, ...], new: Tensor) -> Tensor:
        return array.at[indices].set(new, mode="promise_in_bounds")

    def assign(self, variable: keras.Variable, value: np.ndarray) -> None:
        value, old = value.astype(variable.dtype, copy=False), variable.value
        if len(old.sharding.device_set) > 1:  # each device gets only its own part
            variable.assign(
                jax.make_array_from_callback(old.shape, old.sharding, value.__getitem__)
            )
        else:
            with jax.default_device(old.device):
                variable.assign(jax.device_put(value, old.device if old.committed else None))

    def blank(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        if self.device() != "cpu" or keras.distribution.distribution():
            return super().blank(shape, dtype)
        return jax.device_put(aligned_zeros(shape, dtype))

    def project(self, x: Tensor, kernel: Tensor, transposed: bool = False) -> Tensor | None:
        # On a CPU, XLA would only gather each weight twice, and as early as before.
        if self.uses_fsdp and not in_step.get() and self.device() != "cpu":
            return rematerialized(jax.numpy.matmul)(x, kernel.T if transposed else kernel)
        return super().project(x, kernel, transposed)

    def split(self, x: Tensor, widths: list[int]) -> list[Tensor]:
        # The gradient is then one concatenation, and not a padded copy for each part.
        return (
            super().split(x, widths)
            if self.is_inference()
            else jax.lax.split(x, widths, x.ndim - 1)
        )

    def remat(self, function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        if self.device() != "cpu":
            return rematerialized(function) if self.uses_fsdp else super().remat(function)

        # On a CPU, XLA would recompute every block at once. This one has to wait for its gradient.
        def backward(arguments: Sequence[Tensor], gradients: list[Tensor]) -> Tree:
            return jax.vjp(function, arguments[0] + 0 * gradients[0], *arguments[1:])[1](gradients)

        wrapped = jax.custom_vjp(function)
        wrapped.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
        return wrapped

    def run_in_caller(self) -> None:
        if self.device() == "cpu" and not keras.distribution.distribution():
            # A program that has a callback is never queued, even if it does not call it.
            jax.lax.cond(False, lambda: jax.debug.callback(lambda: None), lambda: None)

    def dynamic_slice(self, x: Tensor, start: tuple[Tensor, ...], shape: tuple[int, ...]) -> Tensor:
        return jax.lax.dynamic_slice(x, start, shape, allow_negative_indices=False)

    def grouped_matmul(
        self, rows: Tensor, kernels: Tensor, groups: Tensor, capacity: int | None = None
    ) -> Tensor:
        if (y := self.multiply_stacked_floats(rows, kernels, groups)) is not None:
            return y
        if not self.reads_in_place(rows, kernels, _DECODED_ROWS):
            return super().grouped_matmul(rows, kernels, groups, capacity)
        return self._multiply_bundles(rows, keras.ops.convert_to_tensor(kernels), groups)

    @functools.partial(jax.jit, static_argnums=0)
    def _multiply_bundles(self, rows: Tensor, kernels: Tensor, groups: Tensor) -> Tensor:
        count = len(rows)
        size = max(n for n in range(1, UNROLLED_ROWS + 1) if count % n == 0)
        bundles = rows.reshape(-1, size, rows.shape[1]), groups.reshape(-1, size)
        products = jax.lax.map(lambda b: self.multiply_in_place(b[0], kernels, b[1]), bundles)
        return products.reshape(count, -1)

    def dot_products(self, queries: Tensor, keys: Tensor) -> Tensor | None:
        suits = in_step.get() and keys.dtype != "float16" and self.device() == "cpu"
        if not suits or queries.shape[1] > _LONE_QUERIES:
            return None
        # A product of matrices would first repack the keys. One with a vector only reads them.
        rows = (query[:, None] for query in queries.swapaxes(0, 1))
        return jax.numpy.hstack([jax.numpy.einsum("ntd,nsd->nts", row, keys) for row in rows])

    def fused_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
    ) -> Tensor | None:
        # cuDNN's kernel takes 16 bits, and under a mask has a gradient only for even lengths.
        suits = query.dtype.itemsize == 2 and query.shape[2] % 2 == keys.shape[2] % 2 == 0
        # Without it, Keras asks for a product that XLA refuses before Ampere.
        suits = suits and self.device() == "gpu" and self.describe_device().generation >= 8
        if not suits or keras.distribution.distribution():
            return None
        by_token = [x.swapaxes(1, 2) for x in (query, keys, values)]
        y = keras.ops.dot_product_attention(*by_token, mask=mask[:, None], scale=scale)
        return y.swapaxes(1, 2)

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        array = keras.ops.convert_to_tensor(tensor)
        if array.is_fully_addressable or array.is_fully_replicated:
            return np.array(array)
        return np.array(multihost_utils.process_allgather(array, tiled=True))

    def as_tensor(self, array: np.ndarray) -> Tensor:
        return jax.device_put(array)


BACKEND = Jax()
