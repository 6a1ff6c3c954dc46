"""From floats to the codes and fields of a panel. Each of its 16 rows has a lane.

`quantization/search.py` says what is tried.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from keras_llm.backends.cpu.kernels.arithmetic import ROUNDER, from_float16, magnitude, to_float16
from keras_llm.backends.cpu.kernels.vectors import (
    F32,
    I8,
    I32,
    Cell,
    Value,
    constant,
    gather,
    load,
    loop,
    maximum,
    minimum,
    stack,
    store,
    vectorised,
    when,
    where,
)
from keras_llm.backends.cpu.layout import LINE, PANEL, WORD
from keras_llm.quantization import bits
from keras_llm.quantization.formats import GROUP, MULTIPLES, Field, Format
from keras_llm.quantization.search import nearest_codes

_ZERO = functools.partial(constant, 0, F32, PANEL)


def _line(lines: Value, index: Value | int) -> Value:
    return load(lines + LINE * index, F32, PANEL)


def _rounded(x: Value, low: float, high: float) -> Value:
    """NaN becomes `low`."""
    return minimum(maximum(x, low), high) + ROUNDER - ROUNDER


def _code(format: Format, x: Value) -> Value:
    """Of the level that is nearest."""
    low, high = format.level_range
    whole = (minimum(maximum(x, low), high) + ROUNDER).view(I32)
    return gather(nearest_codes(format), whole & 255) if format.values else whole + format.offset


def _level(format: Format, x: Value) -> Value:
    if not format.values:
        return _rounded(x, *format.level_range)
    whole = (minimum(maximum(x, -127), 127) + ROUNDER).view(I32) & 255
    return gather(np.array(format.values, "float32")[nearest_codes(format)], whole)


def _largest(lines: Value, count: int) -> Value:
    """With its sign. NaN is the largest of all, so that it reaches a field."""
    peak = Cell(_line(lines, 0))
    for i in loop(1, count):
        larger = magnitude(_line(lines, i)) > magnitude(peak.value)
        peak.value = where(larger, _line(lines, i), peak.value)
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


class _Span(NamedTuple):
    """The lines of its weights, and of how much each one's error counts."""

    format: Format
    weights: Value
    counts: Value

    def sums(self, terms: Callable[[Value, Value], list[Value]], many: int) -> list[Value]:
        totals = [Cell(_ZERO()) for _ in range(many)]
        for i in loop(0, self.format.span):
            each = terms(_line(self.weights, i), _line(self.counts, i))
            for total, term in zip(totals, each, strict=True):
                total.value += term
        return [total.value for total in totals]

    def weigh(self, importance: Value, floor: Value) -> None:
        (square,) = self.sums(lambda weight, _: [weight * weight], 1)
        least = square * (floor / self.format.span)
        for i in loop(0, self.format.span):
            weight, own = _line(self.weights, i), load(importance + WORD * i, F32, 1)
            store(self.counts + LINE * i, (weight * weight + least) * own)

    def error(self, scale: Value, bias: Value) -> Value:
        factor = where(magnitude(scale) > 0, scale.like(1) / scale, 0)

        def terms(weight: Value, count: Value) -> list[Value]:
            rest = weight - bias if self.format.biases else weight
            miss = rest - scale * _level(self.format, rest * factor)
            return [count * miss * miss]

        return self.sums(terms, 1)[0]

    def best_scale(self, tries: "_Tries") -> list[Value]:
        peak = _largest(self.weights, self.format.span)
        best = _Best(_ZERO(), peak / load(tries.address, F32, 1), _ZERO())
        for level, _ in tries.each():
            along, square = self.sums(functools.partial(self._fit, level / peak, None), 2)
            best.offer(along / square * along, along / square, _ZERO())
        return best.choice()

    def best_scale_and_bias(self, tries: "_Tries") -> list[Value]:
        in_blocks = self.format in MULTIPLES  # whose biases cannot be above 0
        low, high = (Cell(_line(self.weights, 0)) for _ in range(2))
        for i in loop(1, self.format.span):
            low.value = minimum(low.value, _line(self.weights, i))
            high.value = maximum(high.value, _line(self.weights, i))
        least = minimum(low.value, 0) if in_blocks else low.value
        total, weighted = self.sums(lambda weight, count: [count, count * weight], 2)
        width = high.value - least + _largest(self.weights, self.format.span) * 0  # keeps a NaN
        best = _Best(_ZERO(), width / self.format.level_range[1], least)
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
        return [counted * weight, counted * level, *[counted] * (shift is not None)]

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


class _Tries(NamedTuple):
    address: Value
    many: Value

    def each(self) -> Iterator[list[Value]]:
        for index in loop(0, self.many):
            yield [load(self.address + 8 * index + at, F32, 1).spread(PANEL) for at in (0, WORD)]


def _transpose(source: Value, row_bytes: Value, lines: Value, words: int) -> None:
    for start in loop(0, words, GROUP // 2):
        for row in loop(0, PANEL):
            for word in range(GROUP // 2):
                one = load(source + row * row_bytes + (start + word) * WORD, I32, 1)
                store(lines + WORD * row + (start + word) * LINE, one)


def _read_block(source: Value, row_bytes: Value, is_float32: Value, size: int) -> Value:
    lines, pairs = stack(size * LINE), stack(size * LINE // 2)
    with when(is_float32 > 0):
        _transpose(source, row_bytes, lines, size)
    with when(is_float32 < 1):
        _transpose(source, row_bytes, pairs, size // 2)
        for i in loop(0, size // 2):
            pair = _line(pairs, i).view(I32)
            store(lines + 2 * LINE * i, pair << 16)
            store(lines + 2 * LINE * i + LINE, pair & -(2**16))
    return lines


def _store_float16(address: Value, x: Value) -> Value:
    store(address, stored := to_float16(x))
    return from_float16(stored)


def _store_fields(
    format: Format, spans: Callable[[Value], _Span], found: list[Value], at: dict[Field, Value]
) -> None:
    """`found` are the lines of each span's scale and bias, which become what was stored."""
    count, roles = (
        format.block // format.span,
        [own for own in (format.scales, format.biases) if own],
    )
    if format not in MULTIPLES:
        for (field,), lines in zip(roles, found, strict=False):
            store(lines, _store_float16(at[field], _line(lines, 0)))
        return
    low, high = MULTIPLES[format]
    units, multiples = [_ZERO(), _ZERO()], [stack(count * LINE) for _ in roles]
    for role, (_, of_block) in enumerate(roles):
        unit = _largest(found[role], count) / (low or high)
        # It may be so small that float16's nearest would leave the largest span out of reach.
        unit += where(unit < 0, unit.like(-(2.0**-25)), 2.0**-25)
        units[role] = _store_float16(at[of_block], unit)
    for index in loop(0, count):
        chosen = spans(index).best_multiples([_line(lines, index) for lines in found], units)
        for role, own in enumerate(multiples):
            store(found[role] + LINE * index, chosen[role] * units[role])
            store(own + LINE * index, (chosen[role] + ROUNDER).view(I32))
    for (field, _), own in zip(roles, multiples, strict=True):
        for entry in loop(0, format.block // field.span):
            byte = _line(own, entry).view(I32)
            if field.encoding:
                first, second = (_line(own, entry * 2 + half).view(I32) for half in range(2))
                byte = first & 15 | second << 4
            store(at[field] + PANEL * entry, byte.to(I8))


def _store_codes(format: Format, weights: Value, found: list[Value], codes: Value) -> None:
    plain = stack(format.block * LINE)
    for index in loop(0, format.block // format.span):
        factor, bias = constant(1, F32, PANEL) / _line(found[0], index), _line(found[1], index)
        for i in loop(index * format.span, (index + 1) * format.span):
            store(plain + LINE * i, _code(format, (_line(weights, i) - bias) * factor))
    for group in loop(0, format.block // GROUP):
        words = [constant(0, I32, PANEL)] * format.bits
        for (lowest, width), k in itertools.product(bits.planes(format.bits), range(GROUP)):
            word, shift = bits.quad_place(width, k // 4)
            own = _line(plain, group * GROUP + k).view(I32) >> lowest & 2**width - 1
            words[lowest + word] |= own << 8 * (k % 4) + shift
        for word, value in enumerate(words):
            store(codes + LINE * (group * format.bits + word), value)


def quantize(format: Format) -> Callable[..., None]:
    size, count = format.block, format.block // format.span

    @vectorised
    def quantize_block(
        source: Value,
        row_bytes: Value,
        is_float32: Value,
        importance: Value,
        search: Value,
        tries: Value,
        block: Value,
        codes: Value,
        a: Value,
        b: Value,
        c: Value,
        d: Value,
    ) -> None:
        codes += block * (size * PANEL * format.bits // 8)
        if not format.scales:
            _transpose(source, row_bytes, codes, size // 2)
            return
        weights, counts = _read_block(source, row_bytes, is_float32, size), stack(size * LINE)

        def spans(index: Value) -> _Span:
            return _Span(format, *(at + index * (format.span * LINE) for at in (weights, counts)))

        found = [stack(count * LINE), stack(count * LINE)]
        for index in loop(0, count):
            span = spans(index)
            span.weigh(importance + index * (format.span * WORD), load(search, F32, 1))
            best = span.best_scale_and_bias if format.biases else span.best_scale
            for lines, number in zip(found, best(_Tries(search + WORD, tries)), strict=True):
                store(lines + LINE * index, number)
        at = {
            field: array + block * (size // field.span * PANEL * field.itemsize)
            for field, array in zip(format.fields, (a, b, c, d), strict=False)
        }
        _store_fields(format, spans, found, at)
        _store_codes(format, weights, found, codes)

    def kernel(
        task: int,
        matrix: int,
        importance: int,
        search: int,
        codes: int,
        a: int,
        b: int,
        c: int,
        d: int,
        blocks: int,
        itemsize: int,
        tries: int,
    ) -> None:
        """A task is a panel of `matrix`, in bfloat16 or, for scaled formats, float32.

        `search` has the floor and then the tries, and `a` to `d` are the format's fields.
        """
        for index in range(blocks):
            quantize_block(
                matrix + (task * PANEL * blocks + index) * size * itemsize,
                blocks * size * itemsize,
                itemsize // 4,
                importance + index * size * WORD,
                search,
                tries,
                task * blocks + index,
                codes,
                a,
                b,
                c,
                d,
            )

    return kernel
