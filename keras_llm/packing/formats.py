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
    """

    name: str
    bits: int
    code_dtype: str
    offset: int = 0
    scale_dtype: str | None = None

    @property
    def code_bytes(self) -> int:
        """Of one group."""
        return GROUP * self.bits // 8

    def row_bytes(self, inputs: int) -> int:
        return groups_in(inputs) * (self.code_bytes + (2 if self.scale_dtype else 0))


BF16 = Format("bf16", 16, "bfloat16")
Q8 = Format("q8", 8, "int8", scale_dtype="float16")  # GGUF's Q8_0
Q4 = Format("q4", 4, "uint8", 8, "float16")  # Q4_0: byte j of a group holds codes j and j + 16
FORMATS = {format.name: format for format in (BF16, Q8, Q4)}


class Part(NamedTuple):
    """Consecutive outputs of a matrix that share a format."""

    format: Format
    outputs: int


def groups_in(inputs: int) -> int:
    return -(-inputs // GROUP)
