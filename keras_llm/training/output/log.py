"""A run's record: a CSV row for each step, a plot of it, and any events for TensorBoard."""

import contextlib
import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_llm.data.folders import LOG_COLUMNS, is_log
from keras_llm.utils.outputs import staged_file
from keras_llm.utils.plots import figure

Row = dict[str, float]


class Log:
    """Of several processes, only the first `writes`."""

    def __init__(
        self, folder: Path, kept_steps: int, writes: bool, more: Sequence[str] = ()
    ) -> None:
        self.columns = list(dict.fromkeys([*LOG_COLUMNS, *more, "mfu"]))
        self.folder = folder if writes else None
        self.rows: list[Row] = []
        self._board: Any = None
        if kept_steps and (folder / "log.csv").is_file():
            self.rows = _read(folder / "log.csv", kept_steps)
        if writes:
            with staged_file(folder / "log.csv") as new:
                self._append(new, self.rows, header=True)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        if self.folder:
            self._append(self.folder / "log.csv", [row], header=False)
        for name in row.keys() - {"step"} if self._board else ():
            self._board.add_scalar(name, row[name], row["step"])

    @contextlib.contextmanager
    def sent_to_tensorboard(self, folder: str) -> Iterator[None]:
        """It is told to forget the steps that a resumed run takes again."""
        from tensorboardX import SummaryWriter

        following = int(self.rows[-1]["step"]) + 1 if self.rows else 1
        with SummaryWriter(folder, purge_step=following, flush_secs=10) as self._board:
            yield

    def column(self, name: str) -> list[float]:
        return [row[name] for row in self.rows if name in row]

    def plot(self) -> None:
        if not self.folder:
            return
        name = "reward" if "reward" in self.columns else "loss"  # GRPO's loss shows no progress
        with figure(self.folder / "loss.png") as drawing:
            axes = drawing.subplots()
            axes.plot(self.column("step"), self.column(name), linewidth=1, label="training")
            if validated := [row["step"] for row in self.rows if f"val_{name}" in row]:
                axes.plot(validated, self.column(f"val_{name}"), "o-", label="validation")
            axes.set(xlabel="Step", ylabel=name.capitalize())
            axes.grid(alpha=0.3)
            axes.legend()

    def _append(self, path: Path, rows: list[Row], header: bool) -> None:
        with path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.columns)
            if header:
                writer.writeheader()
            writer.writerows({name: f"{value:.9g}" for name, value in row.items()} for row in rows)


def _read(path: Path, steps: int) -> list[Row]:
    """Of the first `steps`. Later ones will be done again."""
    rows: list[Row] = []
    with contextlib.suppress(ValueError, TypeError, KeyError, csv.Error):
        with path.open(newline="", encoding="utf-8-sig") as file:
            for cells in csv.DictReader(file):
                if float(cells["step"]) > steps:
                    break
                rows.append({name: float(cell) for name, cell in cells.items() if cell != ""})
                if rows[-1]["step"] == steps:
                    return rows
        if not rows and is_log(path):
            return rows
    raise ValueError(f"{path} is damaged. Delete it to resume without the earlier steps' record.")
