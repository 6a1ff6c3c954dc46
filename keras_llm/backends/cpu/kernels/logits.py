"""`likeliest` of `sampling.distribution`, for a few candidates or for many. A task is a row."""

import math

import numba
import numpy as np

from keras_llm.backends.cpu.kernels.vectors import numbers
from keras_llm.backends.cpu.layout import DIGIT_BITS

_DIGITS, _POSITIVE = 2**DIGIT_BITS, 2**31 - 1


@numba.njit(inline="always", error_model="numpy")
def _changed(at: int, logits: int, factor: float, bias: int, seen: int, lowered: int) -> float:
    """NaN, if the logit is not finite."""
    given = numbers(logits, np.float32)[at]
    value = given + numbers(bias, np.float32)[at] + (given - given)
    if numbers(seen, np.int8)[at]:
        value = value / factor if value > 0 else value * factor
    return value - numbers(lowered, np.float32)[at]


def likeliest(
    task: int,
    logits: int,
    penalty: int,
    bias: int,
    seen: int,
    lowered: int,
    y: int,
    vocab: int,
    count: int,
) -> None:
    """A row of `y` has `count` logits and then their ids. Of equal ones, the lower id is first."""
    factor = numbers(penalty, np.float32)[task]
    best = numbers(y + 8 * task * count, np.float32)
    for place in range(count):
        best[place], best[count + place] = -np.inf, 0
    least = best[0]
    for token in range(vocab):
        value = _changed(task * vocab + token, logits, factor, bias, seen, lowered)
        if math.isnan(value):
            best[0] = np.inf
            return
        if value > least:
            place = count - 1
            while place and best[place - 1] < value:
                best[place], best[count + place] = best[place - 1], best[count + place - 1]
                place -= 1
            best[place], best[count + place] = value, token
            least = best[count - 1]


def ranked(
    task: int,
    logits: int,
    penalty: int,
    bias: int,
    seen: int,
    lowered: int,
    y: int,
    scratch: int,
    vocab: int,
    count: int,
) -> None:
    """The same by a radix sort of the whole row, on keys that rise as the logits fall."""
    factor, row = numbers(penalty, np.float32)[task], y + 8 * task * count
    best, bits = numbers(row, np.float32), numbers(row, np.uint32)
    work = numbers(scratch + 8 * task * (2 * vocab + _DIGITS), np.int64)
    source, target, starts = 0, vocab, 2 * vocab
    for token in range(vocab):
        best[0] = _changed(task * vocab + token, logits, factor, bias, seen, lowered)
        if math.isnan(best[0]):
            for place in range(2 * count):
                best[place] = 0 if place else np.inf
            return
        key = np.int64(bits[0])
        work[token] = (key if key > _POSITIVE else _POSITIVE - key) << 24 | token
    for shift in range(24, 56, DIGIT_BITS):
        for digit in range(_DIGITS):
            work[starts + digit] = 0
        for place in range(vocab):
            work[starts + (work[source + place] >> shift & _DIGITS - 1)] += 1
        total = target
        for digit in range(_DIGITS):
            work[starts + digit], total = total, total + work[starts + digit]
        for place in range(vocab):
            entry = work[source + place]
            start = starts + (entry >> shift & _DIGITS - 1)
            work[work[start]] = entry
            work[start] += 1
        source, target = target, source
    for place in range(count):
        key = work[source + place] >> 24
        bits[place] = key if key > _POSITIVE else _POSITIVE - key
        best[count + place] = work[source + place] & 2**24 - 1
