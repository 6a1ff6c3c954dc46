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

FEWEST_CANDIDATES = 64


class Steppable(Protocol):
    architecture: Architecture
    layers: list[keras.Layer]

    def cache_spec(self, batch: int, slots: int) -> list[CacheSpec]: ...
    def hidden(self, token_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor: ...
    def logits(self, hidden: Tensor) -> Tensor: ...


def power_of_two(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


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
        self, state: Tree, token_ids: Tensor, start: Tensor, count: Tensor, *lengths: Tensor
    ) -> tuple[Tree, Tensor]:
        """Read `count` [B] of `token_ids` [B, T] or [B] from `start` [B]; give the last logits.

        A chunk comes with the `lengths` [B] of the whole prompts.
        """
        # The sampler's INVALID may come here before the loop has seen it.
        token_ids = ops.maximum(ops.reshape(token_ids, (start.shape[0], -1)), 0)
        caches = [Cache(arrays, start, count) for arrays in state]
        positions = start[:, None] + ops.arange(token_ids.shape[1], dtype="int32")
        hidden = self.decoder.hidden(token_ids, positions, caches, self._traced_block, *lengths)
        return self._last_logits([cache.arrays for cache in caches], hidden, count)

    def _step_by_blocks(
        self, state: Tree, token_ids: np.ndarray, start: np.ndarray, *counts: np.ndarray
    ) -> tuple[Tree, Tensor]:
        """`_step`, as a call for each block: a chunk of a new shape then compiles only one."""
        positions = start[:, None] + np.arange(token_ids.shape[1], dtype="int32")
        token_ids, positions, start, count, lengths = map(
            ops.convert_to_tensor, (token_ids, positions, start, *counts)
        )
        caches = [Cache(arrays, start, count) for arrays in state]
        hidden = self.decoder.hidden(token_ids, positions, caches, self._compiled_block, lengths)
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
