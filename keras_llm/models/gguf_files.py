"""Writes a decoder as a GGUF file, a weight at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import ml_dtypes
import numpy as np

from keras_llm.architecture import Architecture, Attention, Weight
from keras_llm.backends import backend
from keras_llm.backends.native import panels
from keras_llm.checkpoints.gguf.kinds import kind_of
from keras_llm.checkpoints.gguf.settings import settings_of
from keras_llm.checkpoints.gguf.table import Piece, gguf_table
from keras_llm.checkpoints.gguf.vocabulary import vocabulary_settings
from keras_llm.layers.packed import DAMAGED
from keras_llm.layers.rotary import frequencies
from keras_llm.models import lora, quantizing
from keras_llm.models.decoder import Decoder
from keras_llm.models.saving import fits
from keras_llm.packing import BF16, FORMATS, GROUP, Format, Packed, Part
from keras_llm.sizing.packed import choose_packing
from keras_llm.support.outputs import staged_file
from keras_llm.text.tokenizer import codec_of

_TYPES = {None: "F32", "bf16": "BF16", "q8": "Q8_0", "q4": "Q4_0", "mxfp4": "MXFP4"}
_NEVER = 1e30  # the divisor of a pair that does not turn


class _Tensor(NamedTuple):
    """With no `format`, it is in float32."""

    name: str
    shape: tuple[int, ...]
    format: Format | None
    read: Callable[[], np.ndarray]


def save_gguf(decoder: Decoder, path: Path, quantize: str | None) -> None:
    if quantize not in (None, *FORMATS):
        raise ValueError(f"quantize is {quantize!r}, but must be one of {', '.join(FORMATS)}.")
    if path.suffix != ".gguf":
        raise ValueError(f"{path.name} needs the ending .gguf.")
    if quantizing.describe_quantization(decoder):
        raise ValueError("GGUF cannot hold Keras' quantised weights. Start from the original.")
    if quantize and quantize != quantizing.mode_of(decoder):
        quantizing.refuse_twice(decoder, quantize)
    architecture, kind = decoder.architecture, kind_of(decoder.config)
    table = list(gguf_table(architecture, kind))
    own = settings_of(architecture, kind, [piece.name for _, pieces in table for piece in pieces])
    codec = codec_of(decoder.tokenizer) if decoder.tokenizer else None
    vocabulary = vocabulary_settings(codec, architecture.vocab_size, decoder.end_ids())
    settings = {f"{kind.name}.{key}": value for key, value in own.items()}
    settings |= {f"tokenizer.{key}": value for key, value in vocabulary.items()}
    settings["general.name"] = path.stem

    source = _Source(decoder, quantize)
    tensors = [*_divisors(architecture), *(source.tensor(w, p) for w, ps in table for p in ps)]
    if not backend.is_first_process():
        for tensor in tensors:  # the first process gathers each weight's shards from the others
            tensor.read()
        return
    with staged_file(path) as new, closing(gguf.GGUFWriter(new, kind.name)) as writer:
        _write(writer, settings, tensors)


def _write(writer: Any, settings: dict[str, Any], tensors: list[_Tensor]) -> None:
    for key, value in settings.items():
        add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        (add | {str: writer.add_string, list: writer.add_array})[type(value)](key, value)
    sizes = dict.fromkeys(_TYPES.values(), 0)
    for name, shape, format, _ in tensors:
        kind = _TYPES[format.name if format else None]
        size = math.prod(shape[:-1]) * _row_bytes(format, shape[-1])
        sizes[kind] += math.prod(shape)
        writer.add_tensor_info(name, shape, np.float32, size, gguf.GGMLQuantizationType[kind])
    mostly = max(sizes, key=sizes.__getitem__).replace("MXFP4", "MXFP4_MOE")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if mostly == "F32" else f"MOSTLY_{mostly}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(np.ascontiguousarray(tensor.read()).view("uint8"))


def _row_bytes(format: Format | None, inputs: int) -> int:
    if format and format.scale_dtype:
        return format.row_bytes(inputs)
    return inputs * (2 if format else 4)


def _divisors(architecture: Architecture) -> Iterator[_Tensor]:
    """Of RoPE's frequencies, for the kinds of scaling that have no settings."""
    layers = [body for body in architecture.bodies if isinstance(body, Attention)]
    attention = next((each for each in layers if not each.window), layers[0])
    rope = attention.rope
    assert rope
    found: dict[str, Any] = {}
    if rope.kind == "longrope":
        found = {"rope_factors_short": rope.short_factors, "rope_factors_long": rope.long_factors}
    elif rope.kind in ("llama3", "proportional") or attention.value_norm:  # Gemma 4 always has one
        channels = rope.channels(attention.head_dim)
        plain, own = (frequencies(each, channels) for each in (type(rope)(rope.theta), rope))
        found = {"rope_freqs": np.divide(plain, own, out=np.full(len(own), _NEVER), where=own > 0)}
    for name, values in found.items():
        yield _Tensor(f"{name}.weight", (len(values),), None, np.array(values, "float32").copy)


class _Source:
    """What is packed already keeps its codes. The rest has its adapters merged, and is rounded."""

    def __init__(self, decoder: Decoder, quantize: str | None) -> None:
        self._decoder, self._merged = decoder, lora.Merged(decoder)
        wanted = choose_packing(decoder.architecture, quantize) if quantize else {}
        self._packing = wanted | decoder.packing()
        self._latest: dict[Any, Any] = {}  # a weight's pieces come one after the other

    def _kept(self, read: Callable[[Weight], Any], weight: Weight) -> Any:
        if (read, weight.path) not in self._latest:
            self._latest.clear()
            self._latest[read, weight.path] = read(weight)
        return self._latest[read, weight.path]

    def _codes_of(self, weight: Weight) -> list[Packed]:
        matrix = self._decoder.packed(weight)
        assert matrix
        return list(matrix.plain())

    def tensor(self, weight: Weight, piece: Piece) -> _Tensor:
        def floats() -> np.ndarray:
            return piece.floats(weight, self._kept(self._merged, weight))

        if not weight.role:
            return _Tensor(piece.name, floats().shape, None, lambda: floats().astype("float32"))
        *stack, _, inputs = weight.matrix_shape
        shape, parts = (*stack, len(piece.rows), inputs), self._packing.get(weight.path, ())
        starts = np.cumsum([0, *(part.outputs for part in parts)])
        touched = sorted(set(np.searchsorted(starts, piece.rows, "right") - 1)) if parts else []
        format = max((parts[i].format for i in touched), key=lambda f: f.bits, default=None)
        is_packed, whole_groups = bool(self._decoder.packed(weight)), _moves_groups(piece, inputs)
        if format and format.scale_dtype and is_packed and whole_groups and len(touched) == 1:
            index, rows = touched[0], piece.rows - starts[touched[0]]
            return _Tensor(
                piece.name, shape, format, lambda: self._copied(weight, index, rows, piece)
            )
        if format and format.scale_dtype and not (is_packed or inputs % GROUP):
            return _Tensor(
                piece.name, shape, format, lambda: _rounded(floats(), format, piece.name)
            )
        if format == BF16 or fits(floats(), "bfloat16"):
            return _Tensor(piece.name, shape, BF16, lambda: floats().astype(ml_dtypes.bfloat16))
        return _Tensor(piece.name, shape, None, lambda: floats().astype("float32"))

    def _copied(self, weight: Weight, part: int, rows: np.ndarray, piece: Piece) -> np.ndarray:
        blocks = _blocks(self._kept(self._codes_of, weight)[part]).take(rows, axis=-3)
        return blocks if piece.columns is None else blocks[:, piece.columns[::GROUP] // GROUP]


def _moves_groups(piece: Piece, inputs: int) -> bool:
    if inputs % GROUP or piece.columns is None:
        return not inputs % GROUP
    groups = piece.columns.reshape(-1, GROUP)
    return bool((groups == groups[:, :1] // GROUP * GROUP + np.arange(GROUP)).all())


def _rounded(matrix: np.ndarray, format: Format, name: str) -> np.ndarray:
    rows = matrix.reshape(-1, matrix.shape[-1])
    part, inputs = Part(format, len(rows)), rows.shape[1]
    arrays = [np.empty(*each) for each in panels.panel_arrays(part, inputs).values()]
    panels.pack_rows(lambda start, stop: rows[start:stop], 0, part, inputs, arrays)
    if not np.isfinite(arrays[-1]).all():
        raise ValueError(DAMAGED.format(name, format.name))
    return _blocks(panels.from_panels(arrays, len(rows)))


def _blocks(packed: Packed) -> np.ndarray:
    """[..., outputs, groups, bytes]: a group's scale, and then its codes."""
    assert packed.scales is not None
    as_bytes = (np.ascontiguousarray(array).view("uint8") for array in reversed(packed))
    return np.concatenate([each.reshape(*packed.scales.shape, -1) for each in as_bytes], axis=-1)
