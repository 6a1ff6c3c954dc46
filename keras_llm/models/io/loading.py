"""Makes a decoder from a Hub id, a Hugging Face folder, a GGUF file or a `.keras` file."""

import contextlib
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_llm.architecture.quantization import MODES
from keras_llm.backends import backend
from keras_llm.checkpoints import adapters
from keras_llm.checkpoints.gguf.source import GgufSource
from keras_llm.checkpoints.opening import open_checkpoint, open_source
from keras_llm.checkpoints.quantized.methods import Method
from keras_llm.checkpoints.source import Source, warn_of_revision
from keras_llm.checkpoints.table import SCORE, VISION
from keras_llm.families import ModelConfig, generation_fields, read_config
from keras_llm.families.generation_fields import end_ids_in
from keras_llm.layers.storage import alterations
from keras_llm.models.building import zero_weights
from keras_llm.models.changes import lora, quantizing
from keras_llm.models.changes.replacing import replaced_paths
from keras_llm.models.decoder import Decoder, decoder_of
from keras_llm.models.io import keras_files, tower_files
from keras_llm.models.io.filling import DEQUANTIZED, IF_LOSSLESS, from_checkpoint, quantization_for
from keras_llm.models.io.saving import DTYPES, fits
from keras_llm.models.io.serialization import REPLACED
from keras_llm.models.io.tower import drop_tower, find_tower, tower_of
from keras_llm.models.placement import AS_STORED, CHOICES, check_memory, choose_dtype
from keras_llm.models.provenance import sample_of
from keras_llm.text.tokenizer import Tokenizer
from keras_llm.utils.files import read_json, read_optional_json, refuse_lfs_pointer

Prepare = Callable[[ModelConfig], ModelConfig]  # it may refuse a config, or take its head off


class Loaded(NamedTuple):
    """A decoder, and what else its files held.

    Attributes:
        source: The folder or repository.
        saved: The model of a `.keras` file. The decoder is its own, unless the dtype changed.
        score: A classifier's head, [labels, width].
        fields: What an adapter adds to the config.
        quantized_as: The format that its floats were given as they were read.
    """

    decoder: Decoder
    source: Source | None = None
    saved: Any = None
    score: np.ndarray | None = None
    fields: Mapping[str, Any] = {}
    quantized_as: str | None = None


def load(
    prepare: Prepare,
    name: str | os.PathLike[str],
    dtype: Any,
    revision: str | None = None,
    token: str | bool | None = None,
    load_weights: bool = True,
    quantize: Any = None,
    vision: bool = False,
) -> Loaded:
    names = ("auto", *DTYPES, "mixed_bfloat16", "mixed_float16")
    if dtype not in (*CHOICES, *names) and not isinstance(dtype, keras.DTypePolicy):
        raise ValueError(f"dtype is {dtype!r}, but must be one of {', '.join(names)}.")
    if quantize not in (None, IF_LOSSLESS, DEQUANTIZED):
        quantize = quantizing.format_named(quantize)
    if quantize is IF_LOSSLESS and backend.device() != "cpu":
        quantize = None
    if os.fspath(name).endswith(".keras"):
        warn_of_revision(name, revision)
        loaded = _from_keras_file(prepare, Path(name).expanduser(), dtype, load_weights)
        if not vision:
            drop_tower(loaded.decoder)
    else:
        source, adapter = _sources(name, revision, token)
        if adapter and load_weights:
            loaded = _with_adapter(prepare, source, adapter, dtype, vision)
        else:
            loaded = _from_source(prepare, source, dtype, load_weights, quantize, vision)
    if quantize is IF_LOSSLESS:
        quantize = "bf16" if loaded.saved is not None and _is_bfloat16(loaded.decoder) else None
    is_done = quantize in (None, DEQUANTIZED, loaded.quantized_as)
    if not (is_done or quantizing.is_quantized_as(loaded.decoder, quantize)):
        quantizing.quantize(loaded.decoder, quantize)
    return loaded


def _sources(
    name: str | os.PathLike[str], revision: str | None, token: str | bool | None
) -> tuple[Source, Source | None]:
    """The checkpoint, and the adapter that transformers would add to it."""
    try:
        source = open_source(name, revision, token)
    except FileNotFoundError as no_checkpoint:
        try:
            adapter = Source(name, revision, token, marker=adapters.CONFIG)
        except OSError:
            raise no_checkpoint from None
        return _base_of(adapter), adapter
    return source, source if source.holds(adapters.CONFIG) else None


def _base_of(adapter: Source) -> Source:
    settings = read_json(adapter.folder / adapters.CONFIG)
    advice = "Load the model that it was trained on, and call load_adapter."
    if not (name := settings.get("base_model_name_or_path")):
        raise ValueError(f"{adapter.name} is an adapter that names no base model. {advice}")
    try:
        base = open_source(str(name), settings.get("revision"), adapter.token)
    except OSError as error:
        raise type(error)(
            f"{adapter.name} is an adapter, whose base model could not be loaded. {advice} {error}"
        ) from error
    if base.holds(adapters.CONFIG):
        raise ValueError(f"{adapter.name} is an adapter, and its base holds another. {advice}")
    return base


def _with_adapter(
    prepare: Prepare, source: Source, adapter: Source, dtype: Any, vision: bool
) -> Loaded:
    adapters.read_settings(adapter)  # a fault in them shows before the weights are read
    dtype = "float32" if dtype is AS_STORED else dtype
    loaded = _from_source(prepare, source, dtype, True, DEQUANTIZED, vision)
    decoder = loaded.decoder
    lora.merge(decoder, changes := adapter_for(decoder, adapter))
    if adapter is not source:
        decoder.tokenizer = adapter.tokenizer() or decoder.tokenizer
    take_generation_config(decoder, adapter)
    decoder.provenance.source = adapter.name
    if SCORE not in changes:
        return loaded
    adapter.fetch([adapters.LABELS])
    fields = read_optional_json(adapter.folder / adapters.LABELS)
    return loaded._replace(score=changes[SCORE].base, fields=fields)


def adapter_for(decoder: Decoder, files: Source) -> adapters.Adapter:
    """If it changes the vision tower, that is read too."""
    adapter = adapters.read_adapter(files, decoder.config, decoder.vision)
    if any(map(VISION.match, adapter)):
        tower_of(decoder)
    return adapter


def take_generation_config(decoder: Decoder, adapter: Source) -> None:
    """An adapter may have taught the model other tokens to stop at."""
    decoder.stop_also_at(end_ids_in(adapter.generation_config()))


def _is_bfloat16(decoder: Decoder) -> bool:
    matrices = (w for w in decoder.table() if w.role and not decoder.quantized(w))
    plain = not quantizing.mode_of(decoder) and not decoder.lora_layers()
    return plain and all(fits(decoder.value(weight), "bfloat16") for weight in matrices)


def _from_source(
    prepare: Prepare, source: Source, dtype: Any, load_weights: bool, quantize: Any, vision: bool
) -> Loaded:
    config = prepare(source.config())
    if source.hub and not isinstance(source, GgufSource):  # before a download in vain
        narrowest = choose_dtype(dtype, config, "bfloat16", {"bfloat16"})
        declared = Method(config).least_quantization() if load_weights else {}
        check_memory(config, narrowest, quantization_for(config, quantize) | declared)
    text_settings = source.tokenizer(), source.generation_config()  # a fault in them shows early

    checkpoint, score = None, None
    if load_weights:
        checkpoint = open_checkpoint(source, config)
        decoder, score = from_checkpoint(checkpoint, dtype, quantize), checkpoint.score()
    else:
        own = config.get("dtype") or config.get("torch_dtype") or "float32"
        decoder = Decoder(config, choose_dtype(dtype, config, own, {own}))
    take_text_settings(decoder, *text_settings)
    provenance = decoder.provenance
    provenance.source, provenance.revision = source.name, source.revision
    if vision:
        find_tower(decoder, source, checkpoint, quantize)
    if load_weights and backend.device() != "meta":
        provenance.sample = sample_of(decoder)
    quantized_as = quantize if load_weights and quantize in MODES else None
    return Loaded(decoder, source, score=score, quantized_as=quantized_as)


def take_text_settings(
    decoder: Decoder, tokenizer: Tokenizer | None, generation_config: dict[str, Any]
) -> None:
    # Older checkpoints keep these in config.json.
    older = {k: v for k, v in decoder.config.fields.items() if k in generation_fields.ALL}
    if older.get("max_length") == 20:  # a default that was written out
        del older["max_length"]
    decoder.tokenizer, decoder.generation_config = tokenizer, generation_config or older


def _changes_dtype(saved: dict[str, Any], asked: Any) -> bool:
    saved = saved.get("backbone", {}).get("config", saved)
    if "config_json" not in saved or saved["format_version"] >= REPLACED:
        return False
    if saved.get("packed") or saved.get("quantized"):
        return False
    config, own = read_config(json.loads(saved["config_json"])), saved["dtype"]
    return choose_dtype(asked, config, own, {own}) != own


def _from_keras_file(prepare: Prepare, path: Path, dtype: Any, load_weights: bool) -> Loaded:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist.")
    refuse_lfs_pointer(path)
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated, or is not a .keras file.")
    if not load_weights:
        raise ValueError("load_weights=False needs a Hub id or a folder, not a .keras file.")
    # A model that is only read from, to make one of another dtype, stays off the device.
    converted = _changes_dtype(keras_files.saved_config(path), dtype)
    with zero_weights(), keras.device("cpu") if converted else contextlib.nullcontext():
        saved = keras_files.load_model(path)
    if not hasattr(saved, "_decoder"):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not a keras_llm model.")
    old = decoder_of(saved)
    prepare(old.config)
    old.changed()  # a migration may have given it other variables
    own, quantized = old.policy.name, quantizing.mode_of(old)
    chosen = choose_dtype(dtype, old.config, own, {own})
    if chosen == own or (quantized and dtype in ("auto", AS_STORED)):
        if dtype == own == "float32":
            old.provenance.stored_dtypes = {}
        return Loaded(old, saved=saved)
    if quantized or replaced_paths(old):
        raise ValueError(f"{path} is quantized or has your layers, so its dtype cannot change.")
    with zero_weights(old.quantization()):
        decoder = Decoder(old.config, chosen)
    decoder.tokenizer, decoder.generation_config = old.tokenizer, old.generation_config
    decoder.frozen_for_lora = old.frozen_for_lora
    for before, after in zip(old.top_layers().values(), decoder.top_layers().values(), strict=True):
        alterations.restore(after, alterations.describe(before, storage=False))
        for value, variable in zip(before.weights, after.weights, strict=True):
            backend.assign(variable, np.array(backend.to_numpy(value)))
    if described := tower_files.describe(old):
        tower_files.restore(decoder, described, is_blank=True)
        tower_files.load(decoder, dict(tower_files.arrays_of(old)))
    if dtype == "auto":
        stored = {
            w.path: old.policy.variable_dtype if old.quantized(w) else old.weight(w.path).dtype
            for w in old.table()
        }
        decoder.provenance.stored_dtypes = stored | old.provenance.stored_dtypes
    return Loaded(decoder, saved=saved)
