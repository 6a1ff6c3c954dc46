"""Products with a matrix of floats."""

from keras import ops

from keras_llm.backends import Tensor
from keras_llm.backends.tiles import in_tiles
from keras_llm.layers.kernel import kernel


@kernel("project")
def project(x: Tensor, matrix: Tensor, transposed: bool = False) -> Tensor:
    """If it is `transposed`, the matrix is [out, in]."""
    return ops.matmul(x, ops.transpose(matrix) if transposed else matrix)


@kernel("grouped_matmul")
def grouped_matmul(rows: Tensor, kernels: Tensor, groups: Tensor, capacity: int | None) -> Tensor:
    """Multiply each of `rows` [N, in] by its own of `kernels` [E, out, in].

    `groups` [N] is sorted and names each row's kernel. None is named more than `capacity` times.
    """

    def multiply(tiles: Tensor, expert_ids: Tensor) -> Tensor:
        return ops.einsum("nti,noi->nto", tiles, ops.take(kernels, expert_ids, axis=0))

    return in_tiles(rows, groups, kernels.shape[0], multiply)
