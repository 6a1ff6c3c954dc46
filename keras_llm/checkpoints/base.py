"""What loading needs of a checkpoint, whatever its files are like."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import weights
from keras_llm.families import ModelConfig
from keras_llm.quantization.stored import StoredPart

ReadRows = Callable[[int, int], np.ndarray]
# Gives a multi-token-prediction layer as a model of its own, and its `prediction.JOINING`.
OpenMtp = Callable[[], tuple["Checkpoint", list[np.ndarray]]]
_BAND = 2**20  # numbers that are read at once


class Floats(NamedTuple):
    """A part of a matrix that loads as floats: `StoredPart`'s unquantized counterpart."""

    outputs: int
    is_bfloat16: bool


class Weights(ABC):
    """A reader of weights, whose tensors' names and shapes have been checked."""

    name: str

    @abstractmethod
    def files(self) -> set[Path]:
        """Those that hold its tensors."""

    @abstractmethod
    def read_into(self, weight: Weight, value: np.ndarray) -> None: ...

    @abstractmethod
    def row_reader(self, weight: Weight) -> ReadRows:
        """Gives the rows from `start` to `stop` of a weight's `matrix_shape`, in floats."""

    @abstractmethod
    def parts(self, weight: Weight) -> list[StoredPart | Floats]:
        """How a large matrix is stored: its runs of outputs, each quantized or in floats."""

    def read_regions(
        self, weight: Weight, regions: Sequence[tuple[slice, ...]], dtype: str
    ) -> list[np.ndarray]:
        """A large matrix's shards. Only rows that they have a part of are read, and each once."""
        *_, height, width = weight.matrix_shape
        values = [np.empty([own.stop - own.start for own in region], dtype) for region in regions]
        wanted = defaultdict(list)  # by the rows to read, their columns and where those go
        for region, value in zip(regions, values, strict=True):
            *stack, rows, columns = region[::-1] if weight.transposed else region
            matrices = range(stack[0].start, stack[0].stop) if stack else [0]
            targets = value if stack else [value.T if weight.transposed else value]
            for matrix, target in zip(matrices, targets, strict=True):
                first = matrix * height
                wanted[first + rows.start, first + rows.stop].append((columns, target))
        read, step = self.row_reader(weight), max(_BAND // width, 1)
        for (start, stop), places in wanted.items():
            for at in range(0, stop - start, step):
                band = read(start + at, min(start + at + step, stop))
                for columns, target in places:
                    target[at : at + step] = band[:, columns]
        return values


class Checkpoint(Weights):
    """The weights of a text model, with its config.

    Attributes:
        config: Its config, untied if the checkpoint has a head of its own.
        dequantized: Names for the quantized types in it that no kernel reads.
    """

    config: ModelConfig
    dequantized: frozenset[str] = frozenset()

    @abstractmethod
    def dtype_of(self, weight: Weight) -> str | None:
        """The narrowest float dtype that holds it exactly. None for most quantized types."""

    @abstractmethod
    def mtp(self) -> OpenMtp | None:
        """A function that opens the multi-token-prediction layer, or None if there is none."""

    def score(self) -> np.ndarray | None:
        """A classifier's head, [labels, width]."""
        return None

    def dtypes(self) -> tuple[dict[str, str], str]:
        """Each weight's by its path, and the one that most of the parameters have.

        What is quantized is no more precise than bfloat16, so it counts as that.
        """
        found, sizes = {}, Counter[str]()
        for weight in weights(self.config.architecture):
            dtype = self.dtype_of(weight)
            found[weight.path] = dtype or "float32"
            sizes[dtype or "bfloat16"] += math.prod(weight.shape)
        return found, sizes.most_common(1)[0][0]


def common_dtype(dtypes: Collection[str | None]) -> str | None:
    """`dtype_of` a weight that is made of tensors in these distinct dtypes."""
    if None in dtypes:
        return None
    return next(iter(dtypes)) if len(dtypes) == 1 else "float32"
