"""Tables of results, and their places in the README and RESULTS.md."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from benchmarks.llama_cpp import THREADS
from keras_llm.utils.plots import figure

DOCS = Path(__file__).parents[1] / "docs"
README = DOCS.parent / "README.md"
RESULTS = Path(__file__).with_name("RESULTS.md")
OURS, OTHERS = "#c62828", "#90a4ae"


@dataclass
class Table:
    """`name` marks its place in the page. `draw` puts its chart on a Matplotlib figure."""

    name: str
    caption: str
    header: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)
    draw: Callable[[Any], None] | None = None
    page: Path = RESULTS
    device: str | None = None  # if it is not this processor

    def markdown(self) -> str:
        if not self.header:  # a chart alone
            return self.caption
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        device = self.device or f"{THREADS} cores of `{llvm.get_host_cpu_name()}`"
        caption = f"{self.caption} On {device}."
        return "\n".join([caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


def spread(samples: Sequence[float]) -> str:
    """The median, and half of the range as a share of it."""
    median = statistics.median(samples)
    text = f"{median:,.0f}" if median >= 100 else f"{median:.3g}"
    if len(samples) == 1:
        return text
    return f"{text} ±{(max(samples) - min(samples)) / 2 / median:.0%}"


def beside(samples: Sequence[float], baseline: Sequence[float]) -> str:
    ratio = statistics.median(samples) / statistics.median(baseline)
    return spread(samples) + ("" if samples is baseline else f" (**{ratio:.2f}x**)")


def write(table: Table) -> None:
    page, body = table.page, table.markdown()
    if table.draw:
        with figure(image := DOCS / "images" / f"{table.name}.png", (7, 4)) as drawing:
            table.draw(drawing)
        body += f"\n\n![As a chart]({image.relative_to(page.parent).as_posix()})"
    start, end = f"<!-- {table.name} -->", "<!-- end -->"
    block = f"{start}\n{body}\n{end}"
    pattern = re.compile(f"{re.escape(start)}.*?{end}", re.DOTALL)
    text, found = pattern.subn(lambda _: block, page.read_text(encoding="utf-8"))
    page.write_text(text if found else f"{text}\n{block}\n", encoding="utf-8")
