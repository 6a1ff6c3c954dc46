"""Torch's products with a stack of experts' kernels [E, out, in]. None copies the stack."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import wrap_torch_function

from keras_llm.backends.torch.products import multiply_on_cpu

_SHARES = 8  # so many kernels in the stack for each that is copied at a time


# A recording keeps this as one call, so the loop follows each step's own choice of experts.
@wrap_torch_function(lambda *tensors: tensors)
def multiply_groups(
    rows: torch.Tensor, kernels: torch.Tensor, groups: torch.Tensor
) -> torch.Tensor:
    """For a CPU. Elsewhere the loop would wait for the device in every layer."""
    used, sizes = torch.unique_consecutive(groups, return_counts=True)
    # Each kernels[i] would get a gradient of the whole stack's size; unbind makes one for all.
    each = kernels.unbind() if torch.is_grad_enabled() else kernels
    multiply = functional.linear if torch.is_grad_enabled() else multiply_on_cpu
    parts = zip(rows.split(sizes.tolist()), used.tolist(), strict=True)
    return torch.cat([multiply(part, each[index]) for part, index in parts])


def multiply_natively(
    rows: torch.Tensor, kernels: torch.Tensor, groups: torch.Tensor
) -> torch.Tensor:
    ids = torch.arange(len(kernels), dtype=groups.dtype, device=groups.device)
    ends = torch.searchsorted(groups, ids, right=True, out_int32=True)
    return functional.grouped_mm(rows, kernels.transpose(1, 2), offs=ends)


def _few_at_a_time(kernels: torch.Tensor, *tensors: torch.Tensor) -> Iterator[Any]:
    count = max(len(kernels) // _SHARES, 1)
    return zip(*(tensor.split(count) for tensor in tensors), strict=True)


def multiply_tiles(
    tiles: torch.Tensor, kernels: torch.Tensor, expert_ids: torch.Tensor
) -> torch.Tensor:
    if torch.is_grad_enabled():
        return _TileProduct.apply(tiles, kernels, expert_ids)
    batches = _few_at_a_time(kernels, tiles, expert_ids)
    return torch.cat([x @ kernels.index_select(0, own).transpose(1, 2) for x, own in batches])


class _TileProduct(torch.autograd.Function):
    """Autograd would keep every copy until the gradient is taken. This copies again."""

    @staticmethod
    def forward(context: Any, *operands: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(*operands)
        return multiply_tiles(*operands)

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tiles, kernels, expert_ids = context.saved_tensors
        of_kernels = torch.zeros_like(kernels) if context.needs_input_grad[1] else None
        if of_kernels is not None:
            for x, gradient, own in _few_at_a_time(kernels, tiles, upstream, expert_ids):
                of_kernels.index_add_(0, own, gradient.transpose(1, 2) @ x)
        return multiply_tiles(upstream, kernels.transpose(1, 2), expert_ids), of_kernels, None
