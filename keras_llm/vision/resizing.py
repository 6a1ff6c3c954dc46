"""Resizes as torchvision does. Pillow rounds otherwise, which moves some pixels by a level."""

import numpy as np
from scipy import sparse

BILINEAR, BICUBIC = 2, 3  # as Pillow and preprocessor_config.json number them
_BAND = 256  # rows or columns at a time, to bound the memory


def like_torchvision(pixels: np.ndarray, size: tuple[int, int], resample: int) -> np.ndarray:
    """[H, W, 3] in 8 bits, across and then down."""
    for axis in (1, 0):
        if pixels.shape[axis] != size[axis]:
            pixels = _along_first(pixels.swapaxes(0, axis), size[axis], resample).swapaxes(0, axis)
    return pixels


def _along_first(pixels: np.ndarray, size: int, resample: int) -> np.ndarray:
    weights, bits = _weights(len(pixels), size, resample)
    resized = np.empty((size, *pixels.shape[1:]), "uint8")
    for start in range(0, pixels.shape[1], _BAND):
        band = pixels[:, start : start + _BAND].reshape(len(pixels), -1).astype("int32")
        sums = (weights @ band + (1 << bits - 1)) >> bits
        resized[:, start : start + _BAND] = sums.clip(0, 255).reshape(size, -1, 3)
    return resized


def _weights(old: int, new: int, resample: int) -> tuple[sparse.csr_array, int]:
    """[new, old] in 16-bit fixed point, and how many of those bits are the fraction."""
    stretch = max(old / new, 1)  # a wider filter, against aliasing
    reach = stretch * (2 if resample == BICUBIC else 1)
    centres = (np.arange(new)[:, None] + 0.5) * (old / new)
    taps = (centres - reach + 0.5).astype(int).clip(0) + np.arange(2 * int(np.ceil(reach)) + 1)
    x = np.abs((taps - centres + 0.5) * (1 / stretch))
    near, far = (1.5 * x - 2.5) * x * x + 1, ((x - 5) * x + 8) * x * -0.5 + 2
    weights = np.select([x < 1, x < 2], [near, far] if resample == BICUBIC else [1 - x, 0 * x])
    weights *= taps < np.minimum((centres + reach + 0.5).astype(int), old)
    weights /= weights.sum(axis=1, keepdims=True)
    bits = next((n for n in range(22) if 0.5 + weights.max() * 2 ** (n + 1) >= 2**15), 22)
    fixed = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype("int32")
    rows, columns = np.nonzero(fixed)
    return sparse.csr_array((fixed[rows, columns], (rows, taps[rows, columns])), (new, old)), bits
