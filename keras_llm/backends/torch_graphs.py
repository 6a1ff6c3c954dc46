"""Replays a recorded step as a CUDA graph: one launch in place of a thousand."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Tensors = Sequence[torch.Tensor]
_capturing = threading.Lock()  # Torch captures on one stream


@dataclass(frozen=True)
class _Graph:
    graph: Any
    inputs: Tensors
    output: torch.Tensor


class Graphed:
    """`program(*buffers, *inputs)` gives the new buffers, and then an output.

    A graph holds addresses. So the new values are written back into the buffers, and each set of
    buffers has a graph of its own, from its second step until one of them is dropped.
    """

    def __init__(self, program: Callable[..., Tensors]) -> None:
        self.program = program
        self._graphs: dict[tuple[int, ...], _Graph | None] = {}

    def __call__(self, buffers: Tensors, inputs: Tensors) -> torch.Tensor:
        key = tuple(map(id, buffers))
        if key not in self._graphs:
            self._graphs[key] = None
            for buffer in buffers:
                weakref.finalize(buffer, _forget, weakref.ref(self), key)
            return self._in_place(buffers, inputs)
        with torch.cuda.device_of(inputs[0]):
            captured = self._graphs[key] = self._graphs[key] or self._capture(buffers, inputs)
            for fixed, new in zip(captured.inputs, inputs, strict=True):
                fixed.copy_(new)
            captured.graph.replay()
            return captured.output.clone()  # the next replay writes over it

    def _in_place(self, buffers: Tensors, inputs: Tensors) -> torch.Tensor:
        *news, output = self.program(*buffers, *inputs)
        for buffer, new in zip(buffers, news, strict=True):
            if new is not buffer:
                buffer.copy_(new)
        return output

    def _capture(self, buffers: Tensors, inputs: Tensors) -> _Graph:
        """Nothing runs while it is captured."""
        graph, fixed = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        with _capturing, torch.cuda.graph(graph, capture_error_mode="thread_local"):
            return _Graph(graph, fixed, self._in_place(buffers, fixed))


def _forget(owner: weakref.ref[Graphed], key: tuple[int, ...]) -> None:
    if graphed := owner():
        graphed._graphs.pop(key, None)
