"""A matrix that is evenly spaced codes, with a scale and a zero or a bias for each group."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_llm.checkpoints.tensors import DTYPES, Derived, Stored
from keras_llm.quantization import GROUP, Format, QuantizedRows
from keras_llm.quantization.bits import Move, narrowing, runs
from keras_llm.quantization.formats import SPANS, with_biases, with_zeros

Tensors = dict[str, Stored]
FLOATS = tuple(name for name in DTYPES if not name.startswith("F8"))


class Rows(NamedTuple):
    """`codes` [rows, inputs] are unsigned bytes. The others are [rows, groups]."""

    codes: np.ndarray
    scales: np.ndarray
    zeros_or_biases: np.ndarray


@dataclass(frozen=True)
class Coded(Derived):
    """A matrix quantized in groups of `size` inputs. `groups` is GPTQ's `g_idx`, if any."""

    bits: int
    has_biases: bool
    size: int
    groups: np.ndarray | None
    decode: Callable[[int, int], Rows]

    @property
    def _groups(self) -> np.ndarray:
        return np.arange(self.shape[-1]) // self.size if self.groups is None else self.groups

    @functools.cached_property
    def format(self) -> Format | None:
        inputs, width = self.shape[-1], self.shape[-1] + -self.shape[-1] % GROUP
        size = width if self.size >= inputs else self.size
        span = next((span for span in SPANS if not size % span and not width % span), None)
        if not span or (np.sort(self._groups) != np.arange(inputs) // size).any():
            return None
        if self.has_biases:
            return with_biases(max(self.bits, 4), span)
        return with_zeros(4 if self.bits <= 4 else 8, span)

    @property
    def order(self) -> np.ndarray | None:
        if self.groups is None or (np.diff(self.groups) >= 0).all():
            return None
        return np.argsort(self.groups, kind="stable")

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        codes, *fields = self.decode(start, stop)
        scales, other = (field.astype("float32").take(self._groups, axis=1) for field in fields)
        return codes * scales + other if self.has_biases else (codes - other) * scales

    def read_quantized(self, start: int, stop: int) -> QuantizedRows:
        (codes, *fields), format, order = self.decode(start, stop), self.format, self.order
        assert format
        codes = codes if order is None else codes.take(order, axis=1)
        if padding := -codes.shape[1] % GROUP:
            codes = np.pad(codes, [(0, 0), (0, padding)])
        groups = np.arange(0, codes.shape[1], format.scales[0].span) // self.size
        pairs = zip(fields, format.fields, strict=True)
        scales, other = (array.take(groups, axis=1).astype(field.dtype) for array, field in pairs)
        if format.bits < 8:
            return [narrowing(format.bits)(codes), scales, other]
        return [(codes ^ 128).view("int8"), scales, other if self.has_biases else other - 128]


def coded(
    codes: Stored,
    shape: tuple[int, ...],
    bits: int,
    size: int,
    decode: Callable[[int, int], Rows],
    groups: Stored | None = None,
    has_biases: bool = False,
) -> Coded:
    found = None
    if groups:
        found = expect(groups, ("I32", "I64"), shape[-1:]).read().astype("int32")
        if found.min() < 0 or found.max() > (shape[-1] - 1) // size:
            raise ValueError(f"{groups.name} in {groups.file} names a group that has no scale.")
    kind = f"{bits} bits in groups of {size}"
    return Coded(codes.name, codes.file, 0, shape, kind, bits, has_biases, size, found, decode)


def expect(tensor: Stored, dtypes: Collection[str], shape: tuple[int, ...]) -> Stored:
    if tensor.dtype not in dtypes or tensor.shape != shape or not all(shape):
        raise ValueError(
            f"{tensor.name} in {tensor.file} is {tensor.dtype} {list(tensor.shape)}, but its "
            f"quantization calls for {next(iter(dtypes))} {list(shape)}."
        )
    return tensor


def pop_companion(tensors: Tensors, owner: Stored, name: str, axes: int = 2) -> Stored:
    """Takes out a tensor that `owner` cannot do without."""
    if not (found := tensors.pop(name, None)) or len(found.shape) != axes or not all(found.shape):
        leaf = name.rpartition(".")[2]
        raise ValueError(f"{owner.name} in {owner.file} needs {leaf} beside it, with {axes} axes.")
    return found


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def numbers_in(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """[rows, words] -> [rows, count], in bytes. They follow each other, lowest bit first."""
    if padding := -words.shape[1] % bits:
        words = np.pad(words, [(0, 0), (0, padding)])
    stream = np.ascontiguousarray(words).view("uint8")
    return (stream if bits == 8 else _widening(bits)(stream))[:, :count]


@functools.cache
def _widening(bits: int) -> Move:
    return Move(runs(bits * np.arange(32), bits), runs(8 * np.arange(32), bits))
