"""Torch: a repeated step is recorded once, which removes Keras' Python from every later call."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import numpy as np
import torch
from keras import ops
from torch.nn import functional

from keras_llm.backends.base import Step, Tensor
from keras_llm.backends.cpu.calls import Call
from keras_llm.backends.devices import Device
from keras_llm.backends.kernel_calls import in_step
from keras_llm.backends.memory import aligned_zeros
from keras_llm.backends.torch import arrays, experts, kernels
from keras_llm.backends.torch.gpu.calls import TritonCalls
from keras_llm.backends.torch.parallel import split_products
from keras_llm.backends.torch.parallel.sharding import TorchSharding
from keras_llm.backends.torch.products import multiply_on_cpu, multiply_to_train
from keras_llm.backends.torch.replay.graphs import capture_on_gpu
from keras_llm.backends.torch.replay.pinning import pin
from keras_llm.backends.torch.replay.steps import RecordedStep, download, here, upload


class Torch(TorchSharding, TritonCalls):
    narrow_types_on_cpu = True
    compiles_shapes = False

    def device(self) -> str:
        return here().type.replace("cuda", "gpu")

    def compile(self, step: Step, variables: Sequence[keras.Variable]) -> Step:
        if self.computes_jointly():  # a recording would fix what the processes exchange
            return RecordedStep(step, variables, None, records=False)
        if here().type == "cuda":
            return RecordedStep(step, variables, capture_on_gpu)
        return RecordedStep(step, variables, pin if self.device() == "cpu" else None)

    def describe_device(self) -> Device:
        place, kind = here(), self.device()
        if place.type == "mps":  # a Mac's GPU may take about three quarters of the memory
            free = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
            return Device(kind, "Apple GPU", free_bytes=free)
        if place.type != "cuda":
            return Device(kind, place.type)
        generation = 0 if torch.version.hip else torch.cuda.get_device_capability(place)[0]
        cached = torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)
        free, name = torch.cuda.mem_get_info(place)[0] + cached, torch.cuda.get_device_name(place)
        return Device(kind, name, generation, not 0 < generation < 8, free)

    def list_devices(self) -> list[str]:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
        return [*map(torch.cuda.get_device_name, gpus)] or [self.device()]

    def place_of(self, variable: keras.Variable) -> Any:
        place = variable.value.device
        return None if place == here() else str(place)

    @contextmanager
    def exact_products(self) -> Iterator[None]:
        before = torch.backends.cuda.matmul.fp32_precision
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        try:
            yield
        finally:
            torch.backends.cuda.matmul.fp32_precision = before

    def queues_steps(self) -> bool:
        return self.device() == "gpu"

    def constant(self, value: np.ndarray) -> Tensor:
        return upload(value, here())

    def fetch(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        return download(tensor) if tensor.is_cuda else super().fetch(tensor)

    def is_inference(self) -> bool:
        return not torch.is_grad_enabled()

    def no_gradients(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    @torch.enable_grad()
    def gradients(self, scalar: Callable[[list[Tensor]], Tensor], at: list[Tensor]) -> list[Tensor]:
        at = [x.detach().requires_grad_() for x in at]
        if not (y := scalar(at)).requires_grad:
            return [torch.zeros_like(x) for x in at]
        return list(torch.autograd.grad(y, at, materialize_grads=True))

    def call_with_numpy(self, function: Callable[..., Any], x: Tensor, *rest: Any) -> Any:
        result = function(arrays.mixing(x), *rest)
        return arrays.plain(result) if isinstance(result, arrays.MixesWithNumPy) else result

    def call_kernels(self, call: Call, *operands: Tensor) -> Tensor:
        return kernels.as_operation(call, len(operands))(*operands)

    def is_traced(self, x: Tensor) -> bool:
        return torch.jit.is_tracing() or torch.compiler.is_compiling()

    def revision(self, variables: Sequence[keras.Variable]) -> object:
        tensors = (variable.value for variable in variables)
        return [(id(t) if self.is_split(t) else t.data_ptr(), t._version) for t in tensors]

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return ops.zeros((), dtype).new_empty(shape)

    def put(self, array: Tensor, indices: tuple[Tensor, ...], new: Tensor) -> Tensor:
        if not (in_step.get() and len(indices) == array.ndim - 1 == 3):
            return array.index_put_(indices, new)
        (blocks, heads, slots), (_, head_count, block, _) = indices, array.shape
        # All layers' are the same, so a recording computes them once.
        rows = ((blocks.long() * head_count + heads) * block + slots).reshape(-1)
        pool = self.put_rows(array, rows, new)
        return kernels.put_rows_(array, rows, new) if pool is None else pool

    def assign(self, variable: keras.Variable, value: np.ndarray) -> None:
        if self.is_sharded(variable):
            return self.assign_regions(variable, [value[own] for own in self.own_regions(variable)])
        with torch.no_grad():
            variable.value.copy_(arrays.from_numpy(value))

    def adopt(self, variable: keras.Variable, value: np.ndarray) -> None:
        variable.value.data = arrays.from_numpy(value)

    def fill(self, variable: keras.Variable, write: Callable[[np.ndarray], None]) -> None:
        if variable.value.is_cpu and not self.is_sharded(variable):
            bits = torch.int16 if variable.dtype == "bfloat16" else variable.value.dtype
            write(variable.value.detach().view(bits).numpy().view(variable.dtype))
            torch.autograd.graph.increment_version(variable.value)
        else:
            super().fill(variable, write)

    def blank(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        if self.device() != "cpu":
            return super().blank(shape, dtype)
        return arrays.from_numpy(aligned_zeros(shape, dtype))

    def retrack(self, model: keras.Layer) -> None:
        for layer in [module for module in model.modules() if isinstance(module, keras.Layer)]:
            layer.torch_params.clear()
            layer.torch_params.update({v.path: v.value for v in layer.variables})

    def children(self, layer: keras.Layer) -> dict[str, keras.Layer]:
        modules = {k: v for k, v in layer.named_children() if isinstance(v, keras.Layer)}
        return modules | super().children(layer)

    def has_hooks(self, layer: keras.Layer) -> bool:
        # Torch has no public way to ask.
        everywhere = torch.nn.modules.module
        hooks = everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks
        return any((layer._forward_hooks, layer._forward_pre_hooks, *hooks))

    def lay_out(self, kernel: keras.Variable) -> None:
        # 16-bit matrix-vector products are 20 times as fast with [out, in] in memory.
        if not self.is_sharded(kernel):
            kernel.value.data = kernel.value.data.view(kernel.shape[::-1]).T
        elif kernel.value.to_local().any():  # so that a seed gives one device's weights
            self.assign(kernel, self.to_numpy(kernel).reshape(kernel.shape[::-1]).T)

    def most_transposed_rows(self) -> int:
        from keras_llm.backends.cpu.target import target  # LLVM is slow to import

        # There MKL leaves AVX-512 unused, so our kernel is the quicker for a whole chunk.
        return 256 if target().is_wide_zen else super().most_transposed_rows()

    def project(self, x: Tensor, kernel: Tensor, transposed: bool = False) -> Tensor:
        weight = kernel if transposed else kernel.T
        if self.is_split(weight):
            return split_products.linear(x, weight)
        if weight.is_contiguous() and (y := self.multiply_floats(x, weight, True)) is not None:
            return y
        if not (x.is_cpu and weight.is_contiguous()):
            return functional.linear(x, weight)
        return (multiply_to_train if torch.is_grad_enabled() else multiply_on_cpu)(x, weight)

    def split(self, x: Tensor, widths: list[int]) -> list[Tensor]:
        # The gradient is then one concatenation, and not a padded copy for each part.
        return list(x.split(widths, -1)) if x.requires_grad else super().split(x, widths)

    def as_numpy(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy(force=True)

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return torch.topk(x, k)  # Keras would sort the whole vocabulary

    def log_softmax_at(self, logits: Tensor, targets: Tensor, slope: bool) -> tuple[Tensor, Tensor]:
        # Nothing fuses the formula here, and each of its operations makes an array like the logits.
        whole, places = torch.log_softmax(logits.detach(), -1), targets[..., None].long()
        logprobs = whole.gather(-1, places)
        if not slope:
            return logprobs[..., 0], None
        return logprobs[..., 0], whole.exp_().scatter_(-1, places, logprobs.expm1())

    def grouped_matmul(
        self, rows: Tensor, kernels: Tensor, groups: Tensor, capacity: int | None = None
    ) -> Tensor:
        kernels = ops.convert_to_tensor(kernels)
        if self.is_split(kernels):
            return split_products.grouped_matmul(self.grouped_matmul, rows, kernels, groups)
        if rows.is_cpu:
            in_order = kernels.is_contiguous()
            y = self.multiply_stacked_floats(rows, kernels, groups) if in_order else None
            return experts.multiply_groups(rows, kernels, groups) if y is None else y
        suits = rows.dtype == torch.bfloat16 and not any(size % 8 for size in kernels.shape[1:])
        # On other GPUs, Torch's grouped product is a loop that waits for the device.
        if suits and self.describe_device().generation in (9, 10):
            return experts.multiply_natively(rows, kernels, groups)
        return super().grouped_matmul(rows, kernels, groups, capacity)

    def multiply_tiles(self, tiles: Tensor, kernels: Tensor, expert_ids: Tensor) -> Tensor:
        return experts.multiply_tiles(tiles, kernels, expert_ids)

    def fused_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        attend = functools.partial(functional.scaled_dot_product_attention, scale=scale)
        (batch, heads, length, width), kv_heads = query.shape, keys.shape[1]
        if length > 1 and query.is_cpu:
            return attend(query, keys, values, mask[:, None], enable_gqa=True)
        # The queries that share a key head become its rows. One bfloat16 token is then three times
        # as fast, and a GPU needs no kernel that takes both a mask and groups.
        rows = query.reshape(batch, kv_heads, -1, width)
        mask = mask.repeat(1, heads // kv_heads, 1)
        return attend(rows, keys, values, mask[:, None]).reshape(query.shape)

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, plus_one: bool = False, groups: int = 1
    ) -> Tensor | None:
        y = super().rms_norm(x, weight, epsilon, plus_one, groups)
        if y is not None or weight is None or plus_one or groups > 1 or weight.dtype != x.dtype:
            return y
        return functional.rms_norm(x, tuple(weight.shape), weight, epsilon)


BACKEND = Torch()
