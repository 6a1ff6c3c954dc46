"""A user's callbacks, in a run that they take for one epoch."""

import statistics
from collections.abc import Sequence

import keras
from keras.callbacks import Callback, EarlyStopping

from keras_llm.training.output.log import Row

_SCHEDULE = "the rate follows learning_rate and warmup_steps"
_REFUSED = {
    keras.callbacks.ReduceLROnPlateau: _SCHEDULE,
    keras.callbacks.LearningRateScheduler: _SCHEDULE,
    keras.callbacks.SwapEMAWeights: "the optimizer keeps no average",
    keras.callbacks.BackupAndRestore: "use checkpoint_every and resume",
}
_WATCHABLE = ("loss", "val_loss", "val_perplexity", "val_accuracy", "val_reward")


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    for callback in callbacks:
        name = type(callback).__name__
        if reason := next((r for kind, r in _REFUSED.items() if isinstance(callback, kind)), None):
            raise ValueError(f"{name} would have no effect: {reason}.")
        saves = isinstance(callback, keras.callbacks.ModelCheckpoint)
        if saves and not callback.save_weights_only:
            raise ValueError(f"{name} cannot save a run. Use checkpoint_every, and best/.")
        if saves and callback.save_best_only and callback.save_freq == "epoch":
            raise ValueError(f"{name} would see only the last step. The run keeps best/ itself.")
        if isinstance(callback, EarlyStopping) and callback.monitor not in _WATCHABLE:
            raise ValueError(f"{name} can monitor {', '.join(_WATCHABLE)}; not {callback.monitor}.")
        if (watched := getattr(callback, "monitor", None)) in _WATCHABLE[
            2:
        ] and callback.mode == "auto":
            mode = "min" if watched == "val_perplexity" else "max"
            raise ValueError(f'{name} needs mode="{mode}" to monitor {watched}.')


class UserCallbacks:
    """The user's Keras callbacks. For `EarlyStopping`, every `interval` steps are an epoch."""

    def __init__(
        self, callbacks: Sequence[Callback], interval: int, patience: int | None, watched: str
    ) -> None:
        if patience:
            mode = "min" if watched == "val_loss" else "max"
            callbacks = [*callbacks, EarlyStopping(watched, patience=patience, mode=mode)]
        self.stoppers = [each for each in callbacks if isinstance(each, EarlyStopping)]
        self.others = [each for each in callbacks if not isinstance(each, EarlyStopping)]
        self.interval = interval

    def check(self, validates: bool, resuming: bool) -> None:
        for stopper in self.stoppers:
            if stopper.monitor != "loss" and not validates:
                raise ValueError(
                    f"patience or EarlyStopping monitors {stopper.monitor}, and no row is held "
                    "out. Raise validation_fraction, or give a validation file or more data."
                )
            if resuming and stopper.restore_best_weights:
                raise ValueError(
                    "EarlyStopping cannot restore_best_weights in a resumed run. They are in best/."
                )

    def begin(self, step: keras.Model, rows: Sequence[Row]) -> bool:
        """Go over the steps of a resumed run again. True if it had stopped."""
        self.step, step.stop_training = step, False
        for stopper in self.stoppers:
            stopper.set_model(step)
            stopper.on_train_begin()
        return any(self.should_stop(rows, end) for end in range(1, len(rows) + 1))

    def should_stop(self, rows: Sequence[Row], end: int | None = None) -> bool:
        """After the step of `rows[:end][-1]`. True if the run is to stop."""
        end = end or len(rows)
        epoch, rest = divmod(int(rows[end - 1]["step"]), self.interval)
        if self.stoppers and not rest:
            losses = [row["loss"] for row in rows[max(end - self.interval, 0) : end]]
            logs = rows[end - 1] | {"loss": statistics.fmean(losses)}
            for stopper in self.stoppers:
                stopper.on_epoch_end(epoch - 1, logs)
        return self.step.stop_training

    def end(self) -> None:
        for stopper in self.stoppers:
            stopper.on_train_end()
