"""Pins each tensor of a recorded step to one place, as a CUDA graph does on a GPU.

A view is then made once, and a kernel's addresses are taken once. For one token of a small model,
those are most of the calls.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from keras_llm.backends.torch.replay.recorder import Program

Action = Callable[[], object]
MOST_BYTES = 2**25  # No memory is reused, and a step with more hardly feels the cost of its calls.


def pin(
    program: Program, weights: Sequence[Tensor], buffers: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[Action, Tensor]:
    """A `graphs.Capture` for a CPU."""
    buffers = [buffer.detach() for buffer in buffers]  # so that their owner can drop them
    given = (*program.constants, *(weight.detach() for weight in weights), *buffers, *inputs)
    nodes = list(program.graph.nodes)
    values: dict[fx.Node, Any] = dict(zip(nodes, given, strict=False))
    actions: list[Action] = []
    for node in nodes[len(given) : -1]:
        function = node.target if callable(node.target) else getattr(Tensor, node.target)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if pinned := getattr(function, "pinned", None):
            values[node], action = pinned(*args)
            action()
        else:
            operands = [values[each] for each in node.all_input_nodes]
            values[node], action = _run(functools.partial(function, *args, **kwargs), operands)
        if action:
            actions.append(action)
    *news, output = (values[node] for node in nodes[-1].args[0])
    for buffer, new in zip(buffers, news, strict=True):
        if new is not buffer:
            actions.append(functools.partial(buffer.copy_, new))
            actions[-1]()

    def replay() -> None:
        for action in actions:
            action()

    return replay, output


def _run(call: functools.partial[Any], operands: list[Any]) -> tuple[Any, Action | None]:
    """The call's result, and what brings that up to date. A view needs nothing."""
    result = call()
    if not isinstance(operands[0], Tensor):
        assert call.func is operator.getitem  # of several results
        return result, None
    if call.args and result is call.args[0]:
        return result, call
    is_one = isinstance(result, Tensor)
    if _memory(result if is_one else result[0]) in map(_memory, operands):
        # With a second operand, such as an index, where the view lies may change.
        if len(operands) == 1 or call.func is Tensor.expand_as:
            return result, None
        result = result.clone() if is_one else [each.clone() for each in result]
    if call.func in (torch.add, Tensor.add):  # the residual stream's, so there are many
        return result, functools.partial(torch.add, *call.args, **call.keywords, out=result)
    if call.func is Tensor.to:
        return result, functools.partial(result.copy_, call.args[0])
    if is_one:
        return result, lambda: result.copy_(call())
    return result, lambda: [*map(Tensor.copy_, result, call())]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
