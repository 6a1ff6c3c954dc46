"""Decoding one row on a GPU, against the targets. Weights are random, and nothing is downloaded."""

from __future__ import annotations

import statistics
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.generation import Work
from benchmarks.report import Table, spread
from benchmarks.worker import Worker
from keras_llm.families import read_config
from keras_llm.sizing.counts import read_bytes, stored_bytes
from keras_llm.utils.backend_choice import is_installed

SHARE_OF_BANDWIDTH, OVER_TRANSFORMERS, Q4_OVER_16_BITS = 0.7, 3, 2
_DECODE = Work("Decode", (32,), 64)
_PATIENCE = 240  # seconds to build and compile
_PLAIN, _COMPILED = "transformers", "transformers, compiled"


def targets(options: Namespace, scratch: Path) -> Iterator[Table]:
    backends = list(filter(is_installed, options.backends))
    with Worker(backends[0]) as probe:
        device = probe.call("device")
    if device["kind"] == "cpu" and not options.models:
        raise SystemExit(f"{backends[0]} sees no GPU. To try this on a CPU, give --models.")
    dtype = "bfloat16" if device["computes_bfloat16"] else "float16"
    for name in options.models or ["qwen3-8b"]:
        fields = models.fields_of(name)
        architecture = read_config(fields).architecture
        entries: dict[str, tuple[Any, ...]] = {}
        if is_installed("transformers") and is_installed("torch"):
            entries |= {k: ("transformers", dtype, k == _COMPILED) for k in (_COMPILED, _PLAIN)}
        for backend in backends:
            for format in (None, "q4_0"):
                for routes in ("", "all") if format or backend == "torch" else ("",):
                    label = f"{backend}, {format or dtype}{', trial routes' * bool(routes)}"
                    entries[label] = backend, dtype, format, routes
        room = 0.9 * (device["free_bytes"] or 0) / (stored_bytes(architecture, dtype) + 2 * 2**30)
        speeds = _measure(entries, fields, max(int(room), 1), options.repeats)
        limit = _bandwidth() / read_bytes(architecture, dtype) if is_installed("torch") else None
        yield _table(f"{models.label(name)} on {device['name']}", dtype, speeds, limit)


def _bandwidth() -> float:
    with Worker("bandwidth") as worker:
        return _DECODE.run(worker) or 0


def _measure(
    entries: dict[str, tuple[Any, ...]], fields: dict[str, Any], at_once: int, repeats: int
) -> dict[str, list[float]]:
    """As many as fit compile together, and are then timed in turn. A failure has no figures."""

    def attempt(label: str, rounds: int) -> list[float]:
        deadline = threading.Timer(_PATIENCE, workers[label].kill)
        deadline.start()
        try:
            if not rounds:
                workers[label].call("make", fields, *entries[label][1:])
            return [_DECODE.run(workers[label]) or 0 for _ in range(rounds or 2)]
        except SystemExit:
            print(f"{label} failed, or took over {_PATIENCE} s.", file=sys.stderr)
            return []
        finally:
            deadline.cancel()

    speeds, labels = {}, list(entries)
    for start in range(0, len(labels), at_once):
        group = labels[start : start + at_once]
        print(f"Compiling and timing: {'; '.join(group)}", file=sys.stderr, flush=True)
        with ExitStack() as stack, ThreadPoolExecutor(at_once) as pool:
            workers = {label: stack.enter_context(Worker(entries[label][0])) for label in group}
            ready = list(pool.map(attempt, group, [0] * len(group)))
            for label, warmed in zip(group, ready, strict=True):
                speeds[label] = warmed and attempt(label, repeats)
    return speeds


def _table(title: str, dtype: str, speeds: dict[str, list[float]], limit: float | None) -> Table:
    medians = {label: statistics.median(each) for label, each in speeds.items() if each}
    peer = max((medians[label] for label in (_PLAIN, _COMPILED) if label in medians), default=None)

    def against(speed: float, base: float | None, target: float) -> str:
        return (
            f"{speed / base:.2f}, {'met' if speed >= target * base else 'missed'}" if base else ""
        )

    table = Table(
        f"gpu-{title.lower().replace(' ', '-')}",
        f"{title}, one row."
        + (f" Memory limits {dtype} to {limit:.0f} tokens/s." if limit else ""),
        [
            *("", "Tokens/s", f"Share of the limit ({SHARE_OF_BANDWIDTH})"),
            f"Over the faster transformers ({OVER_TRANSFORMERS})",
            f"Over our best {dtype} ({Q4_OVER_16_BITS})",
        ],
    )
    for label, samples in speeds.items():
        backend, cells = label.partition(",")[0], ["", "", ""]
        if samples and "q4_0" in label:
            wide = [v for k, v in medians.items() if k.startswith(f"{backend}, {dtype}")]
            cells[2] = against(medians[label], max(wide, default=None), Q4_OVER_16_BITS)
        elif samples and backend != "transformers":
            cells[0] = against(medians[label], limit, SHARE_OF_BANDWIDTH)
            cells[1] = against(medians[label], peer, OVER_TRANSFORMERS)
        table.rows.append([label, spread(samples) if samples else "failed", *cells])
    return table
