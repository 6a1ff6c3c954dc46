"""What a backend knows of several devices and processes. The defaults are right for one."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_llm.backends.kernel_calls import Tensor

Region = tuple[slice, ...]  # a box within a variable. Each slice has a start and a stop


def whole_of(shape: Sequence[int]) -> Region:
    return tuple(slice(0, size) for size in shape)


class Sharding:
    # Whether each process computes on its own rows of a batch, and the gradients are averaged.
    # Otherwise all run one program, on arrays that span them.
    averages_processes = False

    def join_processes(self) -> None:
        raise ValueError(
            f"keras.distribution has no {keras.config.backend()} support. Use JAX or Torch."
        )

    def begin_sharding(self, mesh: Mapping[str, int]) -> None:
        """After a distribution is set that splits weights, along axes of these sizes."""

    def process_index(self) -> int:
        return 0

    def process_count(self) -> int:
        return 1

    def is_first_process(self) -> bool:
        return self.process_index() == 0

    def from_each_process(self, value: Any) -> list[Any]:
        """What each gives, in their order. All have to call it, with what JSON can hold."""
        return [value]

    def computes_jointly(self) -> bool:
        """Whether a forward pass needs every process, so that all must take the same steps."""
        return False

    def min_over_processes(self, number: Any) -> Any:
        """So that processes that compute jointly choose the same size or seed."""
        return min(self.from_each_process(number)) if self.computes_jointly() else number

    def clock(self) -> float:
        """Seconds, for timings that decide a step's shape."""
        return self.min_over_processes(time.perf_counter())

    def mean_over_processes(self, x: Tensor) -> Tensor:
        """Of what each has computed from its own rows. Gradients pass through it."""
        return x

    def has_lost_a_process(self, error: Exception) -> bool:
        """Whether this is how the framework says that a peer no longer answers."""
        return False

    def leave_processes(self) -> None:
        """After that, do not wait for them on the way out."""

    def is_sharded(self, variable: keras.Variable) -> bool:
        """Whether a device holds only a part of it."""
        return False

    def spans_processes(self, variable: keras.Variable) -> bool:
        return False

    def own_regions(self, variable: keras.Variable) -> list[Region]:
        """Of a sharded variable, the distinct parts that this process holds."""
        raise NotImplementedError

    def assign_regions(self, variable: keras.Variable, values: Sequence[np.ndarray]) -> None:
        """Set a sharded variable's `own_regions`. `values` are given away."""
        raise NotImplementedError

    def shards_to_save(self, variable: keras.Variable) -> Iterator[tuple[Region, np.ndarray]]:
        """Copies of a sharded variable's parts. Over all processes, each part comes once."""
        raise NotImplementedError
