"""Keeps a conversation's cache, so that the next turn reads only what is new."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from keras_llm.backends import Tensor
from keras_llm.generation.engine import Engine
from keras_llm.generation.sequences import SHORTEST_CHUNK, Sequences, resized


class Conversation(Sequences):
    """One row that can go back to where a new prompt departs from the tokens it holds.

    An array with a slot for every token goes back by forgetting its tail. A window or a recurrent
    state cannot, so those are copied at a bookmark just before each prompt's end: templates often
    rewrite the last reply and its opening, and seldom anything earlier.
    """

    def __init__(self, engine: Engine, fingerprint: object) -> None:
        super().__init__(engine, batch=1)
        self.fingerprint = fingerprint
        self._last_prompt = 0  # its length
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
        held = self.tokens(0)
        pairs = enumerate(zip(held, prompt[:-1], strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(held), len(prompt) - 1))
        lengths = self._last_prompt, len(held), len(prompt)
        if any(len({rope.regime(length) for length in lengths}) > 1 for rope in self.ropes):
            shared = 0  # the keys were turned at other frequencies
        kept = self._go_back(shared)
        if self._overwritten and (bookmark := len(prompt) - SHORTEST_CHUNK) > kept:
            self.read_chunks([prompt[kept:bookmark]], to_come=SHORTEST_CHUNK)
            kept = bookmark
        if self._overwritten and kept:
            self._bookmark, self._copies = kept, self._fitted(self._current())
        self._last_prompt = len(prompt)
        return self.read_chunks([prompt[kept:]])

    def _go_back(self, shared: int) -> int:
        if self._overwritten and shared < self.lengths[0]:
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
