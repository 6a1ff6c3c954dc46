"""Keeps a conversation's cache, so that the next turn reads only what is new."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from keras_llm.backends import Tensor, backend
from keras_llm.generation.engine import SHORTEST_CHUNK, Engine, Sequences, resized


class Conversation(Sequences):
    """One row that can go back to where a new prompt departs from the tokens it holds.

    An array with a slot for every token goes back by forgetting its tail. A window or a recurrent
    state cannot, so those are copied at a bookmark just before each prompt's end: templates often
    rewrite the last reply and its opening, and seldom anything earlier.
    """

    def __init__(self, engine: Engine, fingerprint: object) -> None:
        super().__init__(engine, batch=1)
        self.fingerprint = fingerprint
        self.tokens: list[int] = []
        self._decoded: list[Tensor] = []  # not read until the next turn, so that no step waits
        self._overwritten = [
            (layer, name)
            for layer, block in enumerate(engine.decoder.architecture.blocks)
            for name, kept in block.cache().items()
            if kept.window or kept.is_state
        ]
        self._bookmark = 0
        self._copies: dict[tuple[int, str], Tensor] = {}

    def prefill(self, rows: Sequence[Sequence[int]]) -> Tensor:
        (prompt,) = rows
        self.tokens += [int(backend.to_numpy(tokens)[0]) for tokens in self._decoded]
        self._decoded.clear()
        pairs = enumerate(zip(self.tokens, prompt[:-1], strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(self.tokens), len(prompt) - 1))
        kept = self._go_back(shared)
        if self._overwritten and (bookmark := len(prompt) - SHORTEST_CHUNK) > kept:
            super().prefill([prompt[kept:bookmark]])
            kept = bookmark
        if self._overwritten and kept:
            self._bookmark, self._copies = kept, self._fitted(self._current())
        self.tokens = list(prompt)
        return super().prefill([prompt[kept:]])

    def decode(self, tokens: Tensor, active: np.ndarray) -> Tensor:
        self._decoded.append(tokens)
        return super().decode(tokens, active)

    def _go_back(self, shared: int) -> int:
        if self._overwritten and shared < len(self.tokens):
            shared = self._bookmark if self._bookmark <= shared else 0
            for (layer, name), array in self._fitted(self._copies).items():
                self.state[layer][name] = array
        if shared == 0:
            self.state, self.slots, self._bookmark, self._copies = None, 0, 0, {}
        self.lengths = np.array([shared], "int32")
        return shared

    def _current(self) -> dict[tuple[int, str], Tensor]:
        return {(layer, name): self.state[layer][name] for layer, name in self._overwritten}

    def _fitted(self, arrays: dict[tuple[int, str], Tensor]) -> dict[tuple[int, str], Tensor]:
        """Copies at the cache's present size."""
        specs = self.engine.decoder.cache_spec(1, self.slots)
        return {key: resized(array, *specs[key[0]][key[1]]) for key, array in arrays.items()}
