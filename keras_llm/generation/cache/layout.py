"""What the blocks of a model's KV cache hold, and how many of them a sequence needs."""

import bisect
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from keras_llm.architecture import Architecture, Kept
from keras_llm.backends.cpu.layout import BLOCK
from keras_llm.generation.cache.formats import stored_as

LONGEST_CHUNK = 256  # tokens that one step adds to a sequence
SPARE_BLOCKS = 2  # of each pool: one for padding, and one to copy a shared block into


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


@dataclass(frozen=True)
class LayerKind:
    """The layers that need the same tokens: all, those of a window, or none but a state.

    A block holds 32 tokens of all those layers, or one sequence's state.

    Attributes:
        arrays: By layer and name, the shape and dtype of its part of a block.
    """

    window: int | None = None
    is_state: bool = False
    arrays: dict[tuple[int, str], tuple[tuple[int, ...], str]] = field(
        default_factory=dict, compare=False
    )

    @property
    def forgets(self) -> bool:
        return self.is_state or bool(self.window)

    def block_bytes(self) -> int:
        return sum(math.prod(s) * np.dtype(dtype).itemsize for s, dtype in self.arrays.values())

    def span(self, start: int, end: int) -> range:
        """Which of a sequence's blocks a step needs, to take it from one length to another."""
        if self.is_state:
            return range(min(end, 1))
        oldest = max(start - self.window + 1, 0) if self.window else 0
        return range(oldest // BLOCK, blocks_for(end))

    def most_blocks(self, tokens: int, chunk: int = LONGEST_CHUNK) -> int:
        """The most blocks that a sequence holds at once, while it is prefilled in chunks."""
        if self.is_state:
            return 1
        in_view = self.window + min(chunk, LONGEST_CHUNK) + BLOCK if self.window else tokens
        return blocks_for(min(tokens, in_view))


class PoolArray(NamedTuple):
    """One cached array of a layer, such as its keys: which pool has it, and in what dtype."""

    kept: Kept
    kind: int
    dtype: str


class CacheLayout:
    """Keys and values get `dtype`, and states the model's `compute_dtype`.

    Attributes:
        layers: For each, its arrays by name.
    """

    def __init__(self, architecture: Architecture, compute_dtype: str, dtype: str) -> None:
        self.compute_dtype, self.dtype, self.kinds = compute_dtype, dtype, list[LayerKind]()
        self.layers = [
            {name: self._place(index, name, kept) for name, kept in block.cache().items()}
            for index, block in enumerate(architecture.blocks)
        ]
        self._block_bytes = [kind.block_bytes() for kind in self.kinds]

    def _place(self, layer: int, name: str, kept: Kept) -> PoolArray:
        if (kind := LayerKind(kept.window, kept.is_state)) not in self.kinds:
            self.kinds.append(kind)
        index, shape = self.kinds.index(kind), kept.shape(0)
        dtype = "float32" if kept.float32 else self.compute_dtype if kept.is_state else self.dtype
        if kept.is_state:
            stored = stored_as(dtype, 0)[1]
        else:
            width, stored = stored_as(dtype, shape[-1])
            shape = shape[0], BLOCK, width
        self.kinds[index].arrays[layer, name] = shape, stored
        return PoolArray(kept, index, dtype)

    def bytes_for(self, tokens: int) -> int:
        """The budget in which one sequence of that length can run."""
        blocks = (kind.most_blocks(tokens) + SPARE_BLOCKS for kind in self.kinds)
        return sum(count * size for count, size in zip(blocks, self._block_bytes, strict=True))

    def tokens_in(self, budget: int) -> int:
        return max(bisect.bisect_right(range(2**31), budget, key=self.bytes_for) - 1, 0)
