"""Vector code with Python's operators, for the inner loops that Numba cannot vectorise itself.

A function marked `vectorised` runs once, while Numba compiles its caller, and each operation in it
emits an instruction. So Python's own loops are unrolled, and its lists become registers. `loop`,
`when` and `Cell` are the loop, the branch and the variable of the emitted code.
"""

from __future__ import annotations

import contextlib
import inspect
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from keras_llm.backends.cpu.target import target

LANES = target().lanes
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
_VECTOR_REGISTERS = {"x86_64": "v", "aarch64": "w", "arm64": "w"}
emitting: ContextVar[ir.IRBuilder] = ContextVar("emitting")


def _bits(element: ir.Type) -> int:
    return getattr(element, "width", None) or (16 if element == F16 else 32)


def _shaped(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(of_integers: str, of_floats: str = "") -> Any:
    def apply(self: Value, other: Any) -> Value:
        emit = getattr(emitting.get(), of_floats if self.element == F32 else of_integers)
        return Value(emit(self.ir, self.like(other).ir))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: Value, other: Any) -> Value:
        builder = emitting.get()
        emit = builder.fcmp_ordered if self.element == F32 else builder.icmp_signed
        return Value(emit(symbol, self.ir, self.like(other).ir))

    return apply


class Value:
    """A number, or a vector of them. Integers are signed, and an address is an integer."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        self.element = getattr(value.type, "element", value.type)
        self.lanes = getattr(value.type, "count", 1)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __truediv__ = _operator("sub", "fsub"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def like(self, other: Any) -> Value:
        """A Python number, or a single value, in every lane of a vector like this one."""
        if not isinstance(other, Value):
            return constant(other, self.element, self.lanes)
        return other if other.lanes == self.lanes else other.spread(self.lanes)

    def spread(self, lanes: int = LANES) -> Value:
        vector = ir.VectorType(self.element, lanes)(None)
        return Value(emitting.get().insert_element(vector, self.ir, I32(0))).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], more: Value | None = None) -> Value:
        """Those lanes of this vector and `more`, laid end to end."""
        if len(lanes) == 1:
            return Value(emitting.get().extract_element(self.ir, I32(lanes[0])))
        indices = ir.VectorType(I32, len(lanes))(list(lanes))
        return Value(emitting.get().shuffle_vector(self.ir, (more or self).ir, indices))

    def view(self, element: ir.Type) -> Value:
        """The same bits, as other numbers."""
        lanes = self.lanes * _bits(self.element) // _bits(element)
        return Value(emitting.get().bitcast(self.ir, _shaped(element, lanes)))

    def to(self, element: ir.Type) -> Value:
        """An integer as one of another width, or any number as a float."""
        builder = emitting.get()
        if element == F32:
            emit = builder.fpext if self.element == F16 else builder.sitofp
        else:
            emit = builder.sext if _bits(element) > _bits(self.element) else builder.trunc
        return Value(emit(self.ir, _shaped(element, self.lanes)))

    def fold(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combine the two halves, until `lanes` are left."""
        if self.lanes == lanes:
            return self
        half = self.lanes // 2
        low, high = self.pick(range(half)), self.pick(range(half, self.lanes))
        return combine(low, high).fold(combine, lanes)


def constant(number: float, element: ir.Type = F32, lanes: int = LANES) -> Value:
    number = float(number) if element == F32 else number
    return Value(_shaped(element, lanes)(number if lanes == 1 else [number] * lanes))


def counting(lanes: int) -> Value:
    """0, 1, 2, ..."""
    return Value(ir.VectorType(I32, lanes)(list(range(lanes))))


def pointer(address: Value, kind: ir.Type) -> ir.Value:
    return emitting.get().inttoptr(address.ir, kind.as_pointer())


def load(address: Value, element: ir.Type = F32, lanes: int = LANES) -> Value:
    return Value(emitting.get().load(pointer(address, _shaped(element, lanes)), align=1))


def store(address: Value, value: Value) -> None:
    emitting.get().store(value.ir, pointer(address, value.ir.type), align=1)


def gather(table: np.ndarray, indices: Value) -> Value:
    """`table[indices]`, of 32-bit numbers."""
    builder, element = emitting.get(), F32 if table.dtype.kind == "f" else I32
    entries, name = ir.ArrayType(element, len(table)), f"table{zlib.crc32(table.tobytes())}"
    found = builder.module.globals.get(name)
    found = found or cgutils.global_constant(builder.module, name, entries(table.tolist()))
    start, lanes = Value(builder.ptrtoint(found, I64)), indices.lanes
    if LANES == 4:  # it has no such instruction
        result = constant(0, element, lanes).ir
        for lane in range(lanes):
            entry = load(start + indices.pick([lane]).to(I64) * 4, element, 1)
            result = builder.insert_element(result, entry.ir, I32(lane))
        return Value(result)
    first, *rest = (_gathered(start, indices.pick(range(at, at + 8))) for at in range(0, lanes, 8))
    return (first.pick(range(lanes), *rest) if rest else first).view(element)


def _gathered(start: Value, indices: Value) -> Value:
    given = indices.like(0), Value(pointer(start, I8)), indices, indices.like(-1)
    return instruction("x86.avx2.gather.d.d.256", indices.ir.type, *given, constant(4, I8, 1))


def where(condition: Value, chosen: Value, other: Any) -> Value:
    return Value(emitting.get().select(condition.ir, chosen.ir, chosen.like(other).ir))


def maximum(a: Value, b: Any) -> Value:
    return where(a > b, a, b)


def minimum(a: Value, b: Any) -> Value:
    return where(a < b, a, b)


def instruction(name: str, result: ir.Type, *arguments: Value) -> Value:
    """One of LLVM's intrinsics."""
    builder, given = emitting.get(), [argument.ir for argument in arguments]
    kind = ir.FunctionType(result, [value.type for value in given])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return Value(builder.call(function, given))


def multiply_add(a: Value, b: Any, c: Any) -> Value:
    """`a * b + c`, rounded once where the processor can."""
    return instruction(f"fmuladd.v{a.lanes}f32", a.ir.type, a, a.like(b), a.like(c))


def in_order(value: Value) -> Value:
    """Has it computed here, and hides from what. LLVM's shortcuts would run out of registers."""
    register = _VECTOR_REGISTERS.get(target().triple.split("-")[0]) if value.lanes > 1 else "r"
    if not register:
        return value
    kind = ir.FunctionType(value.ir.type, [value.ir.type])
    return Value(emitting.get().asm(kind, "", f"={register},0", [value.ir], side_effect=True))


def prefetch(address: Value) -> None:
    reads, keeps, data = (constant(flag, I32, 1) for flag in (0, 3, 1))
    instruction("prefetch.p0", ir.VoidType(), Value(pointer(address, I8)), reads, keeps, data)


class Cell:
    """A value that changes in a loop."""

    def __init__(self, first: Value) -> None:
        self._slot = cgutils.alloca_once(emitting.get(), first.ir.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(emitting.get().load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        emitting.get().store(new.ir, self._slot)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    bounds = [constant(0, I64, 1).like(bound).ir for bound in (start, stop, step)]
    with cgutils.for_range_slice(emitting.get(), *bounds) as (index, _):
        # An empty instruction with effects keeps LLVM from spending seconds on vectorising this.
        emitting.get().asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        yield Value(index)


def when(condition: Value) -> contextlib.AbstractContextManager[Any]:
    return emitting.get().if_then(condition.ir)


def stack(size: int) -> Value:
    """The address of `size` bytes that last until the kernel returns."""
    memory = cgutils.alloca_once(emitting.get(), I8, size)
    memory.align = 64
    return Value(emitting.get().ptrtoint(memory, I64))


def vectorised(function: Callable[..., Value | None]) -> Any:
    """Lets Numba code call `function` with 64-bit integers. It may return one."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        emitting.set(builder)
        result = function(*map(Value, arguments))
        return result.ir if result else I64(0)

    def typed(context: Any, *arguments: Any) -> Any:
        return types.int64(*[types.int64] * len(arguments)), emit

    names = ("context", *inspect.signature(function).parameters)
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    typed.__signature__ = inspect.Signature([inspect.Parameter(n, positional) for n in names])  # type: ignore[attr-defined]
    return intrinsic(typed)


@intrinsic
def numbers(context: Any, address: Any, dtype: Any) -> Any:
    """In Numba code, what lies at an address: `numbers(address, np.int32)[3]`."""
    kind = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return kind(types.int64, dtype), emit
