"""The IQ2 and IQ3 types, in which a run of 8 or 4 weights is an entry of a table, and their signs.

A group has a byte for each run's index, and then a plane of one bit with the signs. `high_bits` has
a byte for a group, of which each index takes an equal share.
"""

import functools

import numpy as np

from keras_llm.quantization.bits import widening
from keras_llm.quantization.formats import GROUP, Format


def run_length(format: Format) -> int:
    return 8 if format.bits == 2 else 4


@functools.cache
def grid_of(format: Format) -> np.ndarray:
    """[entries, run]: for each weight, which of `format.values` it is, but for its sign."""
    import gguf

    (kind := getattr(gguf.quants, format.name.upper())).init_grid()
    return np.searchsorted(kind.grid_map, kind.grid[0, 0]).astype("uint8")


def looked_up(format: Format, codes: np.ndarray, high_bits: np.ndarray | None = None) -> np.ndarray:
    """Rows of codes -> a code of four bits for each weight, in a byte."""
    groups, runs = codes.reshape(-1, format.code_bytes), GROUP // run_length(format)
    indices, share = groups[:, :runs].astype("int32"), 8 // runs
    if high_bits is not None:
        indices += (high_bits.reshape(-1, 1) >> share * np.arange(runs)) % 2**share << 8
    sizes = grid_of(format).take(indices, axis=0, mode="wrap").reshape(-1, GROUP)
    return (sizes | widening(1)(groups[:, runs:]) << 3).reshape(*codes.shape[:-1], -1)
