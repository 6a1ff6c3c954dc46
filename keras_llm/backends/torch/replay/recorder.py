"""Records the Torch calls of one run as straight-line Python, to be run again without Keras.

`torch.jit.trace` and `make_fx` do the same and take twenty times as long. Like them, this fixes
every shape and every decision made in Python.
"""

import functools
import operator
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

_PRODUCTS = re.compile("mm$|matmul|linear|conv|einsum|attention|onednn|multiply_groups")
_LARGE = 2**20  # numbers in and out
_CHUNK = 2**11  # slots
# What is done with these is hidden from the recording, which would repeat this run's result.
_READS_VALUES = {
    *("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"),
    *("data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__"),
}

# On a GPU these wait for the device, as do a copy to the host and indexing by a mask.
_WAITS = re.compile("nonzero|argwhere|unique|masked_s|bincount|repeat_interleave|linalg_(?!.*norm)")


@dataclass(frozen=True)
class Program:
    graph: fx.Graph
    forward: Callable[..., Sequence[torch.Tensor]]
    constants: list[torch.Tensor]
    has_large_products: bool
    made_bytes: int  # of all its results but views, as if none were freed
    waits: bool  # for a GPU, so that it cannot be a CUDA graph

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.forward(*self.constants, *inputs)


def record(
    function: Callable[[], Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor]
) -> tuple[Program, Any]:
    """Call `function()`, which reads `inputs`. Give a program that takes them, and the result."""
    recorder = _Recorder(inputs)
    with recorder:
        results = function()
    recorder.graph.output([recorder.node_for(result) for result in results])
    forward: Any = fx.GraphModule({}, recorder.graph).forward
    # CPython keeps frames in chunks. If this large one just filled its chunk, each call in it
    # would map and unmap another. One that fits in none gets its own, with room to spare.
    code, constants = forward.__code__, recorder.constants[::-1]
    forward.__func__.__code__ = code.replace(co_stacksize=code.co_stacksize + _CHUNK)
    notes = recorder.has_large_products, recorder.made_bytes, recorder.waits
    return Program(recorder.graph, forward, constants, *notes), results


def _waits(name: str, operands: list[Any], outputs: Sequence[torch.Tensor]) -> bool:
    tensors = [x for x in (*operands, *outputs) if isinstance(x, torch.Tensor)]
    if name == "__getitem__" or name.startswith("index_put"):
        return any(x.dtype == torch.bool or x.is_cpu for x in tensors[1:-1])
    is_search = name == "where" and len(operands) == 1
    return is_search or any(x.is_cpu and x.ndim for x in tensors) or bool(_WAITS.search(name))


class _Recorder(TorchFunctionMode):
    """Leaves out calls that change nothing, depend on no input, or repeat an earlier one."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.nodes = {id(x): self.graph.placeholder(f"input_{i}") for i, x in enumerate(inputs)}
        self.inputs = inputs
        self.constants: list[torch.Tensor] = []
        self.constant_nodes: dict[Any, fx.Node] = {}
        self.watched: list[weakref.ref[torch.Tensor]] = []
        self.earlier: dict[str, fx.Node] = {}
        self.has_large_products, self.made_bytes, self.waits = False, 0, False

    def node_for(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self.nodes:
            return self.nodes[id(value)]
        content: object = id(value)  # a meta or fake tensor has no values
        if value.is_cpu or (value.is_cuda and type(value) is torch.Tensor):
            content = (
                value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
            )
        key = (value.dtype, value.shape, content)
        if key not in self.constant_nodes:
            with self.graph.inserting_before():
                self.constant_nodes[key] = self.graph.placeholder(f"fixed_{len(self.constants)}")
            self.constants.append(value)
        return self.constant_nodes[key]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = function.__name__
        outputs = result if isinstance(result, tuple | list) else [result]
        gives_tensors = len(outputs) > 0 and isinstance(outputs[0], torch.Tensor)
        if not (gives_tensors or name in _READS_VALUES or name == "__setitem__"):
            return result
        operands: list[Any] = []
        map_aggregate((args, kwargs), operands.append)
        if not any(id(operand) in self.nodes for operand in operands):
            return result
        if not gives_tensors:
            raise RuntimeError(f"A compiled step cannot call {name} on a tensor that changes.")
        in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        if args and result is args[0] and not in_place:
            return result

        if _PRODUCTS.search(name):
            sizes = [x.numel() for x in (*operands, *outputs) if isinstance(x, torch.Tensor)]
            self.has_large_products |= sum(sizes) >= _LARGE
        self.waits = self.waits or _waits(name, operands, outputs)
        node = self._call(function, *map_aggregate((args, kwargs), self.node_for))
        if in_place and id(args[0]) not in self.nodes:
            raise RuntimeError(f"A compiled step cannot call {name} on a constant.")
        for index, output in enumerate(outputs):
            self.made_bytes += 0 if in_place or output._is_view() else output.nbytes
            whole = output is result
            self.nodes[id(output)] = (
                node if whole else self._call(operator.getitem, (node, index), {})
            )
            # Its id will be reused. A callback that ran Python code could swallow a Ctrl-C.
            self.watched.append(weakref.ref(output, functools.partial(self.nodes.pop, id(output))))
        return result

    def _call(self, function: Any, args: Any, kwargs: Any) -> fx.Node:
        name = function.__name__
        key = repr((function, args, kwargs))
        if name == "__get__":  # a property, such as x.T
            return self.graph.call_function(getattr, (*args, function.__self__.__name__))
        if key not in self.earlier:
            # An operator's method, such as __pow__, may be named for the function that it wraps.
            names = (name, f"__{name}__")
            if method := next((n for n in names if getattr(torch.Tensor, n, 0) is function), None):
                self.earlier[key] = self.graph.call_method(method, tuple(args), kwargs)
            else:
                # One of ours has a wrapper only so that the recorder sees it.
                if (function.__module__ or "").startswith("keras_llm."):
                    function = function.__wrapped__
                self.earlier[key] = self.graph.call_function(function, tuple(args), kwargs)
        return self.earlier[key]
