"""A run's optimizer: by default AdamW as language models use it, with warm-up and a cosine."""

import math
from collections.abc import Sequence

import keras
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.training.settings import Settings

FINAL_SHARE = 0.1
# Muon is for the blocks' projections and their adapters. The head, routers and the like get AdamW.
_NOT_FOR_MUON = r"^(?!.*_proj(_with_mqa)?(/kernel|_[ab])$)"


class WarmupCosine(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __call__(self, passes: Tensor) -> Tensor:
        # Keras counts micro-batches here, not updates.
        return self.at(ops.cast(passes, "int32") // self.settings.accumulation + 1)

    def at(self, step: Tensor) -> Tensor:
        """The rate of a step, counted from 1."""
        s, step = self.settings, ops.cast(step, "float32")
        progress = ops.maximum(step - s.warmup_steps, 0) / max(s.steps - s.warmup_steps, 1)
        cosine = FINAL_SHARE + (1 - FINAL_SHARE) * (1 + ops.cos(math.pi * progress)) / 2
        return s.learning_rate * ops.minimum(step / max(s.warmup_steps, 1), cosine)


def make_optimizer(
    settings: Settings, variables: Sequence[keras.Variable], compute_dtype: str
) -> keras.Optimizer:
    optimizer = settings.optimizer
    if not isinstance(optimizer, keras.Optimizer):
        optimizer = _named(optimizer or "adamw", settings)
        optimizer.exclude_from_weight_decay([v for v in variables if len(v.shape) < 2])
    elif optimizer.built:  # its state is of other variables
        optimizer = type(optimizer).from_config(optimizer.get_config())
    scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    inner = optimizer.inner_optimizer if scales else optimizer
    inner.gradient_accumulation_steps = settings.accumulation if settings.accumulation > 1 else None
    backend.use_dense_gradients(inner)
    if compute_dtype == "float16" and not scales:  # whose small gradients would round to zero
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, name="loss_scale")
    optimizer.build(variables)
    return optimizer


def _named(name: str, settings: Settings) -> keras.Optimizer:
    kind = type(keras.optimizers.get(name))
    own: dict[str, dict[str, object]] = {
        "adamw": {"beta_2": 0.95, "epsilon": 1e-8},
        "muon": {
            "adam_beta_2": 0.95,
            "epsilon": 1e-8,
            "adam_weight_decay": settings.weight_decay,
            "exclude_layers": [_NOT_FOR_MUON],
        },
    }
    return kind(
        learning_rate=WarmupCosine(settings),
        weight_decay=settings.weight_decay,
        global_clipnorm=1.0,
        name=name.lower(),
        **own.get(name.lower(), {}),
    )
