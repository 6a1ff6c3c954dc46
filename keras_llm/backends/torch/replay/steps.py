"""A compiled step on Torch, and moving its inputs and results without waiting for the device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from typing import Any

import keras
import numpy as np
import torch
from keras import ops, tree

from keras_llm.backends.base import Step, Tensor, Tree
from keras_llm.backends.kernel_calls import in_step
from keras_llm.backends.torch.replay.graphs import Capture, Graphed, Tensors
from keras_llm.backends.torch.replay.pinning import MOST_BYTES
from keras_llm.backends.torch.replay.recorder import Program, record
from keras_llm.backends.torch.replay.threads import threads_if

_PLAIN = np.dtype("int32"), np.dtype("float32")  # which Keras would only take longer to keep


def here() -> torch.device:
    """Where Keras puts a new tensor. An empty one launches no kernel."""
    return ops.empty((0,)).device


def _current(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def upload(value: Any, device: torch.device) -> Tensor:
    """A plain copy to a GPU waits until all that was queued there has run."""
    if isinstance(value, torch.Tensor) and value.device == device:
        return value
    if isinstance(value, np.ndarray) and device.type == "cpu" and value.dtype in _PLAIN:
        return torch.from_numpy(value.copy())
    if device.type not in ("cuda", "meta") or not isinstance(value, np.ndarray):
        return ops.convert_to_tensor(value)
    host = torch.tensor(value, device="cpu")
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy from a GPU. The result waits for that, and not for what is queued later."""
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensor.device))

    def wait() -> np.ndarray:
        done.synchronize()
        return copy.numpy()

    return wait


def _leaves(state: Tree) -> list[Tensor]:
    """`tree.flatten`, which would take a twentieth of a small model's step."""
    if isinstance(state, dict):
        return _leaves([state[name] for name in sorted(state)])
    return (
        [x for own in state for x in _leaves(own)] if isinstance(state, list | tuple) else [state]
    )


class RecordedStep:
    def __init__(
        self,
        step: Step,
        variables: Sequence[keras.Variable],
        capture: Capture | None,
        records: bool = True,
    ) -> None:
        # A variable keeps its tensor for life, and `assign` writes into that.
        self.step, self.weights = step, [variable.value for variable in variables]
        self.device = here()
        self.programs: dict[Any, Program | None] = {}
        self.capture, self.graphs, self.records = capture, dict[Any, Graphed](), records

    @torch.no_grad()
    def __call__(self, state: Tree, *inputs: Tensor) -> tuple[Tree, Tensor]:
        # A recording tells its inputs apart by identity, and one tensor may be given twice.
        tensors = [upload(value, self.device).detach() for value in inputs]
        buffers = _leaves(state)
        shapes = tuple(tensor.shape for tensor in (*buffers, *tensors))
        arguments = (*self.weights, *buffers, *tensors)

        def run() -> list[Tensor]:
            context = copy_context()
            context.run(in_step.set, True)
            new_state, output = context.run(self.step, state, *tensors)
            return [*tree.flatten(new_state), output]

        program = self.programs.get(shapes)
        # Triton and CUDA graphs take the current GPU, and not their tensors'.
        with threads_if(not program or program.has_large_products), _current(self.device):
            if program and self.capture and self._is_worth_capturing(program, buffers, tensors):
                if shapes not in self.graphs:
                    self.graphs[shapes] = Graphed(program, self.weights, self.capture)
                return state, self.graphs[shapes](buffers, tensors)
            if program:
                results = program(*arguments)
            elif shapes in self.programs and self.records:
                self.programs[shapes], results = record(run, arguments)
            else:  # shapes that come only once are not worth recording
                self.programs[shapes], results = None, run()
        return tree.pack_sequence_as(state, results[:-1]), results[-1]

    def _is_worth_capturing(self, program: Program, buffers: Tensors, inputs: Tensors) -> bool:
        copied = sum(tensor.nbytes for tensor in inputs)
        if not inputs or inputs[0].is_cpu:
            return bool(buffers and inputs) and copied + program.made_bytes <= MOST_BYTES
        return not program.waits and copied <= MOST_BYTES
