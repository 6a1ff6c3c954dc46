"""bfloat16 products on the tile registers of Intel's AMX.

A tile has up to 16 lines of 64 bytes. One group of a panel is a tile of weights as it lies.
"""

import itertools

from llvmlite import ir

from keras_llm.backends.cpu.kernels.vectors import (
    I8,
    I16,
    I64,
    Value,
    constant,
    emitting,
    loop,
    stack,
    store,
)
from keras_llm.backends.cpu.layout import LINE, PANEL

ROWS = 32  # at most, in two tiles
_SUMS, _INPUTS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)  # the eight registers


def _emit(text: str, *operands: Value | int) -> None:
    given = [constant(0, I64, 1).like(operand).ir for operand in operands]
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(given))
    constraints = ",".join([*"r" * len(given), "~{memory}"])
    emitting.get().asm(kind, text, constraints, given, side_effect=True)


def configure(height: Value) -> None:
    """Tiles of sums and of inputs get so many rows."""
    store(settings := stack(LINE), constant(0, I8, LINE))
    store(settings, constant(1, I8, 1))  # the palette
    store(settings + 16, constant(LINE, I16, 8))
    for tile in range(8):
        store(settings + (48 + tile), constant(PANEL, I8, 1) if tile in _WEIGHTS else height.to(I8))
    _emit("ldtilecfg ($0)", settings)


def release() -> None:
    _emit("tilerelease")


def multiply(
    xs: list[Value], panels: list[Value], ys: list[list[Value]], groups: Value, y_step: Value
) -> None:
    """`ys[i][j]` becomes the rows from `xs[i]` on, times `panels[j]`. There are two of each."""
    pairs = list(itertools.product(range(2), repeat=2))
    for i, j in pairs:
        _emit(f"tilezero %tmm{_SUMS[i][j]}")
    for group in loop(0, groups):
        for i, j in pairs:
            if j == 0:
                _emit(f"tileloadd ($0,$1), %tmm{_INPUTS[i]}", xs[i] + group * LINE, groups * LINE)
            if i == 0:
                weights = panels[j] + group * (PANEL * LINE)
                _emit(f"tileloadd ($0,$1), %tmm{_WEIGHTS[j]}", weights, LINE)
            _emit(f"tdpbf16ps %tmm{_WEIGHTS[j]}, %tmm{_INPUTS[i]}, %tmm{_SUMS[i][j]}")
    for i, j in pairs:
        _emit(f"tilestored %tmm{_SUMS[i][j]}, ($0,$1)", ys[i][j], y_step)
