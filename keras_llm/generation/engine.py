"""Runs a decoder over a cache in compiled steps of a few fixed shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from keras_llm.architecture import Architecture
from keras_llm.backends import Step, Tensor, Tree, backend
from keras_llm.generation import sampling
from keras_llm.generation.blockwise import Blockwise
from keras_llm.layers.cache import Cache, CacheSpec

SHORTEST_CHUNK, LONGEST_CHUNK = 32, 256
FEWEST_SLOTS = 256
FEWEST_CANDIDATES = 64


class Steppable(Protocol):
    architecture: Architecture
    layers: list[keras.Layer]

    def cache_spec(self, batch: int, slots: int) -> list[CacheSpec]: ...
    def hidden(self, token_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor: ...
    def logits(self, hidden: Tensor) -> Tensor: ...


def power_of_two(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def slots_for(tokens: int) -> int:
    """256, 512, 1024, then steps of 512 or an eighth: an empty slot costs what a full one does."""
    ceiling = power_of_two(tokens, FEWEST_SLOTS)
    step = min(ceiling, max(512, ceiling // 8))
    return -(-tokens // step) * step


class Engine:
    """The compiled steps of one model. It holds no sequence's state, so threads can share it."""

    def __init__(self, decoder: Steppable, variables: Sequence[keras.Variable]) -> None:
        self.decoder, self.variables = decoder, list(variables)
        self.read_token = self.read_chunk = backend.compile(self._step, self.variables)
        self._traced_block: Callable[..., Any] = operator.call
        if backend.subroutine:
            self._traced_block = Blockwise(backend.subroutine, decoder.layers, self.variables)
            compile_block = functools.partial(backend.compile, variables=[])
            self._compiled_block = Blockwise(compile_block, decoder.layers, self.variables)
            self._finish = backend.compile(self._last_logits, self.variables)
            self.read_chunk = self._step_by_blocks
        self._samplers: dict[int, Step] = {}

    def _step(
        self, state: Tree, token_ids: Tensor, start: Tensor, count: Tensor
    ) -> tuple[Tree, Tensor]:
        """Read `count` [B] of `token_ids` [B, T] or [B] from `start` [B]; give the last logits."""
        # The sampler's INVALID may come here before the loop has seen it.
        token_ids = ops.maximum(ops.reshape(token_ids, (start.shape[0], -1)), 0)
        caches = [Cache(arrays, start, count) for arrays in state]
        positions = start[:, None] + ops.arange(token_ids.shape[1], dtype="int32")
        hidden = self.decoder.hidden(token_ids, positions, caches, run=self._traced_block)
        return self._last_logits([cache.arrays for cache in caches], hidden, count)

    def _step_by_blocks(
        self, state: Tree, token_ids: np.ndarray, start: np.ndarray, count: np.ndarray
    ) -> tuple[Tree, Tensor]:
        """`_step`, as a call for each block: a chunk of a new shape then compiles only one."""
        positions = start[:, None] + np.arange(token_ids.shape[1], dtype="int32")
        token_ids, positions, start, count = map(
            ops.convert_to_tensor, (token_ids, positions, start, count)
        )
        caches = [Cache(arrays, start, count) for arrays in state]
        hidden = self.decoder.hidden(token_ids, positions, caches, run=self._compiled_block)
        return [cache.arrays for cache in caches], self._finish([], hidden, count)[1]

    def _last_logits(self, state: Tree, hidden: Tensor, count: Tensor) -> tuple[Tree, Tensor]:
        batch, length, _ = hidden.shape
        last = ops.arange(batch, dtype="int32") * length + ops.maximum(count - 1, 0)
        hidden = ops.take(ops.reshape(hidden, (batch * length, -1)), last, axis=0)
        return state, self.decoder.logits(hidden)

    def sampler(self, top_k: int, vocab_size: int) -> Step:
        candidates = min(power_of_two(top_k, FEWEST_CANDIDATES), vocab_size)
        if candidates not in self._samplers:
            choose = functools.partial(sampling.choose, candidates=candidates)
            self._samplers[candidates] = backend.compile(choose, [])
        return self._samplers[candidates]

    def fingerprint(self) -> object:
        return backend.revision(self.variables)


class Sequences:
    """The cache of a batch of rows, and how many tokens of each it holds."""

    def __init__(self, engine: Engine, batch: int) -> None:
        self.engine = engine
        self.lengths = np.zeros(batch, "int32")
        self.slots = 0
        self.state: Tree = None

    def prefill(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Append each row's tokens, a chunk at a time, and give the logits that follow them."""
        sizes = np.array([len(row) for row in rows], "int32")
        starts = range(0, sizes.max(), LONGEST_CHUNK)
        widths = [
            min(power_of_two(int(sizes.max()) - s, SHORTEST_CHUNK), LONGEST_CHUNK) for s in starts
        ]
        token_ids = np.zeros((len(rows), sum(widths)), "int32")
        for index, row in enumerate(rows):
            token_ids[index, : len(row)] = row
        self.reserve(int(self.lengths.max()) + sum(widths))
        logits = None
        for start, width in zip(starts, widths, strict=True):
            count = np.clip(sizes - start, 0, width)
            latest = self._advance(
                self.engine.read_chunk, token_ids[:, start : start + width], count
            )
            logits = latest if logits is None else ops.where(count[:, None] > 0, latest, logits)
        return logits

    def decode(self, tokens: Tensor, active: np.ndarray) -> Tensor:
        """Append one token to each active row. The others are spoilt, and stay where they are."""
        self.reserve(int(self.lengths.max()) + 1)
        return self._advance(self.engine.read_token, tokens, active.astype("int32"))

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

    def _advance(self, step: Step, token_ids: Tensor, count: np.ndarray) -> Tensor:
        self.state, logits = step(self.state, token_ids, self.lengths, count)
        self.lengths = self.lengths + count
        return logits


def resized(array: Tensor | None, shape: tuple[int, ...], dtype: str) -> Tensor:
    """A new buffer that starts with a copy of `array` and is zero elsewhere."""
    if array is None:
        return backend.buffer(ops.zeros(shape, dtype))
    margins = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
    return backend.buffer(ops.copy(ops.pad(array, margins)))
