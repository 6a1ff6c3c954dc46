"""Calls our kernels from Torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from keras_llm.backends.cpu.calls import Call


@functools.lru_cache(maxsize=1024)
def as_operation(call: Call, operands: int) -> Callable[..., Tensor]:
    """The one place where a step may take a tensor's address: a recording keeps it as one call."""
    run = call.runner(operands + len(call.results))
    contiguous, address, empty_like = Tensor.contiguous, Tensor.data_ptr, torch.empty_like
    patterns = [
        torch.empty((), dtype=getattr(torch, dtype), device="cpu").expand(shape)
        for shape, dtype in call.results
    ]

    def native(*tensors: Tensor) -> Tensor:
        buffers = [*map(contiguous, tensors), *map(empty_like, patterns)]
        run(*map(address, buffers))
        return buffers[operands]

    def pinned(*tensors: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """The result's place, and a function that fills it from what `tensors` hold by then."""
        buffers = [*map(contiguous, tensors), *map(empty_like, patterns)]
        copies = [pair for pair in zip(buffers, tensors, strict=False) if pair[0] is not pair[1]]
        addresses = (*map(address, buffers),)

        def fill(_kept_alive: object = buffers) -> None:
            for copy, original in copies:
                copy.copy_(original)
            run(*addresses)

        return buffers[operands], fill

    operation: Any = native
    operation.pinned = pinned
    return wrap_torch_function(lambda *tensors: tensors)(operation)


def _putting(pool: Tensor, rows: Tensor, new: Tensor) -> tuple[Tensor, Callable[[], object]]:
    flat = pool.view(-1, pool.shape[-1])
    if new.is_contiguous():
        return pool, functools.partial(flat.index_copy_, 0, rows, new.view(len(rows), -1))
    return pool, lambda: flat.index_copy_(0, rows, new.reshape(len(rows), -1))


def _put_rows_(pool: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    """`pool.view(-1, width)[rows] = new`, which is quicker than `index_put_`."""
    _putting(pool, rows, new)[1]()
    return pool


vars(_put_rows_)["pinned"] = _putting
put_rows_ = wrap_torch_function(lambda *tensors: tensors)(_put_rows_)
