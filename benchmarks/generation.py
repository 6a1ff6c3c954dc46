"""The speed of prefill and decode."""

from __future__ import annotations

import statistics
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import keras_llm
from benchmarks import llama_cpp, models
from benchmarks.report import Table, beside, spread
from benchmarks.worker import Worker


@dataclass(frozen=True)
class Work:
    title: str
    lengths: tuple[int, ...]
    new: int
    sample: bool = False

    def run(self, worker: Worker) -> float | None:
        """Tokens a second, or None if this contestant cannot do it."""
        random = np.random.default_rng(0)
        prompts = [random.integers(10, 4000, length).tolist() for length in self.lengths]
        if not (seconds := worker.call("generate", prompts, self.new, self.sample)):
            return None
        return self.lengths[0] / seconds[0] if self.new == 1 else len(prompts) / seconds[1]


WORKS = {
    "decode": Work("Decode, batch 1", (32,), 32),
    "sample": Work("Decode with top-k and top-p", (32,), 32, sample=True),
    "rows": Work("Decode, 8 unequal rows", tuple(range(8, 65, 8)), 12),
    "long": Work("Decode at 2,048 tokens", (2048,), 12),
    "prefill": Work("Prefill of 512 tokens", (512,), 1),
}


def in_turn(workers: dict[str, Worker], work: Work, repeats: int) -> dict[str, list[float]]:
    """The first round compiles and is dropped."""
    print(f"Timing: {work.title} ({'; '.join(workers)})", file=sys.stderr, flush=True)
    able = {name: worker for name, worker in workers.items() if work.run(worker)}
    rounds = [{name: work.run(worker) for name, worker in able.items()} for _ in range(repeats)]
    return {name: [each[name] or 0 for each in rounds] for name in able}


def speed(options: Namespace, scratch: Path) -> Iterator[Table]:
    for name in options.models or [models.SMOLLM2]:
        folder = models.checkpoint(name, scratch / models.label(name))
        yield _speed_of(name, folder, options.dtype, options.backends, options, scratch)
        if name == models.SMOLLM2 and options.dtype == "float32" and "torch" in options.backends:
            only_decode = Namespace(**vars(options) | {"works": ["decode"]})
            yield _speed_of(name, folder, "bfloat16", ["torch"], only_decode, scratch)


def _speed_of(
    name: str, folder: Path, dtype: str, backends: list[str], options: Namespace, scratch: Path
) -> Table:
    sizes = keras_llm.inspect(folder, dtype=dtype)
    contestants = {"transformers": ("transformers", folder, dtype)}
    contestants |= {f"ours, {backend}": (backend, folder, dtype) for backend in backends}
    if dtype == "float32" and llama_cpp.can_run(sizes.family):
        contestants["llama.cpp F32"] = ("llama.cpp", folder, dtype, scratch, options.repeats)
    has_room = 1.5 * (len(contestants) + 3) * sizes.weight_bytes < psutil.virtual_memory().total
    if dtype == "float32" and has_room:
        contestants["onnxruntime"] = ("onnxruntime", folder, False, scratch)
        contestants["onnxruntime int8"] = ("onnxruntime", folder, True, scratch)
    with ExitStack() as stack:
        workers = {k: stack.enter_context(Worker(*v)) for k, v in contestants.items()}
        if options.keras_hub and dtype == "float32" and has_room:
            hub = Worker("KerasHub", folder, dtype, python=options.keras_hub)
            workers["KerasHub, jax"] = stack.enter_context(hub)
        results = {key: in_turn(workers, WORKS[key], options.repeats) for key in options.works}
        bandwidth = WORKS["decode"].run(stack.enter_context(Worker("bandwidth")))
        built_for = llama_cpp.built_for(workers.get("llama.cpp F32"))
    limit = bandwidth / (sizes.weight_bytes * sizes.active_parameters / sizes.parameters)
    table = Table(
        f"speed-{models.label(name)}-{dtype}",
        f"{name}, {dtype}: tokens/s, and the ratio to transformers. Memory gave "
        f"{bandwidth / 1e9:.1f} GB/s, which limits one row to {limit:.1f} tokens/s.{built_for}",
        ["", *(WORKS[key].title for key in results), "Share of the limit"],
    )
    for who in workers:
        cells = [beside(r[who], r["transformers"]) if who in r else "" for r in results.values()]
        decode = "int8" not in who and results.get("decode", {}).get(who)
        table.rows.append(
            [who, *cells, f"{statistics.median(decode) / limit:.0%}" if decode else ""]
        )
    return table


def hybrid(options: Namespace, scratch: Path) -> Iterator[Table]:
    """transformers is at its best in bfloat16 for some of the work, and in float32 for the rest."""
    name, works = models.HYBRID, [WORKS[key] for key in ("decode", "prefill")]
    folder = models.checkpoint(name, scratch / name)
    peers = {f"transformers, {d}": ("transformers", folder, d) for d in ("float32", "bfloat16")}
    ours = {
        f"bf16, {backend}": (backend, folder, "float32", "bf16") for backend in options.backends
    }
    ours |= {
        f"float32, {backend}": (backend, folder, "float32") for backend in options.backends[:1]
    }
    with ExitStack() as stack:
        workers = {k: stack.enter_context(Worker(*v)) for k, v in (peers | ours).items()}
        results = [in_turn(workers, work, options.repeats) for work in works]
    best = [max((r[peer] for peer in peers), key=statistics.median) for r in results]
    yield Table(
        "hybrid",
        f"{name}: tokens/s, and the ratio to the quicker of transformers' two.",
        ["", *(work.title for work in works)],
        [
            [who, *(beside(r[who], b) for r, b in zip(results, best, strict=True))]
            for who in workers
        ],
    )


def experts(options: Namespace, scratch: Path) -> Iterator[Table]:
    shapes = {"sparse": models.SPARSE, "dense": models.DENSE}
    folders = {k: models.random_checkpoint(fields, scratch / k) for k, fields in shapes.items()}
    table = Table(
        "experts",
        "Decode in tokens/s: 8 layers of width 1,024, with an MLP of 2,048 or experts of 512.",
        ["", "4 of 64 experts", "Dense", "Time, experts over dense"],
    )
    for backend in options.backends:
        with ExitStack() as stack:
            workers = {
                name: stack.enter_context(Worker(backend, folder, options.dtype))
                for name, folder in folders.items()
            }
            sparse, dense = in_turn(workers, WORKS["decode"], options.repeats).values()
        ratio = statistics.median(dense) / statistics.median(sparse)
        table.rows.append([backend, spread(sparse), spread(dense), f"{ratio:.2f}x"])
    yield table
