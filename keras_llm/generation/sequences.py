"""The cache of a batch of texts, and how they are read into it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_llm.backends import Step, Tensor, Tree, backend
from keras_llm.generation.engine import Engine, power_of_two

SHORTEST_CHUNK, LONGEST_CHUNK = 32, 256
FEWEST_SLOTS = 256


def slots_for(tokens: int) -> int:
    """256, 512, 1024, then steps of 512 or an eighth: an empty slot costs what a full one does."""
    ceiling = power_of_two(tokens, FEWEST_SLOTS)
    step = min(ceiling, max(512, ceiling // 8))
    return -(-tokens // step) * step


class Sequences:
    """The cache of a batch of rows, and how many tokens of each it holds.

    When a row outgrows LongRoPE's short factors, every key that it has is wrong, so it is read
    again. A dynamic RoPE changes with each token, and leaves earlier keys be, as in transformers.
    """

    def __init__(self, engine: Engine, batch: int) -> None:
        self.engine = engine
        self.lengths = np.zeros(batch, "int32")
        self.slots = 0
        self.state: Tree = None
        self.ropes = engine.decoder.architecture.ropes_that_follow_length
        self._switches = [rope.original_context for rope in self.ropes if rope.kind == "longrope"]
        # A decoded token stays within its step's tensor until it is needed, so that no step waits.
        self._read: list[list[int | Tensor]] = [[] for _ in range(batch)]

    def tokens(self, row: int) -> list[int]:
        read = self._read[row][: self.lengths[row]]
        tokens = [t if isinstance(t, int) else int(backend.to_numpy(t)[row]) for t in read]
        self._read[row] = [*tokens]
        return tokens

    def prefill(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Append each row's tokens, a chunk at a time, and give the logits that follow them."""
        before = self.lengths
        return self._after_any_switch(before, self.read_chunks(rows))

    def read_chunks(self, rows: Sequence[Sequence[int]], to_come: int = 0) -> Tensor:
        """The prompts go on for `to_come` more tokens."""
        sizes = np.array([len(row) for row in rows], "int32")
        starts, whole = range(0, sizes.max(), LONGEST_CHUNK), self.lengths + sizes + to_come
        widths = [
            min(power_of_two(int(sizes.max()) - s, SHORTEST_CHUNK), LONGEST_CHUNK) for s in starts
        ]
        token_ids = np.zeros((len(rows), sum(widths)), "int32")
        for index, row in enumerate(rows):
            token_ids[index, : len(row)] = row
            self._read[index][self.lengths[index] :] = map(int, row)
        self.reserve(int(self.lengths.max()) + sum(widths))
        logits = None
        for start, width in zip(starts, widths, strict=True):
            count, chunk = np.clip(sizes - start, 0, width), token_ids[:, start : start + width]
            latest = self._advance(self.engine.read_chunk, chunk, count, whole)
            logits = latest if logits is None else ops.where(count[:, None] > 0, latest, logits)
        return logits

    def decode(self, tokens: Tensor, active: np.ndarray) -> Tensor:
        """Append one token to each active row. The others are spoilt, and stay where they are."""
        before = self.lengths
        self.reserve(int(before.max()) + 1)
        for row in np.flatnonzero(active):
            self._read[row][before[row] :] = [tokens]
        logits = self._advance(self.engine.read_token, tokens, active.astype("int32"))
        return self._after_any_switch(before, logits)

    def reserve(self, tokens: int) -> None:
        if tokens <= self.slots:
            return
        self.slots = slots_for(tokens)
        specs = self.engine.decoder.cache_spec(len(self.lengths), self.slots)
        # Array by array, so that the old cache and the new one never exist whole together.
        self.state = self.state or [{} for _ in specs]
        for arrays, spec in zip(self.state, specs, strict=True):
            for name, (shape, dtype) in spec.items():
                arrays[name] = resized(arrays.get(name), shape, dtype)

    def _advance(
        self, step: Step, token_ids: Tensor, count: np.ndarray, *whole: np.ndarray
    ) -> Tensor:
        self.state, logits = step(self.state, token_ids, self.lengths, count, *whole)
        self.lengths = self.lengths + count
        return logits

    def _after_any_switch(self, before: np.ndarray, logits: Tensor) -> Tensor:
        for limit in self._switches:
            crossed = (before > 0) & (before <= limit) & (self.lengths > limit)
            for row in np.flatnonzero(crossed).tolist():
                alone = Sequences(self.engine, 1)
                # The sampler's INVALID may come here before the loop has seen it.
                own = alone.prefill([[max(token, 0) for token in self.tokens(row)]])
                self.reserve(alone.slots)
                alone.reserve(self.slots)
                for arrays, fresh in zip(self.state, alone.state, strict=True):
                    for name in list(arrays):
                        arrays[name] = backend.buffer(_with_row(arrays[name], row, fresh.pop(name)))
                logits = _with_row(logits, row, own)
        return logits


def _with_row(array: Tensor, row: int, new: Tensor) -> Tensor:
    return ops.concatenate([array[:row], new[:1], array[row + 1 :]])


def resized(array: Tensor | None, shape: tuple[int, ...], dtype: str) -> Tensor:
    """A new buffer that starts with a copy of `array` and is zero elsewhere."""
    if array is None:
        return backend.buffer(ops.zeros(shape, dtype))
    margins = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
    return backend.buffer(ops.copy(ops.pad(array, margins)))
