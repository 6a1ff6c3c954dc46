"""Where the bits of a code lie, and moving them from one layout to another.

A layout is an array of places: `places[i, b]` is where bit b of number i lies in a block, counted
from the lowest bit of its first byte.
"""

from __future__ import annotations

import functools
from collections import defaultdict

import numpy as np

from keras_llm.quantization.formats import GROUP

_BLOCKS = 4112  # at a time. They stay in the cache, where rows a power of two apart would collide


def runs(starts: np.ndarray, bits: int) -> np.ndarray:
    """The places of numbers whose bits lie together."""
    return starts[:, None] + np.arange(bits)


def planes(bits: int) -> list[tuple[int, int]]:
    """Our codes are cut into planes of 8, 4, 2 or 1 bits: the lowest bit of each, and its width.

    A group's planes lie one after the other, so each begins at the word of its lowest bit.
    """
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(sum(widths[:index]), width) for index, width in enumerate(widths)]


def quad_place(width: int, quad: int) -> tuple[int, int]:
    """In which word of a plane a group's codes from `4 * quad` on lie, and at what shift.

    Those four have a byte of the word each, so that one shift serves them all.
    """
    return (quad % 4, quad // 4 * 4) if width == 4 else divmod(quad * width, 8)


def code_places(bits: int, count: int = GROUP) -> np.ndarray:
    """The layout of our own quantized codes: [count, bits] bit positions."""
    group, i = np.divmod(np.arange(count), GROUP)
    each = []
    for lowest, width in planes(bits):
        word, shift = np.array([quad_place(width, quad) for quad in i // 4]).T
        each.append(runs(GROUP * (group * bits + lowest + word) + 8 * (i % 4) + shift, width))
    return np.hstack(each)


class Move:
    """Takes each block of bytes from one layout to another. Bits with no source are 0."""

    def __init__(self, source: np.ndarray, target: np.ndarray) -> None:
        self.source, self.target = source, target
        self._bytes = [int(places.max()) // 8 + 1 for places in (source, target)]
        self._words = [-(-size // 4) for size in self._bytes]
        self._masks: dict[tuple[int, int, int], int] = defaultdict(int)
        for old, new in zip(source.ravel().tolist(), target.ravel().tolist(), strict=True):
            self._masks[old // 32, new // 32, new % 32 - old % 32] |= 1 << old % 32

    def back(self) -> Move:
        return Move(self.target, self.source)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """[..., bytes] -> [..., bytes], in uint8. A row is whole blocks."""
        blocks = np.ascontiguousarray(rows).view("uint8").reshape(-1, self._bytes[0])
        if short := -self._bytes[0] % 4:
            blocks = np.pad(blocks, [(0, 0), (0, short)])
        blocks = blocks.view("uint32")
        moved = np.empty((len(blocks), self._words[1]), "uint32")
        for start in range(0, len(blocks), _BLOCKS):
            # With the blocks along the last axis, NumPy's loops are long.
            old = np.ascontiguousarray(blocks[start : start + _BLOCKS].T)
            new = np.zeros((self._words[1], old.shape[1]), "uint32")
            for (source, target, shift), mask in self._masks.items():
                bits = old[source] & mask
                new[target] |= bits << shift if shift > 0 else bits >> -shift if shift else bits
            moved[start : start + _BLOCKS] = new.T
        return moved.view("uint8")[:, : self._bytes[1]].reshape(*rows.shape[:-1], -1)


@functools.cache
def widening(bits: int) -> Move:
    """From our codes to a byte for each."""
    return Move(code_places(bits), runs(8 * np.arange(GROUP), bits))


@functools.cache
def narrowing(bits: int) -> Move:
    return widening(bits).back()
