"""What each format stores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

GROUP = 32
ROW = 2**30  # the span of a field that has one number for a whole row
# The codes [..., outputs, n], and then each field's numbers likewise.
QuantizedRows = list[np.ndarray]

_BYTE = np.arange(256)
_E4M3 = np.where(_BYTE & 120, np.ldexp(8 + _BYTE % 8, _BYTE // 8 % 16 - 10), _BYTE % 8 / 2**9)
_NIBBLES = np.stack([_BYTE % 16, _BYTE // 16], axis=1)
# What each byte of a field stands for: [256, 1], or [256, 2] for the two halves of its span.
ENCODINGS = {
    "e8m0": np.ldexp(1.0, _BYTE - 128)[:, None].astype("float32"),
    "e4m3": np.where(_BYTE == 127, 0, _E4M3)[:, None].astype("float32"),
    "nibbles": _NIBBLES.astype("float32"),
    "odd nibbles": (2 * _NIBBLES + 1).astype("float32"),
}


class Field(NamedTuple):
    """An entry for every `span` weights of a row. Saved files depend on its name.

    An entry is a number, unless it is a byte in one of the `ENCODINGS`.
    """

    name: str
    dtype: str
    span: int = GROUP
    encoding: str | None = None

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def reach(self) -> int:
        """The weights that one number serves."""
        return self.span // (ENCODINGS[self.encoding].shape[1] if self.encoding else 1)

    def entries(self, groups: int) -> int:
        return -(-groups * GROUP // self.span)


@dataclass(frozen=True)
class Format:
    """How the rows of a matrix `[outputs, inputs]` are stored, each padded to whole groups.

    A weight is `scale * (level - zero) + bias`, where `level` is what its code stands for. With no
    scales, the codes are the weights.

    Attributes:
        name: What saved files call it.
        bits: Of codes, for each weight. `bits.py` says where they lie.
        code_dtype: Of an array of codes.
        offset: What every code has above its level.
        scales: The factors of the scale.
        biases: The factors of the bias, if there is one.
        zeros: The zero, if there is one.
        values: The level of each of 16 codes, if they are not evenly spaced.
        unit: A further factor of every scale, with which `values` can be whole numbers.
        grid: Runs of codes are looked up in a table: see `grids.py`.
        high_bits: Of the indices into that table, if those do not fit a byte.
    """

    name: str
    bits: int
    code_dtype: str
    offset: int = 0
    scales: tuple[Field, ...] = ()
    biases: tuple[Field, ...] = ()
    zeros: tuple[Field, ...] = ()
    values: tuple[int, ...] = ()
    unit: float = 1.0
    grid: bool = False
    high_bits: tuple[Field, ...] = ()

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.high_bits + self.scales + self.biases + self.zeros

    @property
    def code_bytes(self) -> int:
        """Of one group."""
        return GROUP * self.bits // 8

    @property
    def span(self) -> int:
        """The weights of a group that share all their numbers."""
        return min([GROUP, *(field.reach for field in self.fields)])

    @property
    def block(self) -> int:
        """A row that is not padded has a multiple of so many weights."""
        return max([GROUP, *(field.span for field in self.fields if field.span < ROW)])

    @property
    def level_range(self) -> tuple[int, int]:
        """The least and the greatest. Q8_0 leaves -128 unused."""
        if self.values:
            return min(self.values), max(self.values)
        return (-127, 127) if self.bits == 8 else (-self.offset, 2**self.bits - 1 - self.offset)

    def row_bytes(self, inputs: int) -> int:
        groups = groups_in(inputs)
        return groups * self.code_bytes + sum(f.entries(groups) * f.itemsize for f in self.fields)


BF16 = Format("bf16", 16, "bfloat16")
F32 = Format("f32", 32, "float32")  # for a part in floats, beside quantized ones

# GGUF's types in which each group has its own floats.
_SCALE, _BIAS = (Field("scales", "float16"),), (Field("biases", "float16"),)
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
Q8 = Format("q8", 8, "int8", 0, _SCALE)  # Q8_0
Q4 = Format("q4", 4, "uint8", 8, _SCALE)  # Q4_0
Q4_1 = Format("q4_1", 4, "uint8", 0, _SCALE, _BIAS)
Q5_0 = Format("q5_0", 5, "uint8", 16, _SCALE)
Q5_1 = Format("q5_1", 5, "uint8", 0, _SCALE, _BIAS)
IQ4_NL = Format("iq4_nl", 4, "uint8", 0, _SCALE, values=_NONLINEAR)

# Those in which a block of 256 has the floats, and each span has small multiples of them.
_OF_BLOCK = Field("block_scales", "float16", 256)
_OF_BLOCK_BIAS = Field("block_biases", "float16", 256)
_BY_32, _BY_16 = ((Field("scales", "int8", span), _OF_BLOCK) for span in (32, 16))
_K_BIASES = Field("biases", "int8"), _OF_BLOCK_BIAS
_IN_NIBBLES = [Field(name, "uint8", encoding="nibbles") for name in ("scales", "biases")]
Q2_K = Format("q2_k", 2, "uint8", 0, (_IN_NIBBLES[0], _OF_BLOCK), (_IN_NIBBLES[1], _OF_BLOCK_BIAS))
Q3_K = Format("q3_k", 3, "uint8", 4, _BY_16)
Q4_K = Format("q4_k", 4, "uint8", 0, _BY_32, _K_BIASES)
Q5_K = Format("q5_k", 5, "uint8", 0, _BY_32, _K_BIASES)
Q6_K = Format("q6_k", 6, "uint8", 32, _BY_16)
IQ4_XS = Format("iq4_xs", 4, "uint8", 0, _BY_32, values=_NONLINEAR)
# The least and the greatest multiple for which GGUF has room.
MULTIPLES = {Q2_K: (0, 15), Q4_K: (0, 63), Q5_K: (0, 63), Q6_K: (-128, 127)}
MULTIPLES |= dict.fromkeys((Q3_K, IQ4_XS), (-32, 31))

# Those that we round to. The others come only with a checkpoint.
ROUNDED = (Q2_K, Q3_K, IQ4_XS, IQ4_NL, Q4, Q4_K, Q4_1, Q5_0, Q5_K, Q5_1, Q6_K, Q8, BF16)


def _signed(*sizes: int) -> tuple[int, ...]:
    """The levels of a code whose top bit is its sign."""
    sizes += (0,) * (8 - len(sizes))
    return (*sizes, *(-size for size in sizes))


_E2M1 = _signed(0, 1, 2, 3, 4, 6, 8, 12)  # doubled, to be whole
_E4M3_SCALES = Field("scales", "uint8", 16, "e4m3"), Field("row_scales", "float32", ROW)
MXFP4 = Format("mxfp4", 4, "uint8", 0, (Field("scales", "uint8", encoding="e8m0"),), values=_E2M1)
NVFP4 = Format("nvfp4", 4, "uint8", 0, _E4M3_SCALES, values=_E2M1, unit=1 / 2)

_HIGH = (Field("high_bits", "uint8"),)
_ODD = Field("scales", "uint8", encoding="odd nibbles"), _OF_BLOCK
IQ2_XXS = Format("iq2_xxs", 2, "uint8", 0, _BY_32, values=_signed(8, 25, 43), unit=1 / 8, grid=True)
IQ2_XS = replace(IQ2_XXS, name="iq2_xs", scales=_ODD, high_bits=_HIGH)
IQ2_S = replace(IQ2_XS, name="iq2_s")
IQ3_XXS = replace(IQ2_XXS, name="iq3_xxs", bits=3, values=_signed(*range(4, 53, 8), 62), unit=1 / 4)
IQ3_S = replace(IQ3_XXS, name="iq3_s", values=_signed(*range(1, 16, 2)), unit=1, high_bits=_HIGH)
GGUF_FORMATS = (*ROUNDED[:-1], MXFP4, NVFP4, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)

SPANS = (128, 64, 32)


def with_zeros(bits: int, span: int) -> Format:
    """For GPTQ, AWQ and compressed-tensors. Codes of 8 bits, and their zeros, are signed."""
    scales, zeros = Field("scales", "float32", span), Field("zeros", "int16", span)
    dtype = "int8" if bits == 8 else "uint8"
    return Format(f"z{bits}_{span}", bits, dtype, 0, (scales,), zeros=(zeros,))


def with_biases(bits: int, span: int) -> Format:
    """For MLX."""
    scales, biases = Field("scales", "float32", span), Field("biases", "float32", span)
    dtype, offset = ("int8", -128) if bits == 8 else ("uint8", 0)
    return Format(f"b{bits}_{span}", bits, dtype, offset, (scales,), (biases,))


BY_NAME = {
    format.name: format
    for format in (
        *(F32, BF16, *GGUF_FORMATS),
        *(with_zeros(bits, span) for bits in (4, 8) for span in SPANS),
        *(with_biases(bits, span) for bits in (4, 5, 6, 8) for span in SPANS),
    )
}


class Part(NamedTuple):
    """Consecutive outputs of a matrix that share a format.

    If it is `reordered`, its columns are the inputs in an order of its own, which it stores.
    """

    format: Format
    outputs: int
    reordered: bool = False

    def describe(self) -> list[object]:
        """As JSON."""
        described: list[object] = [self.format.name, self.outputs]
        return [*described, True] if self.reordered else described

    @classmethod
    def described(cls, name: str, outputs: int, reordered: bool = False) -> Part:
        return cls(BY_NAME[name], outputs, reordered)


def groups_in(inputs: int) -> int:
    return -(-inputs // GROUP)
