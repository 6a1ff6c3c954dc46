"""What each format stores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

GROUP = 32


@dataclass(frozen=True)
class Format:
    """How the rows of a matrix `[outputs, inputs]` are stored, each padded to whole groups.

    Attributes:
        name: What `quantize` and saved files call it.
        bits: Of one weight's code.
        code_dtype: Of an array of codes.
        offset: A weight is `scale * (code - offset)`.
        scale_dtype: Of each group's scale. With None, the codes are the weights.
        values: What each code stands for, if they are not evenly spaced. A scale is then a byte
            `e`, which stands for `2 ** (e - 128)`.
    """

    name: str
    bits: int
    code_dtype: str
    offset: int = 0
    scale_dtype: str | None = None
    values: tuple[int, ...] = ()

    @property
    def code_bytes(self) -> int:
        """Of one group."""
        return GROUP * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        return {None: 0, "uint8": 1, "float16": 2}[self.scale_dtype]

    def row_bytes(self, inputs: int) -> int:
        return groups_in(inputs) * (self.code_bytes + self.scale_bytes)


BF16 = Format("bf16", 16, "bfloat16")
Q8 = Format("q8", 8, "int8", scale_dtype="float16")  # GGUF's Q8_0
Q4 = Format("q4", 4, "uint8", 8, "float16")  # Q4_0: byte j of a group holds codes j and j + 16
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12)  # doubled, to be whole
MXFP4 = Format("mxfp4", 4, "uint8", 0, "uint8", (*_E2M1, *(-value for value in _E2M1)))
FORMATS = {format.name: format for format in (BF16, Q8, Q4)}  # those that we round to
BY_NAME = FORMATS | {MXFP4.name: MXFP4}  # with those that only a checkpoint brings


class Part(NamedTuple):
    """Consecutive outputs of a matrix that share a format."""

    format: Format
    outputs: int


def groups_in(inputs: int) -> int:
    return -(-inputs // GROUP)
