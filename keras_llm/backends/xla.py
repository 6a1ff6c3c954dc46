"""What JAX and TensorFlow share, because both compile with XLA."""

from __future__ import annotations

import math

from keras import ops

from keras_llm.backends.base import Backend, Tensor

_PARTS = 8
SMALL_KERNEL = 2**16  # with fewer weights, a plain product is as fast


class XlaBackend(Backend):
    def project(self, x: Tensor, kernel: Tensor, transposed: bool = False) -> Tensor:
        one_row = all(size == 1 for size in x.shape[:-1])
        if not one_row or math.prod(kernel.shape) < SMALL_KERNEL or self.device() != "cpu":
            return super().project(x, kernel, transposed)
        # On a CPU, a matrix-vector product gets one thread, and a batch of them gets all.
        parts = math.gcd(kernel.shape[0], _PARTS)
        bands = ops.reshape(kernel, (parts, -1, kernel.shape[1]))
        if transposed:
            copies = ops.broadcast_to(ops.reshape(x, (1, 1, -1)), (parts, 1, x.shape[-1]))
            y = ops.einsum("pti,poi->pto", copies, bands)
        else:
            y = ops.sum(ops.einsum("pti,pio->pto", ops.reshape(x, (parts, 1, -1)), bands), axis=0)
        return ops.reshape(y, (*x.shape[:-1], -1))
