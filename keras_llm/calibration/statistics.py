"""What rounding needs to know of one matrix's inputs."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import blas

from keras_llm.quantization.feedback import Feedback


def token_weights(energies: np.ndarray) -> np.ndarray:
    """A few tokens, such as a text's first, have huge activations, which would drown the rest."""
    return np.minimum(1, 4 * np.median(energies) / np.maximum(energies, 1e-30))


def weighted(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each times the root of its token's weight, and those factors [rows, 1]."""
    factors = np.sqrt(token_weights(np.einsum("ti,ti->t", rows, rows)))[:, None]
    return rows * factors, factors


def feedback_for(ours: Sequence[np.ndarray], plain: float = 0.0) -> tuple[Feedback, np.ndarray]:
    """From batches of inputs. The inputs are sorted by their energy, in the order that it gives."""
    order = np.argsort(sum(np.square(weighted(rows)[0]).sum(0) for rows in ours))
    gram = np.zeros((len(order), len(order)), "float32", order="F")
    for rows in ours:
        own = weighted(rows)[0].take(order, axis=1)
        blas.ssyrk(1.0, own.T, 1.0, gram, lower=True, overwrite_c=True)
    return Feedback(gram, sum(map(len, ours)), plain), order


def drift(
    ours: Sequence[np.ndarray], exact: Sequence[np.ndarray], matrix: np.ndarray | None
) -> np.ndarray:
    """`X'ᵀ (X - X')`, and that times `matrixᵀ` if one is given."""
    width = ours[0].shape[1]
    total = np.zeros((width, width if matrix is None else len(matrix)), "float32")
    for rows, original in zip(ours, exact, strict=True):
        scaled, factors = weighted(rows)
        missing = (original - rows) * factors
        total += scaled.T @ (missing if matrix is None else missing @ matrix.T)
    return total
