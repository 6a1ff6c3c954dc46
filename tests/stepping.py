"""Single training steps on given rows."""

from types import SimpleNamespace

import keras

from keras_llm.data.images import ImageStore
from keras_llm.training.batches import Batches
from keras_llm.training.objectives import Objective
from keras_llm.training.settings import read_settings
from keras_llm.training.step import Step


class Rows:
    """Stands for a corpus. With `apart`, no two of its texts share a row."""

    def __init__(self, examples, apart=False):
        self.examples = [each if isinstance(each, tuple) else (each,) for each in examples]
        self.layout = SimpleNamespace(packed=apart)
        self.images = ImageStore(None)

    def overhang(self):
        return 0

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        return self.examples[index]


def settings(**given):
    defaults = {"steps": 1, "batch_size": 2, "learning_rate": 1e-2, "weight_decay": 0.1}
    return read_settings(given, defaults | {"validation_fraction": 0}, given.get("context", 32))


def by_sgd(model, chosen, objective=Objective(), balancing=0.0, remat=False):
    """With a rate of 1, the weights fall by their gradients."""
    step = Step(model, balancing, remat, objective)
    accumulation = chosen.accumulation if chosen.accumulation > 1 else None
    optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=accumulation)
    step.compile(optimizer, jit_compile=keras.config.backend() == "jax")
    return step


def losses_of(step, batches):
    """For each step, the mean over its passes."""
    batches.prepare(step, {})
    each = (
        [float(step.train_on_batch(batch, return_dict=True)["loss"]) for batch in passes]
        for passes, *_ in map(batches.of_step, range(batches.settings.steps))
    )
    return [sum(losses) / len(losses) for losses in each]


def sgd_step(model, rows, balancing=0.0, remat=False, apart=False, **given):
    batches = Batches(Rows(rows, apart), None, chosen := settings(**given), model._decoder)
    return losses_of(by_sgd(model, chosen, Objective(), balancing, remat), batches)[0]
