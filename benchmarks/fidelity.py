"""KL divergence against bytes: our files, and llama.cpp's usual ones."""

from __future__ import annotations

import json
import statistics
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import corpus, llama_cpp, models
from benchmarks.quantized import write_reference
from benchmarks.report import OTHERS, OURS, README, Table
from benchmarks.worker import Worker

_PLAIN, _IMATRIX = "llama.cpp", "llama.cpp with an importance matrix"
_CALIBRATED, _UNCALIBRATED = "keras-llm quantize", 'quantize="q4"'
_OWN_TEXT, _FROM_IMATRIX = "The same, on text of its own", "The same, from that matrix"


@dataclass
class _Point:
    """`kl` is by `llama-perplexity`, for each kind of text, and `on_kernels` is our own mean."""

    maker: str
    type: str
    bytes: int
    kl: list[float]
    on_kernels: float
    seconds: float = 0
    peak: int = 0

    @property
    def mean(self) -> float:
        return statistics.mean(self.kl)


def fidelity(options: Namespace, scratch: Path) -> Iterator[Table]:
    if not llama_cpp.can_run("Llama"):
        return
    points = {
        name: list(_points(models.checkpoint(name, scratch), options.backends[0], scratch))
        for name in options.models or models.QUANTIZED
    }
    for name, own in points.items():
        yield _table(name, own)
    caption = "KL divergence from float32 on prose, code and chats, by `llama-perplexity`."
    yield Table("fidelity", caption, [], draw=partial(_draw, points), page=README)


def _points(folder: Path, backend: str, scratch: Path) -> Iterator[_Point]:
    """Each of theirs, and then ours of its size."""
    references = [write_reference(folder, scratch, [kind], rows=4) for kind in corpus.KINDS]

    def point(maker: str, type: str, file: Path, *making: Any) -> _Point:
        if not (record := file.with_suffix(".json")).exists():
            costs = []
            with Worker(backend) as ours:
                if making:
                    costs = ours.call(*making, folder, file)
                ours.call("load", file, "float32")
                own = statistics.mean(ours.call("divergence", each) for each in references)
            kl = [llama_cpp.divergence(file, each) for each in references]
            found = _Point(maker, type, file.stat().st_size, kl, own, *costs)
            record.write_text(json.dumps(asdict(found)))
        return _Point(**json.loads(record.read_text()))

    yield point(_PLAIN, "Q4_K_M", llama_cpp.quantized(folder, "Q4_K_M", scratch))
    yield point(_UNCALIBRATED, "Q4_K_M", scratch / f"{folder.name}.ours.gguf", "convert", "q4")
    for type in llama_cpp.POPULAR:
        yield (theirs := point(_IMATRIX, type, llama_cpp.quantized(folder, type, scratch, True)))
        ways = [(_CALIBRATED, "ours", corpus.calibration(scratch))]
        if type == "Q4_K_M":
            ways.append((_OWN_TEXT, "own-text", None))
            ways.append((_FROM_IMATRIX, "from-imatrix", llama_cpp.imatrix(folder, scratch)))
        for maker, label, calibration in ways:
            file = scratch / f"{folder.name}.{label}.{type}.gguf"
            yield point(maker, type, file, "calibrate", calibration, theirs.bytes / 1e9)


def _table(name: str, points: list[_Point]) -> Table:
    table = Table(
        f"fidelity-{name}",
        f"{name}: KL divergence from transformers' float32, and the ratio to llama.cpp's file "
        "above. The first four are by `llama-perplexity`.",
        ["", "MB", "Prose", "Code", "Chats", "Mean", "Mean on our kernels", "Made in"],
    )
    for one in points:
        means = [f"{one.mean:.4f}", f"{one.on_kernels:.4f}"]
        if one.maker in (_PLAIN, _IMATRIX):
            theirs, label = one, f"{one.type}, {one.maker}"
        else:
            label = f"`{one.maker}`" if one.maker in (_CALIBRATED, _UNCALIBRATED) else one.maker
            means[0] += f" (**{one.mean / theirs.mean:.2f}x**)"
            means[1] += f" (**{one.on_kernels / theirs.on_kernels:.2f}x**)"
        made = f"{one.seconds / 60:.1f} min, {one.peak / 1e9:.1f} GB" * bool(one.peak)
        kinds = (f"{kl:.4f}" for kl in one.kl)
        table.rows.append([label, f"{one.bytes / 1e6:,.1f}", *kinds, *means, made])
    return table


def _draw(points: dict[str, list[_Point]], drawing: Any) -> None:
    styles = {
        _PLAIN: {"color": OTHERS, "fillstyle": "none", "linestyle": ""},
        _IMATRIX: {"color": OTHERS},
        _UNCALIBRATED: {"color": OURS, "fillstyle": "none", "linestyle": ""},
        _CALIBRATED: {"color": OURS},
    }
    drawing.set_size_inches(10, 4)
    for axes, name in zip(drawing.subplots(1, len(points), squeeze=False)[0], points, strict=True):
        for maker, style in styles.items():
            own = sorted((p for p in points[name] if p.maker == maker), key=lambda p: p.bytes)
            places = [(p.bytes / 1e6, p.mean) for p in own]
            axes.plot(*zip(*places, strict=True), marker="o", label=maker, **style)
            for one, place in zip(own, places, strict=True) if style["color"] == OTHERS else ():
                axes.annotate(one.type, place, (5, 4), textcoords="offset points", fontsize=8)
        axes.set(title=name, xlabel="File, MB", ylabel="KL divergence (lower is closer)")
        axes.set_ylim(bottom=0)
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    drawing.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
