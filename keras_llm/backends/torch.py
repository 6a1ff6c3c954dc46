"""Torch: a repeated step is traced once, which removes Keras' Python from every later call."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras import ops, tree
from torch.nn import functional

from keras_llm.backends.base import Backend, Step, Tensor, Tree

_EAGER_CALLS = 2  # a trace costs about ten eager calls, so shapes seen once or twice get none
_tracing = threading.Lock()


class _TracedStep:
    def __init__(self, step: Step, variables: Sequence[keras.Variable]) -> None:
        self.step, self.variables = step, variables
        self.calls: dict[Any, int] = {}
        self.programs: dict[Any, Any] = {}

    @torch.no_grad()
    def __call__(self, state: Tree, *inputs: Tensor) -> tuple[Tree, Tensor]:
        tensors = [ops.convert_to_tensor(value) for value in inputs]
        buffers = tree.flatten(state)
        shapes = tuple(tensor.shape for tensor in (*buffers, *tensors))
        self.calls[shapes] = self.calls.get(shapes, 0) + 1
        if self.calls[shapes] <= _EAGER_CALLS:
            return self.step(state, *tensors)
        arguments = (*(variable.value for variable in self.variables), *buffers, *tensors)
        if shapes in self.programs:
            *buffers, output = self.programs[shapes](*arguments)
        else:
            self.programs[shapes], (*buffers, output) = self._trace(state, arguments)
        return tree.pack_sequence_as(state, buffers), output

    def _trace(self, structure: Tree, arguments: tuple[Tensor, ...]) -> tuple[Any, list[Tensor]]:
        # Tracing runs the step and writes the cache, so its result is the result of this call.
        results: list[Tensor] = []
        first_buffer = len(self.variables)
        first_input = first_buffer + len(tree.flatten(structure))

        def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
            state = tree.pack_sequence_as(structure, tensors[first_buffer:first_input])
            with keras.StatelessScope(list(zip(self.variables, tensors, strict=False))):
                state, output = self.step(state, *tensors[first_input:])
            results[:] = [*tree.flatten(state), output]
            return tuple(results)

        with _tracing, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it warns of every shape that it takes as fixed
            return torch.jit.trace(flat, arguments, check_trace=False), results


def _multiply_groups(
    rows: torch.Tensor, kernels: torch.Tensor, groups: torch.Tensor
) -> torch.Tensor:
    ids, counts = torch.unique_consecutive(groups, return_counts=True)
    used: list[int] = ids.long().tolist()
    sizes: list[int] = counts.tolist()
    parts, each = rows.split(sizes), kernels.unbind(0)
    return torch.cat([functional.linear(parts[i], each[used[i]]) for i in range(len(used))])


class Torch(Backend):
    narrow_types_on_cpu = True

    def device(self) -> str:
        return ops.zeros(()).device.type.replace("cuda", "gpu")

    def compile(self, step: Step, variables: Sequence[keras.Variable]) -> Step:
        return _TracedStep(step, variables)

    def write(self, cache: Tensor, slots: Tensor, new: Tensor) -> Tensor:
        offsets = torch.arange(new.shape[2], device=new.device)
        return cache.scatter_(2, (slots[:, None] + offsets)[:, None, :, None].expand_as(new), new)

    def assign(self, variable: keras.Variable, value: np.ndarray) -> None:
        if value.dtype.name == "bfloat16":  # which Torch cannot take from NumPy
            tensor = torch.from_numpy(value.view("int16")).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(value)
        with torch.no_grad():
            variable.value.copy_(tensor)

    def lay_out(self, kernel: keras.Variable) -> None:
        # 16-bit matrix-vector products are 20 times as fast with [out, in] in memory.
        if kernel.dtype != "float32":
            kernel.value.data = kernel.value.data.view(kernel.shape[::-1]).T

    def grouped_matmul(self, rows: Tensor, kernels: Tensor, groups: Tensor) -> Tensor:
        if not rows.is_cpu:  # a loop over the groups would wait for the device in every layer
            return super().grouped_matmul(rows, kernels, groups)
        # A trace would freeze the loop at one choice of experts; a script keeps it a loop.
        multiply = (
            torch.jit.script(_multiply_groups) if torch.jit.is_tracing() else _multiply_groups
        )
        return multiply(rows, ops.convert_to_tensor(kernels), groups)

    def fused_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        return functional.scaled_dot_product_attention(
            query, keys, values, attn_mask=mask[:, None], scale=scale, enable_gqa=True
        )

    def fused_rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x, tuple(weight.shape), ops.convert_to_tensor(weight), epsilon)


BACKEND = Torch()
