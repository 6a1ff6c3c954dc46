"""Before their first use on a device, a product and attention are tried against NumPy."""

import numpy as np
import torch

from keras_llm.backends.cpu.panels import to_panels
from keras_llm.backends.torch.gpu import attention, products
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

    for rows in (x[0, :, :1], x[0]):
        tiles, *arrays = on_device(rows, *to_panels(quantized))
        found = products.multiply(tiles, ((Q4.name, 16),), None, *arrays)
        compare(found, rows @ dequantize(quantized, Q4, 32).T)

    table, bounds = np.zeros((1, 1), "int32"), np.array([[[0] * 32, [31] * 32]], "int32")
    query, keys_, values_, table_, bounds_ = on_device(x, keys, values, table, bounds)
    weights = np.exp(0.25 * x.astype("float32") @ keys.swapaxes(2, 3))
    expected = weights / weights.sum(axis=-1, keepdims=True) @ values
    compare(attention.attend(query, keys_, values_, table_, bounds_, 0.25, None, None), expected)
