"""The one training loop. It logs, validates, checkpoints, and stops at a bad loss."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import keras

from keras_llm.backends import backend
from keras_llm.training.batches import Batches, of_all_processes
from keras_llm.training.callbacks import UserCallbacks
from keras_llm.training.output.log import Log, Row
from keras_llm.training.output.state import Progress
from keras_llm.training.output.state_writer import StateWriter
from keras_llm.training.output.utilisation import Utilisation
from keras_llm.training.step import Step
from keras_llm.utils.progress import progress_bar

_SHOWN = ("loss", "accuracy", "reward", "val_perplexity", "val_accuracy", "val_reward")


@dataclass
class Loop:
    """Runs the steps. Keras' `fit` prefetches, and GRPO's batches need the latest weights."""

    step: Step
    batches: Batches
    progress: Progress
    log: Log
    utilisation: Utilisation
    guests: UserCallbacks
    checkpoints: StateWriter
    save_best: Callable[[], None]

    def run(self) -> None:
        settings, self._passes = self.batches.settings, 0
        passes = (settings.steps - self.progress.step) * settings.accumulation
        callbacks = keras.callbacks.CallbackList(
            self.guests.others, model=self.step, epochs=1, steps=passes, verbose=0
        )
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)
        try:
            with contextlib.closing(self.checkpoints):
                logs = self._steps(callbacks)
        except FloatingPointError as error:
            self.log.plot()
            raise FloatingPointError(self._stopped(error, "Try a lower learning rate")) from error
        except Exception as error:
            if not backend.has_lost_a_process(error):
                raise
            backend.leave_processes()
            cause, advice = "Another process was lost", "Start them all again with --resume"
            raise ConnectionError(self._stopped(cause, advice)) from error
        callbacks.on_epoch_end(0, logs)
        callbacks.on_train_end(logs)

    def _stopped(self, cause: object, advice: str) -> str:
        saved = self.checkpoints.saved_step
        kept = f"The checkpoint of step {saved} is kept" if saved else "There was no checkpoint yet"
        step = self.progress.step + 1
        return f"{cause} at step {step}, so training has stopped. {kept}. {advice}."

    def _steps(self, callbacks: keras.callbacks.CallbackList) -> Row:
        total, logs, shown = self.batches.settings.steps, Row(), dict[str, str]()
        with progress_bar(self.batches.verbose, total, "step", initial=self.progress.step) as bar:
            bar.set_postfix_str("the first step compiles" if backend.compiles_shapes else "")
            while self.progress.step < total and not self.step.stop_training:
                logs = self._update(callbacks)
                shown |= {k.replace("_", " "): f"{logs[k]:.4g}" for k in _SHOWN if k in logs}
                shown["tokens/s"] = f"{logs['tokens_per_second']:,.0f}"
                bar.set_postfix(shown | {"MFU": f"{logs['mfu']:.0%}"}, refresh=False)
                bar.update()
        self.checkpoints.commit_if_written(wait=True)
        return logs

    def _update(self, callbacks: keras.callbacks.CallbackList) -> Row:
        started, totals, logs = time.perf_counter(), Counter[str](), Row()
        batches, lengths, about = self.batches.of_step(self.progress.step)
        about["learning_rate"] = float(backend.to_numpy(self.step.optimizer.learning_rate))
        for index, batch in enumerate(batches, 1):
            callbacks.on_train_batch_begin(self._passes)
            logs = of_all_processes(self.step.train_on_batch(batch, return_dict=True))
            totals.update(logs)
            if not math.isfinite(totals["loss"]):
                raise FloatingPointError(f"The loss is {totals['loss']}")
            if index == len(batches):
                row = {name: total / len(batches) for name, total in totals.items()} | about
                seconds = time.perf_counter() - started
                row["tokens_per_second"] = round(sum(lengths) / seconds)
                row["mfu"] = round(self.utilisation(lengths, seconds), 4)
                logs = self._record(row) | logs
            callbacks.on_train_batch_end(self._passes, logs)
            self._passes += 1
        return logs

    def _record(self, row: Row) -> Row:
        settings, step = self.batches.settings, self.progress.step + 1
        row = {"step": step, **row}
        last = step == settings.steps
        if self.batches.validates and (last or step % settings.eval_every == 0):
            row |= self._validate()
        self.log.add(row)
        self.progress.step = step
        stops = self.guests.should_stop(self.log.rows)
        if last or stops or step % settings.checkpoint_every == 0:
            self.checkpoints.save(self.progress)
            self.log.plot()
        self.checkpoints.commit_if_written()
        return row

    def _validate(self) -> Row:
        row, watched = self.batches.validate(self.step), self.batches.watched
        if not math.isfinite(loss := row[watched] if watched == "val_loss" else -row[watched]):
            raise FloatingPointError(f"The validation loss is {loss}")
        if self.progress.best_loss is None or loss < self.progress.best_loss:
            self.save_best()
            self.progress.best_loss = loss
        return row
