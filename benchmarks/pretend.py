"""A GPU's routes on a CPU, with Triton and Pallas interpreted and CUDA graphs emulated.

`TRITON_INTERPRET=1 python -m benchmarks.pretend doctor` runs a `keras-llm` command that way.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras_llm.cli
from keras_llm.backends import backend
from keras_llm.backends.devices import SWITCH, Device

import keras  # isort: skip  (keras_llm chooses its backend)


@contextlib.contextmanager
def pretending(device: Device, routes: str = "") -> Iterator[None]:
    """Our code takes the routes that it would take on `device`, with these trial routes on."""
    with contextlib.ExitStack() as stack:
        answers = {"device": lambda: device.kind, "describe_device": lambda: device}
        stack.enter_context(mock.patch.multiple(backend, **answers))
        stack.enter_context(mock.patch.dict(os.environ, {SWITCH: routes}))
        if keras.config.backend() == "torch":
            stack.enter_context(mock.patch("torch.Tensor.is_cpu", False, create=True))
        yield


def tensors_in(*trees: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(trees) if keras.ops.is_tensor(x)]


class EmulatedGraph:
    """Does what a CUDA graph does: the same operations, on the same memory, only when replayed."""

    @contextlib.contextmanager
    def capture(self, **options: Any) -> Iterator[None]:
        from torch.utils._python_dispatch import TorchDispatchMode

        def alias(x: Any) -> Any:
            return x.detach() if keras.ops.is_tensor(x) else x

        class Deferring(TorchDispatchMode):
            def __torch_dispatch__(_, function, types, args=(), kwargs=None):
                assert "_local_scalar_dense" not in str(function)
                writes = function._schema.is_mutable
                result = args[0] if writes else function(*args, **kwargs or {})
                call = keras.tree.map_structure(alias, (args, kwargs or {}, result))
                self.calls.append((function, *call))
                return result

        self.calls: list[Any] = []
        with Deferring():
            yield

    def replay(self) -> None:
        for function, args, kwargs, results in self.calls:
            new = function(*args, **kwargs)
            for place, value in zip(tensors_in(results), tensors_in(new), strict=True):
                if place.data_ptr() != value.data_ptr():
                    place.copy_(value)


def _triton_as_one_operation() -> Any:
    """A graph has to replay the kernel, and not the copies that its interpreter makes."""
    import torch

    from keras_llm.backends.torch import triton_product

    multiply = triton_product.multiply
    schema = "(Tensor tiles, int bits, Tensor? owners, Tensor codes, Tensor? scales=None) -> Tensor"

    @torch.library.custom_op("benchmarks::product", mutates_args=(), schema=schema)
    def product(tiles: Any, *rest: Any) -> Any:
        return multiply(tiles.float(), *rest).to(tiles.dtype)  # the interpreter lacks bfloat16

    return mock.patch.object(triton_product, "multiply", product)


@contextlib.contextmanager
def interpreted_gpu() -> Iterator[None]:
    """Triton's interpreter needs TRITON_INTERPRET=1 from before Torch is imported."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(pretending(Device("gpu", "a CPU that plays an H100", 9)))
        if keras.config.backend() == "jax":
            kernel = functools.partial(backend.gpu_product(), interpret=True)
            stack.enter_context(mock.patch.object(backend, "gpu_product", lambda: kernel))
        else:
            graphs = {"CUDAGraph": EmulatedGraph, "graph": EmulatedGraph.capture}
            stack.enter_context(mock.patch.multiple("torch.cuda", **graphs))
            if backend.gpu_product():
                stack.enter_context(_triton_as_one_operation())
        yield


if __name__ == "__main__":
    with interpreted_gpu():
        keras_llm.cli.main()
