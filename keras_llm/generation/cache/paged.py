"""The paged KV cache as a layer sees it in a compiled step, in `keras.ops` for any device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.generation.cache.formats import decode, encode
from keras_llm.generation.cache.layout import BLOCK, PoolArray, blocks_for
from keras_llm.generation.cache.manager import KVCache
from keras_llm.generation.cache.views import LayerCache
from keras_llm.generation.tokens import power_of_two


class Rows(NamedTuple):
    """Where a step's tokens go. Each row has T of them, padded on the right.

    Attributes:
        start: [B], the position of the first.
        count: [B], how many are real.
        tables: [kinds, B, W], each row's blocks in order. A window's begin with the oldest in it.
    """

    start: Tensor
    count: Tensor
    tables: Tensor


def rows_of(caches: Sequence[KVCache | None], counts: Sequence[int], least: int) -> Rows:
    """Reserves room for so many tokens. A table lists at least `least` blocks."""
    own = [(row, cache, cache.length + counts[row]) for row, cache in enumerate(caches) if cache]
    for _, cache, end in own:
        cache.reserve(end)
    listed = {
        (kind, row): [table[number].index for number in pool.kind.span(cache.length, end)]
        for row, cache, end in own
        for kind, (pool, table) in enumerate(cache.tables.items())
    }
    width = power_of_two(max(map(len, listed.values()), default=1), least)
    tables = np.zeros((len(own[0][1].tables), len(caches), width), "int32")
    for place, blocks in listed.items():
        tables[place][: len(blocks)] = blocks
    starts = [cache.length if cache else 0 for cache in caches]
    return Rows(np.array(starts, "int32"), np.array(counts, "int32"), tables)


class PagedCache(LayerCache):
    """`arrays` are the pools': [blocks, heads, 32, D] for tokens, and [blocks, ...] for a state."""

    def __init__(
        self, arrays: dict[str, Tensor], placed: dict[str, PoolArray], dtype: str, rows: Rows
    ) -> None:
        self.arrays, self.placed, self.dtype, self.rows = dict(arrays), placed, dtype, rows
        self._states: dict[str, Tensor] = {}

    def store(self, new: dict[str, Tensor], window: int | None = None) -> PagedKV:
        names = [self.prefix + name for name in new]
        past, (start, _, _) = PagedKV(self, names[0], names[-1]), self.rows
        _, heads, length, _ = next(iter(new.values())).shape
        slots = (start - past.first())[:, None] + ops.arange(length, dtype="int32")  # [B, T]
        is_real = self.is_real(length)
        blocks = ops.take_along_axis(past.table(), ops.where(is_real, slots // BLOCK, 0), axis=1)
        blocks, each_head = ops.where(is_real, blocks, 0), ops.arange(heads, dtype="int32")
        places = blocks[:, None], each_head[None, :, None], (slots % BLOCK)[:, None]
        for name, x in zip(names, new.values(), strict=True):
            entries = encode(x, self.placed[name].dtype)
            self.arrays[name] = backend.put(self.arrays[name], places, entries)
        past.length = length
        return past

    def get(self, name: str) -> Tensor:
        if (name := self.prefix + name) not in self._states:
            state = decode(backend.take_rows(self.arrays[name], self._block_of(name)), 0)
            has_begun = ops.reshape(self.rows.start > 0, (-1, *[1] * (len(state.shape) - 1)))
            self._states[name] = ops.where(has_begun, state, ops.zeros((), state.dtype))
        return self._states[name]

    def put(self, name: str, array: Tensor) -> Tensor:
        self._states[name := self.prefix + name] = array
        stored = encode(array, self.placed[name].dtype)
        self.arrays[name] = backend.put(self.arrays[name], (self._block_of(name),), stored)
        return array

    def _block_of(self, name: str) -> Tensor:
        return self.rows.tables[self.placed[name].kind, :, 0]

    def slide(self, name: str, new: Tensor) -> Tensor:
        stored = self.get(name)
        both = ops.concatenate([stored, new], axis=1)
        batch, length, width = both.shape
        first = ops.arange(batch, dtype="int32") * length + self.rows.count
        last_real = first[:, None] + ops.arange(stored.shape[1], dtype="int32")
        self.put(name, ops.take(ops.reshape(both, (-1, width)), last_real, axis=0))
        return both

    def is_real(self, length: int) -> Tensor:
        return ops.arange(length, dtype="int32") < self.rows.count[:, None]


@dataclass
class PagedKV:
    """The keys and values that a step's `length` tokens may attend to, still in their blocks."""

    cache: PagedCache
    keys: str = "keys"
    values: str = "values"
    length: int = 0

    def __iter__(self) -> Iterator[Tensor]:
        """Gathers the keys and the values [B, heads, S, D], and gives their positions [B, S]."""
        placed, table = self.cache.placed[self.keys], self.table()
        if window := placed.kept.window:
            table = table[:, : blocks_for(window + self.length) + 1]
        (batch, listed), (start, count, _) = table.shape, self.cache.rows
        positions = self.first()[:, None] + ops.arange(listed * BLOCK, dtype="int32")
        is_written = (positions < (start + count)[:, None])[:, None, :, None]

        def gathered(name: str) -> Tensor:
            blocks = ops.take(self.cache.arrays[name], table, axis=0)  # [B, W, heads, 32, D]
            heads, _, width = self.cache.placed[name].kept.shape(0)
            entries = ops.reshape(ops.swapaxes(blocks, 1, 2), (batch, heads, listed * BLOCK, -1))
            entries = ops.cast(decode(entries, width), self.cache.dtype)
            # The rest is whatever another sequence left, which may be NaN.
            return ops.where(is_written, entries, ops.zeros((), self.cache.dtype))

        both = {name: gathered(name) for name in dict.fromkeys((self.keys, self.values))}
        return iter((both[self.keys], both[self.values], positions))

    def in_place(self, positions: Tensor) -> tuple[Tensor, ...]:
        """For a kernel: both pools, the table, and each query's own slot and last real one."""
        arrays, (start, count, _), first = self.cache.arrays, self.cache.rows, self.first()[:, None]
        last = ops.minimum(positions, (start + count - 1)[:, None])
        return arrays[self.keys], arrays[self.values], self.table(), positions - first, last - first

    def table(self) -> Tensor:
        return self.cache.rows.tables[self.cache.placed[self.keys].kind]

    def first(self) -> Tensor:
        """[B]: the position at which each row's table begins."""
        start, window = self.cache.rows.start, self.cache.placed[self.keys].kept.window
        return ops.maximum(start - (window - 1), 0) // BLOCK * BLOCK if window else 0 * start
