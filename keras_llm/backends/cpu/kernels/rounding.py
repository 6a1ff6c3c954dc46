"""From floats to the codes and fields of a panel. Each of its 16 rows has a lane."""

import itertools
from collections.abc import Callable

from keras_llm.backends.cpu.kernels.arithmetic import ROUNDER, from_float16, to_float16
from keras_llm.backends.cpu.kernels.fitting import ZERO, Span, Tries, largest, line, nearest_code
from keras_llm.backends.cpu.kernels.vectors import (
    F32,
    I8,
    I32,
    Value,
    constant,
    load,
    loop,
    stack,
    store,
    vectorised,
    when,
    where,
)
from keras_llm.backends.cpu.layout import LINE, PANEL, WORD
from keras_llm.quantization import bits
from keras_llm.quantization.formats import GROUP, MULTIPLES, Field, Format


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
            pair = line(pairs, i).view(I32)
            store(lines + 2 * LINE * i, pair << 16)
            store(lines + 2 * LINE * i + LINE, pair & -(2**16))
    return lines


def _store_float16(address: Value, x: Value) -> Value:
    store(address, stored := to_float16(x))
    return from_float16(stored)


def _store_fields(
    format: Format, spans: Callable[[Value], Span], found: list[Value], at: dict[Field, Value]
) -> None:
    """`found` are the lines of each span's scale and bias, which become what was stored."""
    count = format.block // format.span
    roles = [own for own in (format.scales, format.biases) if own]
    if format not in MULTIPLES:
        for (field,), lines in zip(roles, found, strict=False):
            store(lines, _store_float16(at[field], line(lines, 0)))
        return
    low, high = MULTIPLES[format]
    units, multiples = [ZERO(), ZERO()], [stack(count * LINE) for _ in roles]
    for role, (_, of_block) in enumerate(roles):
        unit = largest(found[role], count) / (low or high)
        # It may be so small that float16's nearest would leave the largest span out of reach.
        unit += where(unit < 0, unit.like(-(2.0**-25)), 2.0**-25)
        units[role] = _store_float16(at[of_block], unit)
    for index in loop(0, count):
        chosen = spans(index).best_multiples([line(lines, index) for lines in found], units)
        for role, own in enumerate(multiples):
            store(found[role] + LINE * index, chosen[role] * units[role])
            store(own + LINE * index, (chosen[role] + ROUNDER).view(I32))
    for (field, _), own in zip(roles, multiples, strict=True):
        for entry in loop(0, format.block // field.span):
            byte = line(own, entry).view(I32)
            if field.encoding:
                first, second = (line(own, entry * 2 + half).view(I32) for half in range(2))
                byte = first & 15 | second << 4
            store(at[field] + PANEL * entry, byte.to(I8))


def _store_codes(format: Format, weights: Value, found: list[Value], codes: Value) -> None:
    plain = stack(format.block * LINE)
    for index in loop(0, format.block // format.span):
        factor, bias = constant(1, F32, PANEL) / line(found[0], index), line(found[1], index)
        for i in loop(index * format.span, (index + 1) * format.span):
            store(plain + LINE * i, nearest_code(format, (line(weights, i) - bias) * factor))
    for group in loop(0, format.block // GROUP):
        words = [constant(0, I32, PANEL)] * format.bits
        for (lowest, width), k in itertools.product(bits.planes(format.bits), range(GROUP)):
            word, shift = bits.quad_place(width, k // 4)
            own = line(plain, group * GROUP + k).view(I32) >> lowest & 2**width - 1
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

        def spans(index: Value) -> Span:
            return Span(format, *(at + index * (format.span * LINE) for at in (weights, counts)))

        found = [stack(count * LINE), stack(count * LINE)]
        for index in loop(0, count):
            span = spans(index)
            span.weigh(importance + index * (format.span * WORD), load(search, F32, 1))
            best = span.best_scale_and_bias if format.biases else span.best_scale
            for lines, number in zip(found, best(Tries(search + WORD, tries)), strict=True):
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
