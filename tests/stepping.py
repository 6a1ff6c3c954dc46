"""Single training steps on given rows."""

import keras

from keras_llm.training.batches import Batches
from keras_llm.training.objective import Objective
from keras_llm.training.settings import read_settings


class Rows(list):
    """Stands for a corpus."""

    @property
    def longest(self):
        return max(24, *(len(row) - 1 for row in self))


def settings(**given):
    defaults = {"steps": 1, "batch_size": 2, "learning_rate": 1e-2, "weight_decay": 0.1}
    return read_settings(given, defaults | {"validation_fraction": 0}, 24)


class Losses(keras.callbacks.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, batch, logs):
        self.values.append(float(logs["loss"]))


def sgd_step(model, rows, balancing=0.0, remat=False, **given):
    """With a rate of 1, the weights fall by their gradients."""
    objective, chosen = Objective(model, balancing, remat), settings(**given)
    accumulation = chosen.accumulation if chosen.accumulation > 1 else None
    optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=accumulation)
    objective.compile(optimizer, jit_compile=False if keras.config.backend() != "jax" else "auto")
    objective.fit(
        Batches(Rows(rows), chosen, 0), shuffle=False, verbose=0, callbacks=[seen := Losses()]
    )
    return seen.values[0]
