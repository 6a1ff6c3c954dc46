"""Many LoRA adapters beside one model. Each row of a batch has its own, or none.

A projection's adapters lie end to end along their rank, so a row's is a start and a rank.
"""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.layers.kernel import kernel
from keras_llm.utils.context_variables import setting

_applied: ContextVar[tuple["LoraStacks", Tensor] | None] = ContextVar("applied", default=None)


class Stack(NamedTuple):
    """`a` [ranks, parts, in] and `b` [ranks, out]. A fused projection has several `parts`."""

    a: keras.Variable
    b: keras.Variable
    parts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class LoraStacks:
    """They are no layer's weights, so a model is saved and trained without them.

    Attributes:
        by_layer: Each projection's, by the layer's `id`.
        by_block: Likewise each block's, by their paths within it.
        places: Each adapter's start and rank, by its digest.
    """

    by_layer: Mapping[int, Stack]
    by_block: Mapping[int, Mapping[str, Stack]]
    places: Mapping[bytes, tuple[int, int]]

    def variables(self, block: keras.Layer | None = None) -> list[keras.Variable]:
        stacks = self.by_layer if block is None else self.by_block.get(id(block), {})
        return [variable for a, b, _ in stacks.values() for variable in (a, b)]

    def chosen(self, adapters: Sequence[bytes | None]) -> np.ndarray:
        """[B, 2], for a `ForwardContext`."""
        return np.array([self.places[each] if each else (0, 0) for each in adapters], "int32")

    def applied(self, chosen: Tensor) -> AbstractContextManager[None]:
        """A projection has no context, and is told in this way."""
        return setting(_applied, (self, chosen))


def with_rows_adapters(layer: Any, x: Tensor, y: Tensor) -> Tensor:
    """`y` is the projection of `x`."""
    if not (applied := _applied.get()) or not (stack := applied[0].by_layer.get(id(layer))):
        return y
    (stacks, chosen), (a, b) = applied, map(ops.convert_to_tensor, stack[:2])
    x, by_row = (ops.reshape(each, (chosen.shape[0], -1, each.shape[-1])) for each in (x, y))
    widest = max(rank for _, rank in stacks.places.values())
    return ops.reshape(add_low_rank(by_row, x, a, b, chosen, stack.parts, widest), y.shape)


@kernel("add_low_rank")
def add_low_rank(
    y: Tensor, x: Tensor, a: Tensor, b: Tensor, chosen: Tensor, parts: Sequence[int], widest: int
) -> Tensor:
    """`y + x A B` for `x` [B, T, in], with each row's own A and B."""
    steps = backend.constant(np.arange(widest, dtype="int32"))
    is_own = steps < chosen[:, 1:]
    ranks = (chosen[:, :1] + steps) * ops.cast(is_own, "int32")
    a, b = (ops.cast(ops.take(each, ranks, axis=0), x.dtype) for each in (a, b))
    low = ops.einsum("bti,brpi->bptr", x, a)
    low = ops.where(is_own[:, None, None], low, ops.zeros_like(low))
    ends = itertools.pairwise(itertools.accumulate(parts, initial=0))
    added = [ops.matmul(low[:, part], b[..., start:end]) for part, (start, end) in enumerate(ends)]
    return y + ops.concatenate(added, axis=-1)
