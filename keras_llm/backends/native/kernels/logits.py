"""`generation.sampling.likeliest`, in one pass over the vocabulary. A task is a row."""

from __future__ import annotations

import math

import numpy as np

from keras_llm.backends.native.kernels.vectors import numbers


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
    row, factor = 4 * task * vocab, numbers(penalty, np.float32)[task]
    given, added = numbers(logits + row, np.float32), numbers(bias + row, np.float32)
    repeats, taken = numbers(seen + task * vocab, np.int8), numbers(lowered + row, np.float32)
    best = numbers(y + 8 * task * count, np.float32)
    for place in range(count):
        best[place], best[count + place] = -np.inf, 0
    least = best[0]
    for token in range(vocab):
        value = given[token] + added[token]
        if repeats[token]:
            value = value / factor if value > 0 else value * factor
        value -= taken[token]
        if math.isnan(value) or math.isinf(given[token]):
            best[0] = np.inf
            return
        if value > least:
            place = count - 1
            while place and best[place - 1] < value:
                best[place], best[count + place] = best[place - 1], best[count + place - 1]
                place -= 1
            best[place], best[count + place] = value, token
            least = best[count - 1]
