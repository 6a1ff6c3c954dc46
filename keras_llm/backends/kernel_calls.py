"""When a compiled step or a plain call uses our kernels. A method gives None where it declines."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, Literal, TypeAlias

import keras
from keras import ops

from keras_llm.backends.cpu import calls, panels
from keras_llm.backends.cpu.layout import CACHE_DTYPES, PANEL
from keras_llm.backends.cpu.self_check import passes_self_check, usable
from keras_llm.quantization import BF16, Format, Part
from keras_llm.quantization.formats import groups_in
from keras_llm.utils.reference import in_reference

Tensor: TypeAlias = Any

SMALL_KERNEL = 2**16  # with fewer float weights, a plain product is as fast
_FLOAT_ROWS, _TRANSPOSED_ROWS = 64, 8  # with more, a backend's matrix product is faster
_ROWS_PER_EXPERT = 16  # on average. Up to here our kernel is the faster; more is unmeasured
# True while `compile` traces a step, which needs no gradient and has static shapes.
in_step = ContextVar("in_step", default=False)
# True in a model's plain call, `predict` or `evaluate`, and False where training makes such a call.
in_plain_call: ContextVar[bool | None] = ContextVar("in_plain_call", default=None)
# Whether the inputs of bfloat16 weights may be rounded to bfloat16 too.
rounds_to_bfloat16 = ContextVar("rounds_to_bfloat16", default=False)


def _quickest(part: Part) -> Part:
    may_round_inputs = part.format == BF16 and rounds_to_bfloat16.get()
    return part._replace(format=panels.bfloat16_kernel()) if may_round_inputs else part


def _multiplies(format: Format) -> bool:
    return passes_self_check(f"products.multiply.{format.name}")


def stacked_bounds(bounds: tuple[Tensor, Tensor], query: Tensor) -> Tensor:
    """[B, 2, T], as the attention kernels take them."""
    batch, _, length, _ = query.shape
    both = ops.stack([ops.broadcast_to(x, (batch, length)) for x in bounds], axis=1)
    return ops.cast(both, "int32")


class KernelCalls(ABC):
    kernels_under_jit = False  # whether Keras' `jit_compile` can trace a call of them

    @abstractmethod
    def device(self) -> str:
        """`"cpu"`, `"gpu"`, `"tpu"` or the backend's own name for another kind."""

    @abstractmethod
    def call_kernels(self, call: calls.Call, *operands: Tensor) -> Tensor:
        """The first result of `call`, as one operation of the step."""

    @abstractmethod
    def is_traced(self, x: Tensor) -> bool:
        """Whether it stands for values that come later, as under a user's `jit` or an export."""

    def has_kernels(self) -> bool:
        return self.device() == "cpu" and not keras.distribution.distribution()

    def has_gpu_kernels(self) -> bool:
        return False

    def runs_kernels(self) -> bool:
        return in_step.get() and self.has_kernels()

    def multiply_quantized(
        self, x: Tensor, parts: Sequence[Part], arrays: list[Tensor], expert_ids: Tensor | None
    ) -> Tensor | None:
        """`QuantizedMatrix.multiply`. `arrays` are the codes and fields of each part in turn."""
        quickest = [*map(_quickest, parts)] if self.runs_kernels() else []
        if not (quickest and all(_multiplies(part.format) for part in quickest)):
            return None
        chosen = [] if expert_ids is None else [expert_ids]
        y = self._multiply_panels(quickest, bool(chosen), x, *arrays, *chosen)
        if not any(part.outputs % PANEL for part in parts):
            return y
        starts = accumulate((part.outputs + -part.outputs % PANEL for part in parts), initial=0)
        pieces = [y[..., at : at + part.outputs] for at, part in zip(starts, parts, strict=False)]
        return ops.concatenate(pieces, axis=-1)

    def multiply_in_plain_call(
        self, x: Tensor, format: Format, arrays: list[Tensor], expert_ids: Tensor | None
    ) -> Tensor | None:
        """`layers.storage.dequantization.product`"""
        if not in_plain_call.get() or in_reference() or not self.has_kernels():
            return None
        if not _multiplies(format):
            return None
        part = Part(format, PANEL * arrays[0].shape[-2])
        multiply = functools.partial(self._multiply_panels, [part], expert_ids is not None)
        operands = (x, *arrays) if expert_ids is None else (x, *arrays, expert_ids)
        return self.with_known_shapes(multiply, operands, (*x.shape[:-1], part.outputs))

    def with_known_shapes(
        self, function: Callable[..., Tensor], operands: Sequence[Tensor], shape: tuple[Any, ...]
    ) -> Tensor:
        """`function(*operands)`, which has that shape and the first one's dtype."""
        return function(*operands)

    def _multiply_panels(
        self, parts: Sequence[Part], stacked: bool, x: Tensor, *arrays: Tensor
    ) -> Tensor:
        """If `stacked`, the last of the arrays is the expert ids."""
        *lead, inputs = x.shape
        call = calls.multiply((*parts,), (*lead,), groups_in(inputs), stacked)
        arrays = (*arrays[:-1], ops.cast(arrays[-1], "int32")) if stacked else arrays
        return ops.cast(self.call_kernels(call, ops.cast(x, "float32"), *arrays), x.dtype)

    def dequantize(self, format: Format, arrays: list[Tensor], dtype: Any) -> Tensor | None:
        """`layers.storage.dequantization.dequantized`, in that dtype."""
        return None

    def multiply_floats(self, x: Tensor, kernel: Tensor, transposed: bool) -> Tensor | None:
        """`layers.storage.products.project`, for a kernel that lies in memory as its shape says."""
        if not self._takes_floats(x, kernel):
            return None
        *lead, inputs = x.shape
        outputs = kernel.shape[0 if transposed else 1]
        most = self.most_transposed_rows() if transposed else _FLOAT_ROWS
        if math.prod(lead) > most or inputs * outputs < SMALL_KERNEL:
            return None
        call = calls.multiply_floats((*lead,), inputs, outputs, transposed)
        return self._try(call, x, kernel)

    def most_transposed_rows(self) -> int:
        return _TRANSPOSED_ROWS

    def multiply_stacked_floats(
        self, rows: Tensor, kernels: Tensor, groups: Tensor
    ) -> Tensor | None:
        """`grouped_matmul`, for kernels that lie in memory as their shape says."""
        if not self._takes_floats(rows, kernels):
            return None
        count, (experts, outputs, inputs) = rows.shape[0], kernels.shape
        if count > _ROWS_PER_EXPERT * experts or inputs * outputs < SMALL_KERNEL:
            return None
        call = calls.multiply_stacked_floats(count, inputs, outputs)
        operands = rows, ops.convert_to_tensor(kernels), ops.cast(groups, "int32")
        return self._try(call, *operands)

    def add_low_rank(
        self,
        y: Tensor,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        chosen: Tensor,
        parts: Sequence[int],
        widest: int,
    ) -> Tensor | None:
        """`layers.storage.lora_stacks.add_low_rank`"""
        sizes, dtype = ((*x.shape,), (*parts,), widest), keras.backend.standardize_dtype(a.dtype)
        call = self._takes_floats(y, x) and calls.add_low_rank(*sizes, dtype)
        return self._try(call, y, x, a, b, chosen)

    def attends_in_place(self, width: int, dtype: str) -> bool:
        """Whether a compiled step will read the KV cache's blocks where they lie."""
        suits = self.has_kernels() and calls.can_attend(width, dtype)
        return suits and passes_self_check(f"segments.attend.{dtype}")

    def causal_attention(
        self,
        query: Tensor,
        past: Any,
        context: Any,
        scale: float,
        window: int | None = None,
        chunked: bool = False,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
        dropout: keras.Layer | None = None,
    ) -> Tensor | None:
        """`layers.attention.causal_attention`"""
        # These need the weights, which a kernel never stores.
        if dropout or context.hooks_scores() or context.key_mask is not None:
            return None
        if not (in_step.get() and (self.has_kernels() or self.has_gpu_kernels())):
            return None
        (batch, _, length, _), positions = query.shape, context.positions
        if not isinstance(past, tuple):  # in the KV cache
            keys, values, table, slots, last = past.in_place(positions)
        elif past[2] is positions:  # a row's own tokens are its one page
            keys, values, table = *past[:2], ops.arange(batch, dtype="int32")[:, None]
            slots = last = ops.arange(length, dtype="int32")[None]
        else:
            return None
        earlier = positions  # how many keys a query sees before its own
        if window:
            earlier = positions % window if chunked else ops.minimum(positions, window - 1)
        if context.lookbehind is not None:
            earlier = ops.maximum(earlier, context.lookbehind)
        last = last if (ahead := context.ahead(window)) is None else last + ahead
        bounds = ops.maximum(slots - earlier, 0), last
        return self._attend(query, keys, values, table, bounds, scale, soft_cap, sinks)

    def span_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, first: Tensor, last: Tensor, scale: float
    ) -> Tensor | None:
        """`layers.vision.attention.span_attention`"""
        if not self.runs_kernels():
            return None
        batch, width = query.shape[0], query.shape[-1]
        heads = [ops.cast(x, "float32") for x in (query, keys, values)]
        if width % PANEL:  # many towers have heads of 72
            heads = [ops.pad(x, [*[(0, 0)] * 3, (0, -width % PANEL)]) for x in heads]
        table = ops.arange(batch, dtype="int32")[:, None]
        y = self._attend(heads[0], heads[1], heads[2], table, (first, last), scale)
        return None if y is None else ops.cast(y[..., :width], query.dtype)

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
        """`bounds` are the first and the last slot that each query sees."""
        dtype = keras.backend.standardize_dtype(keys.dtype)
        dtype = CACHE_DTYPES.get(dtype, dtype)
        pages, extra = (table.shape[1], *keys.shape[1:3]), [] if sinks is None else [sinks]
        call = calls.attend((*query.shape,), pages, dtype, scale, soft_cap or 0, bool(extra))
        if not (call and usable(call)):
            return None
        both = stacked_bounds(bounds, query)
        wide, *extra = (ops.cast(x, "float32") for x in (query, *extra))
        y = self.call_kernels(call, wide, keys, values, table, both, *extra)
        return ops.cast(y, query.dtype)

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, plus_one: bool = False, groups: int = 1
    ) -> Tensor | None:
        """`layers.norm.rms_norm`"""
        suits = weight is not None and groups == 1 and self._takes_floats(x, weight)
        call = suits and calls.rms_norm((*x.shape,), int(plus_one), epsilon)
        return self._try(call, x, weight)

    def gated_activation(
        self, gate_and_up: Tensor, activation: str, sparsity: float = 0.0
    ) -> Tensor | None:
        """`layers.mlp.gated`"""
        suits = not sparsity and self._takes_floats(gate_and_up)
        call = suits and calls.gate((*gate_and_up.shape,), activation)
        return self._try(call, gate_and_up)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
        """`layers.rotary.rotate`"""
        suits = not interleaved and self._takes_floats(x, cos, sin)
        call = suits and calls.rotate((*x.shape,), (*cos.shape,))
        return self._try(call, x, cos, sin)

    def likeliest(self, logits: Tensor, *changes: Tensor, count: int) -> list[Tensor] | None:
        """`generation.sampling.distribution.likeliest`"""
        rows, vocab = logits.shape
        call = self._takes_floats(logits) and calls.likeliest(rows, vocab, count)
        if (both := self._try(call, logits, *changes)) is None:
            return None
        ids = ops.cast(both[:, count:], "int32")
        return [both[:, :count], ids, ids[:, 0]]

    def _try(self, call: calls.Call | Literal[False] | None, *operands: Tensor) -> Tensor | None:
        return self.call_kernels(call, *operands) if call and usable(call) else None

    def _takes_floats(self, *tensors: Tensor) -> bool:
        dtypes = (keras.backend.standardize_dtype(x.dtype) for x in tensors)
        return self.runs_kernels() and all(dtype == "float32" for dtype in dtypes)
