"""JAX's processes and sharded arrays. XLA decides what the devices exchange."""

import atexit
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils

from keras_llm.backends.sharding import Region, Sharding

_LEAST_BYTES = 256  # of a message. Each size compiles


def _region(index: Sequence[slice], shape: Sequence[int]) -> Region:
    return tuple(slice(*own.indices(size)[:2]) for own, size in zip(index, shape, strict=True))


def rematerialized(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its backward pass starts from its arguments again, and ends before the next one begins.

    Left alone, XLA keeps gathered weights for the gradient, and reduces all gradients at the end.
    """

    def backward(arguments: Any, upstream: Any) -> Any:
        arguments, upstream = jax.lax.optimization_barrier((arguments, upstream))
        return jax.lax.optimization_barrier(jax.vjp(function, *arguments)[1](upstream))

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
    return wrapped


class JaxSharding(Sharding):
    uses_fsdp = False

    def begin_sharding(self, mesh: Mapping[str, int]) -> None:
        self.uses_fsdp = mesh["fsdp"] > 1

    def join_processes(self) -> None:
        launched = os.environ.keys() & {"KERAS_DISTRIBUTION_NUM_PROCESSES", "TPU_WORKER_HOSTNAMES"}
        if launched and not jax.distributed.is_initialized():
            keras.distribution.initialize()

    def process_index(self) -> int:
        return jax.process_index()

    def process_count(self) -> int:
        return jax.process_count()

    def from_each_process(self, value: Any) -> list[Any]:
        if self.process_count() == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        padded = np.frombuffer(text.ljust(max(longest, _LEAST_BYTES)), "uint8")
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]

    def computes_jointly(self) -> bool:
        return self.process_count() > 1 and bool(keras.distribution.distribution())

    def has_lost_a_process(self, error: Exception) -> bool:
        return self.process_count() > 1 and bool(re.search("Gloo|NCCL", str(error)))

    def leave_processes(self) -> None:
        atexit.register(os._exit, 1)  # before JAX's own, which waits for 100 s and then aborts
        atexit.register(sys.stdout.flush)

    def is_sharded(self, variable: keras.Variable) -> bool:
        return not variable.value.is_fully_replicated

    def spans_processes(self, variable: keras.Variable) -> bool:
        return not variable.value.is_fully_addressable

    def own_regions(self, variable: keras.Variable) -> list[Region]:
        held = [_region(shard.index, variable.shape) for shard in variable.value.addressable_shards]
        return [region for index, region in enumerate(held) if region not in held[:index]]

    def assign_regions(self, variable: keras.Variable, values: Sequence[np.ndarray]) -> None:
        regions, shape = self.own_regions(variable), variable.shape

        def value_at(index: Sequence[slice]) -> np.ndarray:
            return values[regions.index(_region(index, shape))].astype(variable.dtype, copy=False)

        variable.assign(jax.make_array_from_callback(shape, variable.value.sharding, value_at))

    def shards_to_save(self, variable: keras.Variable) -> Iterator[tuple[Region, np.ndarray]]:
        for shard in variable.value.addressable_shards:
            if shard.replica_id == 0:
                yield _region(shard.index, variable.shape), np.array(shard.data)
