"""keras_llm as a contestant."""

from __future__ import annotations

import math
import resource
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_llm
from keras_llm.backends import backend
from keras_llm.generation.engine import Sequences, slots_for
from keras_llm.generation.loop import generate_tokens


def _size(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


class Ours:
    def load(self, folder: str, dtype: str, quantize: str | None = None) -> None:
        self.model = keras_llm.from_pretrained(folder, dtype)
        if quantize:
            self.model.quantize(quantize)

    def generate(self, prompts: list[list[int]], new: int, sample: bool) -> tuple[float, float]:
        """Seconds to the first token, and for each later one. It is `generate_ids`' own loop."""
        given = {"temperature": 0.8, "top_k": 50, "top_p": 0.9} if sample else {"temperature": 0}
        options = self.model._options(given | {"stop_token_ids": []}, new)
        started = time.perf_counter()
        sequences = Sequences(self.model._current_generator().engine, len(prompts))
        tokens = generate_tokens(sequences, prompts, options, self.model._config.architecture)
        times = [time.perf_counter() for row, _ in tokens if row == 0]
        return times[0] - started, (times[-1] - times[0]) / max(new - 1, 1)

    def chat_delays(self, turns: int) -> list[float]:
        """Seconds to the first piece of each reply."""
        messages, delays = [], []
        for turn in range(turns):
            messages.append({"role": "user", "content": f"Tell me a fact about the number {turn}."})
            started = time.perf_counter()
            pieces = self.model.stream(messages, max_new_tokens=16, temperature=0)
            first = next(pieces)
            delays.append(time.perf_counter() - started)
            messages.append({"role": "assistant", "content": first + "".join(pieces)})
        return delays

    def perplexity(self, file: str, length: int = 512) -> float:
        ids = self.model.tokenizer.encode(Path(file).read_text(encoding="utf-8"))
        rows = np.reshape(ids[: len(ids) // length * length], (-1, length))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.model.compile(loss=loss)
        return math.exp(self.model.evaluate(rows[:, :-1], rows[:, 1:], batch_size=1, verbose=0))

    def weight_bytes(self) -> int:
        return sum(_size(weight.shape, weight.dtype) for weight in self.model.weights)

    def cache_bytes(self, tokens: int) -> int:
        specs = self.model._decoder.cache_spec(1, slots_for(tokens))
        return sum(_size(*array) for layer in specs for array in layer.values())

    def footprint(self) -> int:
        """The peak memory of the backend once it has compiled and run something."""
        step = backend.compile(lambda state, x: (state, keras.ops.matmul(x, x)), [])
        keras.ops.convert_to_numpy(step([], np.ones((64, 64), "float32"))[1])
        return self.peak_bytes()

    def peak_bytes(self) -> Any:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
