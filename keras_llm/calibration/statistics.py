"""What rounding needs to know of one matrix's inputs.

Sums over so many tokens lose nothing in bfloat16, which our kernels multiply fastest.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from keras_llm.backends.cpu import panels
from keras_llm.quantization.feedback import Feedback

_BAND = 1024  # of a symmetric matrix, of which only half is computed


def _by_input(rows: np.ndarray) -> np.ndarray:
    """[tokens, n] -> [n, tokens] in bfloat16. In strips, because that stays in the cache."""
    columns = np.empty(rows.shape[::-1], ml_dtypes.bfloat16)
    for start in range(0, len(rows), 64):
        columns[:, start : start + 64] = rows[start : start + 64].astype(columns.dtype).T
    return columns


def feedback_for(ours: Sequence[np.ndarray], plain: float = 0.0) -> tuple[Feedback, np.ndarray]:
    """From batches of inputs. The inputs are sorted by their energy, in the order that it gives."""
    order = np.argsort(sum(np.einsum("ti,ti->i", rows, rows) for rows in ours))
    gram = np.zeros((len(order), len(order)), "float32")
    for rows in ours:
        columns = _by_input(rows)[order]
        for start in range(0, len(order), _BAND):
            band = slice(start, start + _BAND)
            gram[: band.stop, band] += panels.matmul(columns[: band.stop], columns[band], True)
    return Feedback(gram.T, sum(map(len, ours)), plain), order


def drift(
    ours: Sequence[np.ndarray], exact: Sequence[np.ndarray], matrix: np.ndarray | None
) -> np.ndarray:
    """`X'ᵀ (X - X')`, and that times `matrixᵀ` if one is given."""
    width = ours[0].shape[1]
    total = np.zeros((width, width if matrix is None else len(matrix)), "float32")
    for rows, original in zip(ours, exact, strict=True):
        missing = original - rows
        if matrix is not None:
            missing = panels.matmul(missing, matrix.astype(ml_dtypes.bfloat16), True)
        total += panels.matmul(_by_input(rows), _by_input(missing), True)
    return total
