"""The quantized formats beside llama.cpp's matching ones: their speed, and what they lose."""

from __future__ import annotations

import statistics
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil

import keras_llm
from benchmarks import corpus, llama_cpp, models
from benchmarks.generation import WORKS, in_turn
from benchmarks.report import Table, beside, spread
from benchmarks.worker import Worker

FORMATS = ("q4", "q4_0", "q8", "bf16", "float32")
_PEER = "llama.cpp"


def speed(options: Namespace, scratch: Path) -> Iterator[Table]:
    works = {key: WORKS[key] for key in options.works if key != "sample"}
    for name in options.models or models.QUANTIZED:
        folder = models.checkpoint(name, scratch / models.label(name))
        sizes, built_for = keras_llm.inspect(folder, dtype="float32"), ""
        table = Table(
            f"quantized-{models.label(name)}",
            f"{name}: tokens/s, and the ratio to llama.cpp.",
            ["", *(work.title for work in works.values()), "Share of the bandwidth"],
        )
        for format in options.formats:
            mode = None if format == "float32" else format
            contestants = {
                backend: (backend, folder, "float32", mode) for backend in options.backends
            }
            if mode and llama_cpp.can_run(sizes.family):
                contestants[_PEER] = (_PEER, folder, format, scratch, options.repeats)
            # Float32 has no peer here, so a large model's backends need not be loaded together.
            apart = not mode and 4 * sizes.weight_bytes > psutil.virtual_memory().total
            for group in [{k: v} for k, v in contestants.items()] if apart else [contestants]:
                with ExitStack() as stack:
                    workers = {k: stack.enter_context(Worker(*v)) for k, v in group.items()}
                    table.rows += _rows(format, workers, works, options.repeats)
                    built_for = built_for or llama_cpp.built_for(workers.get(_PEER))
        table.caption += built_for
        yield table


def _rows(format: str, workers: dict[str, Worker], works: dict, repeats: int) -> list[list[str]]:
    results, bandwidth = {}, []
    for key, work in works.items():
        if key != "decode":
            results[key] = in_turn(workers, work, repeats)
            continue
        with Worker("bandwidth") as probe:  # it takes its turn too
            results[key] = in_turn(workers | {"memory": probe}, work, repeats)
        bandwidth = results[key]["memory"]
    rows = []
    for who, worker in workers.items():
        cells = [
            beside(r[who], r[_PEER]) if _PEER in r else spread(r[who]) for r in results.values()
        ]
        share = ""
        if bandwidth:
            read = statistics.median(results["decode"][who]) * worker.call("weight_bytes")
            available = statistics.median(bandwidth)
            share = f"{read / available:.0%} of {available / 1e9:.0f} GB/s"
        rows.append([f"{format}, {who}", *cells, share])
    print(*map(" | ".join, rows), sep="\n", file=sys.stderr, flush=True)
    return rows


def write_reference(
    folder: Path, scratch: Path, kinds: Sequence[str] = corpus.KINDS, rows: int = 2
) -> Path:
    """transformers' logits for so many rows of 512 tokens, of each kind of text."""
    if not (file := scratch / f"{folder.name}.{'-'.join(kinds)}.logits").exists():
        texts = [corpus.text("judged", kind, scratch) for kind in kinds]
        with Worker("transformers", folder, "float32") as judge:
            judge.call("write_reference", folder, texts, file, rows)
    return file


def divergence(options: Namespace, scratch: Path) -> Iterator[Table]:
    table = Table(
        "divergence",
        "Mean KL divergence from transformers' float32.",
        ["", "MB", "llama.cpp's MB", "Divergence", "llama.cpp's divergence"],
    )
    for name in options.models or models.QUANTIZED:
        folder = models.checkpoint(name, scratch / models.label(name))
        reference = write_reference(folder, scratch)
        # `fidelity.py` has q4.
        for format in (format for format in options.formats if format not in ("float32", "q4")):
            contestants = [(options.backends[0], folder, "float32", format)]
            if llama_cpp.can_run(keras_llm.inspect(folder).family):
                contestants.append((_PEER, folder, format, scratch, 0))
            sizes, divergences = ["", ""], ["", ""]
            for index, arguments in enumerate(contestants):
                with Worker(*arguments) as worker:
                    sizes[index] = f"{worker.call('weight_bytes') / 1e6:,.0f}"
                    divergences[index] = f"{abs(worker.call('divergence', reference)):.5f}"
            table.rows.append([f"{name}, {format}", *sizes, *divergences])
    yield table
