"""NumPy's arrays as tensors, and `tensor + array`, which works on JAX and TensorFlow."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import wrap_torch_function


def from_numpy(value: np.ndarray) -> torch.Tensor:
    if value.dtype.name == "bfloat16":  # which Torch cannot take from NumPy
        return torch.from_numpy(value.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(value)


class MixesWithNumPy(torch.Tensor):
    """A plain tensor would itself become an array, which fails if it has a gradient."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is plain:
            return plain.__wrapped__(*args)
        return super().__torch_function__(function, types, args, kwargs)


def _converting(operator: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: torch.Tensor, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            dtype = x.dtype if other.dtype.kind == "f" and x.is_floating_point() else None
            other = torch.tensor(other.copy(), dtype=dtype, device=x.device)
        return operator(x, other)

    return call


for _name in ("add", "sub", "mul", "truediv", "matmul"):
    for _method in {f"__{_name}__", f"__r{_name}__", f"__i{_name}__"} & {*dir(torch.Tensor)}:
        setattr(MixesWithNumPy, _method, _converting(getattr(torch.Tensor, _method)))


@wrap_torch_function(lambda x: (x,))  # so that the recorder sees it
def mixing(x: torch.Tensor) -> torch.Tensor:
    return x.as_subclass(MixesWithNumPy)


@wrap_torch_function(lambda x: (x,))
def plain(x: torch.Tensor) -> torch.Tensor:
    return x.as_subclass(torch.Tensor)
