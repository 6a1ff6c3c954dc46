"""Tensor and expert parallelism on Torch: a product leaves its weight split along those axes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

Product = Callable[..., torch.Tensor]


def _placement(weight: DTensor, axis: str) -> Any:
    names = weight.device_mesh.mesh_dim_names
    return dict(zip(names, weight.placements, strict=True)).get(axis, Replicate())


def linear(x: torch.Tensor, weight: DTensor) -> torch.Tensor:
    """`weight` is [out, in]."""
    return _split_product(functional.linear, x, weight)


def grouped_matmul(
    multiply: Product, rows: torch.Tensor, kernels: DTensor, groups: torch.Tensor
) -> torch.Tensor:
    """Each row goes to the process that holds its expert, and its result comes back."""

    def on_own_experts(rows: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
        return _split_product(lambda x, own: multiply(x, own, groups), rows, kernels)

    if not _placement(kernels, "experts").is_shard():
        return on_own_experts(rows, groups)
    peers = kernels.device_mesh["experts"]
    # [processes, experts of each]: the rows that go to each of them, and that come from each.
    sent = torch.bincount(groups, minlength=kernels.shape[0]).view(peers.size(), -1)
    received = _Exchange.apply(sent, None, None, peers)
    ours = torch.arange(sent.shape[1], dtype=groups.dtype, device=groups.device)
    own_groups, order = ours.repeat(len(sent)).repeat_interleave(received.flatten()).sort()
    sizes = sent.sum(1).tolist(), received.sum(1).tolist()
    rows = _Exchange.apply(rows, *sizes, peers)[order]
    # One row more, so that a process that got none still takes its part in every exchange.
    y = on_own_experts(functional.pad(rows, (0, 0, 1, 0)), functional.pad(own_groups, (1, 0)))[1:]
    return _Exchange.apply(y[order.argsort()], *sizes[::-1], peers)


def _split_product(multiply: Product, x: torch.Tensor, weight: DTensor) -> torch.Tensor:
    """`x` and the result are whole in every tensor-parallel process."""

    def own_product(x: torch.Tensor) -> torch.Tensor:
        def run(x: torch.Tensor, weight: DTensor) -> torch.Tensor:
            return multiply(x, _own_part(weight))

        if torch.is_grad_enabled() and _placement(weight, "fsdp").is_shard():
            return checkpoint(run, x, weight, use_reentrant=False)  # or it would stay gathered
        return run(x, weight)

    if not (placement := _placement(weight, "tensor")).is_shard():
        return own_product(x)
    peers, last = weight.device_mesh["tensor"], Shard(x.ndim - 1)
    x = DTensor.from_local(x, peers, [Replicate()])
    if placement.is_shard(weight.ndim - 1):  # by input: the results add up
        y, result = own_product(x.redistribute(peers, [last]).to_local()), Partial()
    else:  # by output: the results lie side by side, and the gradients of x add up
        y, result = own_product(x.to_local(grad_placements=[Partial()])), last
    return DTensor.from_local(y, peers, [result]).full_tensor()


def _own_part(weight: DTensor) -> torch.Tensor:
    """Gathered along `fsdp`. Its gradient is averaged over the processes that have other rows."""
    mesh, kept, gradient, parts_of_batch = weight.device_mesh, [], [], 1
    for axis, placement in zip(mesh.mesh_dim_names, weight.placements, strict=True):
        kept.append(Replicate() if axis == "fsdp" else placement)
        gradient.append(kept[-1] if axis == "tensor" or kept[-1].is_shard() else Partial())
        parts_of_batch *= 1 if axis == "tensor" else mesh[axis].size()
    own = weight.redistribute(mesh, kept).to_local(grad_placements=gradient)
    if own.requires_grad:
        own.register_hook(lambda upstream: upstream / parts_of_batch)
    return own


class _Exchange(torch.autograd.Function):
    """All to all, of so many rows for each peer. The gradient goes the other way."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, sent: Any, received: Any, peers: Any) -> Any:
        context.back = received, sent, peers
        result = rows.new_empty((sum(received) if received else len(rows), *rows.shape[1:]))
        group = peers.get_group()
        torch.distributed.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> Any:
        return _Exchange.apply(upstream, *context.back), None, None, None
