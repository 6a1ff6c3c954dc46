"""Writes a model as a Hugging Face folder, and supports Keras' own formats."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_llm.backends import backend
from keras_llm.checkpoints.adapters import Adapter, merged
from keras_llm.checkpoints.table import weight_table
from keras_llm.checkpoints.writer import WEIGHT_FILES, write_tensors
from keras_llm.files import staged, write_json
from keras_llm.models.quantizing import describe_quantization
from keras_llm.parameters import Weight, weights
from keras_llm.text import tokenizer as tokenizer_files

if TYPE_CHECKING:
    from keras_llm.models.causal_lm import CausalLM

DTYPES = ("float32", "bfloat16", "float16")
# They describe the files that the model came from, and not the ones written here.
_STALE_FIELDS = ("torch_dtype", "quantization_config", "auto_map", "_name_or_path")


def save_pretrained(
    model: CausalLM,
    folder: Path,
    dtype: str | None = None,
    max_shard_size: float = 2.0,
    adapter: Adapter | None = None,
) -> None:
    """`adapter` is merged into what is written, and not into the model."""
    if dtype not in (None, *DTYPES):
        raise ValueError(f"dtype is {dtype!r}, but must be one of {', '.join(DTYPES)}.")
    if not isinstance(max_shard_size, int | float) or not max_shard_size > 0:
        raise ValueError(f"max_shard_size is {max_shard_size!r}, but must be gigabytes, above 0.")
    if describe_quantization(model._decoder):
        raise ValueError(
            "transformers cannot read Keras' quantised weights. Save this model as a .keras file, "
            "or call save_pretrained before quantize."
        )

    links = {
        w.path: each
        for w, each in weight_table(model._config.architecture, model._config.family.tensors)
    }

    def value_of(weight: Weight) -> np.ndarray:
        return merged(model._decoder.value(weight), links[weight.path], adapter or {})

    table = list(weights(model._config.architecture))
    dtypes = dict(model._stored_dtypes)
    if dtype or not dtypes or not all(fits(value_of(w), dtypes[w.path]) for w in table):
        dtypes = {w.path: "float32" if w.float32 else dtype or model.variable_dtype for w in table}

    def read(weight: Weight) -> np.ndarray:
        value = value_of(weight)
        with np.errstate(over="ignore"):
            narrowed = value.astype(dtypes[weight.path], copy=False)
        if narrowed.dtype == "float16" and (np.isinf(narrowed) & np.isfinite(value)).any():
            raise ValueError(f"{weight.path} has values too large for float16. Use bfloat16.")
        return narrowed

    if not backend.is_first_process():
        for weight in table:  # the first process gathers each weight's shards from the others
            read(weight)
        return
    stale = (*WEIGHT_FILES, *tokenizer_files.FILES, *tokenizer_files.FALLBACK_FILES)
    with staged(folder, supersedes=stale if model.tokenizer else WEIGHT_FILES) as new:
        write_tensors(new, model._config, read, int(max_shard_size * 1e9))
        write_description(model, new, dtypes[table[0].path])


def write_description(model: CausalLM, folder: Path, dtype: str) -> None:
    """Every file but the weights."""
    write_json(folder / "config.json", _exported_config(model, dtype))
    write_json(folder / "generation_config.json", _exported_generation_config(model))
    if model.tokenizer:
        model.tokenizer.save(folder)


def fits(value: np.ndarray, dtype: str) -> bool:
    return value.dtype == dtype or np.array_equal(value.astype(dtype).astype(value.dtype), value)


def _exported_config(model: CausalLM, dtype: str) -> dict[str, Any]:
    config = model._config
    fields = {name: value for name, value in config.fields.items() if name not in _STALE_FIELDS}
    if (config.get("pad_token_id") or 0) >= config.architecture.vocab_size:
        fields["pad_token_id"] = None  # a family's default, which a small vocabulary may lack
    return fields | {"architectures": [config.family.transformers_class], "dtype": dtype}


def _exported_generation_config(model: CausalLM) -> dict[str, Any]:
    """Where there is such a file, transformers takes the end tokens from it alone."""
    end = model._config.get("eos_token_id")
    return ({} if end is None else {"eos_token_id": end}) | dict(model.generation_config)


@contextmanager
def keras_file(model: CausalLM, filepath: Any, atomic: bool) -> Iterator[Any]:
    """A path for Keras to write the model to, in place of `filepath`."""
    with ExitStack() as stack:
        variables = [*model.weights, *getattr(getattr(model, "optimizer", None), "variables", [])]
        if remote := [v for v in variables if backend.spans_processes(v)]:
            stack.enter_context(keras.StatelessScope([(v, backend.to_numpy(v)) for v in remote]))
        if not backend.is_first_process():
            filepath = Path(stack.enter_context(TemporaryDirectory()), Path(filepath).name)
        yield stack.enter_context(_staged_file(filepath, atomic))


@contextmanager
def _staged_file(filepath: Any, wanted: bool) -> Iterator[Any]:
    """A stream or a remote address is written directly."""
    if not wanted or not isinstance(filepath, str | os.PathLike) or "://" in str(filepath):
        yield filepath
        return
    path = Path(filepath)
    with staged(path.parent) as folder:
        yield str(folder / path.name)
