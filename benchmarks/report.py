"""Tables of results, and their places in docs/performance.md."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from keras_llm.support.plots import figure

DOCS = Path(__file__).parents[1] / "docs"


@dataclass
class Table:
    """`name` marks its place in the page. `bars` are the samples to chart, by contestant."""

    name: str
    caption: str
    header: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)
    bars: dict[str, list[float]] = field(default_factory=dict)

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return "\n".join([self.caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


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
    page, body = DOCS / "performance.md", table.markdown()
    if table.bars:
        _chart(table, DOCS / "images" / f"{table.name}.png")
        body += f"\n\n![Decode speed of each contestant](images/{table.name}.png)"
    start, end = f"<!-- {table.name} -->", "<!-- end -->"
    block = f"{start}\n{body}\n{end}"
    pattern = re.compile(f"{re.escape(start)}.*?{end}", re.DOTALL)
    text, found = pattern.subn(lambda _: block, page.read_text(encoding="utf-8"))
    page.write_text(text if found else f"{text}\n{block}\n", encoding="utf-8")


def _chart(table: Table, file: Path) -> None:
    medians = {name: statistics.median(samples) for name, samples in table.bars.items()}
    names = sorted(medians, key=medians.__getitem__)
    below = [medians[name] - min(table.bars[name]) for name in names]
    above = [max(table.bars[name]) - medians[name] for name in names]
    with figure(file, (7, 0.35 * len(names) + 0.8)) as drawing:
        axes = drawing.subplots()
        colours = ["#c62828" if name.startswith("ours") else "#90a4ae" for name in names]
        axes.barh(names, [medians[name] for name in names], xerr=[below, above], color=colours)
        axes.set_xlabel("Decode, batch 1 (tokens/s: median and range)")
        axes.spines[["top", "right"]].set_visible(False)
