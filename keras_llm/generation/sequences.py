"""The cache of a batch of texts: how they are read into it, copied, and taken back."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from keras import ops, tree

from keras_llm.backends import Tensor, Tree, backend, heap
from keras_llm.generation.engine import Engine, fitted
from keras_llm.generation.tokens import power_of_two

SHORTEST_CHUNK, LONGEST_CHUNK = 32, 256
FEWEST_SLOTS = 256
Mark = dict[tuple[int, str], Tensor]  # copies of the arrays that are written over, by their place


def slots_for(tokens: int) -> int:
    """256, 512, 1024, then steps of 512 or an eighth: an empty slot costs what a full one does."""
    ceiling = power_of_two(tokens, FEWEST_SLOTS)
    step = min(ceiling, max(512, ceiling // 8))
    return -(-tokens // step) * step


def chunk_for(tokens: int) -> int:
    """The width in which to read the next of so many tokens. Two beat one that is half empty."""
    width = min(power_of_two(tokens, SHORTEST_CHUNK), LONGEST_CHUNK)
    return width // 2 if width > 2 * SHORTEST_CHUNK and 4 * tokens <= 3 * width else width


class Sequences:
    """The cache of a batch of rows, and how many tokens of each it holds.

    An array with a slot for every token goes back by forgetting its tail. A full window or a
    recurrent state cannot, and goes back only to a `mark`.
    """

    def __init__(self, engine: Engine, batch: int) -> None:
        self.engine = engine
        self.lengths = np.zeros(batch, "int32")
        self.slots = 0
        self.state: Tree = None
        self._overwritten = {
            (layer, name): kept.window or 0  # from this length on
            for layer, block in enumerate(engine.decoder.architecture.blocks)
            for name, kept in block.cache().items()
            if kept.window or kept.is_state
        }

    def read(
        self, rows: Sequence[Sequence[int]], width: int, whole: Sequence[int] | None = None
    ) -> Tensor:
        """Append up to `width` tokens to each row, of texts that have `whole` in all."""
        count, token_ids = np.zeros_like(self.lengths), np.zeros((len(rows), width), "int32")
        for index, row in enumerate(rows):
            count[index], token_ids[index, : len(row)] = len(row), row
        ends, needed = self.lengths + count, int(self.lengths.max()) + width
        totals = ends if whole is None else np.array(whole, "int32")
        # Each growth copies the cache and compiles, so for a long text it doubles.
        # A first chunk keeps the smallest size, which a server has compiled in advance.
        if 0 < self.slots < needed:
            needed = max(needed, min(2 * needed, int(totals.max()) + 1))
        self.reserve(needed)
        self.state, hidden = self.engine.read_chunk(
            self.state, token_ids, self.lengths, count, totals
        )
        self.lengths = ends
        return hidden

    def prefill(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Append each row's tokens, a chunk at a time, and give the logits that follow them."""
        left, logits = np.array([len(row) for row in rows]), None
        whole = (self.lengths + left).tolist()
        while left.any():
            width = chunk_for(int(left.max()))
            chunks = [row[len(row) - rest :][:width] for row, rest in zip(rows, left, strict=True)]
            lasts = [index * width + max(len(chunk) - 1, 0) for index, chunk in enumerate(chunks)]
            latest = self.engine.logits_at(self.read(chunks, width, whole), lasts)
            logits = latest if logits is None else ops.where(left[:, None] > 0, latest, logits)
            left = np.maximum(left - width, 0)
        return logits

    def decode(self, tokens: Tensor, active: np.ndarray) -> Tensor:
        """Append one token to each active row. The others are spoilt, and stay where they are."""
        self.reserve(int(self.lengths.max()) + 1)
        self.engine.token_shapes.add((len(self.lengths), self.slots))
        count = active.astype("int32")
        self.state, logits = self.engine.read_token(self.state, tokens, self.lengths, count)
        self.lengths = self.lengths + count
        return logits

    def has_whole_step(self, may_compile: bool) -> bool:
        """Whether to `decode`. To `read` is slower, but where a backend compiles, starts sooner."""
        slots = max(self.slots, slots_for(int(self.lengths.max()) + 1))
        known = (len(self.lengths), slots) in self.engine.token_shapes
        return known or not backend.subroutine or (may_compile and self.engine.compiles_whole_steps)

    def reserve(self, tokens: int) -> None:
        if tokens <= self.slots:
            return
        grows, self.slots = bool(self.slots), slots_for(tokens)
        specs = self.engine.decoder.cache_spec(len(self.lengths), self.slots)
        # Array by array, so that the old cache and the new one never exist whole together.
        self.state = self.state or [{} for _ in specs]
        for arrays, spec in zip(self.state, specs, strict=True):
            for name, (shape, dtype) in spec.items():
                new = fitted(arrays[name], shape[1:]) if name in arrays else ops.zeros(shape, dtype)
                if new is not arrays.get(name):
                    arrays[name] = backend.buffer(new)
            if grows:
                heap.give_back()

    def take(self, rows: Sequence[int], consume: bool = False) -> Sequences:
        """A copy of those rows. With `consume`, this one gives up each array as it is copied."""
        new, indices = Sequences(self.engine, len(rows)), np.array(rows, "int32")
        new.lengths = self.lengths[indices]
        new.slots = min(slots_for(int(new.lengths.max()) + 1), self.slots)
        new.state = [{} for _ in self.state]
        specs = self.engine.decoder.cache_spec(len(rows), new.slots)
        for arrays, old, spec in zip(new.state, self.state, specs, strict=True):
            for name, (shape, _) in spec.items():
                array = ops.take(old.pop(name) if consume else old[name], indices, axis=0)
                arrays[name] = backend.buffer(fitted(array, shape[1:]))
        return new

    def put(self, row: int, source: Sequences, source_row: int = 0) -> None:
        """Replace all of a row, so that nothing of an earlier text is left in it."""
        length = int(source.lengths[source_row])
        self.reserve(length + 1)
        arrays = [] if source is self else tree.flatten(source.state)
        indices = (np.array([index], "int32") for index in (row, source_row))
        self.state, _ = self.engine.place(self.state, *indices, *arrays)
        self.forget(row, length)

    @property
    def needs_marks(self) -> bool:
        return bool(self._overwritten)

    def can_forget(self, length: int) -> bool:
        """Whether a row that has reached `length` can go back to any earlier one."""
        return all(length <= limit for limit in self._overwritten.values())

    def forget(self, row: int, length: int) -> None:
        self.lengths = self.lengths.copy()  # a queued step may still read the old ones
        self.lengths[row] = length

    def mark(self) -> Mark:
        return {(i, name): ops.copy(self.state[i][name]) for i, name in self._overwritten}

    def rewind(self, mark: Mark, lengths: dict[int, int]) -> None:
        """Take some rows back to the `lengths` that they had at the mark."""
        chosen = np.isin(np.arange(len(self.lengths)), list(lengths))
        for (layer, name), old in mark.items():
            now = self.state[layer][name]
            rows = backend.constant(chosen.reshape(-1, *[1] * (len(now.shape) - 1)))
            self.state[layer][name] = backend.buffer(
                ops.where(rows, fitted(old, now.shape[1:]), now)
            )
        for row, length in lengths.items():
            self.forget(row, length)
