"""The best scale and bias for a span of weights, in each of a panel's 16 rows at once.

`quantization/search.py` says what is tried.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from keras_llm.backends.cpu.kernels.arithmetic import ROUNDER, magnitude
from keras_llm.backends.cpu.kernels.vectors import (
    F32,
    I32,
    Cell,
    Value,
    constant,
    gather,
    load,
    loop,
    maximum,
    minimum,
    store,
    where,
)
from keras_llm.backends.cpu.layout import LINE, PANEL, WORD
from keras_llm.quantization.formats import MULTIPLES, Format
from keras_llm.quantization.search import nearest_codes

ZERO = functools.partial(constant, 0, F32, PANEL)


def line(lines: Value, index: Value | int) -> Value:
    return load(lines + LINE * index, F32, PANEL)


def _rounded(x: Value, low: float, high: float) -> Value:
    """NaN becomes `low`."""
    return minimum(maximum(x, low), high) + ROUNDER - ROUNDER


def nearest_code(format: Format, x: Value) -> Value:
    """Of the level that is nearest."""
    low, high = format.level_range
    whole = (minimum(maximum(x, low), high) + ROUNDER).view(I32)
    return gather(nearest_codes(format), whole & 255) if format.values else whole + format.offset


def _level(format: Format, x: Value) -> Value:
    if not format.values:
        return _rounded(x, *format.level_range)
    whole = (minimum(maximum(x, -127), 127) + ROUNDER).view(I32) & 255
    return gather(np.array(format.values, "float32")[nearest_codes(format)], whole)


def largest(lines: Value, count: int) -> Value:
    """With its sign. NaN is the largest of all, so that it reaches a field."""
    peak = Cell(line(lines, 0))
    for i in loop(1, count):
        larger = magnitude(line(lines, i)) > magnitude(peak.value)
        peak.value = where(larger, line(lines, i), peak.value)
    return peak.value


class _Best:
    """In each lane, the choice with the highest score so far."""

    def __init__(self, score: Value, *choice: Value) -> None:
        self._cells = [Cell(value) for value in (score, *choice)]

    def offer(self, score: Value, *choice: Value) -> None:
        better = score > self._cells[0].value
        for cell, value in zip(self._cells, (score, *choice), strict=True):
            cell.value = where(better, value, cell.value)

    def choice(self) -> list[Value]:
        return [cell.value for cell in self._cells[1:]]


class Span(NamedTuple):
    """The lines of its weights, and of how much each one's error counts."""

    format: Format
    weights: Value
    counts: Value

    def sums(self, terms: Callable[[Value, Value], list[Value]], many: int) -> list[Value]:
        totals = [Cell(ZERO()) for _ in range(many)]
        for i in loop(0, self.format.span):
            each = terms(line(self.weights, i), line(self.counts, i))
            for total, term in zip(totals, each, strict=True):
                total.value += term
        return [total.value for total in totals]

    def weigh(self, importance: Value, floor: Value) -> None:
        (square,) = self.sums(lambda weight, _: [weight * weight], 1)
        least = square * (floor / self.format.span)
        for i in loop(0, self.format.span):
            weight, own = line(self.weights, i), load(importance + WORD * i, F32, 1)
            store(self.counts + LINE * i, (weight * weight + least) * own)

    def error(self, scale: Value, bias: Value) -> Value:
        factor = where(magnitude(scale) > 0, scale.like(1) / scale, 0)

        def terms(weight: Value, count: Value) -> list[Value]:
            rest = weight - bias if self.format.biases else weight
            miss = rest - scale * _level(self.format, rest * factor)
            return [count * miss * miss]

        return self.sums(terms, 1)[0]

    def best_scale(self, tries: "Tries") -> list[Value]:
        peak = largest(self.weights, self.format.span)
        best = _Best(ZERO(), peak / load(tries.address, F32, 1), ZERO())
        for level, _ in tries.each():
            along, square = self.sums(functools.partial(self._fit, level / peak, None), 2)
            best.offer(along / square * along, along / square, ZERO())
        return best.choice()

    def best_scale_and_bias(self, tries: "Tries") -> list[Value]:
        in_blocks = self.format in MULTIPLES  # whose biases cannot be above 0
        low, high = (Cell(line(self.weights, 0)) for _ in range(2))
        for i in loop(1, self.format.span):
            low.value = minimum(low.value, line(self.weights, i))
            high.value = maximum(high.value, line(self.weights, i))
        least = minimum(low.value, 0) if in_blocks else low.value
        total, weighted = self.sums(lambda weight, count: [count, count * weight], 2)
        width = high.value - least + largest(self.weights, self.format.span) * 0  # keeps a NaN
        best = _Best(ZERO(), width / self.format.level_range[1], least)
        for bottom, top in tries.each():
            factor = (top - bottom) / width
            fit = functools.partial(self._fit, factor, bottom - least * factor)
            along, square, levels = self.sums(fit, 3)
            spread = total * square - levels * levels
            bias = (square * weighted - levels * along) / spread
            bias = minimum(bias, 0) if in_blocks else bias
            scale = (along - bias * levels) / square
            score = scale * along + bias * (weighted * 2 - scale * levels - bias * total)
            is_sound = (spread > total * square * 1e-4) & (scale > 0)
            best.offer(where(is_sound, score, 0), scale, bias)
        return best.choice()

    def _fit(self, factor: Value, shift: Value | None, weight: Value, count: Value) -> list[Value]:
        level = _level(self.format, weight * factor if shift is None else weight * factor + shift)
        counted = count * level
        terms = [counted * weight, counted * level]
        return terms if shift is None else [*terms, counted]

    def best_multiples(self, wanted: list[Value], units: list[Value]) -> list[Value]:
        """Of the block's scale and bias: those just below or above what is `wanted`."""
        low, high = MULTIPLES[self.format]
        below = [
            _rounded(own / unit - 0.5, low, high) for own, unit in zip(wanted, units, strict=True)
        ]
        best = _Best(constant(-np.inf, F32, PANEL), *below)
        for index in loop(0, 4 if self.format.biases else 2):
            steps = ((index >> bit & 1).to(F32) for bit in range(2))
            own = [minimum(one + step, high) for one, step in zip(below, steps, strict=True)]
            best.offer(self.error(own[0] * units[0], own[1] * units[1]) * -1, *own)
        return best.choice()


class Tries(NamedTuple):
    address: Value
    many: Value

    def each(self) -> Iterator[list[Value]]:
        for index in loop(0, self.many):
            yield [load(self.address + 8 * index + at, F32, 1).spread(PANEL) for at in (0, WORD)]
