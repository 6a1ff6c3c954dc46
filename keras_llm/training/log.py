"""A run's record: a CSV row for each step, and a plot of it."""

from __future__ import annotations

import csv
import math
from pathlib import Path

from keras_llm.files import staged
from keras_llm.plots import figure

COLUMNS = ("step", "loss", "learning_rate", "tokens_per_second", "val_loss", "val_perplexity")
Row = dict[str, float]


class Log:
    """`folder` is None in every process but the first, which alone writes."""

    def __init__(self, folder: Path | None, kept_steps: int) -> None:
        self.folder = folder
        self.rows: list[Row] = []
        if folder is None:
            return
        if kept_steps and (folder / "log.csv").is_file():
            with (folder / "log.csv").open(newline="", encoding="utf-8-sig") as file:
                earlier = list(csv.DictReader(file))[:kept_steps]  # later steps will be done again
            self.rows = [{k: float(v) for k, v in row.items() if v} for row in earlier]
        with staged(folder) as new:
            _append(new / "log.csv", self.rows, header=True)

    def add(self, row: Row) -> None:
        if "val_loss" in row:
            row["val_perplexity"] = math.exp(min(row["val_loss"], 700))
        self.rows.append(row)
        if self.folder:
            _append(self.folder / "log.csv", [row], header=False)

    def column(self, name: str) -> list[float]:
        return [row[name] for row in self.rows if name in row]

    def plot(self) -> None:
        if not self.folder:
            return
        with figure(self.folder / "loss.png") as drawing:
            axes = drawing.subplots()
            axes.plot(self.column("step"), self.column("loss"), linewidth=1, label="training")
            if validated := [row["step"] for row in self.rows if "val_loss" in row]:
                axes.plot(validated, self.column("val_loss"), "o-", label="validation")
            axes.set(xlabel="Step", ylabel="Loss (nats per token)")
            axes.grid(alpha=0.3)
            axes.legend()


def _append(path: Path, rows: list[Row], header: bool) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS)
        if header:
            writer.writeheader()
        writer.writerows({name: f"{value:.9g}" for name, value in row.items()} for row in rows)
