"""How keys and values are stored in each `kv_cache_dtype`.

In `q8`, an entry is its numbers as bytes, and then a byte for each 32 of them with their scale.
That is a small float: its value `e` stands for `2 ** (e // 8) * (1 + e % 8 / 8)`.
"""

import math

import keras
from keras import ops

from keras_llm.backends import Tensor

_GROUP = 32
# XLA on a CPU would widen a whole pool of bfloat16 to write one token, so that is kept as its bits.
_STORED_AS = {"bfloat16": "int16", "q8": "int8"}


def stored_as(dtype: str, width: int) -> tuple[int, str]:
    """The width and the dtype of an entry in the pool."""
    scales = width // math.gcd(width, _GROUP) if dtype == "q8" else 0
    return width + scales, _STORED_AS.get(dtype, dtype)


def encode(x: Tensor, dtype: str) -> Tensor:
    if dtype != "q8":
        x = ops.cast(x, dtype)
        return ops.view(x, "int16") if dtype == "bfloat16" else x
    groups = _in_groups(x)
    step = ops.maximum(ops.max(ops.abs(groups), axis=-1) / 127, 2.0**-16)
    power = ops.floor(ops.log2(step))
    scales = ops.clip(8 * power + ops.ceil(8 * (step / ops.exp2(power) - 1)), -128, 127)
    codes = ops.clip(ops.round(groups / _scale(scales)), -127, 127)
    return ops.cast(ops.concatenate([ops.reshape(codes, x.shape), scales], axis=-1), "int8")


def decode(stored: Tensor, width: int) -> Tensor:
    match keras.backend.standardize_dtype(stored.dtype):
        case "int16":
            return ops.view(stored, "bfloat16")
        case "int8":
            codes, scales = stored[..., :width], ops.cast(stored[..., width:], "float32")
            return ops.reshape(_in_groups(codes) * _scale(scales), codes.shape)
    return stored


def _in_groups(x: Tensor) -> Tensor:
    return ops.reshape(ops.cast(x, "float32"), (*x.shape[:-1], -1, math.gcd(x.shape[-1], _GROUP)))


def _scale(e: Tensor) -> Tensor:
    power = ops.floor(e / 8)
    return (ops.exp2(power) * (1 + e / 8 - power))[..., None]
