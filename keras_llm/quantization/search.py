"""What the rounding kernel tries for each span of weights, and how it judges a try."""

import itertools
from typing import NamedTuple

import numpy as np

from keras_llm.quantization.formats import GROUP, Q4, Q8, Format


class Search(NamedTuple):
    """A try rounds a span, and fits the scale and any bias to those codes by least squares.

    An error counts by `importance * (weight² + floor * the span's mean of weight²)`. Plain least
    squares would clip the large weights, and a model then does no better than with no search.

    Attributes:
        tries: With a bias, the levels to which a span's least and greatest weights go. Without
            one, the first is the level of its largest weight, whatever its sign.
        importance: Of each input.
    """

    tries: np.ndarray
    floor: float
    importance: np.ndarray


# A stopped QLoRA run knows its base model by its codes, so these must not change.
_PINNED = {Q8: (127, 126, 125), Q4: (-8, -7, -7.5, -8.5)}
_FLOOR = 30.0


def search_for(format: Format, inputs: int, importance: np.ndarray | None = None) -> Search:
    if importance is None:
        ones = np.ones(inputs + -inputs % GROUP, "float32")
        if format in _PINNED:
            return Search(np.array([(level, 0) for level in _PINNED[format]], "float32"), 0, ones)
        return Search(_tries(format), _FLOOR, ones)
    # Least squares in float32 would lose sight of the others beside one that is far more important.
    groups = importance.reshape(-1, GROUP)
    groups = np.maximum(groups / np.maximum(groups.max(-1, keepdims=True), 1e-30), 1e-3)
    return Search(_tries(format), _FLOOR, groups.astype("float32").ravel())


def _tries(format: Format) -> np.ndarray:
    low, high = format.level_range
    if format.biases:
        beyond = (0, 0.5, -0.4, 1)  # levels, at either end
        pairs = [(low - below, high + above) for below, above in itertools.product(beyond, beyond)]
    elif format.values:
        pairs = [(end * share, 0) for end in (low, high) for share in (1, 0.85, 0.92, 1.08, 1.16)]
    else:
        steps = (0, 1, 0.7, 0.35, -0.3, -0.6, -1, 1.4) if format.bits > 3 else np.r_[0, 1:-1.1:9j]
        pairs = [(low + step, 0) for step in steps]
    return np.array(pairs, "float32")


def nearest_codes(format: Format) -> np.ndarray:
    """For uneven levels: the code that is nearest to each signed byte, by that byte unsigned."""
    numbers = np.arange(256, dtype="uint8").view("int8")
    return np.abs(numbers[:, None] - np.array(format.values)).argmin(1).astype("int32")


def largest_weight(format: Format) -> float:
    """Below this, every scale that is tried is finite."""
    return float(np.finfo(np.float16).max) * min(format.level_range[1], 7) / 2
