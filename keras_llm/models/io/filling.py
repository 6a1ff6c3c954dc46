"""Makes a decoder for a checkpoint, with each matrix in its format, and reads the weights in."""

import math
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import keras

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import weights
from keras_llm.architecture.quantization import (
    MODES,
    Quantization,
    choose_quantization,
    fitting,
    model_bytes,
)
from keras_llm.backends import backend, heap
from keras_llm.backends.cpu import panels
from keras_llm.checkpoints import weight_cache
from keras_llm.checkpoints.base import Checkpoint, Floats, Weights
from keras_llm.families import ModelConfig
from keras_llm.models.building import zero_weights
from keras_llm.models.changes import quantizing
from keras_llm.models.decoder import Decoder
from keras_llm.models.io import cached_weights
from keras_llm.models.placement import AS_STORED, choose_dtype
from keras_llm.quantization import BF16, F32, Format, QuantizedRows
from keras_llm.quantization.stored import StoredPart, joined
from keras_llm.utils.collector import collector_paused
from keras_llm.utils.progress import if_slow

# Beside the names of formats, `quantize` may be one of these.
IF_LOSSLESS = object()  # "bf16", if the weights are on a CPU and that loses nothing
DEQUANTIZED = object()  # floats, even for what the checkpoint holds quantized
_READERS = min(4, os.cpu_count() or 1)


def quantization_for(config: ModelConfig, quantize: Any) -> Quantization:
    name = "bf16" if quantize is IF_LOSSLESS else quantize
    return choose_quantization(config.architecture, name) if name in MODES else {}


def from_checkpoint(
    checkpoint: Checkpoint, dtype: Any, quantize: Any, cached: bool = True
) -> Decoder:
    """A decoder with the checkpoint's weights. If `cached`, they go through the weight cache."""
    config, table = checkpoint.config, list(weights(checkpoint.config.architecture))
    kept = kept_parts(checkpoint, table, quantize)
    if (kept or quantize in MODES) and backend.device() == "mps":
        with keras.device("cpu"):  # which shares a Mac's memory, and has our kernels
            return from_checkpoint(checkpoint, dtype, quantize, cached)
    others = (checkpoint.parts(w) for w in table if w.role and w.path not in kept)
    floats = [part for parts in others for part in parts if isinstance(part, Floats)]
    if quantize is IF_LOSSLESS and not all(part.is_bfloat16 for part in floats):
        quantize = None
    stored, main = checkpoint.dtypes()
    chosen = choose_dtype(dtype, config, main, {stored[w.path] for w in table if not w.float32})
    if quantize == "bf16" and dtype == "auto":
        chosen = "float32"
    quantization = quantization_for(config, quantize) | quantization_of(kept)
    if checkpoint.dequantized and quantize is not DEQUANTIZED:
        _warn_of_memory(checkpoint, quantization, chosen, quantize)

    entry = cached_weights.entry_for(checkpoint, quantization, chosen) if cached else None
    with ThreadPoolExecutor(1) as beside:  # the cached weights are checked while layers are built
        found = beside.submit(lambda: weight_cache.read(entry) if entry else None)
        with zero_weights(quantization), collector_paused():
            decoder = Decoder(config, chosen)
    if not cached_weights.take(decoder, found.result()):
        read_weights(decoder, checkpoint, kept, table)
        # A source that changed while it was read has another key by now.
        if entry and entry == cached_weights.entry_for(checkpoint, quantization, chosen):
            cached_weights.keep(decoder, entry)
    heap.trim()  # what parsing the tokenizer and rounding have left
    decoder.provenance.mtp = checkpoint.mtp()
    if dtype in ("auto", AS_STORED, main):
        decoder.provenance.stored_dtypes = stored
    return decoder


def read_weights(
    decoder: Decoder, checkpoint: Weights, kept: dict[str, list[StoredPart]], table: list[Weight]
) -> None:
    def fill(weight: Weight) -> None:
        if not (matrix := decoder.quantized(weight)):
            _fill_floats(decoder.weight(weight.path), checkpoint, weight)
        elif weight.path in kept:
            matrix.take(kept[weight.path])
        else:
            matrix.fill(checkpoint.row_reader(weight))

    # Each thread holds a weight, which on a CPU is where it stays, and elsewhere a second copy.
    with ThreadPoolExecutor(_READERS if backend.device() == "cpu" else 1) as readers:
        list(if_slow(readers.map(fill, table), "Loading", "weight", len(table)))


def _fill_floats(variable: keras.Variable, checkpoint: Weights, weight: Weight) -> None:
    if weight.role and backend.is_sharded(variable):
        regions = backend.own_regions(variable)
        backend.assign_regions(variable, checkpoint.read_regions(weight, regions, variable.dtype))
    else:
        backend.fill(variable, partial(checkpoint.read_into, weight))


def kept_parts(
    checkpoint: Weights, table: list[Weight], quantize: Any
) -> dict[str, list[StoredPart]]:
    """What stays as the checkpoint holds it. `quantize` is for the rest."""
    kept, spare, rest = {}, dict[float, Format](), MODES.get(quantize)
    for weight in (weight for weight in table if weight.role):
        own = [part.format for part in checkpoint.parts(weight) if isinstance(part, StoredPart)]
        rounded = [format for format in own if quantizing.is_rounded(weight, format)]
        if own and not (rounded and quantize is DEQUANTIZED):
            kept[weight.path] = _stored_parts(checkpoint, weight, rest)
            asked = fitting(rest, weight.matrix_shape[-1]).bits if rest else math.inf
            spare |= {format.bits - asked: format for format in rounded}
    if spare and min(spare) > 0:  # all of it is wider than was asked for
        raise ValueError(quantizing.TWICE.format(spare[min(spare)].name, quantize))
    return kept


def quantization_of(kept: dict[str, list[StoredPart]]) -> Quantization:
    return {path: tuple(stored.part for stored in parts) for path, parts in kept.items()}


def _stored_parts(checkpoint: Weights, weight: Weight, rest: Format | None) -> list[StoredPart]:
    """Of a matrix that stays quantized. Floats in it become `rest`, or else lose nothing."""
    (*_, outputs, inputs), stored = weight.matrix_shape, list[StoredPart]()

    def read(format: Format, first: int, matrix: int, start: int, stop: int) -> QuantizedRows:
        above = matrix * outputs + first
        return panels.quantize(checkpoint.row_reader(weight)(above + start, above + stop), format)

    for part in checkpoint.parts(weight):
        if isinstance(part, Floats):
            format = fitting(rest, inputs) if rest else BF16 if part.is_bfloat16 else F32
            first = sum(earlier.outputs for earlier in stored)
            part = StoredPart(format, part.outputs, partial(read, format, first))
        stored.append(part)
    return joined(stored)


def _warn_of_memory(
    checkpoint: Checkpoint, quantization: Quantization, dtype: Any, quantize: Any
) -> None:
    dtype = getattr(dtype, "variable_dtype", "float32" if "mixed" in str(dtype) else dtype)
    size = model_bytes(checkpoint.config.architecture, quantization, dtype) / 2**30
    done = f"are dequantized to {dtype}", 'Choose another file, or pass quantize="q8", to use less.'
    if quantize in MODES:
        done = f"are rounded again, to {quantize}", "A Q4_K_M file would stay as it is."
    warnings.warn(
        f"{checkpoint.name} has weights in {', '.join(sorted(checkpoint.dequantized))}, which no "
        f"kernel reads. They {done[0]}, so the model takes {size:,.2f} GiB of memory. {done[1]}",
        stacklevel=2,
    )
