"""The settings of a training run."""

import json
import math
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import keras

from keras_llm.utils.extras import require
from keras_llm.utils.fields import Config

MAX_VALIDATION_ROWS, _MOST_STEPS = 256, 2**30


@dataclass(frozen=True)
class Settings:
    """Checked values, as `options.RunSettings` describes them."""

    steps: int
    batch_size: int
    learning_rate: float
    accumulation: int
    context: int
    warmup_steps: int
    weight_decay: float
    balancing: float
    validation_fraction: float
    seed: int
    remat: bool
    eval_every: int
    checkpoint_every: int
    epochs: float | None = None
    patience: int | None = None
    optimizer: str | keras.Optimizer | None = None
    tensorboard: str | None = None

    def held_out(self, examples: int) -> int:
        return min(int(examples * self.validation_fraction), MAX_VALIDATION_ROWS)

    def deciding(self) -> dict[str, Any]:
        """Those that decide the final weights, and so cannot change when a run resumes."""
        free = ("remat", "eval_every", "checkpoint_every", "epochs", "patience", "tensorboard")
        found = {name: value for name, value in vars(self).items() if name not in free}
        if isinstance(self.optimizer, keras.Optimizer):
            config = self.optimizer.get_config() | {"name": type(self.optimizer).__name__}
            config.pop("gradient_accumulation_steps", None)
            found["optimizer"] = json.dumps(config, default=lambda value: type(value).__name__)
        return found


NAMES = tuple(field.name for field in fields(Settings))
_DEFAULTS = {"accumulation": 1, "validation_fraction": 0.05, "seed": 0, "balancing": 0.001}


def read_settings(
    given: dict[str, Any], defaults: dict[str, Any], limit: int, examples: float = 0
) -> Settings:
    """None means the default. `limit` is the model's context.

    `epochs` need the number of `examples` that are trained on. Until then they allow any steps.
    """
    if unknown := [name for name in given if name not in NAMES]:
        raise TypeError(f"{unknown[0]!r} is not a setting. The settings are {', '.join(NAMES)}.")
    given, defaults = ({k: v for k, v in d.items() if v is not None} for d in (given, defaults))
    sizes = Config(given, _DEFAULTS | defaults)
    steps, epochs = sizes.count("steps", most=_MOST_STEPS), sizes.optional_number("epochs")
    if epochs and "steps" in given:
        raise ValueError("Give steps or epochs, and not both.")
    if epochs:
        drawn = sizes.count("batch_size") * sizes.count("accumulation")
        steps = min(math.ceil(epochs * examples / drawn) or _MOST_STEPS, _MOST_STEPS)
    every = min(max(steps // 10, 10), 1000)
    derived = {"warmup_steps": steps // 20, "eval_every": every, "context": min(limit, 1024)}
    config = Config(given, _DEFAULTS | derived | defaults)
    return Settings(
        steps=steps,
        batch_size=config.count("batch_size", most=2**16),
        learning_rate=config.number("learning_rate"),
        accumulation=config.count("accumulation", most=2**12),
        context=config.count("context", most=limit),
        warmup_steps=config.count("warmup_steps", least=0, most=steps),
        weight_decay=config.number("weight_decay", zero=True),
        balancing=config.number("balancing", zero=True),
        validation_fraction=config.number("validation_fraction", zero=True, most=0.5),
        seed=config.count("seed", least=0, most=2**31 - 1),
        remat=config.flag("remat"),
        eval_every=config.count("eval_every"),
        checkpoint_every=config.optional_count("checkpoint_every") or config.count("eval_every"),
        epochs=epochs,
        patience=config.optional_count("patience"),
        optimizer=_checked_optimizer(given),
        tensorboard=_checked_tensorboard(given.get("tensorboard")),
    )


def _checked_tensorboard(folder: Any) -> str | None:
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"tensorboard is {folder!r:.60}, but must be a folder.")
    require("tensorboard", "Logging to TensorBoard", "tensorboardX")
    return str(Path(folder).expanduser())


def _checked_optimizer(given: dict[str, Any]) -> Any:
    optimizer = given.get("optimizer")
    if not isinstance(optimizer, keras.Optimizer):
        if not isinstance(optimizer, str | None):
            raise TypeError(
                f"optimizer is {optimizer!r:.60}, but must be Keras' or the name of one."
            )
        keras.optimizers.get(optimizer)  # refuses an unknown name
    elif own := given.keys() & {"learning_rate", "warmup_steps", "weight_decay"}:
        raise ValueError(f"This optimizer has its own {min(own)}. Set it there, or give its name.")
    elif optimizer.gradient_accumulation_steps not in (None, given.get("accumulation")):
        raise ValueError(
            "Give accumulation, in place of the optimizer's gradient_accumulation_steps."
        )
    return optimizer
