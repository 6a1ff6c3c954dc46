"""Writes a decoder as a GGUF file, a weight at a time."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from keras_llm.architecture import Architecture, Attention
from keras_llm.architecture.quantization import MODES
from keras_llm.backends import backend
from keras_llm.checkpoints.gguf import blocks, defaults, rope
from keras_llm.checkpoints.gguf.embedding import embedding_settings
from keras_llm.checkpoints.gguf.kinds import Kind, kind_of
from keras_llm.checkpoints.gguf.mmproj.reader import name_for
from keras_llm.checkpoints.gguf.settings import settings_of
from keras_llm.checkpoints.gguf.table import gguf_table
from keras_llm.checkpoints.gguf.vocabulary import round_trip
from keras_llm.checkpoints.gguf.vocabulary.writing import vocabulary_settings
from keras_llm.models.changes import quantizing
from keras_llm.models.changes.replacing import refuse_replaced
from keras_llm.models.decoder import Decoder
from keras_llm.models.io.gguf_tensors import Planned, Planner
from keras_llm.models.io.gguf_tower import plan_mmproj
from keras_llm.quantization import F32
from keras_llm.text.tokenizer import codec_of
from keras_llm.utils.outputs import staged_file
from keras_llm.utils.progress import if_slow

_FILE_TYPES = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}
_FILE_TYPES |= {name: f"MOSTLY_{name}_M" for name in ("Q3_K", "Q4_K", "Q5_K")}


def save_gguf(
    decoder: Decoder,
    path: Path,
    quantize: str | None,
    strict: bool,
    recipe: dict[str, Any] | None = None,
) -> None:
    """`recipe` has an `Embedder`'s arguments."""
    if quantize not in (None, *MODES):
        raise ValueError(f"quantize is {quantize!r}, but must be one of {', '.join(MODES)}.")
    refuse_replaced(decoder, "GGUF")
    if quantize and not quantizing.is_quantized_as(decoder, quantize):
        quantizing.refuse_twice(decoder, quantize)
    file, planner = GgufFile(decoder, path, strict, recipe), Planner(decoder, quantize)
    tensors = [each for w, pieces in file.table for p in pieces for each in planner.tensors(w, p)]
    in_q8 = (quantize or quantizing.mode_of(decoder)) not in (None, "bf16")
    file.write(tensors, None if recipe else plan_mmproj(decoder, in_q8))


class GgufFile:
    """All of a file but its weights. What GGUF cannot hold is refused when this is made.

    Attributes:
        table: Each weight, and the tensors that it becomes.
    """

    def __init__(
        self, decoder: Decoder, path: Path, strict: bool, recipe: dict[str, Any] | None = None
    ) -> None:
        if path.suffix != ".gguf":
            raise ValueError(f"{path.name} needs the ending .gguf.")
        architecture, kind = decoder.architecture, kind_of(decoder.config)
        if recipe:  # it needs no head, and a file without one is tied
            architecture = replace(architecture, headless=False, tied=True)
        self.table = list(gguf_table(architecture, kind))
        shapes = {piece.name: piece.shape for _, pieces in self.table for piece in pieces}
        own = settings_of(architecture, kind, shapes)
        if kind.name.startswith("qwen3vl"):
            own["n_deepstack_layers"] = len(decoder.vision.tower.deepstack) if decoder.vision else 0
        self._settings = {f"{kind.name}.{key}": value for key, value in own.items()}
        self._settings |= _text_settings(decoder, kind, path.stem, strict)
        self._settings |= embedding_settings(recipe, kind.name) if recipe else {}
        self._path, self._kind, self._divisors = path, kind, list(_divisors(architecture, kind))

    def write(
        self, tensors: list[Planned], mmproj: tuple[dict[str, Any], list[Planned]] | None = None
    ) -> None:
        """With the settings and tensors of an `mmproj` file, that is written beside it."""
        files = {self._path: (self._kind.name, self._settings, [*self._divisors, *tensors])}
        if mmproj:
            files[self._path.with_name(name_for(self._path.name))] = "clip", *mmproj
        if not backend.is_first_process():  # the first gathers each weight's shards from the others
            for tensor in (tensor for *_, own in files.values() for tensor in own):
                tensor.read()
            return
        with ExitStack() as stack:  # neither is replaced until both are written
            for path, content in files.items():
                _write(stack.enter_context(staged_file(path)), *content, with_data=True)

    def overhead(self, tensors: list[Planned]) -> int:
        """The most bytes that it has beside those tensors' own."""
        with tempfile.TemporaryDirectory() as folder:
            header, listed = Path(folder, "header"), [*self._divisors, *tensors]
            _write(header, self._kind.name, self._settings, listed, with_data=False)
            own = sum(4 * tensor.shape[0] for tensor in self._divisors)
            return header.stat().st_size + own + gguf.GGUF_DEFAULT_ALIGNMENT * (len(tensors) + 3)


def _write(
    path: Path, kind: str, settings: dict[str, Any], tensors: list[Planned], with_data: bool
) -> None:
    with closing(gguf.GGUFWriter(path, kind)) as writer:
        _write_header(writer, settings, tensors)
        for tensor in if_slow(tensors if with_data else [], "Writing", "tensor"):
            writer.write_tensor_data(np.ascontiguousarray(tensor.read()).view("uint8"))


def _text_settings(decoder: Decoder, kind: Kind, name: str, strict: bool) -> dict[str, Any]:
    """The tokenizer and the generation config. If `strict`, they have to come back the same."""
    settings = defaults.generation_settings(decoder.generation_config)
    problem = defaults.unsupported_rule(decoder.generation_config)
    if not (tokenizer := decoder.tokenizer):
        settings |= {"tokenizer.ggml.model": "none", "general.name": name}
    else:
        size = decoder.architecture.vocab_size
        ends = [end for end in decoder.end_ids() if end < size]
        settings |= vocabulary_settings(
            codec_of(tokenizer), size, ends, name, kind.name == "gemma4"
        )
        problem = problem or (round_trip.difference(tokenizer, ends, settings) if strict else None)
    if strict and problem:
        raise ValueError(
            f"GGUF cannot hold this model exactly: {problem:.600}. To write the nearest that it "
            "can, pass strict=False or --no-strict."
        )
    return settings


def _write_header(writer: Any, settings: dict[str, Any], tensors: list[Planned]) -> None:
    for key, value in settings.items():
        add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        add |= {np.int32: writer.add_int32, str: writer.add_string, list: writer.add_array}
        add[type(value)](key, value)
    sizes = Counter[str]()
    for name, shape, format, _ in tensors:
        kind = blocks.gguf_type(format)
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        sizes[kind.name] += math.prod(shape)
        writer.add_tensor_info(name, shape, np.float32, size, kind)
    ((mostly, _),) = sizes.most_common(1)
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(mostly, f"MOSTLY_{mostly}")])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _divisors(architecture: Architecture, kind: Kind) -> Iterator[Planned]:
    """Of RoPE's frequencies, for the kinds of scaling that have no settings."""
    layers = [body for body in architecture.bodies if isinstance(body, Attention) and body.rope]
    if not layers:
        return
    attention = next((each for each in layers if not each.window), layers[0])
    own, found = attention.rope, dict[str, Any]()
    assert own
    if (divided := rope.divided_as(own, kind)) == "longrope":
        found = {rope.SHORT: own.short_factors, rope.LONG: own.long_factors}
    elif divided or attention.value_norm:  # Gemma 4 always has one
        found = {rope.DIVISORS: rope.divisors_of(own, own.channels(attention.head_dim))}
    for name, values in found.items():
        yield Planned(name, (len(values),), F32, np.array(values, "float32").copy)
