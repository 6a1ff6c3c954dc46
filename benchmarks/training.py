"""The speed and memory of training."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import models
from benchmarks.report import Table, beside
from benchmarks.worker import Worker

# The model, its LoRA rank, the batch's shape, and the steps in one sample.
RUNS = {
    "hamster-1m, 16 x 128": ("hamster-1m", None, (16, 128), 10),
    "LoRA of SmolLM2, rank 8, 4 x 128": (models.SMOLLM2, 8, (4, 128), 2),
}


def speed(options: Namespace, scratch: Path) -> Iterator[Table]:
    kinds = ("transformers", *options.backends)
    caption = "Training tokens/s in float32, the ratio to transformers, and peak resident memory."
    table = Table("training", caption, ["", *kinds])
    for title, (name, rank, shape, steps) in RUNS.items():
        folder = models.checkpoint(name, scratch / name)
        with ExitStack() as stack:
            workers = [stack.enter_context(Worker(kind, folder, "float32")) for kind in kinds]
            for worker in workers:
                worker.call("prepare_training", rank, shape)
            rounds = [
                [shape[0] * shape[1] / worker.call("train", steps) for worker in workers]
                for _ in range(options.repeats + 1)
            ]
            peaks = [worker.call("peak_bytes") for worker in workers]
        samples = list(zip(*rounds[1:], strict=True))
        cells = zip(samples, peaks, strict=True)
        table.rows.append(
            [title, *(f"{beside(s, samples[0])}, {p / 1e9:.1f} GB" for s, p in cells)]
        )
    yield table
