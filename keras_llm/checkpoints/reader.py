"""Checks a safetensors checkpoint against its config, then reads it weight by weight."""

import bisect
import copy
import functools
import itertools
import math
import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_llm.architecture import Weight
from keras_llm.checkpoints import mtp
from keras_llm.checkpoints.base import Checkpoint, Floats, OpenMtp, ReadRows, Weights, common_dtype
from keras_llm.checkpoints.quantized.coded import Coded
from keras_llm.checkpoints.quantized.methods import Method
from keras_llm.checkpoints.quantized.mxfp4 import Mxfp4
from keras_llm.checkpoints.source import Source
from keras_llm.checkpoints.table import (
    AUDIO,
    HEAD,
    PREFIX,
    SCORE,
    VISION,
    Link,
    embedding_link,
    tower_table,
    weight_table,
)
from keras_llm.checkpoints.tensors import (
    DTYPES,
    SCALE_SUFFIX,
    Derived,
    Stored,
    dequantize,
    find_tensors,
)
from keras_llm.families import ModelConfig
from keras_llm.families.vision.config import VisionConfig
from keras_llm.quantization import QuantizedRows
from keras_llm.quantization.stored import StoredPart, gather_rows

# RoPE tables follow from the config, and activations are never quantized here.
_ALWAYS_SPARE = r".*rotary_emb\.inv_freq$|.*\.activation_scale$"
_DTYPES = {"F64": "float32", "F32": "float32", "F16": "float16"}
_DTYPES |= dict.fromkeys(("BF16", "F8_E4M3", "MXFP4"), "bfloat16")


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, source: Source, config: ModelConfig) -> None:
        self.name, self.config, self._method = source.name, config, Method(config)
        found = find_tensors(source)
        self._files, head = {tensor.file for tensor in found.values()}, config.family.tensors.head
        self._tensors = {PREFIX.sub("", n).replace(head, HEAD): t for n, t in found.items()}
        if len(self._tensors) < len(found):
            twin = next(t.name for t in found.values() if t not in self._tensors.values())
            raise ValueError(f"{self.name} holds {twin} twice, under different prefixes.")
        self._tensors = self._method.matrices(self._tensors)
        embedding = embedding_link(config.architecture, config.family.tensors, self._tensors).name
        if config.architecture.tied and embedding not in self._tensors:  # either name may hold it
            self._tensors = {n.replace(HEAD, embedding): t for n, t in self._tensors.items()}
        self._table = self._check()
        shares = config.architecture.tied and not config.architecture.headless
        if shares and HEAD in self._tensors and not self._head_is_embedding():
            warnings.warn(
                f"{self.name}: tie_word_embeddings is true, but {HEAD} differs from the "
                "embedding. They stay apart, as in transformers.",
                stacklevel=2,
            )
            self.config = config.untied()
            self._table = self._check()
        if not config.vision() and any(map(VISION.match, self._tensors)):
            warnings.warn(
                f"{self.name} is multimodal. Only its text model is loaded.", stacklevel=2
            )
        coded = (t for t in self._tensors.values() if isinstance(t, Coded) and not t.format)
        self.dequantized = frozenset(tensor.dtype for tensor in coded)

    def files(self) -> set[Path]:
        return self._files

    def dtype_of(self, weight: Weight) -> str | None:
        links = self._table[weight.path]
        found = {_DTYPES.get(self._tensors[link.name].dtype) for link in links}
        return common_dtype(found)

    def parts(self, weight: Weight) -> list[StoredPart | Floats]:
        matrices, count = self._matrices(weight), math.prod(weight.matrix_shape[:-2])
        each = len(matrices) // count
        return [self._part(matrices[index::each], weight) for index in range(each)]

    def _matrices(self, weight: Weight) -> list[tuple[Link, int]]:
        links = self._table[weight.path]
        return [(link, at) for link in links for at in range(math.prod(link.shape[:-2]))]

    def _part(self, matrices: list[tuple[Link, int]], weight: Weight) -> StoredPart | Floats:
        """The same part of each matrix of a stack."""
        tensors = [self._tensors[link.name] for link, _ in matrices]
        inputs = weight.matrix_shape[-1]
        outputs, format = math.prod(tensors[0].shape[-2:]) // inputs, tensors[0].format
        if not format or any(tensor.format != format for tensor in tensors):
            scaled = any(link.name + SCALE_SUFFIX in self._tensors for link, _ in matrices)
            return Floats(outputs, not scaled and all(t.dtype == "BF16" for t in tensors))

        def read(matrix: int, start: int, stop: int) -> QuantizedRows:
            link, at = matrices[matrix]
            rows = link.in_our_order(np.arange(outputs), 0)[start:stop] + at * outputs
            return gather_rows(tensors[matrix].read_quantized, rows)

        def order(matrix: int) -> np.ndarray:
            return np.arange(inputs) if (own := tensors[matrix].order) is None else own

        is_reordered = any(tensor.order is not None for tensor in tensors)
        return StoredPart(format, outputs, read, order if is_reordered else None)

    def read_into(self, weight: Weight, value: np.ndarray) -> None:
        links = self._table[weight.path]
        for link in links:
            view = link.view(value)
            if link.name + SCALE_SUFFIX in self._tensors:
                view[...] = self._read_tensor(link.name)
            else:
                self._tensors[link.name].read_into(view)
            if link.order is not None:
                view[...] = link.in_our_order(view, link.axis)

    def row_reader(self, weight: Weight) -> ReadRows:
        inputs, matrices = weight.matrix_shape[-1], self._matrices(weight)
        heights = (math.prod(link.shape[-2:]) // inputs for link, _ in matrices)
        edges = [0, *itertools.accumulate(heights)]
        dequantized = functools.lru_cache(maxsize=1)(self._read_tensor)

        @functools.lru_cache(maxsize=1)
        def whole(index: int) -> np.ndarray:
            link, at = matrices[index]
            height, width = link.shape[-2:]
            if link.name + SCALE_SUFFIX in self._tensors:
                matrix = dequantized(link.name).reshape(-1, height, width)[at]
            else:
                matrix = self._tensors[link.name].read_rows(at * height, (at + 1) * height)
            return link.in_our_order(
                matrix if link.transposed == weight.transposed else matrix.T, 0
            )

        def read(start: int, stop: int) -> np.ndarray:
            pieces = []
            for index in range(bisect.bisect(edges, start) - 1, bisect.bisect_left(edges, stop)):
                (link, at), (first, last) = matrices[index], edges[index : index + 2]
                rows = max(start, first) - first, min(stop, last) - first
                as_ours = link.transposed == weight.transposed and link.order is None
                if as_ours and link.name + SCALE_SUFFIX not in self._tensors:
                    rows = rows[0] + at * (last - first), rows[1] + at * (last - first)
                    pieces.append(self._tensors[link.name].read_rows(*rows))
                else:
                    pieces.append(whole(index)[slice(*rows)])
            if len(pieces) == 1:
                return pieces[0]
            return np.concatenate(pieces, dtype="float32", casting="unsafe")

        return read

    def mtp(self) -> OpenMtp | None:
        norm = self._table.get("norm.weight", [Link("", ())])[0].name.removesuffix(".weight")
        tensors = mtp.mtp_tensors(self._tensors, len(self.config.architecture.blocks), norm)
        (own := copy.copy(self))._tensors, own._table = tensors, {}
        return own._open_mtp if tensors else None

    def _open_mtp(self) -> tuple[Checkpoint, list[np.ndarray]]:
        (own := copy.copy(self)).config = config = mtp.mtp_config(self.config)
        _, *table = weight_table(config.architecture, config.family.tensors, self._tensors)
        own._table = {weight.path: links for weight, links in table}
        for link in itertools.chain(*own._table.values()):
            self._check_tensor(link)
        return own, [*map(self._read_tensor, mtp.JOINING)]

    def tower(self, vision: VisionConfig) -> Weights:
        """The vision tower's weights, checked but not yet read."""
        table = tower_table(vision, self._tensors)
        (own := copy.copy(self))._table = {weight.path: links for weight, links in table}
        links = [*itertools.chain(*own._table.values())]
        for link in links:
            self._check_tensor(link)
        used = {link.name + suffix for link in links for suffix in ("", SCALE_SUFFIX)}
        # SigLIP's pooling head, and all that is the text model's.
        self._refuse_unused(used, [r".*\.head\.", f"(?!{VISION.pattern})"])
        return own

    def score(self) -> np.ndarray | None:
        """A classifier's head, [labels, width]."""
        if SCORE not in self._tensors:
            return None
        labels = self._tensors[SCORE].shape[:1]
        self._check_tensor(Link(SCORE, (*labels, self.config.architecture.hidden_size)))
        return self._read_tensor(SCORE).astype("float32")

    def _read_tensor(self, name: str) -> np.ndarray:
        tensor, scales = self._tensors[name], self._tensors.get(name + SCALE_SUFFIX)
        if scales is None:
            return tensor.read()
        by_block = scales.shape[1:] and scales.shape != (*tensor.shape[:-1], 1)
        return dequantize(tensor.read(), scales.read(), self._method.block if by_block else None)

    def _head_is_embedding(self) -> bool:
        embedding = next(iter(self._table.values()))[0]
        self._check_tensor(Link(HEAD, embedding.shape))
        return np.array_equal(self._read_tensor(HEAD), self._read_tensor(embedding.name))

    def _check(self) -> dict[str, list[Link]]:
        architecture, names = self.config.architecture, self.config.family.tensors
        table, used = {}, {HEAD, SCORE}
        if SCORE in self._tensors and not architecture.headless:
            raise ValueError(f"{self.name} holds {SCORE}. Load it with keras_llm.Classifier.")
        for weight, links in weight_table(architecture, names, self._tensors):
            links = [self._as_stored(weight, link) for link in links]
            for link in links:
                self._check_tensor(link)
                used |= {link.name, link.name + SCALE_SUFFIX}
            table[weight.path] = links
        for name, expected in names.constants(architecture).items():
            if (found := self._tensors.get(name)) and not np.array_equal(found.read(), expected):
                raise ValueError(
                    f"{found.name} in {found.file} differs from what config.json gives."
                )
            used.add(name)
        spare = names.spare(architecture, self._tensors)
        self._refuse_unused(used, [VISION.pattern, AUDIO.pattern, *spare])
        return table

    def _refuse_unused(self, used: set[str], patterns: list[str]) -> None:
        spare = re.compile("|".join([_ALWAYS_SPARE, *patterns]))
        unused = [
            tensor
            for name, tensor in self._tensors.items()
            if not (name in used or tensor.is_optional or spare.match(name))
        ]
        if unused:
            more = f" and {len(unused) - 1} more tensors" if unused[1:] else ""
            raise ValueError(
                f"{unused[0].file} holds {unused[0].name}{more}, for which config.json has no "
                "place. Check that the config belongs to these weights (num_hidden_layers, biases)."
            )

    def _as_stored(self, weight: Weight, link: Link) -> Link:
        """Transpose the link for quantized GPT-2 kernels, and for some Qwen3-VL experts."""
        tensor, vision = self._tensors.get(link.name), self.config.vision()
        if vision and vision.family.stacks_experts and tensor and len(link.shape) == 3:
            swapped = link.shape[0], link.shape[2], link.shape[1]
            if tensor.shape == swapped != link.shape:
                return replace(link, shape=swapped, transposed=True, axis=2)
        is_transposed = (
            self.config.family.tensors.conv1d and weight.transposed and not link.transposed
        )
        if is_transposed and isinstance(tensor, Coded | Mxfp4):
            return replace(link, shape=link.shape[::-1], transposed=True, axis=0)
        return link

    def _check_tensor(self, link: Link) -> None:
        tensor = self._tensors.get(link.name)
        if tensor is None:
            names = self.config.family.tensors
            name = names.head if link.name == HEAD else names.prefix + link.name
            name = link.name if VISION.match(link.name) else name
            hint = " (tie_word_embeddings is false). keras_llm.Embedder needs no head"
            hint *= link.name == HEAD
            raise ValueError(
                f"{self.name} is missing the tensor {name}, which config.json calls for{hint}."
            )
        if tensor.shape != link.shape:
            raise ValueError(
                f"{tensor.name} in {tensor.file} has the shape {list(tensor.shape)}, but "
                f"config.json calls for {list(link.shape)}."
            )
        scales = self._tensors.get(link.name + SCALE_SUFFIX)
        for stored in filter(None, (tensor, scales)):
            if stored.dtype not in DTYPES and not isinstance(stored, Derived):
                raise ValueError(
                    f"{stored.name} in {stored.file} has the dtype {stored.dtype}, which is not "
                    "supported. If it is quantized, config.json needs its quantization_config."
                )
        if scales:
            self._check_scales(tensor, scales)
        elif tensor.dtype.startswith("F8"):
            raise ValueError(f"{self.name} is missing the tensor {tensor.name}{SCALE_SUFFIX}.")

    def _check_scales(self, tensor: Stored, scales: Stored) -> None:
        allowed: list[tuple[int, ...]] = [(), (1,), (*tensor.shape[:-1], 1)]
        if (block := self._method.block) and len(tensor.shape) >= 2:
            blocks = (math.ceil(n / b) for n, b in zip(tensor.shape[-2:], block, strict=True))
            allowed.append((*tensor.shape[:-2], *blocks))
        if scales.shape not in allowed:
            raise ValueError(
                f"{scales.name} in {scales.file} has the shape {list(scales.shape)}, but "
                f"weight_block_size calls for {list(allowed[-1])}."
            )
