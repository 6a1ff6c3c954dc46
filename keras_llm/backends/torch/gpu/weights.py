"""How a kernel reads a quantized matrix, in any format that has no grid.

Read as 32-bit words, a panel is [words, 16 outputs], and a group is as many words as it has bits.
`quantization/bits.py` says where a code lies in those. Throughout, `matrix` is what `operand`
gives, and `at` is the panel, the output within it, and the matrix's number of inputs.
"""

import functools
from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from keras_llm.quantization.formats import ENCODINGS, Format


def operand(format: Format, arrays: Iterable[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """The codes, and then each field with the table of its encoding, or else twice."""
    codes, *fields = (array.detach().contiguous() for array in arrays)
    matrix = [codes.view(torch.int32)]
    for field, array in zip(format.fields, fields, strict=True):
        matrix += array, _table(field.encoding, array.device) if field.encoding else array
    return (*matrix,)


@functools.cache
def _table(encoding: str, device: torch.device) -> torch.Tensor:
    return torch.tensor(ENCODINGS[encoding], device=device)


@triton.jit
def level(
    matrix: tl.tuple, at: tl.tuple, group: tensor, quad: tensor, byte: tensor, FORMAT: constexpr
) -> tensor:
    """What the code of a group's input `4 * quad + byte` stands for. A whole one is * 2^-32."""
    panel, lane, inputs = at
    BITS: constexpr = FORMAT.bits
    words = matrix[0] + (panel * (inputs // 32) + group) * (BITS * 16) + lane
    if BITS == 16:
        pair = tl.load(words + (2 * quad + byte // 2) * 16)
        result = (pair >> byte % 2 * 16 << 16).to(tl.float32, bitcast=True)
    else:
        if BITS == 8:
            codes = tl.load(words + quad * 16) ^ -0x7F7F7F80  # which adds 128 to each
        else:
            LOW: constexpr = 4 if BITS >= 4 else 2
            codes = _plane(words, quad, 0, LOW)
            if BITS > LOW:
                codes |= _plane(words, quad, LOW, BITS - LOW)
        if len(FORMAT.values) > 0:
            codes = _looked_up(codes, FORMAT)
        # Converting is slow. But read as a float, a whole number below 2^24 is itself * 2^-149.
        shift = byte % 3 * 8
        tiny = (codes >> byte // 3 * 24 & 255 << shift).to(tl.float32, bitcast=True)
        offset = FORMAT.offset + 128 * (BITS == 8 or len(FORMAT.values) > 0)
        result = tiny * (2.0**93 * (1 << 24 - shift)) - offset * 2.0**-32
    return result


@triton.jit
def _plane(words: tensor, quad: tensor, LOWEST: constexpr, WIDTH: constexpr) -> tensor:
    """WIDTH bits of the four codes from `4 * quad` on, each code in a byte."""
    if WIDTH == 4:
        word, shift = quad % 4, quad // 4 * 4
    else:
        word, shift = quad * WIDTH // 8, quad * WIDTH % 8
    return (tl.load(words + (LOWEST + word) * 16) >> shift & 0x01010101 * (2**WIDTH - 1)) << LOWEST


@triton.constexpr_function
def _eight_levels(format: Format, first: int) -> int:
    return int.from_bytes((128 + value for value in format.values[first : first + 8]), "little")


@triton.jit
def _looked_up(codes: tensor, FORMAT: constexpr) -> tensor:
    """Each byte's level, plus 128. The 16 levels lie in two numbers, and not in memory."""
    low = tl.full((), _eight_levels(FORMAT, 0), tl.uint64)
    high = tl.full((), _eight_levels(FORMAT, 8), tl.uint64)
    levels = tl.zeros_like(codes)
    for shift in tl.static_range(0, 32, 8):
        code = (codes >> shift).to(tl.uint64)
        levels |= (tl.where(code & 8 != 0, high, low) >> (code & 7) * 8 & 255).to(tl.int32) << shift
    return levels


@triton.jit
def scaled(
    levels: tensor, count: tensor, matrix: tl.tuple, at: tl.tuple, input: tensor, FORMAT: constexpr
) -> tensor:
    """`scale * (level - zero) + bias`, for a sum of `levels` whose coefficients sum to `count`."""
    SCALES: constexpr = len(FORMAT.scales)
    if SCALES > 0:
        levels *= 2.0**32
    if len(FORMAT.zeros) > 0:
        levels -= _number(matrix, at, input, FORMAT, SCALES) * count
    scale = FORMAT.unit * 1.0
    for index in tl.static_range(SCALES):
        scale *= _number(matrix, at, input, FORMAT, index)
    levels *= scale
    if len(FORMAT.biases) > 0:
        for index in tl.static_range(SCALES, SCALES + len(FORMAT.biases)):
            count *= _number(matrix, at, input, FORMAT, index)
        levels += count
    return levels


@triton.constexpr_function
def _span(format: Format, index: int) -> int:
    return format.fields[index].span


@triton.constexpr_function
def _reach_if_encoded(format: Format, index: int) -> int | None:
    return format.fields[index].reach if format.fields[index].encoding else None


@triton.jit
def _number(
    matrix: tl.tuple, at: tl.tuple, input: tensor, FORMAT: constexpr, INDEX: constexpr
) -> tensor:
    """What one of the fields has for that input."""
    panel, lane, inputs = at
    SPAN: constexpr = _span(FORMAT, INDEX)
    REACH: constexpr = _reach_if_encoded(FORMAT, INDEX)
    place = (panel * tl.cdiv(inputs, SPAN) + input // SPAN) * 16 + lane
    entry = tl.load(matrix[2 * INDEX + 1] + place)
    if REACH is not None:
        place = entry.to(tl.int32) * (SPAN // REACH) + input % SPAN // REACH
        entry = tl.load(matrix[2 * INDEX + 2] + place)
    return entry.to(tl.float32)
