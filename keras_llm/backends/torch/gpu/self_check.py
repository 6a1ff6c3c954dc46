"""Before their first use on a device, the main kernels are tried against NumPy."""

import numpy as np
import torch

from keras_llm.backends.cpu.panels import to_panels
from keras_llm.backends.torch.gpu import attention, products, rows
from keras_llm.quantization import Q4, dequantize


def check(device: torch.device) -> None:
    random = np.random.default_rng(0)
    x, keys, values = random.normal(size=(3, 1, 1, 32, 32)).astype("float16")
    quantized = [random.integers(256, size=(16, 16), dtype="uint8"), x[0, 0, :16, :1]]

    def on_device(*arrays: np.ndarray) -> list[torch.Tensor]:
        return [torch.tensor(array, device=device) for array in arrays]

    def compare(found: torch.Tensor, expected: np.ndarray) -> None:
        if not np.abs(found.cpu().numpy() - expected).max() <= 1e-2 * np.abs(expected).max():
            raise ArithmeticError("a result is wrong")

    for some in (x[0, :, :1], x[0]):
        tiles, *arrays = on_device(some, *to_panels(quantized))
        found = products.multiply(tiles, ((Q4.name, 16),), None, *arrays)
        compare(found, some @ dequantize(quantized, Q4, 32).T)

    table, bounds = np.zeros((1, 1), "int32"), np.array([[[0] * 32, [31] * 32]], "int32")
    query, *stored, slots = on_device(x, keys, values, np.arange(32, dtype="int64"))
    pools = [rows.put_(torch.empty_like(new), slots, new) for new in stored]
    found = attention.attend(query, *pools, *on_device(table, bounds), 0.25, None, None)
    weights = np.exp(0.25 * x.astype("float32") @ keys.swapaxes(2, 3))
    compare(found, weights / weights.sum(axis=-1, keepdims=True) @ values)
