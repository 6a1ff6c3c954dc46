"""What a user may choose of a model's KV cache."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from keras_llm.utils.units import parse_bytes

DTYPES = ("float32", "bfloat16", "float16", "q8")


@dataclass(frozen=True)
class CacheSettings:
    """Each is as `from_pretrained` describes it. Sizes are in bytes, and None is the default."""

    kv_cache_memory: int | None = None
    kv_cache_dtype: str | None = None
    prompt_cache: Path | None = None
    prompt_cache_size: int | None = None

    @classmethod
    def of(cls, *typed: Any) -> Self:
        return cls(*map(checked, NAMES, typed))


NAMES = tuple(field.name for field in fields(CacheSettings))


def checked(name: str, value: Any) -> Any:
    """One setting, from what a user typed."""
    if value is None:
        return None
    if name == "prompt_cache":
        folder = Path(value).expanduser().absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it reveals the prompts
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"prompt_cache is {folder}, which cannot be written to.")
        return folder
    if name != "kv_cache_dtype":
        is_bytes = str(value).isdecimal() and int(value) >= 2**12  # a bare 4 is not meant as bytes
        return int(value) if is_bytes else parse_bytes(value, name)
    if value not in DTYPES:
        raise ValueError(f"kv_cache_dtype is {value!r}, but must be one of {', '.join(DTYPES)}.")
    return value
