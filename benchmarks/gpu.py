"""Decoding and training on a GPU. Weights are random, and nothing is downloaded."""

from __future__ import annotations

import os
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
from benchmarks.worker import REHEARSAL, Worker
from keras_llm.families import read_config
from keras_llm.sizing.counts import read_bytes, stored_bytes
from keras_llm.utils.backend_choice import is_installed

SHARE_OF_BANDWIDTH, OVER_TRANSFORMERS, Q4_OVER_16_BITS = 0.7, 3, 2
_DECODE = Work("Decode", (32,), 4 if REHEARSAL in os.environ else 64)  # an interpreter is slow
_PATIENCE = 240  # seconds to build and compile
_TRAINED = "qwen3-0.6b"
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


def training(options: Namespace, scratch: Path) -> Iterator[Table]:
    backends, name = list(filter(is_installed, options.backends)), (options.models or [_TRAINED])[0]
    with Worker(backends[0]) as probe:
        dtype = "bfloat16" if probe.call("device")["computes_bfloat16"] else "float32"
    caption = f"LoRA of {models.label(name)} in {dtype}, at rank 8, on 4 x 512 tokens."
    table = Table("gpu-training", caption, ["", "Tokens/s"])
    entries: dict[str, tuple[Any, ...]] = dict.fromkeys(backends, (None, ""))
    if all(map(is_installed, ("transformers", "torch", "peft"))):
        entries = {"transformers": (False,)} | entries
    for kind, own in entries.items():
        with Worker(kind) as worker:
            worker.call("make", models.fields_of(name), dtype, *own)
            worker.call("prepare_training", 8, (4, 512))
            speeds = [4 * 512 / worker.call("train", 3) for _ in range(options.repeats + 1)]
        table.rows.append([kind, spread(speeds[1:])])
    yield table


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
