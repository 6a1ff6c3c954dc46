"""KL divergence from float32, in the file and by the rule of llama.cpp's `llama-perplexity`.

The second half of each row is scored. The file holds log-probabilities in 16 bits, down to 16
below the largest, and tokens under e⁻¹⁶ are left out of the sum.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LENGTH = 512
_MAGIC, _SCORED, _DEPTH = b"_logits_", slice(LENGTH // 2, LENGTH - 1), 16
Logits = Callable[[np.ndarray], Any]  # [length] -> [length, vocab]


def _log_probabilities(logits_of: Logits, row: np.ndarray) -> np.ndarray:
    logits = np.asarray(logits_of(row), "float64")[_SCORED]
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def _record(vocab: int) -> np.dtype:
    return np.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", vocab + vocab % 2)])


def write_reference(file: Path, ids: list[int], logits_of: Logits) -> None:
    rows = np.array(ids[: len(ids) // LENGTH * LENGTH], "int32").reshape(-1, LENGTH)
    with file.open("wb") as output:
        for index, row in enumerate(rows):
            exact = _log_probabilities(logits_of, row)
            vocab, least = exact.shape[1], exact.max(-1) - _DEPTH
            if index == 0:
                output.write(_MAGIC + np.array([LENGTH, vocab, len(rows)], "int32").tobytes())
                output.write(rows.tobytes())
            records = np.zeros(len(exact), _record(vocab))
            records["scale"], records["least"] = _DEPTH / 65535, least
            records["codes"][:, :vocab] = np.rint((exact - least[:, None]).clip(0) * 65535 / _DEPTH)
            output.write(records.tobytes())


def mean(file: Path, logits_of: Logits) -> float:
    divergences = []
    with file.open("rb") as reference:
        reference.seek(len(_MAGIC))
        length, vocab, count = np.fromfile(reference, "int32", 3).tolist()
        for row in np.fromfile(reference, "int32", count * length).reshape(count, length):
            ours = _log_probabilities(logits_of, row)
            records = np.fromfile(reference, _record(vocab), len(ours))
            exact = (
                records["codes"][:, :vocab] * records["scale"][:, None] + records["least"][:, None]
            )
            divergences.append((np.exp(exact) * (exact - ours) * (exact > -_DEPTH)).sum(-1))
    return float(np.mean(divergences))
