"""The callback that watches a run: it logs, validates, checkpoints and stops at a bad loss."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from tqdm.auto import tqdm

from keras_llm.backends import backend
from keras_llm.training.batches import Batches
from keras_llm.training.callbacks import Guests
from keras_llm.training.log import Log, Row
from keras_llm.training.optimizer import WarmupCosine
from keras_llm.training.state import Progress, save_state


class Monitor(keras.callbacks.Callback):
    def __init__(
        self,
        batches: Batches,
        progress: Progress,
        log: Log,
        checkpoint: Path,
        save_best: Callable[[], None],
        guests: Guests,
        verbose: bool,
    ) -> None:
        super().__init__()
        self.batches, self.settings, self.progress = batches, batches.settings, progress
        self.log, self.checkpoint, self.save_best = log, checkpoint, save_best
        self.validation, self.saved_step = batches.validation(), progress.step
        self.guests = guests
        self.losses: list[float] = []
        self.bar = tqdm(
            total=self.settings.steps,
            initial=progress.step,
            unit="step",
            disable=not (verbose and backend.is_first_process()),
            mininterval=0.1 if sys.stderr.isatty() else 15,
        )
        self.shown: dict[str, str] = {}

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self.losses:
            self.started = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.losses.append(backend.mean_over_processes(float(logs["loss"])))
        if not math.isfinite(self.losses[-1]):
            raise FloatingPointError(f"The loss is {self.losses[-1]}")
        if self.guests.others:
            _ = self.model  # on JAX, this hands the weights back, so that a callback can use them
        if len(self.losses) < self.settings.accumulation:
            return
        tokens = sum(len(row) - 1 for row in self.batches.rows_of(self.progress.step))
        step, settings = self.progress.step + 1, self.settings
        row = {
            "step": step,
            "loss": sum(self.losses) / len(self.losses),
            "tokens_per_second": round(tokens / (time.perf_counter() - self.started)),
            "learning_rate": float(WarmupCosine(settings).at(step)),
        }
        self.losses, last = [], step == settings.steps
        if self.validation and (last or step % settings.eval_every == 0):
            row["val_loss"] = logs["val_loss"] = self._validate()
        self.log.add(row)
        self._show(row)
        self.progress.step = step
        stops = self.guests.review(self.log.rows)
        if last or stops or step % settings.checkpoint_every == 0:
            save_state(self.checkpoint, self.model, self.progress)
            self.saved_step = step
            self.log.plot()

    def _validate(self) -> float:
        losses = [self.model.test_on_batch(b, return_dict=True)["loss"] for b in self.validation]
        loss = backend.mean_over_processes(float(sum(losses)))
        if not math.isfinite(loss):
            raise FloatingPointError(f"The validation loss is {loss}")
        if self.progress.best_loss is None or loss < self.progress.best_loss:
            self.save_best()
            self.progress.best_loss = loss
        return loss

    def _show(self, row: Row) -> None:
        self.shown |= {"loss": f"{row['loss']:.3f}", "tokens/s": f"{row['tokens_per_second']:,}"}
        if "val_perplexity" in row:
            self.shown["val perplexity"] = f"{row['val_perplexity']:.4g}"
        self.bar.set_postfix(self.shown, refresh=False)
        self.bar.update()
