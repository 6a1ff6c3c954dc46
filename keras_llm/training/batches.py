"""Batches for `fit`. Each follows from the seed and its number alone, so a run can resume."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_llm.backends import backend
from keras_llm.training.corpus import Corpus
from keras_llm.training.settings import Settings

MAX_VALIDATION_ROWS = 256
Batch = dict[str, np.ndarray]


class Split:
    """Holds out evenly spaced rows, and deals the others in a new order in every epoch."""

    def __init__(self, rows: int, settings: Settings) -> None:
        held = min(int(rows * settings.validation_fraction), MAX_VALIDATION_ROWS)
        self.spacing = rows // held if held else rows + 1
        self.validation = range(self.spacing - 1, held * self.spacing, self.spacing)
        self.size, self.seed = rows - held, settings.seed

    def training_row(self, draw: int) -> int:
        epoch, place = divmod(draw, self.size)
        stride, shift = _shuffle(self.size, self.seed, epoch)
        index = (stride * place + shift) % self.size
        return index + min(index // (self.spacing - 1), len(self.validation))


@functools.lru_cache(maxsize=4)
def _shuffle(size: int, seed: int, epoch: int) -> tuple[int, int]:
    """A stride with no factor in common with the size visits every row, and needs no table."""
    random = np.random.default_rng([seed, epoch])
    while math.gcd(stride := int(random.integers(size // 4, size - size // 4 + 1)), size) != 1:
        pass
    return stride, int(random.integers(size))


class Batches(keras.utils.PyDataset):
    """The micro-batches of the steps from `first_step` on, each divided among the processes."""

    def __init__(self, corpus: Corpus, settings: Settings, first_step: int) -> None:
        super().__init__()
        self.corpus, self.settings, self.first_step = corpus, settings, first_step
        self.split, self.longest = Split(len(corpus), settings), corpus.longest
        distribution = keras.distribution.distribution()
        self.shards = distribution.num_data_shards if distribution else 1
        self.shard = distribution.data_shard_id if distribution else 0
        # Keras deals a dataset's items out to the processes in turn, unless it is told not to.
        self.repeats = self.shards if distribution and distribution.auto_shard_dataset else 1
        if distribution and settings.batch_size % distribution.num_model_replicas:
            raise ValueError(
                f"batch_size ({settings.batch_size}) must be a multiple of the "
                f"{distribution.num_model_replicas} data-parallel devices."
            )

    def __len__(self) -> int:
        return (self.settings.steps - self.first_step) * self.settings.accumulation * self.repeats

    def __getitem__(self, index: int) -> tuple[Batch]:
        size, accumulation = self.settings.batch_size, self.settings.accumulation
        step, part = divmod(index // self.repeats + self.first_step * accumulation, accumulation)
        rows = self.rows_of(step)
        # The optimizer averages the micro-batches. These weights make that a mean over tokens.
        weight = accumulation / _count_targets(rows)
        seed = np.random.default_rng([self.settings.seed, step, part, self.shard]).integers(2**30)
        return (self._collate(rows[part * size :][:size], weight, int(seed)),)

    def rows_of(self, step: int) -> list[np.ndarray]:
        count = self.settings.batch_size * self.settings.accumulation
        return [self.corpus[self.split.training_row(step * count + i)] for i in range(count)]

    def validation(self) -> list[Batch]:
        """Their losses add up to the mean over all held-out tokens."""
        rows, size = [self.corpus[i] for i in self.split.validation], self.settings.batch_size
        weight = 1 / max(_count_targets(rows), 1)
        return [self._collate(rows[i : i + size], weight, 0) for i in range(0, len(rows), size)]

    def _collate(self, rows: Sequence[np.ndarray], weight: float, seed: int) -> Batch:
        length = backend.padded_length(max(map(len, rows)) - 1, self.longest)
        marked = np.full((self.settings.batch_size, length + 1), ~0, "int32")
        real = np.zeros((self.settings.batch_size, length), "float32")
        for index, row in enumerate(rows):
            marked[index, : len(row)], real[index, : len(row) - 1] = row, 1
        batch = {
            "tokens": np.maximum(marked, ~marked),
            "weights": (marked[:, 1:] >= 0) * np.float32(weight * backend.averaged_processes()),
            "real": real,
            "seed": np.full(len(marked), seed, "int32"),
        }
        return {name: np.split(array, self.shards)[self.shard] for name, array in batch.items()}


def _count_targets(rows: Sequence[np.ndarray]) -> int:
    return sum(int((row[1:] >= 0).sum()) for row in rows)
