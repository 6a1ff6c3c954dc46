"""Operations on vectors for which processors have different instructions, or none."""

import math
import operator
from collections.abc import Sequence

from llvmlite import ir

from keras_llm.backends.cpu.kernels.vectors import (
    F16,
    F32,
    I8,
    I16,
    I32,
    LANES,
    Value,
    constant,
    emitting,
    in_order,
    instruction,
    maximum,
    multiply_add,
    where,
)
from keras_llm.backends.cpu.target import target

# A float this large has no fraction, so adding it rounds, and leaves the integer in the low bits.
ROUNDER = 1.5 * 2**23
_WORDS, _SHORTS = ir.VectorType(I32, LANES), ir.VectorType(I16, 2 * LANES)
_VNNI = f"x86.avx512.{{}}.{32 * LANES}"
_PAIRS_OF_BYTES = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}
_PAIRS_OF_SHORTS = {8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_SHUFFLE = {8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}
_SDOT = "aarch64.neon.sdot.v4i32.v16i8"


def _add_pairs(total: Value, a: Value, b: Value) -> Value:
    """Each 32-bit lane of `total` gains the products of the two shorts that lie in it."""
    if target().has_vnni:
        return instruction(_VNNI.format("vpdpwssd"), _WORDS, total, a.view(I32), b.view(I32))
    if LANES in _PAIRS_OF_SHORTS:
        return total + instruction(_PAIRS_OF_SHORTS[LANES], _WORDS, a, b)
    products = a.to(I32) * b.to(I32)
    return total + (products.pick(range(0, a.lanes, 2)) + products.pick(range(1, a.lanes, 2)))


class ByteSum:
    """A dot product in each lane, of 8-bit codes and 16-bit inputs."""

    def __init__(self, largest: int) -> None:
        self.total = constant(0, I32)

    @staticmethod
    def split(codes: Value) -> tuple[Value, Value]:
        """The even and the odd bytes, in 16 bits."""
        shorts = codes.view(I16)
        return shorts << 8 >> 8, shorts >> 8

    def add(self, codes: Value, inputs: Value) -> None:
        self.total = in_order(_add_pairs(self.total, codes, inputs.view(I16)))

    def words(self) -> Value:
        return self.total


class NibbleSum(ByteSum):
    """The same of unsigned codes and 8-bit inputs, in shorts for as long as those hold it."""

    def __init__(self, largest: int) -> None:
        in_words = target().has_vnni or target().has_sdot
        self.total = self._zero = constant(0, I32).view(I32 if in_words else I16)
        self._room, self._added, self._earlier = self.room(largest), 0, list[Value]()

    @staticmethod
    def room(largest: int) -> float:
        """How many vectors of codes up to `largest` it can add before it has to widen them."""
        if target().has_vnni or (target().has_sdot and largest < 128):
            return math.inf
        return 32767 // (2 * 127 * largest)

    @staticmethod
    def split(codes: Value) -> tuple[Value, Value]:
        """The low and the high half of each byte."""
        return codes & 15, (codes.view(I16) >> 4).view(I8) & 15

    def add(self, codes: Value, inputs: Value) -> None:
        if self._added == self._room:
            self._earlier, self.total, self._added = [in_order(self.words())], self._zero, 0
        total, self._added = self.total, self._added + 1
        if target().has_vnni:
            total = instruction(_VNNI.format("vpdpbusd"), _WORDS, total, codes.view(I32), inputs)
        elif target().has_sdot:
            total = instruction(_SDOT, _WORDS, total, codes, inputs.view(I8))
        elif LANES in _PAIRS_OF_BYTES:
            total += instruction(_PAIRS_OF_BYTES[LANES], _SHORTS, codes, inputs.view(I8))
        else:
            for a, b in zip(ByteSum.split(codes), ByteSum.split(inputs), strict=True):
                total += a * b
        self.total = in_order(total)

    def words(self) -> Value:
        if self.total.element == I32:
            return self.total
        earlier = self._earlier[0] if self._earlier else constant(0, I32)
        return _add_pairs(earlier, self.total, self.total.like(1))


def add_bfloat_pairs(total: Value, a: Value, b: Value) -> Value:
    """Each lane of `total` gains the products of the two bfloat16 numbers that lie in it."""
    kind = ir.FunctionType(total.ir.type, [total.ir.type, _WORDS, _WORDS])
    operands = [total.ir, a.ir, b.ir]  # llvmlite has no type for the intrinsic's
    return Value(emitting.get().asm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v", operands, False))


def to_bfloat16(x: Value) -> Value:
    """The bits of the nearest one."""
    bits = x.view(I32)
    nearest = where(magnitude(x) > 0x7F800000, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
    return (nearest >> 16).to(I16)


def look_up(table: Sequence[int], nibbles: Value) -> Value:
    """Each byte, from 0 to 15, becomes that entry."""
    entries = Value(nibbles.ir.type(list(table) * (nibbles.lanes // len(table))))
    if LANES in _SHUFFLE:
        return instruction(_SHUFFLE[LANES], nibbles.ir.type, entries, nibbles)
    if target().is_arm:
        return instruction("aarch64.neon.tbl1.v16i8", nibbles.ir.type, entries, nibbles)
    found = nibbles.like(table[0])
    for index in range(1, len(table)):
        found = where(nibbles.equals(index), nibbles.like(table[index]), found)
    return found


def raised(words: Value, byte: int) -> Value:
    """One signed byte of each word, times `2 ** 24`, which takes one shuffle."""
    lanes = [i - 3 + byte if i % 4 == 3 else words.lanes for i in range(words.lanes)]
    return words.pick(lanes, words.like(0)).view(I32).to(F32)


def from_float16(bits: Value) -> Value:
    """Finite numbers only. It makes no subnormal float, which XLA's threads take for zero."""
    if target().converts_float16:
        return bits.view(F16).to(F32)
    words = bits.to(I32)
    size = words & 0x7FFF
    normal = ((size << 13) + (112 << 23)).view(F32)
    positive = where(size < 0x400, size.to(F32) * 2.0**-24, normal)
    return (positive.view(I32) | (words & -(2**31))).view(F32)


def to_float16(x: Value) -> Value:
    """The bits of the nearest one. NaN becomes infinite."""
    size = magnitude(x)
    normal = ((size + 0xFFF + (size >> 13 & 1)) >> 13) - (112 << 10)
    subnormal = (size.view(F32) * 2.0**24 + ROUNDER).view(I32) & 0x7FF
    bits = where(size < (113 << 23), subnormal, where(size < (143 << 23), normal, 0x7C00))
    return (bits | (x.view(I32) >> 16 & 0x8000)).to(I16)


def magnitude(x: Value) -> Value:
    """The bits of `abs(x)`. They are in the same order, and NaN is the largest."""
    return x.view(I32) & 0x7FFFFFFF


def exp(x: Value) -> Value:
    """For `x <= 0`, to the last bit or two. Below -87 it is 0."""
    clipped = maximum(x.like(-87), x)
    rounded = multiply_add(clipped, 1 / math.log(2), ROUNDER)
    twos = rounded - ROUNDER
    high = 355 / 512  # most of ln 2, in so few bits that its multiples are exact
    rest = multiply_add(twos, high - math.log(2), multiply_add(twos, -high, clipped))
    series = x.like(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = multiply_add(series, rest, 1 / math.factorial(power))
    power_of_two = ((rounded.view(I32) + 127) << 23).view(F32)
    return where(x < -87, x.like(0), series * power_of_two)


def tanh(x: Value) -> Value:
    decay = exp(magnitude(x).view(F32) * -2)
    size = (decay.like(1) - decay) / (decay + 1)
    return (size.view(I32) | (x.view(I32) & -(2**31))).view(F32)


def sum_each(vectors: Sequence[Value]) -> Value:
    """Lane i is the sum of the lanes of the i-th of eight vectors."""

    def halved(a: Value, b: Value) -> Value:
        return a.pick(range(0, 2 * a.lanes, 2), b) + a.pick(range(1, 2 * a.lanes, 2), b)

    fours = [vector.fold(operator.add, 4) for vector in vectors]
    sums = [halved(halved(*fours[i : i + 2]), halved(*fours[i + 2 : i + 4])) for i in (0, 4)]
    return sums[0].pick(range(8), sums[1])
