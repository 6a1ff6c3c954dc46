"""Drafts by a checkpoint's own multi-token-prediction layer.

From a hidden state and the token that it chose, the layer guesses the token after. Its own state
and that guess then give the next.
"""

import functools
from collections.abc import Callable

import numpy as np

from keras_llm.backends import Tensor, Tree, backend
from keras_llm.generation.cache.layout import LONGEST_CHUNK
from keras_llm.generation.cache.manager import CacheManager
from keras_llm.generation.engine import SHORTEST_CHUNK, Engine, Hidden
from keras_llm.generation.speculative.drafters import DraftModel, ModelDrafter
from keras_llm.generation.tokens import power_of_two

# (tokens, the hidden states before them, whether those are the layer's own) -> its inputs
Join = Callable[[Tensor, Tensor, bool], Tensor]
_WAITING = 1024  # states that the layer has yet to see, at most. Earlier ones are left out


class PredictionLayer(DraftModel):
    def __init__(self, engine: Engine, join: Join) -> None:
        def step(is_own: bool, nothing: Tree, *tensors: Tensor) -> tuple[Tree, Tensor]:
            return nothing, join(tensors[0], tensors[1], is_own)

        super().__init__(engine)
        steps = (functools.partial(step, is_own) for is_own in (False, True))
        self.join, self.join_own = (backend.compile(each, engine.variables) for each in steps)


class MtpDrafter(ModelDrafter):
    """Its cache holds the tokens whose states it has seen. A gap makes it only a little worse."""

    _model: PredictionLayer

    def reset(self, manager: CacheManager | None = None) -> None:
        super().reset(manager)
        self._waiting: dict[int, np.ndarray] = {}  # by position
        self._seen, self._is_blind = 0, False

    def observe(self, hidden: Hidden, row: int, count: int) -> None:
        states = backend.to_numpy(hidden.states)[row, :count]
        pairs = zip(hidden.positions[row].tolist(), states, strict=False)
        self._waiting |= {position: state for position, state in pairs if position >= self._seen}
        self._waiting = dict([*self._waiting.items()][-_WAITING:])

    def note(self, proposed: int, kept: int) -> None:
        if not self._is_blind:
            super().note(proposed, kept)

    def _propose(self, token_ids: list[int], count: int) -> list[int]:
        assert self._cache
        self._is_blind = len(token_ids) - 2 not in self._waiting
        if self._is_blind:  # a plain step shows no state, and a step with any draft will
            return token_ids[-1:]
        self.has_cache, positions = True, sorted(p for p in self._waiting if p < len(token_ids) - 1)
        for start in range(0, len(positions), LONGEST_CHUNK):
            some = positions[start : start + LONGEST_CHUNK]
            hidden = self._extend(
                [token_ids[p + 1] for p in some], [self._waiting[p] for p in some]
            )
        self._waiting, self._seen = {}, len(token_ids) - 1
        length, last, drafts = self._cache.length, len(some) - 1, list[int]()
        while True:
            logits = self._model.engine.logits_at(hidden, [last])
            drafts.append(int(backend.to_numpy(self._model.likeliest([], logits)[1])[0]))
            if len(drafts) == count:
                self._cache.length = length
                return drafts
            state = backend.to_numpy(hidden.states)[0, last]
            hidden, last = self._extend(drafts[-1:], [state], is_own=True), 0

    def _extend(self, tokens: list[int], states: list[np.ndarray], is_own: bool = False) -> Hidden:
        width = power_of_two(len(tokens), 1 if len(tokens) <= 8 else SHORTEST_CHUNK)
        token_ids, padding = np.zeros((1, width), "int32"), [(0, width - len(tokens)), (0, 0)]
        token_ids[0, : len(tokens)] = tokens
        join = self._model.join_own if is_own else self._model.join
        inputs = join([], token_ids, np.pad(states, padding)[None])[1]
        return self._model.engine.extend([self._cache], [tokens], width, inputs_embeds=inputs)
