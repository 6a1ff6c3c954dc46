"""What a layer remembers between the steps of a generation."""

from __future__ import annotations

import copy
from typing import Self

from keras import ops

from keras_llm.backends import Tensor, backend

# The shape and dtype of each array that a layer keeps.
CacheSpec = dict[str, tuple[tuple[int, ...], str]]


class Cache:
    """One block's arrays during one step. Its layers read them and leave the new ones here.

    A step takes T tokens for each row, padded on the right. `start` [B] is the position of the
    first, and `count` [B] says how many are real. A step of one token has no padding.
    """

    prefix = ""

    def __init__(self, arrays: dict[str, Tensor], start: Tensor, count: Tensor) -> None:
        self.arrays, self.start, self.count = dict(arrays), start, count

    def within(self, prefix: str) -> Self:
        """The same arrays, as one branch of the block sees them."""
        view = copy.copy(self)
        view.prefix = prefix
        return view

    def get(self, name: str) -> Tensor:
        return self.arrays[self.prefix + name]

    def put(self, name: str, array: Tensor) -> Tensor:
        self.arrays[self.prefix + name] = array
        return array

    def extend(self, name: str, new: Tensor, window: int | None = None) -> tuple[Tensor, Tensor]:
        """Store `new` [B, H, T, D], and return all that its tokens may attend to.

        That is entries [B, H, S, D] and their positions [B or 1, S]. An entry that holds nothing
        has a position that is negative or in the future.
        """
        stored = self.get(name)
        slots = ops.arange(stored.shape[2], dtype="int32")[None]
        if window is None or stored.shape[2] < window:
            # Position p lies in slot p. Padding lands beyond its row, where tokens will replace it.
            return self.put(name, backend.write(stored, self.start, new)), slots

        # A ring: position p lies in slot p % window.
        def held(end: Tensor) -> Tensor:
            return end[:, None] - 1 - (end[:, None] - 1 - slots) % window

        if new.shape[2] == 1:
            return self.put(name, backend.write(stored, self.start % window, new)), held(
                self.start + 1
            )

        # Several tokens would overwrite entries that the first of them still needs.
        both = ops.concatenate([stored, new], axis=2)
        offsets = held(self.start + self.count) - self.start[:, None]
        self.put(name, take_per_row(both, ops.where(offsets < 0, slots, window + offsets)))
        fresh = self.start[:, None] + ops.arange(new.shape[2], dtype="int32")
        return both, ops.concatenate([held(self.start), fresh], axis=1)

    def slide(self, name: str, new: Tensor) -> Tensor:
        """Put the few stored tokens before `new` [B, T, D], and store as many of the latest."""
        stored = self.get(name)
        both = ops.concatenate([stored, new], axis=1)
        last_real = self.count[:, None] + ops.arange(stored.shape[1], dtype="int32")
        self.put(name, take_per_row(both[:, None], last_real)[:, 0])
        return both

    def is_real(self, length: int) -> Tensor:
        """[B, T]: false for padding."""
        return ops.arange(length) < self.count[:, None]


def take_per_row(x: Tensor, indices: Tensor) -> Tensor:
    """Pick `indices` [B, N] along the third axis of `x` [B, H, S, D]."""
    batch, heads, length, width = x.shape
    firsts = ops.reshape(ops.arange(batch * heads, dtype="int32") * length, (batch, heads, 1))
    return ops.take(ops.reshape(x, (-1, width)), firsts + indices[:, None], axis=0)
