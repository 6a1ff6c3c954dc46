"""`x @ weight.T` on a CPU, by whichever of Torch's routes reads the weight fastest."""

import functools
import math
import threading

import torch
from torch.overrides import wrap_torch_function

_WORTH_ONEDNN = 2**25  # multiplications
_MANY_ROWS = 256  # without a gradient, so many pay for oneDNN's reordering of the weight
_switching = threading.Lock()


def multiply_on_cpu(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) == 1 and x.dtype != torch.float32:
        return _without_onednn(x, weight)
    if len(rows) >= _MANY_ROWS and _suits_onednn(x, weight):
        return _as_convolution(x, weight)
    # MKL may leave a product of few rows to one thread, but it always shares out a batch.
    parts = math.gcd(weight.shape[0], torch.get_num_threads())
    bands, shape = weight.view(parts, -1, weight.shape[1]), (*x.shape[:-1], weight.shape[0])
    if len(rows) == 1:
        return torch.bmm(bands, rows.T.expand(parts, -1, -1)).view(shape)
    products = torch.bmm(rows.expand(parts, -1, -1), bands.transpose(1, 2))
    return products.transpose(0, 1).reshape(shape)


def multiply_to_train(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (_as_convolution if _suits_onednn(x, weight) else torch.nn.functional.linear)(x, weight)


def _suits_onednn(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """On AMD's processors MKL runs at half speed. oneDNN does not, and takes convolutions."""
    return x.numel() * len(weight) >= _WORTH_ONEDNN and x.dtype == torch.float32 and _is_amd()


def _as_convolution(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    pixels = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)  # with its channels last
    y = torch.nn.functional.conv2d(pixels, weight[:, :, None, None])
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))


@functools.cache
def _is_amd() -> bool:
    from keras_llm.backends.cpu.target import target  # LLVM is slow to import

    return target().name.startswith("znver")


@wrap_torch_function(lambda *tensors: tensors)  # a recording keeps this as one call
def _without_onednn(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """For one 16-bit row, Torch's own kernel is twice as fast as oneDNN's."""
    with _switching:
        enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
        try:
            return torch.nn.functional.linear(x, weight)
        finally:
            torch.backends.mkldnn.enabled = enabled
