"""Products with a quantized matrix, whose weights become floats only in registers.

A kernel's `sizes` are the matrix's inputs and outputs, a tile's rows, and the width of `y`'s rows.
"""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.overrides import wrap_torch_function
from triton.language import constexpr, tensor

from keras_llm.backends.cpu.layout import PANEL
from keras_llm.backends.torch.gpu.weights import level, operand, scaled
from keras_llm.quantization.formats import BY_NAME, GROUP

_FEW_ROWS = 4  # so many each read the weights for themselves. More go through the matrix units


@triton.jit
def row_product(
    x: tensor,
    y: tensor,
    expert_ids: tensor,
    matrix: tl.tuple,
    sizes: tl.tuple,
    FORMAT: constexpr,
    GROUPS: constexpr,
) -> None:
    """A panel's 16 outputs for one row, from GROUPS groups at a time."""
    inputs, outputs, _, stride = sizes
    row, panel, lane = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, 16)[None, :]
    column, groups = panel * 16 + lane, inputs // 32
    if expert_ids is not None:
        panel += tl.load(expert_ids + row).to(tl.int64) * tl.cdiv(outputs, 16)
    at = panel, lane, inputs
    SPAN: constexpr = FORMAT.span
    total = tl.zeros((GROUPS, 16), tl.float32)  # threads exchange nothing until the end
    for first in range(0, groups, GROUPS):
        wanted = first + tl.arange(0, GROUPS)[:, None]
        group = tl.minimum(wanted, groups - 1)
        for start in tl.static_range(0, 32, SPAN):
            products, count = tl.zeros_like(total), tl.zeros((GROUPS, 1), tl.float32)
            for i in tl.static_range(start, start + SPAN):
                value = _input(x + row * inputs, group, i)
                products += level(matrix, at, group, i // 4, i % 4, FORMAT) * value
                count += value
            products = scaled(products, count, matrix, at, group * 32 + start, FORMAT)
            total += tl.where(wanted < groups, products, 0.0)
    tl.store(y + row * stride + column, tl.sum(total, 0, keep_dims=True), column < outputs)


@triton.jit
def _input(x: tensor, group: tensor, INDEX: constexpr) -> tensor:
    """Of each group. Neighbours come in one load."""
    BITS: constexpr = x.dtype.element_ty.primitive_bitwidth
    word = tl.load(x.to(tl.pointer_type(tl.int64)) + group * (BITS // 2) + INDEX * BITS // 64)
    own = (word >> INDEX * BITS % 64).to(tl.int16 if BITS == 16 else tl.int32)
    return own.to(x.dtype.element_ty, bitcast=True).to(tl.float32)


@triton.jit
def tile_product(
    x: tensor,
    y: tensor,
    expert_ids: tensor,
    matrix: tl.tuple,
    sizes: tl.tuple,
    FORMAT: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
) -> None:
    """One block [ROWS, COLUMNS] of one tile of `y`."""
    inputs, outputs, rows, stride = sizes
    tile, block = tl.program_id(0) // tl.cdiv(rows, ROWS), tl.program_id(0) % tl.cdiv(rows, ROWS)
    own = block * ROWS + tl.arange(0, ROWS)[None, :]
    row = tile.to(tl.int64) * rows + own
    column, panels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.cdiv(outputs, 16)
    in_stack = tl.minimum(column, panels * 16 - 1)
    if expert_ids is not None:
        in_stack += tl.load(expert_ids + tile).to(tl.int32) * panels * 16
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for first in range(0, inputs, DEPTH):
        each = first + tl.arange(0, DEPTH)[:, None]
        values = tl.load(x + row * inputs + each, (own < rows) & (each < inputs), 0.0)
        weights = _weights(matrix, in_stack, first, inputs, FORMAT, DEPTH)
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    tl.store(y + row * stride + column[:, None], total, (own < rows) & (column[:, None] < outputs))


@triton.jit
def unpack(
    y: tensor, matrix: tl.tuple, inputs: tensor, FORMAT: constexpr, DEPTH: constexpr
) -> None:
    """DEPTH inputs of one panel."""
    output, first = tl.program_id(0) * 16 + tl.arange(0, 16), tl.program_id(1) * DEPTH
    each = first + tl.arange(0, DEPTH)[None, :]
    weights = _weights(matrix, output, first, inputs, FORMAT, DEPTH)
    tl.store(y + output[:, None].to(tl.int64) * inputs + each, weights, each < inputs)


@triton.jit
def _weights(
    matrix: tl.tuple, output: tensor, first: tensor, inputs: tensor, FORMAT: constexpr, N: constexpr
) -> tensor:
    """[outputs, N], from input `first` on. Beyond the last input, that is repeated."""
    at = (output // 16).to(tl.int64)[:, None, None], (output % 16)[:, None, None], inputs
    quad = tl.minimum(first // 4 + tl.arange(0, N // 4), inputs // 4 - 1)[None, :, None]
    levels = level(matrix, at, quad // 8, quad % 8, tl.arange(0, 4)[None, None, :], FORMAT)
    return tl.reshape(scaled(levels, 1.0, matrix, at, quad * 4, FORMAT), (output.shape[0], N))


@wrap_torch_function(lambda tiles, *_: (tiles,))  # a recording keeps this as one call
def multiply(
    tiles: Tensor, parts: tuple[tuple[str, int], ...], expert_ids: Tensor | None, *arrays: Tensor
) -> Tensor:
    """[tiles, rows, inputs] -> [tiles, rows, outputs]. A part is a format's name and outputs."""
    (count, rows, inputs), widths = tiles.shape, [outputs for _, outputs in parts]
    x, y, left = tiles.contiguous(), tiles.new_empty((count, rows, sum(widths))), iter(arrays)
    x = x.clone() if x.data_ptr() % 16 else x  # it is read in wider words
    for (name, outputs), own in zip(parts, y.split(widths, -1), strict=True):
        format = BY_NAME[name]
        matrix = operand(format, itertools.islice(left, 1 + len(format.fields)))
        operands = x, own, expert_ids, matrix, (inputs, outputs, rows, sum(widths)), format
        if rows <= (_FEW_ROWS if expert_ids is None else 1):
            groups = min(triton.next_power_of_2(inputs // GROUP), 64)
            grid = count * rows, triton.cdiv(outputs, PANEL)
            row_product[grid](*operands, groups, num_warps=max(groups // 8, 1))
        else:
            height, columns = min(max(triton.next_power_of_2(rows), 16), 64), 2 * PANEL
            grid = count * triton.cdiv(rows, height), triton.cdiv(outputs, columns)
            tile_product[grid](*operands, height, columns, 256 // x.itemsize)
    return y


@wrap_torch_function(lambda name, dtype, *arrays: arrays)
def dequantize(name: str, dtype: torch.dtype, *arrays: Tensor) -> Tensor:
    """[..., 16 panels, 32 groups]"""
    format, (*stack, panels, size) = BY_NAME[name], arrays[0].shape
    inputs = size * arrays[0].itemsize // PANEL // format.code_bytes * GROUP
    y = arrays[0].new_empty((*stack, panels * PANEL, inputs), dtype=dtype)
    grid = y.numel() // inputs // PANEL, triton.cdiv(inputs, 256)
    with torch.cuda.device_of(y):  # training calls this outside a step
        unpack[grid](y, operand(format, arrays), inputs, format, 256)
    return y
