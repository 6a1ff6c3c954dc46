"""The README's table and plot: one model in three sizes, in each program that people would pick."""

from __future__ import annotations

import statistics
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import llama_cpp, models
from benchmarks.generation import WORKS, in_turn
from benchmarks.quantized import write_reference
from benchmarks.report import OTHERS, OURS, README, Table, spread
from benchmarks.worker import Worker

_BITS = {"bf16": 16, "q8": 8, "q4": 4}
_KERAS_MODES = {"bf16": None, "q8": "int8", "q4": "int4"}


@dataclass(frozen=True)
class _Result:
    bits: int
    who: str
    decode: list[float]
    prefill: list[float]
    peak: int
    divergence: float


def headline(options: Namespace, scratch: Path) -> Iterator[Table]:
    name, backend = (options.models or models.QUANTIZED)[-1], options.backends[0]
    folder, results = models.checkpoint(name, scratch / models.label(name)), []
    reference = write_reference(folder, scratch)
    measure = partial(_measure, reference=reference, repeats=options.repeats)
    for format in (format for format in _BITS if format in options.formats):
        group = {f"keras_llm, {format}": partial(Worker, backend, folder, "float32", format)}
        if llama_cpp.can_run("Llama"):
            peer = partial(Worker, "llama.cpp", folder, format, scratch, options.repeats)
            group[f"llama.cpp, {llama_cpp.TYPES[format]}"] = peer
        if format == "bf16":
            group["transformers, bfloat16"] = partial(Worker, "transformers", folder, "bfloat16")
        results += measure(_BITS[format], group, 32)
        if options.keras_hub:  # alone and briefly: it takes most of the memory, and seconds a token
            mode = _KERAS_MODES[format]
            hub = partial(Worker, "KerasHub", folder, "bfloat16", mode, python=options.keras_hub)
            results += measure(_BITS[format], {f"KerasHub, {mode or 'bfloat16'}": hub}, 8)
    yield Table(
        "headline",
        f"{name} on {backend}, for one row. KL is the divergence from float32: lower is closer.",
        ["Bits", "", "Decode, tokens/s", "Prefill, tokens/s", "Peak memory, GB", "KL"],
        [[str(r.bits), r.who, *map(spread, (r.decode, r.prefill)), *_costs(r)] for r in results],
        draw=partial(_draw, results),
        page=README,
    )


def _costs(result: _Result) -> tuple[str, str]:
    return f"{result.peak / 1e9:.1f}", f"{abs(result.divergence):.4f}"


def _measure(
    bits: int, group: dict[str, Any], new: int, reference: Path, repeats: int
) -> list[_Result]:
    with ExitStack() as stack:
        workers = {who: stack.enter_context(start()) for who, start in group.items()}
        decode = in_turn(workers, replace(WORKS["decode"], new=new), repeats)
        peaks = {who: worker.call("peak_bytes") for who, worker in workers.items()}
        prefill = in_turn(workers, WORKS["prefill"], repeats)
        return [
            _Result(
                bits, who, decode[who], prefill[who], peaks[who], w.call("divergence", reference)
            )
            for who, w in workers.items()
        ]


def _draw(results: list[_Result], drawing: Any) -> None:
    panels = {
        "Decode, tokens/s": [statistics.median(r.decode) for r in results],
        "Prefill, tokens/s": [statistics.median(r.prefill) for r in results],
        "Peak memory, GB": [r.peak / 1e9 for r in results],
        "KL divergence": [abs(r.divergence) for r in results],
    }
    sizes = sorted({r.bits for r in results}, reverse=True)
    places = [index + sizes.index(r.bits) / 2 for index, r in enumerate(results)]
    colours = [OURS if r.who.startswith("keras_llm") else OTHERS for r in results]
    drawing.set_size_inches(11, 0.3 * len(results) + 1)
    for axes, title in zip(drawing.subplots(1, len(panels), sharey=True), panels, strict=True):
        axes.barh(places, panels[title], color=colours, tick_label=[r.who for r in results])
        axes.set(title=title, ylim=(places[-1] + 0.7, -0.7))
        axes.spines[["top", "right"]].set_visible(False)
