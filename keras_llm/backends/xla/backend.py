"""What JAX and TensorFlow share, because both compile with XLA: its quick products on a CPU."""

import functools
import math
import os
from abc import abstractmethod

import keras
from keras import ops

from keras_llm.backends.base import Backend, Tensor
from keras_llm.backends.kernel_calls import SMALL_KERNEL, in_step

UNROLLED_ROWS = 16  # each adds to the program, and to the time that it takes to compile
_BANDS = min(16, 1 << ((os.cpu_count() or 1) - 1).bit_length())
_LARGE_KERNEL = 2**20  # with more weights, eight bands beat two even on two cores
_HEAD_ROWS = 32
_STRIPS = 4


class XlaBackend(Backend):
    @abstractmethod
    def dynamic_slice(self, x: Tensor, start: tuple[Tensor, ...], shape: tuple[int, ...]) -> Tensor:
        """A slice whose `start` is known only at run time."""

    def fuses_sums(self) -> bool:
        return in_step.get() and self.device() != "cpu"

    def project(self, x: Tensor, kernel: Tensor, transposed: bool = False) -> Tensor | None:
        if (y := self.multiply_floats(x, kernel, transposed)) is not None:
            return y
        size, lengths = math.prod(kernel.shape), x.shape[:-1]
        known = all(isinstance(length, int) for length in lengths)
        few = known and 0 < math.prod(lengths) <= (_HEAD_ROWS if transposed else 1)
        if not few or size < SMALL_KERNEL or self.device() != "cpu":
            return None
        # On a CPU, a matrix-vector product gets one thread, and a batch of them gets all.
        parts = math.gcd(kernel.shape[0], max(_BANDS, 8) if size > _LARGE_KERNEL else _BANDS)
        bands = ops.reshape(kernel, (parts, -1, kernel.shape[1]))
        if transposed:  # with the kernel on the left, a few rows take half the time
            columns = ops.transpose(ops.reshape(x, (-1, x.shape[-1])))
            copies = ops.broadcast_to(columns, (parts, *columns.shape))
            y = ops.einsum("poi,pit->pot", bands, copies)
            y = ops.transpose(ops.reshape(y, (kernel.shape[0], -1)))
        else:
            y = ops.sum(ops.einsum("pti,pio->pto", ops.reshape(x, (parts, 1, -1)), bands), axis=0)
        return ops.reshape(y, (*lengths, -1))

    def take_rows(self, array: Tensor, rows: Tensor) -> Tensor:
        # XLA would fuse this into readers that follow the write, and so copy the whole array.
        take = functools.partial(super().take_rows, array, rows)
        shape = rows.shape[0], *array.shape[1:]
        return ops.cond(rows[0] >= 0, take, lambda: ops.zeros(shape, array.dtype))

    def multiply_tiles(self, tiles: Tensor, kernels: Tensor, expert_ids: Tensor) -> Tensor:
        kernels, reference = ops.convert_to_tensor(kernels), super().multiply_tiles
        if self.device() != "cpu" and not in_step.get():  # the copies are not kept for a gradient
            # Given the variable itself, eager TensorFlow would count its gradient twice.
            recomputed = keras.remat(lambda x, stack: reference(x, stack, expert_ids))
            return recomputed(tiles, ops.copy(kernels))
        if self.fuses_sums() and tiles.shape[1] == 1:
            own = ops.cast(ops.take(kernels, expert_ids, axis=0), "float32")
            return ops.cast(ops.sum(own * ops.cast(tiles, "float32"), -1), tiles.dtype)[:, None]
        if not in_step.get() or self.device() != "cpu":
            return reference(tiles, kernels, expert_ids)

        # One at a time, the copy of a tile's kernel stays in the processor's cache.
        def multiply(nothing: Tensor, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
            tile, owner = inputs
            kernel = self.dynamic_slice(kernels, (owner, 0, 0), (1, *kernels.shape[1:]))[0]
            return nothing, ops.cast(ops.einsum("ti,oi->to", tile, kernel), "float32")

        return ops.cast(self.scan(multiply, ops.zeros(()), [tiles, expert_ids])[1], tiles.dtype)

    def reads_in_place(self, rows: Tensor, kernels: Tensor, most: int) -> bool:
        """Whether `multiply_in_place` is the quicker way, for at `most` so many rows."""
        count, (experts, outputs, inputs) = rows.shape[0], kernels.shape
        few = isinstance(count, int) and count <= min(experts, most)
        return few and outputs * inputs >= SMALL_KERNEL and self.device() == "cpu"

    def multiply_in_place(self, rows: Tensor, kernels: Tensor, groups: Tensor) -> Tensor:
        """`grouped_matmul`, row by row.

        XLA copies a kernel that is picked at run time before a product or a sum reads it. It does
        not for elementwise work, so that first folds the kernel's strips into one.
        """
        kernels, (_, outputs, inputs) = ops.convert_to_tensor(kernels), kernels.shape
        width = inputs // math.gcd(inputs, _STRIPS)

        def multiply(row: Tensor, group: Tensor) -> Tensor:
            folded = sum(
                self.dynamic_slice(kernels, (group, 0, at), (1, outputs, width))[0]
                * row[at : at + width]
                for at in range(0, inputs, width)
            )
            return ops.matmul(folded, ops.ones((width, 1), row.dtype))[:, 0]

        return ops.stack([multiply(rows[i], groups[i]) for i in range(rows.shape[0])])
