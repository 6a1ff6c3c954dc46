"""Arrays that a backend can take over."""

import contextlib
import math
import mmap

import numpy as np

_OWN_PAGES = 2**17  # bytes


def aligned_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """XLA takes over an array that starts at a multiple of 64 bytes, and copies any other."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) >= _OWN_PAGES:
        # From the heap, zeros may take memory before they are written, and keep it when freed.
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # as NumPy does, where Linux has them
            pages.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(pages, dtype).reshape(shape)
    memory = np.zeros(size + 64, "uint8")
    start = -memory.ctypes.data % 64
    return memory[start : start - 64].view(dtype).reshape(shape)
