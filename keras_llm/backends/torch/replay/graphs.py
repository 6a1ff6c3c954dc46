"""Replays a recorded step at fixed addresses: on a GPU, one launch in place of a thousand."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from keras_llm.backends.fallback import warn_of_fallback
from keras_llm.backends.torch.replay.recorder import Program

Tensors = Sequence[Tensor]
# Runs a program on (weights, buffers, inputs). Gives a function that does so again, and the output.
Capture = Callable[[Program, Tensors, Tensors, Tensors], tuple[Callable[[], object], Tensor]]
# Threads may share a step, and the graphs of a CUDA stream share their scratch memory.
_replaying = threading.Lock()
_streams: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # of each graph
_side_stream = functools.cache(torch.cuda.Stream)


class Graphed:
    """`program(*weights, *buffers, *inputs)` gives the new buffers, and then an output.

    A graph holds addresses. So the new values are written back into the buffers, and each set of
    buffers has a graph of its own, from its second step until one of them is dropped.
    """

    def __init__(self, program: Program, weights: Tensors, capture: Capture) -> None:
        self.program, self.weights, self.capture = program, weights, capture
        self._graphs: dict[object, tuple[Tensors, Callable[[], object], Tensor] | None] = {}

    def __call__(self, buffers: Tensors, inputs: Tensors) -> Tensor:
        key = tuple(map(id, buffers))
        if key not in self._graphs:
            self._graphs[key] = None
            for buffer in buffers:
                weakref.finalize(buffer, _forget, weakref.ref(self), key)
            return _in_place(self.program, self.weights, buffers, inputs)
        with contextlib.nullcontext() if inputs[0].is_cpu else _replaying:
            if graph := self._graphs[key]:
                fixed, replay, output = graph
                for place, new in zip(fixed, inputs, strict=True):
                    place.copy_(new)
                replay()
            else:
                fixed = [tensor.clone() for tensor in inputs]
                replay, output = self.capture(self.program, self.weights, buffers, fixed)
                self._graphs[key] = fixed, replay, output
            return output.clone()  # the next replay writes over it


def capture_on_gpu(
    program: Program, weights: Tensors, buffers: Tensors, inputs: Tensors
) -> tuple[Callable[[], object], Tensor]:
    buffers = [buffer.detach() for buffer in buffers]  # so that their owner can drop them
    run = functools.partial(_in_place, program, weights, buffers, inputs)
    try:
        graph, output = _captured(run)
    except RuntimeError as error:  # nothing runs during a capture, so nothing is lost
        warn_of_fallback("A CUDA graph", error)
        output = run().clone()
        return lambda: output.copy_(run()), output
    graph.replay()
    return graph.replay, output


def _captured(run: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    pool = next((other.pool() for other, own in _streams.items() if own == stream), None)
    collects = gc.isenabled()
    gc.disable()  # to free another graph now would spoil this one
    try:
        with torch.cuda.graph(graph, pool, _side_stream(stream.device), "thread_local"):
            output = run()
    finally:
        torch.cuda.set_stream(stream)  # which a failed capture forgets
        if collects:
            gc.enable()
    _streams[graph] = stream
    return graph, output


def _in_place(program: Program, weights: Tensors, buffers: Tensors, inputs: Tensors) -> Tensor:
    *news, output = program(*weights, *buffers, *inputs)
    for buffer, new in zip(buffers, news, strict=True):
        if new is not buffer:
            buffer.copy_(new)
    return output


def _forget(owner: weakref.ref[Graphed], key: tuple[int, ...]) -> None:
    if graphed := owner():
        graphed._graphs.pop(key, None)
