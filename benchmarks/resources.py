"""What SmolLM2 costs besides decoding: time to start, memory, a chat's delays, and precision."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.generation import WORKS, in_turn
from benchmarks.report import Table, spread
from benchmarks.worker import Worker


def _mb(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def start(options: Namespace, scratch: Path) -> Iterator[Table]:
    folder = models.checkpoint(models.SMOLLM2, scratch)

    def seconds(kind: str) -> tuple[float, float]:
        started = time.perf_counter()
        with Worker(kind, folder, options.dtype) as worker:
            _, step = worker.call("generate", [[10] * 32], 8, False)
            whole = time.perf_counter() - started
        return whole - 7 * step, whole

    kinds = ("transformers", *options.backends)
    rounds = [[seconds(kind) for kind in kinds] for _ in range(options.repeats + 1)][1:]
    table = Table("start", "Seconds from starting a process, from the second run on.", ["", *kinds])
    for title, samples in zip(("First token", "Eighth token"), np.transpose(rounds), strict=True):
        table.rows.append([title, *map(spread, samples)])
    yield table


def memory(options: Namespace, scratch: Path) -> Iterator[Table]:
    table = Table(
        "memory",
        "Peak resident MB of a process that loads a model and generates 8 tokens.",
        ["", "Prompt", "Backend alone", "Weights", "Cache", "Peak", "The rest, over the weights"],
    )
    for name in options.models:
        folder = models.checkpoint(name, scratch / models.label(name))
        lengths = (32, 800, 8000) if name == models.SMOLLM2 else (32,)
        for backend, length in product(options.backends, lengths):
            with Worker(backend) as worker:
                alone = worker.call("footprint")
                worker.call("load", folder, options.dtype)
                weights = worker.call("weight_bytes")
                worker.call("generate", [[10] * length], 8, False)
                cache, peak = worker.call("cache_bytes", length + 8), worker.call("peak_bytes")
            sizes = map(_mb, (alone, weights, cache, peak))
            rest = f"{(peak - alone - cache) / weights:.2f}x"
            table.rows.append([f"{name}, {backend}", f"{length:,}", *sizes, rest])
    yield table


def chat(options: Namespace, scratch: Path) -> Iterator[Table]:
    folder = models.checkpoint(models.SMOLLM2, scratch)
    table = Table("chat", "Milliseconds to the first piece of a reply.", ["", "Turn 2", "Turn 10"])
    for backend in options.backends:
        with Worker(backend, folder, options.dtype) as worker:
            runs = [worker.call("chat_delays", 10) for _ in range(options.repeats + 1)][1:]
        table.rows.append([backend, *(spread([1e3 * run[i] for run in runs]) for i in (1, 9))])
    yield table


def quantize(options: Namespace, scratch: Path) -> Iterator[Table]:
    folder = models.checkpoint(models.SMOLLM2, scratch)
    text = options.text or Path(__file__).parents[1] / "LICENSE"
    table = Table(
        "quantize",
        f"Perplexity is on {text.name}, in rows of 512 tokens.",
        ["", "MB", "Decode, tokens/s", "Perplexity", "Change"],
    )
    contestants = {
        f"{backend} {mode or 'float32'}": (backend, folder, "float32", mode)
        for backend in options.backends
        for mode in (None, "int8", "int4")
    }
    contestants["onnxruntime float32"] = ("onnxruntime", folder, False, scratch)
    contestants["onnxruntime int8"] = ("onnxruntime", folder, True, scratch)
    exact = None
    for name, arguments in contestants.items():
        with Worker(*arguments) as worker:
            short = replace(WORKS["decode"], new=8)
            speed = spread(in_turn({name: worker}, short, options.repeats)[name])
            size, perplexity = (
                worker.call("weight_bytes"),
                worker.call("perplexity", text.resolve()),
            )
        exact = exact or perplexity
        change = f"{perplexity / exact - 1:+.1%}"
        table.rows.append([name, _mb(size), speed, f"{perplexity:.2f}", change])
    yield table
