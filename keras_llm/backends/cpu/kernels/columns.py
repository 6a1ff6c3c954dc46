"""The codes and numbers that one vector of outputs has for one group of inputs."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_llm.backends.cpu.kernels import arithmetic
from keras_llm.backends.cpu.kernels.vectors import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    Value,
    gather,
    load,
    multiply_add,
    store,
    where,
)
from keras_llm.backends.cpu.layout import LINE, PANEL, WORD
from keras_llm.quantization import bits, grids
from keras_llm.quantization.formats import GROUP, ROW, Field, Format

_VECTOR = WORD * LANES  # bytes


def words_in(format: Format) -> int:
    """`Column.pair` takes so many steps through a group."""
    return 8 if format.bits == 8 else 4


def digits(format: Format) -> list[list[int]]:
    """Tables from a code to its level above the least. Too large a one is split in base 16."""
    lifted = [value - min(format.values) for value in format.values]
    if arithmetic.NibbleSum.room(max(lifted, default=1)):
        return [lifted]
    return [[value >> 4 for value in lifted], [value & 15 for value in lifted]]


@dataclass
class Column:
    """As they lie in a panel. `arrays` has the address of each field, and `first` is an output."""

    format: Format
    codes: Value
    arrays: dict[Field, Value]
    panel: Value
    group: Value
    groups: Value
    first: int

    @property
    def address(self) -> Value:
        block = self.panel * self.groups + self.group
        return self.codes + block * (PANEL * self.format.code_bytes) + WORD * self.first

    def word(self, index: Value | int) -> Value:
        return load(self.address + LINE * index, I8, _VECTOR)

    def pair(self, word: int, digit: int) -> Sequence[Value]:
        """Two vectors, to be multiplied as integers.

        Of 8 bits, those are a word's even and odd codes. Else they are the four codes from
        `4 * word` on, and the four that come 16 later.
        """
        format = self.format
        if format.bits == 8:
            return arithmetic.ByteSum.split(self.word(word))
        if format.grid:
            codes = [self._from_grid(quad) for quad in (word, word + 4)]
        elif format.bits == 4:
            codes = list(arithmetic.NibbleSum.split(self.word(word)))
        else:
            codes = [self._from_planes(quad) for quad in (word, word + 4)]
        if not format.values:
            return codes
        return [arithmetic.look_up(digits(format)[digit], each) for each in codes]

    def _from_planes(self, quad: int) -> Value:
        planes = bits.planes(self.format.bits)
        each = (self._plane(lowest, width, quad, lowest) for lowest, width in planes)
        return functools.reduce(operator.or_, each)

    def _plane(self, first_word: int, width: int, quad: int, lowest: int) -> Value:
        word, shift = bits.quad_place(width, quad)
        shorts = self.word(first_word + word).view(I16)
        shorts = shorts >> shift - lowest if shift > lowest else shorts << lowest - shift
        return shorts.view(I8) & (2**width - 1 << lowest)

    def _from_grid(self, quad: int) -> Value:
        format, grid = self.format, grids.grid_of(self.format)
        run, part = divmod(4 * quad, grids.run_length(format))
        index = self.word(run // 4).view(I32) >> 8 * (run % 4) & 255
        if format.high_bits:
            high = load(self.place(format.high_bits[0], 0), I8).to(I32)
            index |= (high >> run * grids.run_length(format) // 4 << 8) & len(grid) - 256
        quads = np.ascontiguousarray(grid[:, part : part + 4]).view("int32").ravel()
        return gather(quads, index).view(I8) | self._plane(format.bits - 1, 1, quad, 3)

    def scale(self, span: int) -> Value:
        scale = self._product(self.format.scales, span)
        return scale if self.format.unit == 1 else scale * self.format.unit

    def bias(self, span: int, scale: Value) -> Value:
        """With what the offset takes away."""
        bias, offset = self._product(self.format.biases, span), self.format.offset
        return multiply_add(scale, -offset, bias) if offset else bias

    def zero(self, span: int) -> Value:
        return load(self.place(self.format.zeros[0], span), I16).to(I32)

    def _product(self, fields: Sequence[Field], span: int) -> Value:
        return functools.reduce(operator.mul, (self._number(field, span) for field in fields))

    def place(self, field: Field, span: int) -> Value:
        entry = self.panel * self.groups + self.group
        if field.span == ROW:
            entry = self.panel
        elif field.span < GROUP:
            entry = entry * (GROUP // field.span) + span
        else:
            entry >>= (field.span // GROUP).bit_length() - 1
        return self.arrays[field] + (entry * PANEL + self.first) * field.itemsize

    def _number(self, field: Field, span: int) -> Value:
        place = self.place(field, span)
        if field.dtype == "float16":
            return arithmetic.from_float16(load(place, I16))
        if field.dtype == "float32":
            return load(place)
        byte = load(place, I8).to(I32)
        match field.encoding:
            case "e8m0":  # 0 and 1 give 0, as XLA's threads would make of so small a float
                return ((byte & 255) << 23).view(F32) * 0.5
            case "e4m3":
                normal = (((byte & 127) << 20) + (120 << 23)).view(F32)
                number = where((byte & 120) > 0, normal, (byte & 7).to(F32) * 2.0**-9)
                return where(byte.equals(127), number.like(0), number)
            case "nibbles":
                return (byte >> 4 * span & 15).to(F32)
            case "odd nibbles":
                return (byte << 1 >> 4 * span & 30 | 1).to(F32)
        return byte.to(F32)


@dataclass
class UnpackedColumn:
    """The same, each in a whole vector of scratch. Many rows then share the work of unpacking."""

    format: Format
    address: Value

    @staticmethod
    def size(format: Format) -> int:
        numbers = GROUP // format.span * (2 if format.biases or format.zeros else 1)
        return _VECTOR * (2 * words_in(format) * len(digits(format)) + numbers)

    def _code_place(self, word: int, digit: int, half: int) -> Value:
        return self.address + _VECTOR * (2 * (digit * words_in(self.format) + word) + half)

    def _number_place(self, span: int, second: bool) -> Value:
        below = 1 + span + second * (GROUP // self.format.span)
        return self.address + (self.size(self.format) - _VECTOR * below)

    def take(self, column: Column) -> None:
        format = self.format
        for digit in range(len(digits(format))):
            for word in range(words_in(format)):
                for half, codes in enumerate(column.pair(word, digit)):
                    store(self._code_place(word, digit, half), codes)
        for span in range(GROUP // format.span):
            store(self._number_place(span, False), scale := column.scale(span))
            if format.biases or format.zeros:
                other = column.zero(span) if format.zeros else column.bias(span, scale)
                store(self._number_place(span, True), other)

    def pair(self, word: int, digit: int) -> Sequence[Value]:
        element = I16 if self.format.bits == 8 else I8
        return [load(self._code_place(word, digit, half), I32).view(element) for half in range(2)]

    def scale(self, span: int) -> Value:
        return load(self._number_place(span, False))

    def bias(self, span: int, scale: Value) -> Value:
        return load(self._number_place(span, True))

    def zero(self, span: int) -> Value:
        return load(self._number_place(span, True), I32)
