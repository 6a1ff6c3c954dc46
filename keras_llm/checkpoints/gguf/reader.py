"""Checks a GGUF file's tensors against its settings, then reads it weight by weight."""

import copy
import functools
import itertools
import math
import re
from pathlib import Path

import numpy as np

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import count_parameters
from keras_llm.checkpoints import mtp
from keras_llm.checkpoints.base import Checkpoint, Floats, OpenMtp, ReadRows, common_dtype
from keras_llm.checkpoints.gguf import blocks, rope
from keras_llm.checkpoints.gguf.header import FLOATS, Tensor
from keras_llm.checkpoints.gguf.kinds import Kind
from keras_llm.checkpoints.gguf.table import Piece, gguf_table, scale_name
from keras_llm.families import ModelConfig
from keras_llm.quantization import QuantizedRows
from keras_llm.quantization.formats import NVFP4
from keras_llm.quantization.stored import StoredPart, gather_rows

_BAND = 2**20  # weights dequantized at a time
_DTYPES = {"F32": "float32", "F64": "float32", "F16": "float16"}
_DTYPES |= {"BF16": "bfloat16", "MXFP4": "bfloat16"}


class GgufCheckpoint(Checkpoint):
    def __init__(
        self, name: str, kind: Kind, config: ModelConfig, tensors: dict[str, Tensor]
    ) -> None:
        self.name, self.config, self._kind, self._tensors = name, config, kind, tensors
        held = sum(math.prod(tensor.shape) for tensor in tensors.values())
        if (needed := count_parameters(config.architecture)) > 2 * held:  # before any table is made
            raise ValueError(
                f"{name} is damaged: its settings call for {needed:,} parameters, and it holds "
                f"{held:,}."
            )
        table = gguf_table(config.architecture, kind, tensors)
        self._pieces = {weight.path: pieces for weight, pieces in table}
        used = [self._checked(piece) for pieces in self._pieces.values() for piece in pieces]
        names = {tensor.name for tensor in used}
        own = (scale_name(tensor.name) for tensor in used if tensor.type == "NVFP4")
        self._scales = {
            name: tensors[name] for name in own if name in tensors and name not in names
        }
        self._check_rest(names | self._scales.keys())
        self.dequantized = frozenset({tensor.type for tensor in used} - {*FLOATS, *blocks.KEPT})
        for tensor in {tensor.type: tensor for tensor in used}.values():
            if not tensor.is_readable:
                raise ValueError(
                    f"{tensor.name} in {tensor.file} has the type {tensor.type}, which the gguf "
                    "package cannot dequantize. Choose a Q4_K_M or Q8_0 file."
                )

    def _checked(self, piece: Piece) -> Tensor:
        if not (tensor := self._tensors.get(piece.name)):
            raise ValueError(f"{self.name} is missing the tensor {piece.name}.")
        if [n for n in tensor.shape if n > 1] != [n for n in piece.shape if n > 1]:
            raise ValueError(
                f"{tensor.name} in {tensor.file} has the shape {list(tensor.shape)}, but the "
                f"file's settings call for {list(piece.shape)}."
            )
        return tensor

    def _check_rest(self, used: set[str]) -> None:
        blocks = self.config.architecture.blocks
        spare = {rope.DIVISORS, rope.SHORT, rope.LONG, "output.weight"}
        for name in sorted(self._tensors.keys() - used - spare):
            if name.endswith(".input_scale"):  # for rounding activations to NVFP4
                continue
            if found := re.match(r"blk\.(\d{1,6})\.(attn_[kv][._])?", name):
                layer = int(found[1])  # any past the last block is for multi-token prediction
                if layer >= len(blocks) and self._is_mtp_layer(layer):
                    continue
                if layer < len(blocks) and found[2] and blocks[layer].borrows_from is not None:
                    continue
            raise ValueError(
                f"{self.name} holds {name}, for which {self.config.family.name} has no place."
            )

    def _is_mtp_layer(self, layer: int) -> bool:
        return f"blk.{layer}.nextn.eh_proj.weight" in self._tensors

    def mtp(self) -> OpenMtp | None:
        depth = len(self.config.architecture.blocks)
        tensors = mtp.mtp_tensors(self._tensors, depth, "output_norm")
        (own := copy.copy(self))._tensors, own._pieces = tensors, {}
        return own._open_mtp if tensors else None

    def _open_mtp(self) -> tuple[Checkpoint, list[np.ndarray]]:
        (own := copy.copy(self)).config = config = mtp.mtp_config(self.config)
        _, *table = gguf_table(config.architecture, self._kind, self._tensors)
        own._pieces = {weight.path: pieces for weight, pieces in table}
        for piece in itertools.chain(*own._pieces.values()):
            self._checked(piece)
        *norms, matrix = (self._tensors[name].read() for name in mtp.JOINING)
        return own, [*(norm - own._pieces["norm.weight"][0].added for norm in norms), matrix]

    def files(self) -> set[Path]:
        return {tensor.file for tensor in self._tensors.values()}

    def dtype_of(self, weight: Weight) -> str | None:
        found = {_DTYPES.get(self._tensors[piece.name].type) for piece in self._pieces[weight.path]}
        return common_dtype(found)

    def read_into(self, weight: Weight, value: np.ndarray) -> None:
        if not weight.role:
            for piece in self._pieces[weight.path]:
                piece.restore(weight, self._tensors[piece.name].read(), value)
            return
        rows = value.T if weight.transposed else value.reshape(-1, value.shape[-1])
        read, step = self.row_reader(weight), max(1, _BAND // rows.shape[1] // 8)
        for start in range(0, len(rows), step):
            rows[start : start + step] = read(start, min(start + step, len(rows)))

    def row_reader(self, weight: Weight) -> ReadRows:
        outputs = weight.matrix_shape[-2]
        pieces = [(piece, _places(piece)) for piece in self._pieces[weight.path]]

        def read(start: int, stop: int) -> np.ndarray:
            bands = []
            for matrix in range(start // outputs, (stop - 1) // outputs + 1):
                for piece, places in pieces:
                    first = matrix * outputs + piece.rows.min()
                    if len(own := places[max(start - first, 0) : max(stop - first, 0)]):
                        bands.append(self._floats(piece, own + matrix * len(places)))
            return (
                np.concatenate(bands, dtype="float32", casting="unsafe") if bands[1:] else bands[0]
            )

        return read

    def _floats(self, piece: Piece, rows: np.ndarray) -> np.ndarray:
        tensor = self._tensors[piece.name]
        (band,) = gather_rows(lambda start, stop: [tensor.read_rows(start, stop)], rows)
        if tensor.type == "NVFP4":
            band = band * self._row_scales(tensor, rows)
        return band if piece.columns is None else band[:, np.argsort(piece.columns)]

    def _row_scales(self, tensor: Tensor, rows: np.ndarray) -> np.ndarray:
        if not (stored := self._scales.get(scale_name(tensor.name))):
            return np.ones((len(rows), 1), "float32")
        if (scales := stored.read().ravel()).size not in (1, math.prod(tensor.shape[:-2])):
            raise ValueError(f"{stored.name} in {stored.file} does not have a scale for a matrix.")
        return scales[rows // (tensor.rows // scales.size), None]

    def parts(self, weight: Weight) -> list[StoredPart | Floats]:
        return [self._part(piece) for piece in self._pieces[weight.path]]

    def _part(self, piece: Piece) -> StoredPart | Floats:
        tensor, columns = self._tensors[piece.name], piece.columns
        if not (format := blocks.KEPT.get(tensor.type)):
            return Floats(len(piece.rows), tensor.type == "BF16")
        places = functools.cache(lambda: _places(piece))

        def read(matrix: int, start: int, stop: int) -> QuantizedRows:
            rows = places()[start:stop] + matrix * len(piece.rows)
            (raw,) = gather_rows(lambda start, stop: [tensor.read_bytes(start, stop)], rows)
            arrays = blocks.from_blocks(raw, format)
            return [*arrays[:-1], self._row_scales(tensor, rows)] if format == NVFP4 else arrays

        order = None if columns is None else lambda matrix: columns
        return StoredPart(format, len(piece.rows), read, order)


def _places(piece: Piece) -> np.ndarray:
    """The tensor's row for each of our outputs in turn."""
    return np.argsort(piece.rows) + piece.first
