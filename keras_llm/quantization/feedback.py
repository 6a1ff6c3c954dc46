"""Rounding with error feedback, as in GPTQ: the columns that are left make up for each one's error.

A matrix `W` met the inputs `X` in the original model, and its rounded form `Q` meets `X'`, which
has the errors of earlier layers. What is made small is `|X Wᵀ - X' Qᵀ|²`.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg

from keras_llm.quantization import decoding
from keras_llm.quantization.bits import narrowing
from keras_llm.quantization.formats import Format, QuantizedRows
from keras_llm.quantization.search import nearest_codes

# (rows, a format, each input's importance) -> the nearest codes, with the best fields
Nearest = Callable[[np.ndarray, Format, np.ndarray], QuantizedRows]
_COLUMNS = 128  # whose errors reach the others in one product
_DRIFT = 0.7  # the share of the earlier layers' error that is corrected
_DAMPING, _DAMPING_BY_WIDTH = 0.1, 2.0


class Feedback:
    """For the matrices that share some inputs.

    Args:
        gram: `X'ᵀ X'`, in its lower triangle. It is overwritten.
        tokens: How many rows `X'` has.
        plain: What a matrix's own squared error counts, beside an average input's.

    Columns are rounded from the last to the first, so the important ones should come last.
    """

    def __init__(self, gram: np.ndarray, tokens: int, plain: float = 0.0) -> None:
        energies = gram.diagonal() + (plain + 1e-6) * gram.diagonal().mean() + 1e-20
        # Few tokens for the width show correlations that other text would not have.
        damping = _DAMPING + _DAMPING_BY_WIDTH * len(gram) / tokens
        self.importance = energies + damping * (energies + np.median(energies)) / 2
        np.fill_diagonal(gram, self.importance)
        self._lower = linalg.cholesky(gram, lower=True, overwrite_a=True, check_finite=False)

    def correction(self, cross: np.ndarray) -> np.ndarray:
        """`X'ᵀ D` [inputs, n] -> weights that make most of `D` from `X'`, likewise."""
        return _DRIFT * linalg.cho_solve((self._lower, True), cross, check_finite=False)

    def levels(
        self, weights: np.ndarray, format: Format, grid: Callable[[int], list[np.ndarray]]
    ) -> np.ndarray:
        """`weights` [inputs, outputs] -> their codes. `grid` gives a column's scales and biases."""
        lower, (low, high) = self._lower, format.level_range
        values = np.array(format.values or range(-format.offset, high + 1), "float32")
        errors, codes = np.empty_like(weights), np.empty(weights.shape, format.code_dtype)
        table = nearest_codes(format) if format.values else None
        for stop in range(len(weights), 0, -_COLUMNS):
            start = max(stop - _COLUMNS, 0)
            from_others = lower[stop:, start:stop].T @ errors[stop:]
            for k in reversed(range(start, stop)):
                feedback = from_others[k - start] + lower[k + 1 : stop, k] @ errors[k + 1 : stop]
                scale, factor, bias = grid(k)
                wanted = (weights[k] + feedback / lower[k, k] - bias) * factor
                level = np.rint(wanted.clip(low, high))
                if table is None:
                    codes[k] = level + format.offset
                else:
                    codes[k] = table.take(level.astype("int8").view("uint8"))
                    level = values.take(codes[k])
                errors[k] = weights[k] - (level * scale + bias)
        return codes

    def quantize(
        self, weights: np.ndarray, order: np.ndarray, format: Format, nearest: Nearest
    ) -> QuantizedRows:
        """`weights` are [inputs, outputs], of which the k-th is the file's column `order[k]`."""
        back = np.argsort(order)
        fitted = nearest(weights[back].T, format, self.importance[back])
        scales = np.ascontiguousarray(decoding.product(fitted, format, format.scales).T)
        factors = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
        biases = np.zeros_like(scales)
        if format.biases:
            biases[:] = decoding.product(fitted, format, format.biases).T
        spans = order // format.span
        codes = self.levels(
            weights, format, lambda k: [a[spans[k]] for a in (scales, factors, biases)]
        )
        codes = np.ascontiguousarray(codes[back].T)
        return [narrowing(format.bits)(codes) if format.bits < 8 else codes, *fitted[1:]]
