"""Batches that can only be read in order, in a form that Keras reads once for each epoch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras


class SequentialDataset(keras.utils.PyDataset):
    def __init__(self, batches: Callable[[], Iterator[Any]], count: int) -> None:
        super().__init__()
        self.batches, self.count, self._next = batches, count, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        if index < self._next:
            self._pass, self._next = self.batches(), 0
        skipped, self._next = index - self._next, index + 1
        return next(itertools.islice(self._pass, skipped, None))
