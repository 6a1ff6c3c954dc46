"""The same Q4_K_M file in our backends and in llama.cpp."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import llama_cpp, models
from benchmarks.generation import WORKS, in_turn
from benchmarks.report import Table, beside, spread
from benchmarks.worker import Worker

_PEER = "llama.cpp"


def speed(options: Namespace, scratch: Path) -> Iterator[Table]:
    if not llama_cpp.can_run("Llama"):
        return
    works = {key: WORKS[key] for key in options.works if key != "sample"}
    for name in options.models or models.QUANTIZED[-1:]:
        folder = models.checkpoint(name, scratch / models.label(name))
        with ExitStack() as stack:
            peer = stack.enter_context(Worker(_PEER, folder, "q4_k_m", scratch, options.repeats))
            file = Path(peer.call("path"))
            workers = {b: stack.enter_context(Worker(b, file, "float32")) for b in options.backends}
            speeds = [in_turn(workers | {_PEER: peer}, w, options.repeats) for w in works.values()]
            built_for = llama_cpp.built_for(peer)
        table = Table(
            f"gguf-{models.label(name)}",
            f"{name} in Q4_K_M, {file.stat().st_size / 1e6:,.0f} MB: tokens/s, and the ratio to "
            f"llama.cpp.{built_for}",
            [
                "",
                *(work.title for work in works.values()),
                "First token, s",
                "Memory over the file",
            ],
        )
        for backend in options.backends:
            seconds = [_seconds_to_start(backend, file) for _ in range(options.repeats + 1)][1:]
            cells = [beside(speed[backend], speed[_PEER]) for speed in speeds]
            table.rows.append([backend, *cells, spread(seconds), f"{_memory(backend, file):.2f}x"])
        table.rows.append([_PEER, *(spread(speed[_PEER]) for speed in speeds), "", ""])
        yield table


def _seconds_to_start(backend: str, file: Path) -> float:
    started = time.perf_counter()
    with Worker(backend, file, "float32") as worker:
        worker.call("generate", [[10] * 32], 1, False)
        return time.perf_counter() - started


def _memory(backend: str, file: Path) -> float:
    """The peak, less the backend alone and the cache, over the file's size."""
    with Worker(backend) as worker:
        alone = worker.call("footprint")
        worker.call("load", file, "float32")
        worker.call("generate", [[10] * 32], 8, False)
        rest = worker.call("peak_bytes") - alone - worker.call("cache_bytes", 40)
    return rest / file.stat().st_size
