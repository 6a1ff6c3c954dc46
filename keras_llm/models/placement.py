"""Which dtype a model gets on the present device, and whether it fits there."""

import gc
import math
import warnings
from typing import Any

import keras

from keras_llm.architecture.parameters import count_parameters, weights
from keras_llm.architecture.quantization import (
    MODES,
    Quantization,
    choose_quantization,
    model_bytes,
)
from keras_llm.architecture.sharding import held_by_device
from keras_llm.backends import backend
from keras_llm.families import ModelConfig
from keras_llm.models.distribution import Sharded, parts_of_batch
from keras_llm.utils.memory import total_memory

AS_STORED = object()  # the narrowest dtype that holds every tensor exactly, on any device
TO_TRAIN = object()  # float32 weights, computed with in the device's best 16 bits
TO_ADAPT = object()  # frozen weights in those 16 bits
CHOICES = (AS_STORED, TO_TRAIN, TO_ADAPT)


def choose_dtype(asked: Any, config: ModelConfig, main: str, all_stored: set[str]) -> Any:
    """`main` is the dtype of most of the checkpoint's weights."""
    if asked is AS_STORED:
        return next(iter(all_stored)) if len(all_stored) == 1 else "float32"
    if asked not in ("auto", TO_TRAIN, TO_ADAPT):
        return asked
    if (policy := keras.config.dtype_policy().name) != "float32":
        return policy
    wanted = {TO_TRAIN: "mixed_bfloat16", TO_ADAPT: "bfloat16"}.get(asked, main)
    chosen = _well_computed(wanted.removeprefix("mixed_"), config)
    return f"mixed_{chosen}" if wanted.startswith("mixed_") and chosen != "float32" else chosen


def _well_computed(dtype: str, config: ModelConfig) -> str:
    if backend.device() == "cpu" or dtype not in ("bfloat16", "float16"):
        return "float32"
    device = backend.describe_device()
    fine = {
        "bfloat16": device.computes_bfloat16,
        "float16": device.kind != "tpu" and not config.family.overflows_float16,
    }
    return next((each for each in (dtype, *fine) if fine[each]), "float32")


def warn_of_dtype(config: ModelConfig, policy: keras.DTypePolicy) -> None:
    if config.family.overflows_float16 and policy.compute_dtype == "float16":
        warnings.warn(
            f"{config.family.name} can overflow float16. Use bfloat16 or float32.", stacklevel=3
        )
    if policy.compute_dtype == "bfloat16" and backend.device() != "cpu":
        device = backend.describe_device()
        if not device.computes_bfloat16:
            warnings.warn(
                f'{device.name} only emulates bfloat16, which is slow. Use dtype="auto".',
                stacklevel=3,
            )


def check_memory(config: ModelConfig, dtype: Any, quantization: Quantization) -> None:
    dtype, architecture = keras.dtype_policies.get(dtype).variable_dtype, config.architecture
    shards = _shards(config)
    needed = model_bytes(architecture, quantization, dtype) / (1 if quantization else shards)
    if needed <= _room()[1]:
        return
    gc.collect()  # a model that was dropped holds its memory until then
    holder, room = _room()
    if needed <= room:
        return
    narrow = _well_computed("bfloat16", config)
    sizes = {f'dtype="{narrow}"': model_bytes(architecture, {}, narrow) / shards}
    for name in MODES:
        sizes[f'quantize="{name}"'] = model_bytes(
            architecture, choose_quantization(architecture, name)
        )
    advice = "Use a smaller model."
    if fitting := next((option for option, size in sizes.items() if size <= room), None):
        advice = f"Try {fitting}, which needs {sizes[fitting] / 2**30:,.1f} GiB."
    raise ValueError(
        f"The {count_parameters(architecture):,} parameters of this config need "
        f"{needed / 2**30:,.1f} GiB {'when quantized' if quantization else f'in {dtype}'}, and "
        f"{holder.format(f'{room / 2**30:,.1f} GiB')}. {advice}"
    )


def _room() -> tuple[str, float]:
    if backend.device() == "cpu":
        return "this machine has {}", total_memory()
    device = backend.describe_device()
    free = math.inf if device.free_bytes is None else device.free_bytes
    return f"the {device.name} has {{}} free", free


def _shards(config: ModelConfig) -> float:
    """By what factor an accelerator's part of the weights is less than all of them."""
    distribution = keras.distribution.distribution()
    if backend.device() == "cpu" or not isinstance(distribution, keras.distribution.ModelParallel):
        return 1
    if not isinstance(distribution, Sharded):
        return math.prod(distribution.device_mesh.shape) / parts_of_batch()
    table = list(weights(config.architecture))
    return held_by_device(table, {}) / held_by_device(table, distribution.sizes)
