"""Runs a decoder over a cache in compiled steps of a few fixed shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops, tree

from keras_llm.architecture import Architecture
from keras_llm.backends import Tensor, Tree, backend
from keras_llm.generation.blockwise import Blockwise
from keras_llm.layers.cache import Cache, CacheSpec


class Steppable(Protocol):
    architecture: Architecture
    layers: list[keras.Layer]

    def cache_spec(self, batch: int, slots: int) -> list[CacheSpec]: ...
    def hidden(self, token_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor: ...
    def logits(self, hidden: Tensor) -> Tensor: ...


class Engine:
    """The compiled steps of one model. It holds no sequence's state, so threads can share it.

    Attributes:
        read_token: From a token [B] for each row to the logits [B, vocab] that follow.
        read_chunk: From tokens [B, T] to the end of the residual stream, [B, T, width].
        place: Puts a row of one cache into another, or into another row of the same.
    """

    def __init__(self, decoder: Steppable, variables: Sequence[keras.Variable]) -> None:
        self.decoder, self.variables = decoder, list(variables)
        self.read_token = backend.compile(self._step, self.variables)
        self.read_chunk = backend.compile(self._chunk, self.variables)
        self.place = backend.compile(_place, [])
        self._finish = backend.compile(self._logits_at, self.variables)
        self._traced_block: Callable[..., Any] = operator.call
        if backend.subroutine:
            self._traced_block = Blockwise(backend.subroutine, decoder.layers, self.variables)
            compile_block = functools.partial(backend.compile, variables=[])
            self._compiled_block = Blockwise(compile_block, decoder.layers, self.variables)
            self.read_chunk = self._chunk_by_blocks
        self.compiles_whole_steps = True
        self.token_shapes: set[tuple[int, int]] = set()  # the rows and slots of `read_token` so far

    def logits_at(self, hidden: Tensor, places: Sequence[int]) -> Tensor:
        """`places` count the tokens of a chunk through all its rows."""
        return self._finish([], hidden, np.array(places, "int32"))[1]

    def _step(
        self, state: Tree, tokens: Tensor, start: Tensor, count: Tensor
    ) -> tuple[Tree, Tensor]:
        # The sampler's INVALID may come here before the scheduler has seen it.
        state, hidden = self._chunk(state, ops.maximum(tokens, 0)[:, None], start, count)
        return state, self.decoder.logits(hidden[:, 0])

    def _chunk(
        self, state: Tree, token_ids: Tensor, start: Tensor, count: Tensor, whole: Tensor = None
    ) -> tuple[Tree, Tensor]:
        """Read `count` [B] of `token_ids` from `start` [B], for texts of `whole` [B] tokens."""
        caches = [Cache(arrays, start, count) for arrays in state]
        positions = start[:, None] + ops.arange(token_ids.shape[1], dtype="int32")
        hidden = self.decoder.hidden(token_ids, positions, caches, self._traced_block, whole)
        return [cache.arrays for cache in caches], hidden

    def _chunk_by_blocks(
        self, state: Tree, token_ids: np.ndarray, start: np.ndarray, *counts: np.ndarray
    ) -> tuple[Tree, Tensor]:
        """`_chunk`, as a call for each block: a chunk of a new shape then compiles only one."""
        positions = start[:, None] + np.arange(token_ids.shape[1], dtype="int32")
        token_ids, positions, start, count, whole = map(
            ops.convert_to_tensor, (token_ids, positions, start, *counts)
        )
        caches = [Cache(arrays, start, count) for arrays in state]
        hidden = self.decoder.hidden(token_ids, positions, caches, self._compiled_block, whole)
        return [cache.arrays for cache in caches], hidden

    def _logits_at(self, nothing: Tree, hidden: Tensor, places: Tensor) -> tuple[Tree, Tensor]:
        hidden = ops.take(ops.reshape(hidden, (-1, hidden.shape[-1])), places, axis=0)
        return nothing, self.decoder.logits(hidden)


def _place(state: Tree, row: Tensor, source_row: Tensor, *source: Tensor) -> tuple[Tree, Tensor]:
    arrays = tree.flatten(state)
    placed = [
        backend.put_row(array, row, fitted(ops.take(old, source_row, axis=0), array.shape[1:]))
        for array, old in zip(arrays, source or arrays, strict=True)
    ]
    return tree.pack_sequence_as(state, placed), row + 0


def fitted(array: Tensor, sizes: Sequence[int]) -> Tensor:
    """Each row of `array`, cut or padded with zeros to `sizes`."""
    if tuple(array.shape[1:]) == tuple(sizes):
        return array
    array = array[(slice(None), *map(slice, sizes))]
    margins = [(0, new - old) for new, old in zip(sizes, array.shape[1:], strict=True)]
    return ops.pad(array, [(0, 0), *margins])
