"""Loads kernels when they are first needed, and owns the threads that run them."""

import contextlib
import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from keras_llm.backends.cpu.layout import CACHE_DTYPES, MULTIPLIED, POOL_SYMBOL, Pool, rounds_inputs
from keras_llm.quantization import ROUNDED

# A plan names a kernel by its place here, so that it means the same in every process.
KERNELS = (
    *(f"products.multiply.{name}" for name in MULTIPLIED),
    *(f"products.round_inputs.{name}" for name, one in MULTIPLIED.items() if rounds_inputs(one)),
    *(f"rounding.quantize.{format.name}" for format in ROUNDED),
    *("floats.by_inputs", "floats.add_bands", "floats.in_tiles"),
    *("floats.by_outputs", "floats.by_expert"),
    *("rows.rms_norm", "rows.gate", "rows.rotate"),
    *(f"{way}.attend.{dtype}" for way in ("segments", "flash") for dtype in CACHE_DTYPES.values()),
    "segments.join_segments",
    *("logits.likeliest", "logits.ranked"),
    *("low_rank.add.float32", "low_rank.add.float16"),
)
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@functools.cache
def thread_count() -> int:
    """The cores that this process may use, within a container's quota and NUMBA_NUM_THREADS."""
    process = psutil.Process()
    limits = [len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()]
    with contextlib.suppress(OSError, ValueError):  # no file, or "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        limits.append(math.ceil(quota / period))
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ["NUMBA_NUM_THREADS"]))
    return max(1, min(limit or 1 for limit in limits))


def _python_function(name: str, *signature: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class Runtime:
    """`run(plan, buffers)` is `pool.run`, and works once `prepare` has been called."""

    run: Callable[[bytes, bytes], None]

    def __init__(self) -> None:
        import llvmlite.binding as llvm

        # Python must not free this while a worker reads it, even on its way out.
        size = Pool.SLEEPERS + 2 * (os.cpu_count() or 1)
        allocate = _python_function("PyMem_RawCalloc", *[ctypes.c_size_t] * 3)
        address = (allocate(size + 16, 8) + 127) // 128 * 128
        self._state = (ctypes.c_int64 * size).from_address(address)
        llvm.add_symbol(POOL_SYMBOL, address)
        if os.name == "nt":  # a frame of more than a page calls this
            llvm.add_symbol("__chkstk", _address(ctypes.CDLL("ntdll")["__chkstk"]))
        self._loaded: dict[str, int | Exception] = {}
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        """A forked process has the code, but none of the threads."""
        self._lock, self.has_workers = threading.RLock(), False
        self._state[Pool.WORKERS] = self._state[Pool.BUSY] = self._state[Pool.LEFT] = 0
        thread_count.cache_clear()

    def load(self, name: str) -> int:
        from keras_llm.backends.cpu import store

        with self._lock:
            if name not in self._loaded:
                try:
                    self._loaded[name] = store.load(name)
                except Exception as error:  # to try again would take seconds each time
                    self._loaded[name] = error
            if isinstance(found := self._loaded[name], Exception):
                raise found
            return found

    def prepare(self, *kernels: str) -> None:
        with self._lock:
            for name in kernels:
                self._state[Pool.KERNELS + KERNELS.index(name)] = self.load(name)
            if not self.has_workers:
                self._start_workers()
                self.has_workers = True

    def _start_workers(self) -> None:
        state, word = self._state, ctypes.c_void_p
        state[Pool.RUN] = self.load("pool.run")
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(state[Pool.RUN])
        work = ctypes.CFUNCTYPE(None, ctypes.c_int64)(self.load("pool.work"))
        # Python's own locks need no GIL, and are there on every system.
        state[Pool.ACQUIRE] = _address(ctypes.pythonapi.PyThread_acquire_lock)
        state[Pool.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
        state[Pool.YIELD] = _address(
            ctypes.CDLL("kernel32").SwitchToThread
            if os.name == "nt"
            else ctypes.CDLL(None).sched_yield
        )
        for worker in range(state[Pool.WORKERS], thread_count() - 1):
            sleeper = Pool.SLEEPERS + 2 * worker
            lock = _python_function("PyThread_allocate_lock", word)()
            _python_function("PyThread_acquire_lock", ctypes.c_int, word, ctypes.c_int)(lock, 1)
            state[sleeper], state[sleeper + 1], state[Pool.WORKERS] = 0, lock, worker + 1
            threading.Thread(target=work, args=(sleeper,), name="keras_llm", daemon=True).start()


_making = threading.Lock()
_made: list[Runtime] = []


def runtime() -> Runtime:
    if not _made:
        with _making:
            _made[:] = _made or [Runtime()]
    return _made[0]
