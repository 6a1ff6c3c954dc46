"""Model FLOP utilisation (MFU), as PaLM defines it: recomputation and padding do not count."""

import functools
import re
import time
from collections.abc import Iterable

import keras
from keras import ops

from keras_llm.architecture import Architecture
from keras_llm.backends import backend
from keras_llm.sizing.counts import multiplied_parameters

# Their makers' dense TFLOP/s in 16 bits, by a pattern of the name. The first that fits counts.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100|H200(?! NVL)": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


class Utilisation:
    """With `is_frozen` weights, as under LoRA, the backward pass has half as much to do."""

    def __init__(self, architecture: Architecture, dtype: str, is_frozen: bool) -> None:
        self._bodies = architecture.bodies
        self._per_token = (4 if is_frozen else 6) * multiplied_parameters(architecture)
        devices = backend.process_count()  # on a CPU, a process's devices share its cores
        if (distribution := keras.distribution.distribution()) and backend.device() != "cpu":
            devices = distribution.device_mesh.devices.size
        self._peak = devices * peak_flops(backend.describe_device().name, dtype)

    def flops(self, lengths: Iterable[int]) -> int:
        """To train on sequences of these lengths."""
        return sum(
            length * (self._per_token + 6 * sum(b.cache_products(length) for b in self._bodies))
            for length in lengths
        )

    def __call__(self, lengths: Iterable[int], seconds: float) -> float:
        return self.flops(lengths) / seconds / self._peak


@functools.cache
def peak_flops(name: str, dtype: str) -> float:
    """For a CPU, float32 or another device, it is the best rate of one large product."""
    known = (peak for pattern, peak in PEAKS.items() if re.search(rf"\b({pattern})\b", name))
    if dtype != "float32" and (peak := next(known, None)):
        return peak * 1e12
    size, times = 1024 if backend.device() == "cpu" else 8192, []
    matrix = ops.ones((size, size), "float32" if backend.device() == "cpu" else dtype)
    for _ in range(4):
        started = time.perf_counter()
        backend.to_numpy(ops.matmul(matrix, matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
