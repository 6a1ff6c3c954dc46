"""Cuts a tile into the sequence of patches that a tower takes.

The patches of one token lie together, and so do the tokens of one window. Merging is then a
reshape, and a window is a packed sequence, whatever the tile's shape.
"""

import math
from typing import NamedTuple

import numpy as np

from keras_llm.architecture.vision import Patches, Tower

_QUERIES = 32  # the attention kernel takes so many at a time


class PatchSequence(NamedTuple):
    """One tile, padded to one of a few lengths N, because each length is compiled.

    Attributes:
        arrays: What `layers.vision.tower.VisionTower` takes, without the batch's axis.
        order: For each of the tile's tokens, row by row, which of the tower's outputs it is.
    """

    arrays: dict[str, np.ndarray]
    order: np.ndarray


def patch_sequence(tile: np.ndarray, levels: np.ndarray, tower: Tower) -> PatchSequence:
    d, merge = tower.patches, tower.projector.size
    grid = tile.shape[0] // d.size, tile.shape[1] // d.size
    tokens = np.indices((grid[0] // merge, grid[1] // merge)).reshape(2, -1).T
    windows = (tokens // (tower.window or max(grid))) @ [grid[1], 1]
    order = np.argsort(windows, kind="stable")
    within = np.indices((merge, merge)).reshape(2, -1).T
    places = (merge * tokens[order, None] + within).reshape(-1, 2)  # each patch's row and column

    rope_positions = places[:, ::-1] if tower.columns_first else places
    arrays = {
        "pixels": _pixels(tile, levels, d, places),
        "rope_positions": (rope_positions + d.class_token).astype("int32"),  # that one is at 0
    }
    arrays |= _learned_positions(d, places, grid)
    real = len(places) + d.class_token
    length = padded_length(real, merge)
    arrays = {name: np.pad(x, [(0, length - len(x)), (0, 0)]) for name, x in arrays.items()}
    if d.class_token:
        arrays["table_rows"][real - 1], arrays["table_shares"][real - 1] = d.side**2, 1
    arrays |= _as_sequences([real], length)
    if tower.windowed:
        sizes = np.unique(windows, return_counts=True)[1] * merge**2
        arrays |= {f"window_{name}": x for name, x in _as_sequences([*sizes], length).items()}
    return PatchSequence(arrays, np.argsort(order))


def padded_length(patches: int, merge: int) -> int:
    """At most an eighth more than whole tokens and the kernel need."""
    unit = math.lcm(_QUERIES, merge**2)
    unit <<= max((-(-patches // unit)).bit_length() - 4, 0)
    return patches + -patches % unit


def _pixels(tile: np.ndarray, levels: np.ndarray, d: Patches, places: np.ndarray) -> np.ndarray:
    squares = tile.reshape(-1, d.size, tile.shape[1] // d.size, d.size, 3)
    patches = squares[places[:, 0], :, places[:, 1]].reshape(len(places), -1, 3)
    colours = [levels[:, colour][patches[..., colour]] for colour in range(3)]
    if d.layout == "channels_last":
        return np.stack(colours, axis=-1).reshape(len(places), -1)
    return np.hstack([colour for colour in colours for _ in range(d.frames or 1)])


def _learned_positions(
    d: Patches, places: np.ndarray, grid: tuple[int, int]
) -> dict[str, np.ndarray]:
    """Each patch's vector is a weighted sum of rows of the table."""
    if d.positions == "none":
        return {}
    shares: np.ndarray
    if d.positions == "grid":
        rows, shares = places @ [[d.side], [1]], np.ones((len(places), 1))
    elif d.positions == "interpolated":  # bilinearly, with the corners aligned
        at = (places * (d.side - 1)).astype("float32") / (np.array(grid, "float32") - 1).clip(1)
        corners = np.floor(at)[:, None].astype(int) + np.indices((2, 2)).reshape(2, -1).T
        rows = corners.clip(0, d.side - 1) @ [d.side, 1]
        shares = (1 - np.abs(at[:, None] - corners)).prod(axis=-1)
    else:
        by_axis = np.arange(2 * d.side).reshape(d.table_shape)
        by_axis = by_axis if d.positions == "axes_first" else by_axis.T
        rows, shares = by_axis[[0, 1], places[:, ::-1]], np.ones(places.shape)
    return {"table_rows": rows.astype("int32"), "table_shares": shares.astype("float32")}


def _as_sequences(sizes: list[int], length: int) -> dict[str, np.ndarray]:
    """Within each, every patch sees all the others. The padding is one more."""
    each = np.array([*sizes, length - sum(sizes)])
    positions = np.arange(length) - np.repeat(each.cumsum() - each, each)
    lookahead = np.repeat(each, each) - 1 - positions
    return {"positions": positions.astype("int32"), "lookahead": lookahead.astype("int32")}
