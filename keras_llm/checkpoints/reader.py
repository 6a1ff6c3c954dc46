"""Checks a checkpoint against its config, then reads it weight by weight. No Keras is imported."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from keras_llm.architecture import Weight
from keras_llm.checkpoints.mxfp4 import Mxfp4, join_pairs
from keras_llm.checkpoints.source import Source
from keras_llm.checkpoints.table import (
    HEAD,
    OTHER_MODALITY,
    PREFIX,
    SCORE,
    Link,
    embedding_link,
    weight_table,
)
from keras_llm.checkpoints.tensors import (
    DTYPES,
    SCALE_SUFFIX,
    Stored,
    dequantize,
    find_tensors,
    fp8_block,
)
from keras_llm.families import ModelConfig
from keras_llm.packing import MXFP4, Packed, Part

# RoPE tables follow from the config, and activations are never quantised here.
_ALWAYS_SPARE = r".*rotary_emb\.inv_freq$|.*\.activation_scale$"


class Checkpoint:
    """A checkpoint whose tensors are all there, all used and of the right shapes.

    Attributes:
        config: Its config, untied if the checkpoint has a head of its own.
    """

    def __init__(self, source: Source, config: ModelConfig) -> None:
        self.name, self.config, self._block = source.name, config, fp8_block(config)
        found = find_tensors(source)
        head = config.family.tensors.head
        self._tensors = {PREFIX.sub("", n).replace(head, HEAD): t for n, t in found.items()}
        if len(self._tensors) < len(found):
            twin = next(t.name for t in found.values() if t not in self._tensors.values())
            raise ValueError(f"{self.name} holds {twin} twice, under different prefixes.")
        self._tensors = join_pairs(self._tensors)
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
        if skipped := sum(bool(OTHER_MODALITY.match(name)) for name in self._tensors):
            warnings.warn(
                f"{self.name} is multimodal. Only its text model is loaded: {skipped} vision and "
                "audio tensors are skipped.",
                stacklevel=2,
            )

    @property
    def dtypes(self) -> dict[str, str]:
        """The dtype in which each weight is stored, by its path. A narrower one is bfloat16."""
        names = {"F64": "float32", "F32": "float32", "F16": "float16"}
        return {
            weight.path: names.get(self._tensors[links[0].name].dtype, "bfloat16")
            for weight, links in self._table
        }

    @property
    def dtype(self) -> str:
        """The dtype that holds most of the parameters."""
        sizes: Counter[str] = Counter()
        for (weight, _), dtype in zip(self._table, self.dtypes.values(), strict=True):
            sizes[dtype] += math.prod(weight.shape)
        return sizes.most_common(1)[0][0]

    @property
    def packing(self) -> dict[str, tuple[Part, ...]]:
        """Of the weights that stay as they are stored."""
        kept = (w for w, links in self._table if isinstance(self._tensors[links[0].name], Mxfp4))
        return {weight.path: (Part(MXFP4, weight.shape[1]),) for weight in kept}

    def read_packed(self, link: Link, expert: int) -> Packed:
        tensor = self._tensors[link.name]
        assert isinstance(tensor, Mxfp4)
        return tensor.read_packed(link, expert)

    def __iter__(self) -> Iterator[tuple[Weight, list[Link]]]:
        return iter(self._table)

    def read_into(self, links: list[Link], value: np.ndarray) -> None:
        """Fill a weight from its tensors."""
        for link in links:
            view = link.view(value)
            if link.name + SCALE_SUFFIX in self._tensors:
                view[...] = self._read_tensor(link.name)
            else:
                self._tensors[link.name].read_into(view)
            if link.order is not None:
                view[...] = link.in_our_order(view, link.axis)

    def row_reader(self, weight: Weight, links: list[Link]) -> Callable[[int, int], np.ndarray]:
        """Gives the rows from `start` to `stop` of a weight's `matrix_shape`."""
        inputs = weight.matrix_shape[-1]
        matrices = [(link, at) for link in links for at in range(math.prod(link.shape[:-2]))]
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
            return (
                np.concatenate(pieces, dtype="float32", casting="unsafe")
                if pieces[1:]
                else pieces[0]
            )

        return read

    def score(self) -> np.ndarray | None:
        """A classifier's head, [labels, width]."""
        if SCORE not in self._tensors:
            return None
        labels = self._tensors[SCORE].shape[:1]
        self._check_tensor(Link(SCORE, (*labels, self.config.architecture.hidden_size)))
        return self._read_tensor(SCORE).astype("float32")

    def is_bfloat16(self, links: list[Link]) -> bool:
        names = [link.name for link in links]
        scaled = any(name + SCALE_SUFFIX in self._tensors for name in names)
        return not scaled and {self._tensors[name].dtype for name in names} <= {"BF16", "MXFP4"}

    def _read_tensor(self, name: str) -> np.ndarray:
        tensor, scales = self._tensors[name], self._tensors.get(name + SCALE_SUFFIX)
        if scales is None:
            return tensor.read()
        return dequantize(tensor.read(), scales.read(), self._block if scales.shape[1:] else None)

    def _head_is_embedding(self) -> bool:
        embedding = self._table[0][1][0]
        self._check_tensor(Link(HEAD, embedding.shape))
        return np.array_equal(self._read_tensor(HEAD), self._read_tensor(embedding.name))

    def _check(self) -> list[tuple[Weight, list[Link]]]:
        architecture, names = self.config.architecture, self.config.family.tensors
        table, used = [], {HEAD, SCORE}
        if SCORE in self._tensors and not architecture.headless:
            raise ValueError(f"{self.name} holds {SCORE}. Load it with keras_llm.Classifier.")
        for weight, links in weight_table(architecture, names, self._tensors):
            for link in links:
                self._check_tensor(link)
                used |= {link.name, link.name + SCALE_SUFFIX}
            table.append((weight, links))
        patterns = [
            _ALWAYS_SPARE,
            OTHER_MODALITY.pattern,
            *names.spare(architecture, self._tensors),
        ]
        spare = re.compile("|".join(patterns))
        unused = [
            t for name, t in self._tensors.items() if name not in used and not spare.match(name)
        ]
        if unused:
            more = f" and {len(unused) - 1} more tensors" if unused[1:] else ""
            raise ValueError(
                f"{unused[0].file} holds {unused[0].name}{more}, for which config.json has no "
                "place. Check that the config belongs to these weights (num_hidden_layers, biases)."
            )
        return table

    def _check_tensor(self, link: Link) -> None:
        tensor = self._tensors.get(link.name)
        if tensor is None:
            names = self.config.family.tensors
            name = names.head if link.name == HEAD else names.prefix + link.name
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
            if stored.dtype not in DTYPES and not (isinstance(stored, Mxfp4) and link.transposed):
                raise ValueError(
                    f"{stored.name} in {stored.file} has the dtype {stored.dtype}, which is not "
                    "supported. Load an unquantised or FP8 checkpoint."
                )
        if scales:
            self._check_scales(tensor, scales)
        elif tensor.dtype.startswith("F8"):
            raise ValueError(f"{self.name} is missing the tensor {tensor.name}{SCALE_SUFFIX}.")

    def _check_scales(self, tensor: Stored, scales: Stored) -> None:
        allowed: list[tuple[int, ...]] = [(), (1,)]
        if self._block and len(tensor.shape) >= 2:
            blocks = (math.ceil(n / b) for n, b in zip(tensor.shape[-2:], self._block, strict=True))
            allowed.append((*tensor.shape[:-2], *blocks))
        if scales.shape not in allowed:
            raise ValueError(
                f"{scales.name} in {scales.file} has the shape {list(scales.shape)}, but "
                f"weight_block_size calls for {list(allowed[-1])}."
            )
