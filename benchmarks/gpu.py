"""Generating and training on a GPU. Weights are random, and nothing is downloaded."""

from __future__ import annotations

import functools
import statistics
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import models
from benchmarks.generation import Work
from benchmarks.report import Table, spread
from benchmarks.worker import Worker
from keras_llm.architecture.quantization import choose_quantization, model_bytes
from keras_llm.families import read_config
from keras_llm.sizing.counts import read_bytes
from keras_llm.utils.backend_choice import is_installed

SHARE_OF_BANDWIDTH, OVER_TRANSFORMERS, Q4_OVER_16_BITS = 0.7, 3, 2
_DECODE = Work("Decode, one row", (32,), 64)
_WORKS = (
    _DECODE,
    Work("At 4,000 tokens", (4000,), 24),
    Work("16 rows", (32,) * 16, 24),
    Work("Prefill of 2,048", (2048,), 1),
)
_PLAIN, _COMPILED = "transformers", "transformers, compiled"
_PATIENCE = 240  # seconds to build and compile
_BESIDE_WEIGHTS, _TO_TRAIN = 7 * 2**30, 14 * 2**30
_JAXS_SHARE = 0.75  # of a GPU, which is all that it reports as free
Speeds = dict[tuple[str, str], list[float]]  # by the table's row and column


class Entry(NamedTuple):
    """A process: its kind, the memory that it gets, its first calls, and the cells it fills."""

    kind: str
    size: int
    setup: list[tuple[Any, ...]]
    cells: dict[tuple[str, str], Callable[[Worker], float | None]]


def targets(options: Namespace, scratch: Path) -> Iterator[Table]:
    backends = list(filter(is_installed, options.backends))
    with Worker("bandwidth") as torch:
        device = _device(backends, options)
        bandwidth = _DECODE.run(torch) if is_installed("torch") else None
    dtype = "bfloat16" if device["computes_bfloat16"] else "float16"
    for name in options.models or ["qwen3-8b"]:
        architecture, entries = read_config(fields := models.fields_of(name)).architecture, []
        for format in (None, "q4_0", "q4"):
            quantization = choose_quantization(architecture, format) if format else {}
            size = model_bytes(architecture, quantization, dtype) + _BESIDE_WEIGHTS
            if not format and is_installed("transformers") and is_installed("torch"):
                cells = {(_PLAIN, work.title): work.run for work in _WORKS}
                cells[_COMPILED, _DECODE.title] = _compiled  # each other shape takes minutes again
                entries.append(Entry("transformers", size, [("make", fields, dtype)], cells))
            for backend in backends:
                cells = {(f"{backend}, {format or dtype}", w.title): w.run for w in _WORKS}
                entries.append(Entry(backend, size, [("make", fields, dtype, format)], cells))
        speeds = _measure(entries, device["bytes"], options.repeats)
        limit = bandwidth and bandwidth / read_bytes(architecture, dtype)
        yield _table(models.label(name), device["name"], dtype, speeds, limit)


def training(options: Namespace, scratch: Path) -> Iterator[Table]:
    backends = list(filter(is_installed, options.backends))
    name, device = (options.models or ["qwen3-0.6b"])[0], _device(backends, options)
    dtype = "bfloat16" if device["computes_bfloat16"] else "float32"
    has_peer = all(map(is_installed, ("transformers", "torch", "peft")))
    setup = [("make", models.fields_of(name), dtype), ("prepare_training", 8, (4, 512))]
    entries = [
        Entry(kind, _TO_TRAIN, setup, {(kind, ""): lambda w: 4 * 512 / w.call("train", 3)})
        for kind in ["transformers"] * has_peer + backends
    ]
    speeds = _measure(entries, device["bytes"], options.repeats)
    caption = f"LoRA of {models.label(name)} in {dtype}, at rank 8, on 4 x 512 tokens."
    rows = [[kind, spread(own) if own else "failed"] for (kind, _), own in speeds.items()]
    yield Table("gpu-training", caption, ["", "Tokens/s"], rows, device=device["name"])


def _device(backends: list[str], options: Namespace) -> dict[str, Any]:
    with Worker(backends[0]) as probe:
        device = probe.call("device")
    if device["kind"] == "cpu" and not options.models:
        raise SystemExit(f"{backends[0]} sees no GPU. To try this on a CPU, give --models.")
    share = _JAXS_SHARE if backends[0] == "jax" else 1
    return device | {"bytes": (device["free_bytes"] or 1) / share}


def _compiled(worker: Worker) -> float | None:
    worker.call("use_static_cache", True)
    speed = _DECODE.run(worker)
    worker.call("use_static_cache", False)
    return speed


def _measure(entries: list[Entry], memory: float, repeats: int) -> Speeds:
    """As many as fit compile together, and are then timed in turn. A failure has no figures."""
    groups: list[list[Entry]] = []
    for entry in entries:
        if not groups or sum(each.size for each in [*groups[-1], entry]) > 0.9 * memory:
            groups.append([])
        groups[-1].append(entry)
    speeds = {cell: list[float]() for entry in entries for cell in entry.cells}
    for group in groups:
        with ExitStack() as stack, ThreadPoolExecutor(len(group)) as pool:
            start = functools.partial(_start, stack, memory)
            for entry, worker in zip(group, [*pool.map(start, group)], strict=True):
                for cell, work in entry.cells.items() if worker else ():
                    speeds[cell] = [work(worker) or 0 for _ in range(1 + repeats)][1:]
                    print(f"{', '.join(cell)}: {spread(speeds[cell])}", file=sys.stderr)
    return speeds


def _start(stack: ExitStack, memory: float, entry: Entry) -> Worker | None:
    """Warmed up: Torch records a step when it comes again, and captures it later still."""
    share = f"{min(entry.size / memory, _JAXS_SHARE):.3f}"
    own = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": share}
    worker = stack.enter_context(Worker(entry.kind, environment=own))
    (deadline := threading.Timer(_PATIENCE, worker.kill)).start()
    try:
        for call in entry.setup:
            worker.call(*call)
        for work in [*entry.cells.values()] * 2:
            work(worker)
        return worker
    except SystemExit:
        print(f"{next(iter(entry.cells))[0]} failed, or took over {_PATIENCE} s.", file=sys.stderr)
        return None
    finally:
        deadline.cancel()


def _table(model: str, device: str, dtype: str, speeds: Speeds, limit: float | None) -> Table:
    rows = dict.fromkeys(row for row, _ in speeds)
    decodes = {row: statistics.median(speeds[row, _DECODE.title] or [0]) for row in rows}
    peer = max(decodes.get(row, 0) for row in (_PLAIN, _COMPILED))

    def verdicts(row: str) -> Iterator[str]:
        backend, _, format = row.partition(", ")
        aims = {
            dtype: [("the limit", limit, SHARE_OF_BANDWIDTH), (_PLAIN, peer, OVER_TRANSFORMERS)],
            "q4_0": [(dtype, decodes.get(f"{backend}, {dtype}"), Q4_OVER_16_BITS)],
        }
        for name, base, aim in aims.get(format, ()):
            if base and (ratio := decodes[row] / base):
                yield f"{ratio:.2f}x {name} ({aim}x: {'met' if ratio >= aim else '**missed**'})"

    caption = f"{model}: tokens/s."
    caption += f" Memory limits one row in {dtype} to {limit:.0f}." if limit else ""
    header = ["", *(work.title for work in _WORKS), "One row, and its targets"]
    table = Table(f"gpu-{model}", caption, header, device=device)
    for row in rows:
        found = (speeds.get((row, work.title)) for work in _WORKS)
        cells = ("" if own is None else spread(own) if own else "failed" for own in found)
        table.rows.append([row, *cells, ", ".join(verdicts(row))])
    return table
