"""Finds a model's mmproj file, checks its tensors, and reads them weight by weight."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

import numpy as np

from keras_llm.architecture import Weight
from keras_llm.checkpoints import tags
from keras_llm.checkpoints.base import Floats, ReadRows, Weights
from keras_llm.checkpoints.gguf.header import Header, Tensor
from keras_llm.checkpoints.gguf.mmproj.fields import kind_of
from keras_llm.checkpoints.gguf.mmproj.table import mmproj_table
from keras_llm.families.vision.config import VisionConfig
from keras_llm.quantization.stored import StoredPart

_PREFERRED = ("BF16", "F16", "Q8_0")
_SPARE = re.compile(r"a\.|mm\.a\.|v\.token_embd\.img_break")  # audio, and a row of the embedding


def name_for(model: str) -> str:
    return f"mmproj-{model}"


def mmproj_among(names: Iterable[str], model: str) -> str | None:
    """The mmproj file named after `model`, or a generic one if there is no other model."""

    def stem(name: str) -> str:
        return re.sub(r"mmproj|\bmodel\b|[\W_]", "", tags.without_type(name).lower())

    files = tags.gguf_files(names)
    is_alone = {stem(name) for name in tags.models_among(files)} <= {stem(model)}
    wanted = {stem(model), ""} if is_alone else {stem(model)}
    found = [name for name in files if "mmproj" in name.lower() and stem(name) in wanted]

    def rank(name: str) -> tuple[bool, int]:
        kinds = [*_PREFERRED, kind := tags.tag_of(name.replace("-mmproj", "")).upper()]
        return PurePosixPath(name).name != name_for(PurePosixPath(model).name), kinds.index(kind)

    return min(found, key=rank, default=None)


class MmprojWeights(Weights):
    """`header` may have been streamed. `downloaded` gives that of the file on this disk."""

    def __init__(
        self, name: str, vision: VisionConfig, header: Header, downloaded: Callable[[], Header]
    ) -> None:
        self.name, self._downloaded = name, functools.cache(downloaded)
        self._files = {t.file for t in header.tensors.values() if t.file.is_absolute()}
        self._width, tensors = vision.tower.width, self._by_name(header, vision.tower.width)
        table = mmproj_table(vision.tower, kind_of(header.settings))
        self._pieces = {weight.path: pieces for weight, pieces in table}
        used = {piece.name: piece for pieces in self._pieces.values() for piece in pieces}
        for piece in used.values():
            if not (tensor := tensors.get(piece.name)):
                raise ValueError(f"{name} is missing the tensor {piece.name}.")
            is_whole = math.prod(tensor.shape) == math.prod(piece.shape)
            if not is_whole or tensor.shape[0] != piece.shape[0]:
                raise ValueError(
                    f"{piece.name} in {name} has the shape {list(tensor.shape)}, but the file's "
                    f"settings call for {list(piece.shape)}."
                )
        if unused := sorted(key for key in tensors.keys() - used.keys() if not _SPARE.match(key)):
            raise ValueError(f"{name} holds {unused[0]}, for which its tower has no place.")
        self._types = {name: tensor.type for name, tensor in tensors.items()}

    @staticmethod
    def _by_name(header: Header, width: int) -> dict[str, Tensor]:
        """Early files call the MLP's first matrix `ffn_down`, and some misname Llama 4's norm."""
        tensors, names = header.tensors, {}
        if (down := tensors.get("v.blk.0.ffn_down.weight")) and down.shape[0] != width:
            names = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        if "v.blk.0.ln2.weight" not in tensors:
            names["attn_post_norm"] = "ln2"
        return {".".join(names.get(x, x) for x in k.split(".")): v for k, v in tensors.items()}

    def files(self) -> set[Path]:
        return self._files

    def read_into(self, weight: Weight, value: np.ndarray) -> None:
        tensors = self._by_name(self._downloaded(), self._width)
        for piece in self._pieces[weight.path]:
            if not (tensor := tensors[piece.name]).is_readable:
                raise ValueError(
                    f"{tensor.name} in {self.name} has the unknown type {tensor.type}."
                )
            piece.restore(tensor.read(), value)

    def row_reader(self, weight: Weight) -> ReadRows:
        self.read_into(weight, value := np.empty(weight.shape[::-1], "float32").T)
        return lambda start, stop: value.T[start:stop]

    def parts(self, weight: Weight) -> list[StoredPart | Floats]:
        is_bfloat16 = all(self._types[piece.name] == "BF16" for piece in self._pieces[weight.path])
        return [Floats(weight.shape[-1], is_bfloat16)]
