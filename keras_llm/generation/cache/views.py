"""One block's part of the KV cache, as its layers see it during one step."""

import copy
from typing import Any, Self

from keras import ops

from keras_llm.architecture import Block
from keras_llm.backends import Tensor


class LayerCache:
    """Layers read its `arrays` through these methods, and leave the new ones there."""

    arrays: dict[str, Tensor]
    prefix = ""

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

    def update(self, keys: Tensor, values: Tensor, window: int | None) -> Any:
        """`store` for attention."""
        return self.store({"keys": keys, "values": values}, window)

    def extend(self, name: str, new: Tensor, window: int | None = None) -> tuple[Tensor, Tensor]:
        """`store` for one array. Gives its entries and their positions."""
        entries, _, positions = self.store({name: new}, window)
        return entries, positions

    def store(self, new: dict[str, Tensor], window: int | None = None) -> Any:
        """Add keys and values [B, H, T, D], or one array that is both.

        The result unpacks to all that these tokens may attend to: keys and values [B, H, S, D],
        and their positions [B or 1, S]. An entry that holds nothing has a position in the future.
        """
        raise NotImplementedError

    def slide(self, name: str, new: Tensor) -> Tensor:
        """Put the few stored tokens before `new` [B, T, D], and store as many of the latest."""
        raise NotImplementedError

    def is_real(self, length: int) -> Tensor:
        """[B, T]: false for padding."""
        raise NotImplementedError


class GrowingCache(LayerCache):
    """For eager calls. New tokens are appended, as in transformers' `DynamicCache`."""

    def __init__(self, block: Block, dtype: str, rows: int = 1) -> None:
        self.arrays = {
            name: ops.zeros((rows, *kept.shape(0)), "float32" if kept.float32 else dtype)
            for name, kept in block.cache().items()
        }
        self.length, self._before = 0, dict(self.arrays)

    def store(self, new: dict[str, Tensor], window: int | None = None) -> Any:
        seen = [self.put(n, ops.concatenate([self.get(n), x], axis=2)) for n, x in new.items()]
        return seen[0], seen[-1], ops.arange(seen[0].shape[2], dtype="int32")[None]

    def slide(self, name: str, new: Tensor) -> Tensor:
        both = ops.concatenate([self.get(name), new], axis=1)
        self.put(name, both[:, new.shape[1] :])
        return both

    def is_real(self, length: int) -> Tensor:
        return ops.ones((1, length), "bool")

    def advance(self, length: int) -> bool:
        """After a step, which has reached `length`. False if a layer stored nothing in it."""
        before, self._before, self.length = self._before, dict(self.arrays), length
        return all(self.arrays[name] is not array for name, array in before.items())
