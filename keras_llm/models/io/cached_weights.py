"""Gives a quantized model the weights that an earlier start left in the weight cache."""

import functools
import hashlib
import json
import math
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_llm.architecture.quantization import Quantization
from keras_llm.backends import backend
from keras_llm.checkpoints import weight_cache
from keras_llm.checkpoints.base import Checkpoint
from keras_llm.families import FAMILIES
from keras_llm.models.decoder import Decoder
from keras_llm.utils.files import source_digest

_OWN_FAMILIES = tuple(FAMILIES.values())  # another's code could change unnoticed


def entry_for(
    checkpoint: Checkpoint, quantization: Quantization, dtype: Any
) -> weight_cache.Entry | None:
    """The model's entry in the weight cache. None if such a model is not kept."""
    is_own = any(checkpoint.config.family is family for family in _OWN_FAMILIES)
    is_on_cpu = backend.device() == "cpu" and not keras.distribution.distribution()
    if not (quantization and is_own and is_on_cpu and weight_cache.limit()):
        return None
    files = sorted({file.resolve() for file in checkpoint.files()})
    stats = [file.stat() for file in files]
    # Where times are whole seconds, a file that is this new could change and keep its time.
    if any(s.st_mtime.is_integer() and abs(time.time() - s.st_mtime) < 3 for s in stats):
        return None
    names, config = [*map(str, files)], checkpoint.config
    variant = names, quantization, getattr(dtype, "name", dtype), config.architecture.headless
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    key = _digest(variant, stamps, config.fields, source_digest())
    formats = {part.format.name for parts in quantization.values() for part in parts}
    label = ", ".join(sorted(formats))
    return weight_cache.Entry(_digest(variant), key, checkpoint.name, label, names)


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:32]


def _variables(decoder: Decoder) -> Iterator[tuple[keras.Variable, bool]]:
    """Each with whether it is part of a quantized matrix."""
    for weight in decoder.table():
        matrix = decoder.quantized(weight)
        for variable in matrix.weights if matrix else [decoder.weight(weight.path)]:
            yield variable, bool(matrix)


def _sizes(decoder: Decoder) -> list[int]:
    return [math.prod(v.shape) * np.dtype(v.dtype).itemsize for v, _ in _variables(decoder)]


def take(decoder: Decoder, arrays: list[np.ndarray] | None) -> bool:
    """Give the decoder these arrays as its weights. False if they do not fit it."""
    if arrays is None or [*map(len, arrays)] != _sizes(decoder):
        return False
    for (variable, is_quantized), array in zip(_variables(decoder), arrays, strict=True):
        value = array.view(variable.dtype).reshape(variable.shape)
        if is_quantized:
            backend.adopt(variable, value)
        else:  # a backend may hold floats in another order
            backend.fill(variable, functools.partial(np.copyto, src=value))
    return True


def keep(decoder: Decoder, entry: weight_cache.Entry) -> None:
    arrays = (backend.to_numpy(variable) for variable, _ in _variables(decoder))
    weight_cache.write(entry, arrays, sum(_sizes(decoder)))
