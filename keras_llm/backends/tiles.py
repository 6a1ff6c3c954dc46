"""Gives rows that are sorted into groups of any sizes a static shape, without asking the host."""

from collections.abc import Callable
from typing import Any

from keras import ops

# Tiles [n, rows, in] and the group of each [n] -> [n, rows, out]
Multiply = Callable[[Any, Any], Any]


def in_tiles(rows: Any, groups: Any, total: int, multiply: Multiply, size: int = 0) -> Any:
    """Pad each of `total` groups of `rows` [N, in] to whole tiles, and multiply those.

    The work is at most twice N rows'. With a `size` that no group exceeds, tile i is group i's.
    """
    count, ids = ops.shape(rows)[0], ops.arange(total, dtype="int32")
    if not size and isinstance(count, int) and count <= total:
        return multiply(rows[:, None], groups)[:, 0]
    sizes = ops.sum(ops.cast(ops.equal(groups[:, None], ids), "int32"), axis=0)
    if size:
        tiles, padding, expert_ids = total, size - sizes, ids
    else:
        size = (count + total - 1) // total
        tiles, padding = (count + total * (size - 1)) // size, -sizes % size
        starts = ops.arange(tiles, dtype="int32")[:, None] * size
        expert_ids = ops.sum(ops.cast(starts >= ops.cumsum(sizes + padding)[:-1], "int32"), axis=1)
    shifts = ops.cumsum(padding) - padding
    slots = ops.reshape(ops.arange(tiles * size, dtype="int32"), (tiles, size))
    # Padding repeats the rows that follow its group, and its products are never read.
    sources = ops.minimum(slots - ops.take(shifts, expert_ids)[:, None], count - 1)
    products = multiply(ops.take(rows, sources, axis=0), expert_ids)
    places = ops.arange(count, dtype="int32") + ops.take(shifts, groups)
    return ops.take(ops.reshape(products, (-1, products.shape[-1])), places, axis=0)
