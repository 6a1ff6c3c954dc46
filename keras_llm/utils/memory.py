"""How much more memory this process may take."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of cgroups: its folder, the file of its limit, and what cannot be reclaimed.
_VERSIONS = {
    "": ("", "memory.max", "anon|shmem"),
    "memory": ("memory", "memory.limit_in_bytes", "total_rss|total_shmem"),
}


def free_memory() -> int:
    """The bytes that this process may still allocate, within cgroup and `ulimit` limits."""
    own = psutil.Process().memory_info()
    # Mapped weights count as free, since they could be read again. Every token would have to.
    free = min([psutil.virtual_memory().available, *_left_in_cgroups()]) - getattr(own, "shared", 0)
    return max(min([free, *_left_by_ulimit()]), 0)


def total_memory() -> int:
    """RAM plus swap, in bytes. Windows hides the swap if its performance counters are off."""
    swap = 0
    with contextlib.suppress(RuntimeError):
        swap = psutil.swap_memory().total
    return psutil.virtual_memory().total + swap


def unwritten_pages_are_free() -> bool:
    """Windows and `ulimit` count memory from when it is allocated."""
    return not (psutil.WINDOWS or list(_left_by_ulimit()))


def _left_by_ulimit() -> Iterator[int]:
    if psutil.LINUX:
        own = (process := psutil.Process()).memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, own.vms), (psutil.RLIMIT_DATA, own.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _left_in_cgroups() -> Iterator[int]:
    """In this process's own, and in each above it."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _VERSIONS:
            continue
        folder, limit, names = _VERSIONS[controller]
        for each in (own := Path(path.lstrip("/")), *own.parents):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                group = _CGROUPS / folder / each
                most, stat = int((group / limit).read_text()), (group / "memory.stat").read_text()
                yield most - sum(map(int, re.findall(rf"^(?:{names}) (\d+)", stat, re.M)))
