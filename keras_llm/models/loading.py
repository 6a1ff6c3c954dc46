"""Makes a model from a Hub id, a Hugging Face folder or a `.keras` file."""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_llm.backends import backend
from keras_llm.checkpoints import adapters
from keras_llm.checkpoints.reader import Checkpoint
from keras_llm.checkpoints.table import Link
from keras_llm.families import ModelConfig, generation_fields, read_config
from keras_llm.models import keras_files, quantizing
from keras_llm.models.decoder import zero_weights
from keras_llm.models.origin import Origin, sample_of
from keras_llm.models.placement import AS_STORED, CHOICES, check_memory, choose_dtype
from keras_llm.models.saving import DTYPES, fits
from keras_llm.packing import FORMATS
from keras_llm.parameters import Weight, weights
from keras_llm.sizing.packed import Packing, choose_packing
from keras_llm.source import Source, warn_of_revision
from keras_llm.support.files import read_json, read_optional_json, refuse_lfs_pointer

if TYPE_CHECKING:
    from keras_llm.models.causal_lm import CausalLM

IF_LOSSLESS = object()  # quantize as "bf16" if the weights are on a CPU and that loses nothing
_READERS = min(4, os.cpu_count() or 1)
ClassFor = Callable[[ModelConfig], Any]


def load(
    class_for: ClassFor,
    name: str | os.PathLike[str],
    dtype: Any,
    revision: str | None = None,
    token: str | bool | None = None,
    load_weights: bool = True,
    quantize: Any = None,
) -> Any:
    names = ("auto", *DTYPES, "mixed_bfloat16", "mixed_float16")
    if dtype not in (*CHOICES, *names) and not isinstance(dtype, keras.DTypePolicy):
        raise ValueError(f"dtype is {dtype!r}, but must be one of {', '.join(names)}.")
    if quantize not in (None, IF_LOSSLESS, *quantizing.MODES):
        raise ValueError(
            f"quantize is {quantize!r}, but must be one of {', '.join(quantizing.MODES)}."
        )
    if quantize is IF_LOSSLESS and backend.device() != "cpu":
        quantize = None
    if os.fspath(name).endswith(".keras"):
        warn_of_revision(name, revision)
        model = _from_keras_file(class_for, Path(name).expanduser(), dtype, load_weights)
    else:
        source, adapter = _sources(name, revision, token)
        if adapter and load_weights:
            model = _with_adapter(class_for, source, adapter, dtype)
        else:
            model = _from_source(class_for, source, dtype, load_weights, quantize)
    if quantize is IF_LOSSLESS:
        quantize = "bf16" if os.fspath(name).endswith(".keras") and _is_bfloat16(model) else None
    if quantize and quantize != quantizing.mode_of(model._decoder):
        model.quantize(quantize)
    return model


def _sources(
    name: str | os.PathLike[str], revision: str | None, token: str | bool | None
) -> tuple[Source, Source | None]:
    """The checkpoint, and the adapter that transformers would add to it."""
    try:
        source = Source(name, revision, token)
    except FileNotFoundError as no_checkpoint:
        try:
            adapter = Source(name, revision, token, marker=adapters.CONFIG)
        except OSError:
            raise no_checkpoint from None
        return _base_of(adapter), adapter
    return source, source if _holds_adapter(source) else None


def _holds_adapter(source: Source) -> bool:
    source.fetch([adapters.CONFIG])
    return (source.folder / adapters.CONFIG).is_file()


def _base_of(adapter: Source) -> Source:
    settings = read_json(adapter.folder / adapters.CONFIG)
    advice = "Load the model that it was trained on, and call load_adapter."
    if not (name := settings.get("base_model_name_or_path")):
        raise ValueError(f"{adapter.name} is an adapter that names no base model. {advice}")
    try:
        base = Source(str(name), settings.get("revision"), adapter.token)
    except OSError as error:
        raise type(error)(
            f"{adapter.name} is an adapter, whose base model could not be loaded. {advice} {error}"
        ) from error
    if _holds_adapter(base):
        raise ValueError(f"{adapter.name} is an adapter, and its base holds another. {advice}")
    return base


def _with_adapter(class_for: ClassFor, source: Source, adapter: Source, dtype: Any) -> CausalLM:
    changes = adapters.read_adapter(adapter, source.config())
    model = _from_source(class_for, source, "float32" if dtype is AS_STORED else dtype, True, None)
    model._merge_adapter(changes)
    if adapter is not source:
        model.tokenizer = adapter.tokenizer() or model.tokenizer
    take_generation_config(model, adapter)
    model._source = adapter.name
    return model


def take_generation_config(model: CausalLM, adapter: Source) -> None:
    """An adapter may have taught the model other tokens to stop at."""
    adapter.fetch(["generation_config.json"])
    ends = read_optional_json(adapter.folder / "generation_config.json").get("eos_token_id")
    model._stop_also_at([end for end in keras.tree.flatten(ends) if type(end) is int])


def untie(model: CausalLM) -> None:
    """Give the head a matrix of its own. A Keras graph cannot change, so the model is made anew."""
    fields = {"tie_word_embeddings": False, "dtype": model.dtype_policy, "name": model.name}
    with zero_weights(), backend.beside(model.weights[0]):
        untied = type(model)(**model.config | fields)
    embedding, kernel, *_ = table = list(weights(untied._config.architecture))
    for weight in table:
        value = model._decoder.value(embedding if weight == kernel else weight)
        value = np.array(value.T if weight == kernel else value, order="C")
        backend.assign(untied._decoder.weight(weight.path), value)
    for name in ("tokenizer", "generation_config", "_source", "_multimodal_source"):
        setattr(untied, name, getattr(model, name))
    model.__dict__ = untied.__dict__


def _is_bfloat16(model: CausalLM) -> bool:
    decoder = model._decoder
    matrices = (weight for weight in weights(decoder.architecture) if weight.role)
    return not quantizing.mode_of(decoder) and all(
        fits(decoder.value(weight), "bfloat16") for weight in matrices
    )


def _packing_for(config: ModelConfig, quantize: Any) -> Packing:
    name = "bf16" if quantize is IF_LOSSLESS else quantize
    return choose_packing(config.architecture, name) if name in FORMATS else {}


def _from_source(
    class_for: ClassFor, source: Source, dtype: Any, load_weights: bool, quantize: Any
) -> CausalLM:
    config = source.config()
    cls = class_for(config)
    if source.on_hub:  # before a download that would be in vain
        narrowest = choose_dtype(dtype, config, "bfloat16", {"bfloat16"})
        check_memory(config, narrowest, _packing_for(config, quantize))
    tokenizer = source.tokenizer()
    source.fetch(["generation_config.json"])
    generation_config = read_optional_json(source.folder / "generation_config.json")

    if load_weights:
        model = _from_checkpoint(cls, Checkpoint(source, config), dtype, quantize)
    else:
        declared = config.get("dtype") or config.get("torch_dtype") or "float32"
        model = cls(**config.fields | {"dtype": choose_dtype(dtype, config, declared, {declared})})
    model.tokenizer, model._source = tokenizer, source.name
    model._multimodal_source = config.multimodal
    if load_weights and not model._decoder.packing() and backend.device() != "meta":  # trainable
        model._origin = Origin(source.name, source.revision, sample_of(model._decoder))
    # Older checkpoints keep these in config.json.
    older = {k: v for k, v in config.fields.items() if k in generation_fields.ALL}
    if older.get("max_length") == 20:  # a default that was written out
        del older["max_length"]
    model.generation_config = generation_config or older
    return model


def _from_checkpoint(cls: Any, checkpoint: Checkpoint, dtype: Any, quantize: Any) -> CausalLM:
    matrices = [links for weight, links in checkpoint if weight.role]
    if quantize is IF_LOSSLESS and not all(map(checkpoint.is_bfloat16, matrices)):
        quantize = None
    stored = checkpoint.dtypes
    flexible = {stored[weight.path] for weight, _ in checkpoint if not weight.float32}
    chosen = choose_dtype(dtype, checkpoint.config, checkpoint.dtype, flexible)
    if quantize == "bf16" and dtype == "auto":
        chosen = "float32"
    with zero_weights(_packing_for(checkpoint.config, quantize)):
        model = cls(**checkpoint.config.fields | {"dtype": chosen})

    def fill(entry: tuple[Weight, list[Link]]) -> None:
        weight, links = entry
        if matrix := model._decoder.packed(weight):
            matrix.fill(checkpoint.row_reader(weight, links))
        else:
            backend.fill(model._decoder.weight(weight.path), partial(checkpoint.read_into, links))

    # Each thread holds a weight, which on a CPU is where it stays, and elsewhere a second copy.
    with ThreadPoolExecutor(_READERS if backend.device() == "cpu" else 1) as readers:
        list(readers.map(fill, checkpoint))
    if dtype in ("auto", AS_STORED, checkpoint.dtype):
        model._stored_dtypes = stored
    return model


def _changes_dtype(saved: dict[str, Any], asked: Any) -> bool:
    if "config_json" not in saved or saved.get("packed") or saved["quantized"]:
        return False
    config, own = read_config(json.loads(saved["config_json"])), saved["dtype"]
    return choose_dtype(asked, config, own, {own}) != own


def _from_keras_file(class_for: ClassFor, path: Path, dtype: Any, load_weights: bool) -> CausalLM:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist.")
    refuse_lfs_pointer(path)
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated, or is not a .keras file.")
    if not load_weights:
        raise ValueError("load_weights=False needs a Hub id or a folder, not a .keras file.")
    try:
        # A model that is only read from, to make one of another dtype, stays off the device.
        converted = _changes_dtype(keras_files.saved_config(path), dtype)
        with zero_weights(), keras.device("cpu") if converted else contextlib.nullcontext():
            saved = keras_files.load_model(path)
    except (KeyError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not hasattr(saved, "_decoder"):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not a keras_llm model.")
    cls, own = class_for(saved._config), saved.dtype_policy.name
    chosen = choose_dtype(dtype, saved._config, own, {own})
    quantized = quantizing.mode_of(saved._decoder)
    if chosen == own or (quantized and dtype in ("auto", AS_STORED)):
        if dtype == own == "float32":
            saved._stored_dtypes = {}
        return saved
    if quantized:
        raise ValueError(f"{path} is quantised, so its dtype cannot be changed to {dtype}.")
    with zero_weights():
        model = cls(**saved.config | {"dtype": chosen, "tokenizer": saved.tokenizer})
    model.generation_config = saved.generation_config
    for weight in weights(saved._config.architecture):
        value = saved._decoder.weight(weight.path)
        backend.assign(model._decoder.weight(weight.path), np.array(backend.to_numpy(value)))
        if dtype == "auto":
            model._stored_dtypes[weight.path] = saved._stored_dtypes.get(weight.path, value.dtype)
    return model
