"""The blocks of one kind: their arrays, their reference counts, and which are free."""

import functools
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from keras import ops

from keras_llm.backends import Step, Tensor, Tree, backend, heap
from keras_llm.generation.cache.layout import LayerKind

_MOVED_AT_ONCE = 32


@dataclass(eq=False, slots=True)
class Block:
    """`index` is its row in each of the pool's arrays."""

    index: int
    references: int = 1


def _read(nothing: Tree, array: Tensor, rows: Tensor) -> tuple[Tree, Tensor]:
    return nothing, ops.take(array, ops.convert_to_tensor(rows), axis=0)


def _write(array: Tensor, rows: Tensor, new: Tensor) -> tuple[Tree, Tensor]:
    rows, new = map(ops.convert_to_tensor, (rows, new))
    return backend.put(array, (rows,), new), rows + 0


@functools.cache
def _compiled(step: Step, device: str) -> Step:
    """XLA writes in place only within a program."""
    return backend.compile(step, []) if backend.compiles_shapes else step


class Pool:
    """Block 0 belongs to no sequence. Padding is written there.

    Attributes:
        state: For each layer, its arrays by name. This pool's are [capacity, *shape].
        size: The blocks that take memory. If it `is_lazy`, as on a CPU, a block takes none
            until it is written. Otherwise the whole capacity does.
    """

    def __init__(self, kind: LayerKind, state: list[dict[str, Tensor]], is_lazy: bool) -> None:
        self.kind, self.state, self.block_bytes = kind, state, kind.block_bytes()
        self.size = self.capacity = 0
        self.used: set[Block] = set()
        self.free: list[int] = []  # a heap, so that the first blocks are used again
        self._read, self._write = (_compiled(step, backend.device()) for step in (_read, _write))
        self._is_lazy = is_lazy

    def allocate(self) -> Block:
        self.used.add(block := Block(heapq.heappop(self.free)))
        return block

    def release(self, block: Block) -> None:
        block.references -= 1
        if not block.references:
            self.used.remove(block)
            heapq.heappush(self.free, block.index)

    def grow(self, capacity: int) -> None:
        """Make a block free. If the arrays are full, they get that capacity."""
        if self.size == self.capacity:
            self.repack(capacity)
        if not self.free:
            self.free, self.size = [self.size], self.size + 1

    def shrink(self) -> None:
        """Give the free blocks' memory back. A CPU keeps the shapes that were compiled for."""
        if self.used:
            return self.repack(self.capacity if self._is_lazy else len(self.used) + 1)
        for layer, name in self.kind.arrays:
            del self.state[layer][name]
        self.size, self.capacity, self.free = 0, 0, []
        heap.trim()

    def repack(self, capacity: int) -> None:
        """Move the used blocks to the front of new arrays, one array at a time."""
        blocks = sorted(self.used, key=lambda block: block.index)
        padding = [0] * (-len(blocks) % _MOVED_AT_ONCE)
        moves = [
            [block.index for block in blocks] + padding,
            [*range(1, len(blocks) + 1), *padding],
        ]
        sources, targets = np.array(moves, "int32").reshape(2, -1, _MOVED_AT_ONCE)
        for (layer, name), (shape, dtype) in self.kind.arrays.items():
            old, new = self.state[layer].pop(name, None), backend.empty((capacity, *shape), dtype)
            for source, target in zip(sources, targets, strict=True):
                new, done = self._write(new, target, self._read([], old, source)[1])
                backend.to_numpy(done)  # or all the copies would be queued at once
            self.state[layer][name] = new
        for index, block in enumerate(blocks, 1):
            block.index = index
        if self.capacity:
            heap.trim()
        self.capacity, self.size = capacity, len(blocks) + 1 if self._is_lazy else capacity
        self.free = list(range(len(blocks) + 1, self.size))

    def read(self, block: Block) -> Iterator[Tensor]:
        """Its part of each array, as [1, *shape]."""
        rows = np.array([block.index], "int32")
        return (self._read([], self.state[i][name], rows)[1] for i, name in self.kind.arrays)

    def write(self, block: Block, parts: Iterator[Tensor] | Sequence[np.ndarray]) -> None:
        rows = np.array([block.index], "int32")
        for (layer, name), part in zip(self.kind.arrays, parts, strict=True):
            self.state[layer][name] = self._write(self.state[layer][name], rows, part)[0]
