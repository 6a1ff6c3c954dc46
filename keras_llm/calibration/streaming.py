"""A model that holds none of its large matrices. A hook supplies each product."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from keras import ops

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import weights
from keras_llm.backends import Tensor, backend
from keras_llm.backends.cpu import panels
from keras_llm.backends.kernel_calls import in_step
from keras_llm.checkpoints.base import Checkpoint
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.models.building import zero_weights
from keras_llm.models.decoder import Decoder
from keras_llm.quantization import Format, Part
from keras_llm.utils.context_variables import setting

# (a matrix, its inputs, each row's expert if it is a stack) -> its outputs
Hook = Callable[[Weight, Tensor, Tensor | None], Tensor]
TableHook = Callable[[Weight, Tensor], Tensor]  # (a table, the rows that were looked up) -> rows
Product = Callable[[int, np.ndarray], np.ndarray]  # (which of a stack, rows) -> rows
_ABSENT = Format("absent", 0, "uint8")
_BAND = 2**25  # weights that are read at a time
_hooks: ContextVar[tuple[Hook, TableHook]] = ContextVar("hooks")


@contextlib.contextmanager
def hooked(hook: Hook, of_tables: TableHook = lambda _, rows: rows) -> Iterator[None]:
    """In here, and in this thread, `hook` stands for every product with a large matrix."""
    token = _hooks.set((hook, of_tables))
    try:
        yield
    finally:
        _hooks.reset(token)


class StreamedModel:
    """A decoder with a checkpoint's small weights, in float32.

    Attributes:
        matrices: The large ones, by their paths.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, table = checkpoint, list(weights(checkpoint.config.architecture))
        self.matrices = {weight.path: weight for weight in table if weight.role}
        absent = {path: Part(_ABSENT, w.matrix_shape[-2]) for path, w in self.matrices.items()}
        with zero_weights({path: (part,) for path, part in absent.items()}):
            self.decoder = Decoder(checkpoint.config, "float32")
        for weight in table:
            if (matrix := self.decoder.quantized(weight)) is None:
                fill = functools.partial(checkpoint.read_into, weight)
                backend.fill(self.decoder.weight(weight.path), fill)
            else:
                matrix.__dict__["multiply"] = functools.partial(self._multiply, weight)
                matrix.__dict__["rows"] = functools.partial(self._look_up, weight)

    def _multiply(self, weight: Weight, x: Tensor, owners: Tensor = None, _: Any = None) -> Tensor:
        return _hooks.get()[0](weight, x, owners)

    def _look_up(self, weight: Weight, ids: Tensor, dtype: str) -> Tensor:
        wanted, places = np.unique(backend.to_numpy(ids), return_inverse=True)
        read = self.checkpoint.row_reader(weight)
        rows = np.concatenate([read(row, row + 1) for row in wanted.tolist()]).astype("float32")
        return _hooks.get()[1](weight, ops.convert_to_tensor(rows[places.reshape(ids.shape)]))

    def read(self, weight: Weight, index: int = 0) -> np.ndarray:
        """[outputs, inputs]: the matrix, or that one of a stack."""
        outputs = weight.matrix_shape[-2]
        rows = self.checkpoint.row_reader(weight)(index * outputs, (index + 1) * outputs)
        return np.ascontiguousarray(rows, "float32")

    def exactly(self, weight: Weight, x: Tensor, owners: Tensor | None) -> Tensor:
        """The hook that multiplies by the checkpoint's matrix, a band at a time."""
        (*_, outputs, inputs), read = weight.matrix_shape, self.checkpoint.row_reader(weight)

        def product(index: int, rows: np.ndarray) -> np.ndarray:
            first, step = index * outputs, max(_BAND // inputs, 1)
            edges = itertools.pairwise([*range(first, first + outputs, step), first + outputs])
            ys = [panels.matmul(rows, read(start, stop)) for start, stop in edges]
            return np.hstack(ys) if ys[1:] else ys[0]

        return multiplied(product, x, owners)

    def hidden(self, ids: np.ndarray, run: Any = call_in) -> Tensor:
        """[B, T] -> [B, T, width], before the last norm. `run` is `Transformer.forward`'s."""
        decoder, context = self.decoder, ForwardContext()
        with backend.no_gradients(), setting(in_step, True):  # which has kernels for attention
            # No variable holds the embeddings, so they are freed after the first block.
            return decoder.forward(decoder.embed(ops.convert_to_tensor(ids), context), context, run)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden, ForwardContext())


def as_rows(x: Tensor) -> np.ndarray:
    """[..., n] -> [rows, n], not to be written to"""
    return backend.as_numpy(x).reshape(-1, x.shape[-1])


def by_matrix(owners: Tensor | None) -> Iterator[tuple[int, slice]]:
    """Each matrix of a stack that has rows, and those rows. `owners` are sorted."""
    if owners is None:
        yield 0, slice(None)
        return
    chosen = np.unique(backend.to_numpy(owners), return_index=True, return_counts=True)
    for index, start, count in zip(*(each.tolist() for each in chosen), strict=True):
        yield index, slice(start, start + count)


def multiplied(product: Product, x: Tensor, owners: Tensor | None) -> Tensor:
    rows = as_rows(x)
    each = [product(index, rows[own]) for index, own in by_matrix(owners)]
    y = np.concatenate(each) if each[1:] else each[0]
    return backend.as_tensor(y.reshape(*x.shape[:-1], -1))
