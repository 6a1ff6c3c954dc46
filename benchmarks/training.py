"""The speed and memory of training."""

from __future__ import annotations

import json
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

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


_TRL = {"TRL's defaults": {}, "TRL, keeping activations": {"activation_checkpointing": False}}
# Whether it is DPO, its LoRA rank, and the examples in an epoch and in a step.
_EPOCHS = {"SFT, all weights": (False, None, 48, 8), "DPO, rank 8": (True, 8, 24, 8)}


def _chats(count: int, pairs: bool, file: Path) -> Path:
    """Passages of the licence. Their lengths are log-normal, as those of real chats are."""
    words, random = models.LICENSE.read_text(encoding="utf-8").split(), np.random.default_rng(0)

    def said(role: str, median: int) -> list[dict[str, str]]:
        start, length = random.integers(900), min(1 + int(median * random.lognormal(0, 0.8)), 300)
        return [{"role": role, "content": " ".join(words[start : start + length])}]

    replies = ("chosen", "rejected") if pairs else ("completion",)
    rows = (
        {"prompt": said("user", 12)} | {name: said("assistant", 40) for name in replies}
        for _ in range(count)
    )
    file.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return file


def tuning(options: Namespace, scratch: Path) -> Iterator[Table]:
    caption = (
        "SmolLM2-135M in float32, on chats of mixed lengths in batches of 8: seconds for an epoch, "
        "the speed beside TRL's defaults, peak memory, and the seconds that compiling adds once."
    )
    table = Table("tuning", caption, ["", *_TRL, *options.backends])
    folder = models.checkpoint(models.SMOLLM2, scratch)
    for title, (pairs, rank, count, size) in _EPOCHS.items():
        file, found = _chats(count, pairs, scratch / f"{pairs}.jsonl"), []
        for kind in table.header[1:]:
            own = [_TRL[kind]] if kind in _TRL else []
            with Worker("transformers" if own else kind, folder, "float32") as worker:
                times = worker.call("epoch", file, pairs, rank, size, *own)
                found.append((*times, worker.call("peak_bytes")))
        cells = (
            f"{seconds:.0f} (**{found[0][0] / seconds:.2f}x**), {peak / 1e9:.1f} GB"
            + f", +{compiling:.0f} s" * (compiling >= 1)
            for seconds, compiling, peak in found
        )
        table.rows.append([title, *cells])
    yield table


def qlora(options: Namespace, scratch: Path) -> Iterator[Table]:
    name = (options.models or ["smollm2-1.7b"])[0]
    caption = f"QLoRA of {name} in q4, at rank 8, on one row of 512 tokens: a whole `finetune`."
    table = Table("qlora", caption, ["", "Peak memory, GB", "Tokens/s"])
    folder = models.checkpoint(name, scratch / "model")
    (file := scratch / "text.txt").write_text(
        models.LICENSE.read_text(encoding="utf-8")[:9000] * 30
    )
    for kind in options.backends:
        with Worker(kind) as worker:
            speed = worker.call("qlora", folder, file, scratch / "run", 512)
            table.rows.append([kind, f"{worker.call('peak_bytes') / 1e9:.2f}", f"{speed:.0f}"])
        shutil.rmtree(scratch / "run")
    yield table
