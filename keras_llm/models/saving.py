"""Writes a model as a Hugging Face folder."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_llm.backends import backend
from keras_llm.checkpoints.adapters import CONFIG as ADAPTER_CONFIG
from keras_llm.checkpoints.adapters import merged
from keras_llm.checkpoints.table import weight_table
from keras_llm.checkpoints.writer import checkpoint_files, write_tensors
from keras_llm.models.quantizing import describe_quantization
from keras_llm.parameters import Weight, weights
from keras_llm.support.files import write_json
from keras_llm.support.outputs import Inputs, claimed
from keras_llm.text.tokenizer import is_as_we_save, tokenizer_files

if TYPE_CHECKING:
    from keras_llm.models.causal_lm import CausalLM

DTYPES = ("float32", "bfloat16", "float16")
# They describe the files that the model came from, and not the ones written here.
_STALE_FIELDS = (
    "torch_dtype quantization_config auto_map _name_or_path transformers_weights".split()
)


def save_pretrained(
    model: CausalLM,
    folder: Path,
    dtype: str | None = None,
    max_shard_size: float = 2.0,
    inputs: Inputs = (),
) -> None:
    def owned(folder: Path) -> list[Path]:
        earlier = checkpoint_files(folder)
        replaced = model.tokenizer and (earlier or is_as_we_save(folder))
        return earlier + (tokenizer_files(folder) if replaced else [])

    if not backend.is_first_process():
        return write_pretrained(model, None, dtype, max_shard_size)
    with claimed(folder, inputs) as output, output.staged(owned) as new:
        refuse_adapter_in(folder)
        write_pretrained(model, new, dtype, max_shard_size)


def refuse_adapter_in(folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).exists():
        raise FileExistsError(
            f"{folder} holds an adapter, which loading would add to a model saved beside it. "
            "Choose another output."
        )


def write_pretrained(
    model: CausalLM, folder: Path | None, dtype: str | None = None, max_shard_size: float = 2.0
) -> None:
    """Into an empty folder, which is None in every process but the first.

    Adapters that are being trained are merged into what is written, and not into the model.
    """
    if dtype not in (None, *DTYPES):
        raise ValueError(f"dtype is {dtype!r}, but must be one of {', '.join(DTYPES)}.")
    if not isinstance(max_shard_size, int | float) or not max_shard_size > 0:
        raise ValueError(f"max_shard_size is {max_shard_size!r}, but must be gigabytes, above 0.")
    if describe_quantization(model._decoder):
        raise ValueError(
            "transformers cannot read Keras' quantised weights. Save this model as a .keras file, "
            "or call save_pretrained before quantize."
        )

    adapter = model._decoder.attached.snapshot() if model._decoder.attached else {}
    links = {
        w.path: each
        for w, each in weight_table(model._config.architecture, model._config.family.tensors)
    }

    def value_of(weight: Weight) -> np.ndarray:
        return merged(model._decoder.value(weight), links[weight.path], adapter)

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

    if folder is None:
        for weight in table:  # the first process gathers each weight's shards from the others
            read(weight)
        return
    write_tensors(folder, model._config, read, int(max_shard_size * 1e9))
    write_description(model, folder, dtypes[table[0].path])


def write_description(model: CausalLM, folder: Path, dtype: str) -> None:
    """Every file but the weights."""
    write_json(folder / "config.json", _exported_config(model, dtype))
    write_text_settings(model, folder)


def fits(value: np.ndarray, dtype: str) -> bool:
    return value.dtype == dtype or np.array_equal(value.astype(dtype).astype(value.dtype), value)


def _exported_config(model: CausalLM, dtype: str) -> dict[str, Any]:
    config = model._config
    fields = {name: value for name, value in config.fields.items() if name not in _STALE_FIELDS}
    if (config.get("pad_token_id") or 0) >= config.architecture.vocab_size:
        fields["pad_token_id"] = None  # a family's default, which a small vocabulary may lack
    return fields | {"architectures": [config.family.transformers_class], "dtype": dtype}


def write_text_settings(model: CausalLM, folder: Path) -> None:
    """The tokenizer, and the generation config, from which alone transformers takes end tokens."""
    if model.tokenizer:
        model.tokenizer._write(folder)
    end = model._config.get("eos_token_id")
    fields = ({} if end is None else {"eos_token_id": end}) | dict(model.generation_config)
    write_json(folder / "generation_config.json", fields)
