"""What the tools give: numbers with named axes, and their plot."""

import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_llm.utils.plots import figure

_MOST_TICKS, _PANELS_IN_A_ROW, _LETTERS_IN_A_CELL = 48, 4, 12


@dataclass(frozen=True)
class Heatmap:
    """A notebook shows it as its plot, and `print` as a table.

    Attributes:
        title: What the values are.
        values: `[rows, columns]`, or `[panels, rows, columns]`. NaN where a row lacks that column.
        axes: For each axis, its name and the label of each index.
        texts: Written into the cells, if given.
    """

    title: str
    values: np.ndarray = field(repr=False)
    axes: Mapping[str, Sequence[Any]]
    texts: Sequence[Sequence[str]] | None = field(default=None, repr=False)

    def top(self, count: int = 5, *, lowest: bool = False) -> dict[tuple[Any, ...], float]:
        """Find the highest values.

        Args:
            count: How many.
            lowest: Find the lowest.

        Returns:
            The values in order, by their labels, such as `(layer, head)`.

        Example:
            >>> strongest = keras_llm.interpret.attention_maps(model, "The river", 0).top(3)
        """
        order = np.argsort(self.values if lowest else -self.values, axis=None)  # NaN comes last
        places = zip(*np.unravel_index(order[:count], self.values.shape), strict=True)
        return {
            tuple(labels[i] for labels, i in zip(self.axes.values(), place, strict=True)): value
            for place in places
            if not math.isnan(value := float(self.values[place]))
        }

    def plot(self, file: str | os.PathLike[str] | None = None) -> Any:
        """Draw it. Red is positive, and blue negative.

        Args:
            file: Where to save the picture. Its suffix chooses the format.

        Returns:
            A matplotlib figure.

        Example:
            >>> drawing = keras_llm.interpret.logit_lens(model, "The river").plot("lens.png")
        """
        panels = self.values.reshape(-1, *self.values.shape[-2:])
        *outer, rows, columns = self.axes.items()
        across = min(len(panels), _PANELS_IN_A_ROW)
        down, most = math.ceil(len(panels) / across), np.nanmax(np.abs(panels)) or 1
        cell = 0.8 if self.texts else 0.3
        width, height = (min(len(axis[1]), _MOST_TICKS) for axis in (columns, rows))
        size = across * (1.2 + cell * width) + 1.5, down * (1.5 + 0.22 * height)
        colours = {"cmap": "RdBu_r", "vmin": -most} if np.nanmin(panels) < 0 else {"cmap": "Reds"}
        with figure(file, size) as drawing:
            drawing.suptitle(self.title)
            for index, panel in enumerate(panels):
                plot = drawing.add_subplot(down, across, index + 1)
                image = plot.imshow(panel, aspect="auto", **{"vmin": 0, "vmax": most} | colours)
                plot.set_title("".join(f"{name} {labels[index]}" for name, labels in outer))
                _label(plot.xaxis, *columns)
                _label(plot.yaxis, *rows)
                for (row, column), value in np.ndenumerate(panel) if self.texts else ():
                    style = {"color": "w" if value > 0.6 * most else "k", "parse_math": False}
                    text = _shortened((self.texts or [])[row][column])
                    plot.text(column, row, text, ha="center", va="center", size=7, **style)
            drawing.colorbar(image, ax=drawing.axes)
        return drawing

    def __str__(self) -> str:
        *outer, (name, rows), (_, columns) = self.axes.items()
        lines = [self.title]
        for index, panel in enumerate(self.values.reshape(-1, *self.values.shape[-2:])):
            cells = self.texts or [[f"{value:.3g}" for value in row] for row in panel]
            table = [[name, *columns], *([r, *own] for r, own in zip(rows, cells, strict=True))]
            shown = [[*map(_shortened, row)] for row in table]
            width = max(len(cell) for row in shown for cell in row)
            lines += [f"{axis} {labels[index]}" for axis, labels in outer]
            lines += [" ".join(cell.rjust(width) for cell in row) for row in shown]
        return "\n".join(lines)

    def _repr_png_(self) -> bytes:
        self.plot().savefig(picture := io.BytesIO(), format="png", dpi=80)
        return picture.getvalue()


def _label(axis: Any, name: str, labels: Sequence[Any]) -> None:
    places = range(0, len(labels), math.ceil(len(labels) / _MOST_TICKS))
    texts = [_visible(labels[place]) for place in places]
    is_upright = axis.axis_name == "x" and max(map(len, texts)) > 3
    axis.set_ticks(places, texts, size=8, rotation=90 if is_upright else 0, parse_math=False)
    axis.set_label_text(name)


def _visible(label: object) -> str:
    text = str(label).replace("\n", "\\n").replace("\t", "\\t")
    return "\N{MIDDLE DOT}" * len(text) if text.isspace() else text


def _shortened(label: object) -> str:
    text = _visible(label)
    return text if len(text) <= _LETTERS_IN_A_CELL else f"{text[: _LETTERS_IN_A_CELL - 2]}.."


def by_layer(title: str, rows: Mapping[Any, Any], name: str, labels: Sequence[Any] = ()) -> Heatmap:
    """From each layer's row. By default the columns are numbered."""
    values = np.full((len(rows), max(map(len, rows.values()))), np.nan, "float32")
    for place, row in zip(values, rows.values(), strict=True):
        place[: len(row)] = row
    return Heatmap(title, values, {"layer": [*rows], name: [*(labels or range(values.shape[1]))]})


def token_labels(model: Any, token_ids: Any) -> list[str]:
    """Each token's text, or without a tokenizer its id."""
    tokenizer = model.tokenizer
    return [tokenizer.decode([int(token)]) if tokenizer else str(token) for token in token_ids]
