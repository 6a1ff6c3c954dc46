"""What glibc does with freed memory: keep it all, or give it all back."""

import ctypes
import functools
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # of glibc's malloc.h
_keeping = threading.Event()


@functools.cache
def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"  # elsewhere, this searches Python's executable


def trim() -> None:
    """Arrays of up to 32 MB leave holes, which serve no other thread and no larger array."""
    if _is_glibc() and not _keeping.is_set():
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def managed(lean: bool) -> Iterator[None]:
    """While a model trains."""
    if not _is_glibc():
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        with _given_back() if lean else _kept(libc):
            yield
    finally:  # the thresholds are those that glibc itself reaches once large blocks are freed
        usual = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
        for name, value in usual.items():
            libc.mallopt(name, value)
        trim()


@contextmanager
def _given_back() -> Iterator[None]:
    """The holes that tensors and the compiler leave would add a gigabyte or more."""
    done = threading.Event()

    def trim() -> None:
        while not done.wait(0.5):
            trim()

    threading.Thread(target=trim, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def _kept(libc: ctypes.CDLL) -> Iterator[None]:
    """Faulting its scratch memory in again can take a third of a step."""
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    _keeping.set()  # GRPO generates between its steps
    try:
        yield
    finally:
        _keeping.clear()
