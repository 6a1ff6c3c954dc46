"""Prompts in, text out: what a model's four generating methods do."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from keras_llm.architecture import Architecture
from keras_llm.backends import backend
from keras_llm.generation.engine import Engine
from keras_llm.generation.loop import generate_tokens
from keras_llm.generation.options import Options
from keras_llm.generation.reuse import Conversation
from keras_llm.generation.sequences import Sequences
from keras_llm.text.streaming import TextStream


class Generator:
    def __init__(self, engine: Engine, architecture: Architecture) -> None:
        self.engine, self.architecture = engine, architecture
        # A turn takes the conversation out while it runs, so no two threads share one.
        self._idle: deque[Conversation] = deque(maxlen=1)

    def ids(self, prompts: Sequence[Sequence[int]], options: Options) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in prompts]
        sequences = Sequences(self.engine, len(prompts))
        tokens = generate_tokens(sequences, prompts, options, self.architecture)
        for row, token in self._beside_the_weights(tokens):
            rows[row].append(token)
        return rows

    def pieces(
        self,
        prompts: Sequence[Sequence[int]],
        options: Options,
        texts: Sequence[TextStream],
        chat: bool,
    ) -> Iterator[tuple[int, str]]:
        """Yield (row, text)."""
        conversation = self._take_conversation() if chat and len(prompts) == 1 else None
        sequences = conversation or Sequences(self.engine, len(prompts))
        tokens = generate_tokens(
            sequences, prompts, options, self.architecture, lambda row: texts[row].stopped
        )
        try:
            for row, token in self._beside_the_weights(tokens):
                if token not in options.stop_token_ids and (piece := texts[row].push(token)):
                    yield row, piece
        except GeneratorExit:  # the reader left between two steps, so the cache is sound
            self._idle.extend(filter(None, [conversation]))
            raise
        self._idle.extend(filter(None, [conversation]))
        for row, text in enumerate(texts):
            if piece := text.finish():
                yield row, piece

    def _beside_the_weights(self, tokens: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """The reader's own code, between two tokens, keeps its device."""
        weight = self.engine.variables[0]
        while True:
            with backend.beside(weight):
                item = next(tokens, None)
            if item is None:
                return
            yield item

    def _take_conversation(self) -> Conversation:
        fingerprint = self.engine.fingerprint()
        try:
            last = self._idle.pop()
        except IndexError:
            return Conversation(self.engine, fingerprint)
        return last if last.fingerprint == fingerprint else Conversation(self.engine, fingerprint)
