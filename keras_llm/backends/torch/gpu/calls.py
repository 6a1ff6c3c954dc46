"""When a step on a GPU uses our Triton kernels. Where they decline, `Backend` goes on."""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import keras
import torch

from keras_llm.backends.base import Backend, Tensor
from keras_llm.backends.fallback import warn_of_fallback
from keras_llm.backends.kernel_calls import in_step, stacked_bounds
from keras_llm.backends.tiles import in_tiles
from keras_llm.backends.torch.replay.steps import here
from keras_llm.quantization import Format, Part
from keras_llm.utils.reference import in_reference

_WIDEST_HEAD = 256
_MOST_ROWS = 64  # for more, it is quicker to unpack a matrix once, and let cuBLAS multiply


def _kernels(name: str) -> Any:
    """Triton is slow to import, and Torch brings it only on Linux."""
    return importlib.import_module(f"keras_llm.backends.torch.gpu.{name}")


@functools.cache
def passes_self_check(device: torch.device) -> bool:
    """Whether Triton builds for it, and the self-check passes there."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if not (is_nvidia and importlib.util.find_spec("triton")):
        return False
    try:
        with torch.cuda.device(device):
            _kernels("self_check").check(device)
    except Exception as error:  # such as no C compiler, or too old a GPU
        warn_of_fallback("The GPU kernels", error)
        return False
    return True


def _unpacks(format: Format) -> bool:
    return format.bits <= 16 and not format.grid


class TritonCalls(Backend):
    def has_gpu_kernels(self) -> bool:
        return not keras.distribution.distribution() and passes_self_check(here())

    def _runs_triton(self) -> bool:
        return in_step.get() and self.has_gpu_kernels()

    def multiply_quantized(
        self, x: Tensor, parts: Sequence[Part], arrays: list[Tensor], expert_ids: Tensor | None
    ) -> Tensor | None:
        if not (self._runs_triton() and all(_unpacks(part.format) for part in parts)):
            return super().multiply_quantized(x, parts, arrays, expert_ids)
        multiply, rows = _kernels("products").multiply, x.reshape(1, -1, x.shape[-1])
        named = tuple((part.format.name, part.outputs) for part in parts)
        if expert_ids is not None:
            return in_tiles(
                x, expert_ids, len(arrays[0]), lambda t, o: multiply(t, named, o, *arrays)
            )
        if rows.shape[1] > _MOST_ROWS:
            return None
        return multiply(rows, named, None, *arrays).view(*x.shape[:-1], -1)

    def dequantize(self, format: Format, arrays: list[Tensor], dtype: torch.dtype) -> Tensor | None:
        suits = self.has_gpu_kernels() and _unpacks(format) and not in_reference()
        if not suits or self.is_traced(arrays[0]):
            return None
        return _kernels("products").dequantize(format.name, dtype, *arrays)

    def put_rows(self, pool: Tensor, rows: Tensor, new: Tensor) -> Tensor | None:
        return _kernels("rows").put_(pool, rows, new) if self._runs_triton() else None

    def attends_in_place(self, width: int, dtype: str) -> bool:
        if not self.has_gpu_kernels():
            return super().attends_in_place(width, dtype)
        return width <= _WIDEST_HEAD and dtype != "q8"

    def _attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        table: Tensor,
        bounds: tuple[Tensor, Tensor],
        scale: float,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor | None:
        if not self._runs_triton():
            return super()._attend(query, keys, values, table, bounds, scale, soft_cap, sinks)
        if query.shape[-1] > _WIDEST_HEAD or keys.dtype == torch.int8:
            return None
        pools = (x.view(torch.bfloat16) if x.dtype == torch.int16 else x for x in (keys, values))
        both = stacked_bounds(bounds, query)
        return _kernels("attention").attend(query, *pools, table, both, scale, soft_cap, sinks)

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, plus_one: bool = False, groups: int = 1
    ) -> Tensor | None:
        if self._runs_triton() and weight is not None and groups == 1 and x.ndim <= 4:
            return _kernels("rows").rms_norm(x, weight, epsilon, plus_one)
        return super().rms_norm(x, weight, epsilon, plus_one, groups)

    def gated_activation(
        self, gate_and_up: Tensor, activation: str, sparsity: float = 0.0
    ) -> Tensor | None:
        suits = activation in ("silu", "gelu_tanh") and not sparsity and gate_and_up.ndim <= 4
        if suits and self._runs_triton():
            return _kernels("rows").gate(gate_and_up, activation)
        return super().gated_activation(gate_and_up, activation, sparsity)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
        if self._runs_triton() and x.ndim <= 4:
            return _kernels("rows").rotate(x, cos, sin, interleaved)
        return super().rope(x, cos, sin, interleaved)
