"""Rewrites a graph to keep its large weights in 8 bits, with standard operators only.

A weight has a scale for each output channel. Activations cannot take 8 bits so simply: a few
channels are hundreds of times the rest. So each token's activations are split into a coarse and
a fine part, and both go through one integer product. A part has 7 bits, because processors
without VNNI overflow on 8.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

STEPS = 63  # on each side of an activation's zero


def quantized(value: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Integers, and scales that are constant along `axis`."""
    scales = np.maximum(np.abs(value).max(axis, keepdims=True), 1e-30) / np.float32(127)
    return np.rint(value / scales).astype("int8"), scales


def shrink(
    graph: onnx.GraphProto, tensors: Iterable[tuple[str, np.ndarray]], large: Collection[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield what to store for each tensor. Once all have passed, `graph` reads those instead."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    replacements: dict[str, list[onnx.NodeProto]] = {}  # by the output of the node replaced
    for name, value in tensors:
        kinds = {node.op_type for node in readers[name]}
        is_kernel = kinds == {"MatMul"}
        if name not in large or not (is_kernel or "Gather" in kinds):
            yield name, value
            continue
        integers, scales = quantized(value, axis=0 if is_kernel else -1)
        yield name, integers
        yield f"{name}.scales", scales
        for node in readers[name]:
            new = _Nodes(node.output[0])
            if node.op_type == "Gather":
                rows = new("Cast", new("Gather", name, node.input[1]), to=TensorProto.FLOAT)
                new("Mul", rows, new("Gather", f"{name}.scales", node.input[1]))
            elif node.op_type == "MatMul":
                _multiply(new, node.input[0], name, f"{name}.scales")
            elif node.op_type == "Transpose":  # a tied head. Runtimes transpose once, on loading.
                (head,) = readers[node.output[0]]
                replacements[node.output[0]], new = [], _Nodes(head.output[0])
                _multiply(
                    new, head.input[0], *(new("Transpose", n) for n in (name, f"{name}.scales"))
                )
            else:
                new(node.op_type, *node.input, **{a.name: a.i for a in node.attribute})
            replacements[new.output] = new.finish()
    nodes = [new for node in graph.node for new in replacements.get(node.output[0], [node])]
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )


def _multiply(new: _Nodes, x: str, integers: str, scales: str) -> None:
    largest = new("ReduceMax", new("Abs", x), np.array([-1]))
    step = new("Div", new("Max", largest, np.float32(1e-30)), np.float32(STEPS))
    x = new("Unsqueeze", new("Div", x, step), np.array([0]))
    rest = new("Mul", new("Sub", x, new("Round", x)), np.float32(2 * STEPS))
    zero = np.uint8(STEPS + 1)
    parts = new("QuantizeLinear", new("Concat", x, rest, axis=0), np.float32(1), zero)
    products = new("Cast", new("MatMulInteger", parts, integers, zero), to=TensorProto.FLOAT)
    coarse, fine = (new("Gather", products, np.int64(index)) for index in (0, 1))
    total = new("Add", coarse, new("Div", fine, np.float32(2 * STEPS)))
    new("Mul", new("Mul", total, step), scales)


class _Nodes:
    """Collects nodes, of which the last gives `output`."""

    def __init__(self, output: str) -> None:
        self.output = output
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [
            x
            if isinstance(x, str)
            else self("Constant", value=numpy_helper.from_array(np.array(x)))
            for x in inputs
        ]
        result = f"{self.output}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def finish(self) -> list[onnx.NodeProto]:
        self.nodes[-1].output[0] = self.output
        return self.nodes
