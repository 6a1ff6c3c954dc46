"""What `segments` and `flash` share. Each is `layers.attention.causal_attention`.

Queries are float32 [B, heads, T, D]. Keys and values are pages [N, kv_heads, slots, D], read in
place in any of the cache's dtypes, and `table` [B, W] lists each row's. `bounds` [B, 2, T] has the
first and the last of a row's slots that each query sees. No other slot need hold a number.

`scale` and `cap` come as the bits of floats, and a cap of 0 is none. A `sink` is the address of a
head's sink, or 0 for none.
"""

import numba
import numpy as np

from keras_llm.backends.cpu.kernels.arithmetic import from_float16, tanh
from keras_llm.backends.cpu.kernels.vectors import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Cell,
    Value,
    constant,
    load,
    loop,
    minimum,
    numbers,
    prefetch,
    store,
    when,
    where,
)
from keras_llm.backends.cpu.layout import BLOCK, LINE, STRIP

HIDDEN = -1e30


class Pages:
    """Finds and reads one row's entries. `page` counts the slots of a page."""

    def __init__(
        self, dtype: str, table: Value, kv_heads: Value, page: Value, width: Value
    ) -> None:
        self.dtype, self.table, self.kv_heads = dtype, table, kv_heads
        self.page, self.width = page, width
        self._itemsize = {"float32": 4, "q8": 1}.get(dtype, 2)
        self._group_bits = where((self.width & 31) > 0, self.width.like(4), 5)
        self.entry_bytes = width * self._itemsize + (width >> self._group_bits) * int(dtype == "q8")
        self.head_bytes = page * self.entry_bytes

    def offset(self, slot: Value) -> Value:
        """Of its entry for the first head."""
        page = load(self.table + 4 * (slot // self.page), I32, 1).to(I64)
        return page * self.kv_heads * self.head_bytes + slot % self.page * self.entry_bytes

    def next_offset(self, slot: Value, end: Value) -> Value:
        """Of the block after the one at `slot`, if that begins before `end`."""
        return self.offset(minimum(slot + BLOCK, (end - 1) // BLOCK * BLOCK))

    def prefetch(self, entries: Value, count: int, at: Value) -> None:
        """A share of so many entries: as much as a vector from each. `at` counts as in `read`."""
        for line in range(0, count * LANES * self._itemsize, LINE):
            prefetch(entries + at * (count * self._itemsize) + line)

    def read(self, entry: Value, at: Value) -> Value:
        """A vector of an entry's numbers, as `generation.cache.formats.decode` gives them."""
        if self.dtype == "float32":
            return load(entry + 4 * at)
        if self.dtype == "float16":
            return from_float16(load(entry + 2 * at, I16))
        if self.dtype == "bfloat16":
            return (load(entry + 2 * at, I16).to(I32) << 16).view(F32)
        eighths = load(entry + self.width + (at >> self._group_bits), I8, 1).to(I32)
        return load(entry + at, I8).to(I32).to(F32) * ((eighths + 8 * 127) << 20).view(F32)

    def unpack(self, entries: Value, count: int, floats: Value) -> None:
        """So many entries, as float32."""
        for first in loop(0, count, STRIP):
            for at in loop(0, self.width, LANES):
                for entry in (first + i for i in range(STRIP)):
                    vector = self.read(entries + entry * self.entry_bytes, at)
                    store(floats + 4 * (entry * self.width + at), vector)


@numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
def slots_seen(bounds: int, length: int, queries: int) -> tuple[int, int]:
    """By so many queries: from the start of a block, to one past the last slot."""
    own = numbers(bounds, np.int32)
    first, last = own[0], own[length]
    for query in range(queries):
        first, last = min(first, own[query]), max(last, own[length + query])
    return first // BLOCK * BLOCK, last + 1


def masked_scores(products: Value, visible: Value, scale: Value, cap: Value) -> Value:
    scale, cap = (bits.to(I32).view(F32) for bits in (scale, cap))
    scores = Cell(products * scale)
    with when(cap > 0):
        scores.value = tanh(scores.value / cap) * cap
    return where(visible, scores.value, HIDDEN)


def before_any_key(sink: Value, lanes: int) -> tuple[Cell, Cell]:
    """A softmax's peak and total before any key."""
    peak, total = Cell(constant(HIDDEN, F32, lanes)), Cell(constant(0, F32, lanes))
    with when(sink > 0):
        peak.value, total.value = load(sink, F32, 1).spread(lanes), constant(1, F32, lanes)
    return peak, total
