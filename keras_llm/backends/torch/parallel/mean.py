"""The mean of a tensor over all processes, through which gradients pass."""

from typing import Any

import torch


class Mean(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        torch.distributed.all_reduce(total := x / torch.distributed.get_world_size())
        return total

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> torch.Tensor:
        return Mean.apply(upstream)
