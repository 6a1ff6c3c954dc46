"""Torch's processes, one for each device, and the weights that are DTensors over them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras import ops

from keras_llm.backends.base import Tensor
from keras_llm.backends.sharding import Region, Sharding, whole_of
from keras_llm.backends.torch.arrays import from_numpy
from keras_llm.backends.torch.parallel.mean import Mean


class TorchSharding(Sharding):
    averages_processes = True
    _gathering: Any = None

    def join_processes(self) -> None:
        if "WORLD_SIZE" not in os.environ:
            raise ValueError("Torch needs a process for each device. Start them with torchrun.")
        if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16):
            raise ImportError("Several Torch processes need Keras 3.16. Upgrade it.")
        keras.distribution.initialize()

    def begin_sharding(self, mesh: Mapping[str, int]) -> None:
        from keras_llm.backends.torch.parallel.gathering import GatherOnUse

        self._gathering = self._gathering or GatherOnUse().__enter__()  # for as long as we run

    def is_split(self, tensor: Tensor) -> bool:
        return bool(self._gathering) and isinstance(tensor, torch.distributed.tensor.DTensor)

    def process_index(self) -> int:
        return torch.distributed.get_rank() if self.process_count() > 1 else 0

    def process_count(self) -> int:
        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        return torch.distributed.get_world_size() if joined else 1

    def from_each_process(self, value: Any) -> list[Any]:
        values = [value] * self.process_count()
        if values[1:]:
            torch.distributed.all_gather_object(values, value)
        return values

    def computes_jointly(self) -> bool:
        return bool(self._gathering)

    def mean_over_processes(self, x: Tensor) -> Tensor:
        return Mean.apply(ops.convert_to_tensor(x)) if self.process_count() > 1 else x

    def has_lost_a_process(self, error: Exception) -> bool:
        return self.process_count() > 1 and bool(re.search("gloo|NCCL", str(error)))

    def is_sharded(self, variable: keras.Variable) -> bool:
        return self.is_split(variable.value)

    spans_processes = is_sharded

    def own_regions(self, variable: keras.Variable) -> list[Region]:
        region, mesh = [*whole_of(variable.shape)], variable.value.device_mesh
        each = zip(variable.value.placements, mesh.shape, mesh.get_coordinate(), strict=True)
        for placement, count, index in each:
            if placement.is_shard():
                outer = region[placement.dim]
                size = (outer.stop - outer.start) // count
                start = outer.start + index * size
                region[placement.dim] = slice(start, start + size)
        return [tuple(region)]

    @torch.no_grad()
    def assign_regions(self, variable: keras.Variable, values: Sequence[np.ndarray]) -> None:
        variable.value.to_local().copy_(from_numpy(values[0]))
        torch.autograd.graph.increment_version(variable.value)

    def shards_to_save(self, variable: keras.Variable) -> Iterator[tuple[Region, np.ndarray]]:
        value = variable.value.detach()
        each = zip(value.placements, value.device_mesh.get_coordinate(), strict=True)
        if all(placement.is_shard() or index == 0 for placement, index in each):
            yield self.own_regions(variable)[0], ops.convert_to_numpy(value.to_local())
