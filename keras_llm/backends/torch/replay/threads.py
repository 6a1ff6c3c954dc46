"""Keeps Torch's threads asleep during a step whose large products are all our kernels'.

OpenMP's threads spin for milliseconds after each operation, on the cores that our own need. After
a fork they are gone, and an operation that waits for them never ends.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_FIRST_PROCESS = os.getpid()


@functools.cache
def _set_threads() -> Callable[[int], object]:
    """For this thread alone. `torch.set_num_threads` would change every other's too."""
    for library in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
        with suppress(OSError, AttributeError):
            return ctypes.CDLL(str(library)).omp_set_num_threads
    return lambda count: None


@contextmanager
def threads_if(needed: bool) -> Iterator[None]:
    usual = torch.get_num_threads()
    _set_threads()(usual if needed and os.getpid() == _FIRST_PROCESS else 1)
    try:
        yield
    finally:
        _set_threads()(usual)
