"""Texts, conversations and ragged ids, in lists or in streams, as padded batches for Keras."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_llm.backends import Tree, backend
from keras_llm.generation.tokens import power_of_two
from keras_llm.models.inputs import IDS, MASK

Rows = list[list[int]]
# Items, and any labels and weights -> rows, and those as arrays
Encode = Callable[..., tuple[Any, ...]]
_SHORTEST = 16
_CHEAP = 2048  # tokens of a batch, padding included


def as_items(x: Any) -> list[Any] | None:
    """The examples, unless `x` is a stream or holds padded ids."""
    if isinstance(x, str):
        return [x]
    if hasattr(x, "dtype"):  # NumPy, pandas or TensorFlow
        if not str(getattr(x.dtype, "name", "")).startswith(("str", "bytes", "object")):
            return None
        x = list(x.numpy() if hasattr(x, "numpy") else x)
    if not isinstance(x, Sequence):
        return None
    if x and isinstance(x[0], Mapping | int):  # one conversation, or one row
        return [x]
    return [item.decode() if isinstance(item, bytes) else item for item in x]


def padded(rows: Rows, longest: int) -> dict[str, np.ndarray]:
    """Ids and a padding mask. Where shapes are compiled, the length is a power of two."""
    length = max(1, *map(len, rows))
    if backend.compiles_shapes:
        length = min(power_of_two(length, _SHORTEST), max(longest, length))
    mask = np.arange(length) < np.array([len(row) for row in rows])[:, None]
    ids = np.zeros(mask.shape, "int32")
    ids[mask] = list(itertools.chain(*rows))
    return {IDS: ids, MASK: mask.astype("int32")}


def by_length(rows: Rows, size: int) -> list[list[int]]:
    """Batches of indices, the longest rows first. One that is mostly padding is halved."""
    order, batches = sorted(range(len(rows)), key=lambda index: len(rows[index])), []
    while order:
        count = size
        while True:
            lengths = [len(rows[index]) for index in order[-count:]]
            if len(lengths) * lengths[-1] <= max(1.5 * sum(lengths), _CHEAP):
                break
            count = power_of_two(len(lengths), 2) // 2
        batches.append(order[-count:])
        del order[-count:]
    return batches


def in_order(rows: Rows, size: int) -> list[list[int]]:
    return [list(range(at, min(at + size, len(rows)))) for at in range(0, len(rows), size)]


def in_batches(
    rows: Rows,
    others: Sequence[np.ndarray],
    longest: int,
    plan: list[list[int]],
    shuffle: bool = False,
) -> Any:
    """`others` are the labels, and any weights. `plan` has the indices in each batch."""
    if not rows:
        raise ValueError("The data is empty.")
    if wrong := [len(array) for array in others if len(array) != len(rows)]:
        raise ValueError(f"There are {len(rows):,} examples, but {wrong[0]:,} labels or weights.")

    def batches() -> Iterator[Tree]:
        order = random.sample(range(len(rows)), len(rows)) if shuffle else range(len(rows))
        for chosen in ([order[index] for index in batch] for batch in plan):
            yield padded([rows[i] for i in chosen], longest), *(array[chosen] for array in others)

    return backend.feed(batches, next(batches()), len(plan))


def streamed(stream: Any, encode: Encode, longest: int, endless: bool) -> Any:
    """A dataset, loader or generator of batches. One that holds padded ids is left as it is."""

    def read() -> Iterator[Any]:
        if not isinstance(stream, keras.utils.PyDataset):
            yield from stream
            return
        stream.on_epoch_begin()
        yield from (stream[i] for i in range(stream.num_batches or 2**62))
        stream.on_epoch_end()

    def parts(batch: Any) -> tuple[Any, ...]:
        several = isinstance(batch, tuple | list) and not isinstance(batch[0], str | bytes)
        return tuple(batch) if several else (batch,)

    def encoded(batch: Any) -> Tree:
        x, *others = parts(batch)
        rows, *others = encode(as_items(x), *others)
        return padded(rows, longest), *others

    one_pass = isinstance(stream, Iterator)
    if (first := next(stream if one_pass else read(), None)) is None:
        raise ValueError("The data is empty.")
    if one_pass:
        stream = (batch for each in ([first], stream) for batch in each)
    if as_items(parts(first)[0]) is None:
        return stream
    try:
        count: int | None = len(stream)
    except (TypeError, NotImplementedError):
        count = None if one_pass or endless else sum(1 for _ in read())

    def batches() -> Iterator[Tree]:
        for _ in itertools.count() if count is None and not one_pass else [0]:
            yield from map(encoded, read())

    return backend.feed(batches, encoded(first), count)
