"""What a model costs besides decoding: time to start, memory, a chat's delays, and precision."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import corpus, models
from benchmarks.generation import WORKS, in_turn
from benchmarks.report import Table, spread
from benchmarks.worker import Worker
from keras_llm.architecture.quantization import MODES


def _mb(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def start(options: Namespace, scratch: Path) -> Iterator[Table]:
    table = Table(
        "start",
        "Seconds from starting a process to its first token, from the second run on.",
        ["", "transformers, bfloat16", "transformers, float32"],
    )
    contestants = [("transformers", "bfloat16"), ("transformers", "float32")]
    for backend in options.backends:
        formats = ("bf16", "q4") if backend == options.backends[0] else ("bf16",)
        contestants += [(backend, "float32", format) for format in formats]
        table.header = [*table.header, *(f"{backend}, {format}" for format in formats)]

    def seconds(folder: Path, kind: str, *arguments: str) -> float:
        started = time.perf_counter()
        with Worker(kind, folder, *arguments) as worker:
            worker.call("generate", [[10] * 32], 1, False)
            return time.perf_counter() - started

    for name in options.models or models.QUANTIZED:
        folder = models.checkpoint(name, scratch / models.label(name))
        rounds = [[seconds(folder, *c) for c in contestants] for _ in range(options.repeats + 1)]
        table.rows.append([name, *map(spread, np.transpose(rounds[1:]))])
    yield table


def memory(options: Namespace, scratch: Path) -> Iterator[Table]:
    table = Table(
        "memory",
        "Peak resident MB of a process that loads a model and generates 8 tokens.",
        ["", "Prompt", "Backend alone", "Weights", "Cache", "Peak", "The rest"],
    )
    cases = [(models.SMOLLM2, None, 32), (models.SMOLLM2, None, 8000)]
    cases += [(name, f, 32) for name in options.models or models.QUANTIZED[-1:] for f in MODES]
    folders = {name: models.checkpoint(name, scratch / models.label(name)) for name, *_ in cases}
    for (name, format, length), backend in product(cases, options.backends):
        with Worker(backend) as worker:
            alone = worker.call("footprint")
            worker.call("load", folders[name], options.dtype, format)
            weights = worker.call("weight_bytes")
            worker.call("generate", [[10] * length], 8, False)
            cache, peak = worker.call("cache_bytes"), worker.call("peak_bytes")
        sizes = map(_mb, (alone, weights, cache, peak, peak - alone - weights - cache))
        table.rows.append([f"{name}, {format or options.dtype}, {backend}", f"{length:,}", *sizes])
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
    text = corpus.text("judged", "prose", scratch)
    table = Table(
        "quantize",
        "Perplexity is on prose, in rows of 512 tokens.",
        ["", "MB", "Decode, tokens/s", "Perplexity", "Change"],
    )
    contestants = {f"{name} float32": (name, folder, "float32", None) for name in options.backends}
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
