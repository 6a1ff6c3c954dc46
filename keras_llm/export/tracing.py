"""Traces the decoder's forward pass into an ONNX graph, on the Torch backend.

The weights are inputs of this graph, so it follows from the dials alone. It runs as
`python -m keras_llm.export.tracing REQUEST GRAPH`, since a process has only one Keras backend.
"""

import io
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import onnx
import torch

from keras_llm.architecture import Architecture
from keras_llm.architecture.base import decode
from keras_llm.architecture.parameters import weights
from keras_llm.backends import Backend, Tensor, backend
from keras_llm.export.interface import TOKEN_INPUTS, Shape, cache_arrays
from keras_llm.generation.cache.views import LayerCache
from keras_llm.layers.context import ForwardContext
from keras_llm.models.building import LAYER_FOR, zero_weights
from keras_llm.models.transformer import Transformer
from keras_llm.utils.files import read_json
from keras_llm.utils.reference import reference

OPSET = 18
NEVER = 2**30  # the position of padding: in every token's future
# What to trace with. None is 1, so that no axis is taken for one that broadcasts.
_EXAMPLE = {
    "batch_size": 2,
    "sequence_length": 3,
    "past_sequence_length": 4,
    "total_sequence_length": 7,
}


class OnnxCache(LayerCache):
    """The cache as ONNX runtimes keep it: it grows with each step, and a mask marks its padding."""

    def __init__(self, real: Tensor, key_positions: Tensor) -> None:
        self.arrays, self.real, self.key_positions = {}, real, key_positions

    def store(self, new: dict[str, Tensor], window: int | None = None) -> Any:
        seen = [self.put(name, torch.cat([self.get(name), x], dim=2)) for name, x in new.items()]
        return seen[0], seen[-1], self.key_positions

    def slide(self, name: str, new: Tensor) -> Tensor:
        both = torch.cat([self.get(name), new * self.real[..., None]], dim=1)
        self.put(name, both[:, new.shape[1] :])
        return both

    def is_real(self, length: int) -> Tensor:
        return self.real


_RESPELLINGS: dict[Any, Callable[..., Tensor]] = {
    torch.argsort: lambda x, **_: x.long().topk(x.shape[-1], largest=False)[1],
    torch.bitwise_xor: lambda a, b: a + b - 2 * torch.bitwise_and(a, b),
    torch.sort: lambda x, descending=False, **_: x.topk(x.shape[-1], largest=descending),
    torch.take_along_dim: lambda x, indices, dim: x.gather(dim, indices),
    torch.Tensor.ravel: lambda x: x.reshape(-1),
    torch.Tensor.squeeze: lambda x, axis: x.squeeze(axis) if x.shape[axis] == 1 else x,
}


class _Exportable(torch.overrides.TorchFunctionMode):
    """Respells the calls of Keras that the exporter refuses, or would turn into idle nodes."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.to:
            asked = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)]
            if asked in ([], [args[0].dtype]):
                return args[0]
        return _RESPELLINGS.get(function, function)(*args, **kwargs)


def trace(architecture: Architecture) -> onnx.ModelProto:
    with zero_weights(), keras.device("meta"):
        decoder = Transformer(architecture, "float32")
    arrays, table = cache_arrays(architecture), list(weights(architecture))
    variables = [decoder.layer(weight.path) for weight in table]

    def step(token_ids: Tensor, mask: Tensor, positions: Tensor, *rest: Tensor) -> list[Tensor]:
        length, rank = token_ids.shape[1], mask.cumsum(1)
        real = mask[:, -length:] > 0
        # The past's positions are not given. They lead up to those of the new tokens.
        shift = torch.where(real, positions - rank[:, -length:], -NEVER).int().amax(1, True)
        key_positions = torch.where(mask > 0, rank + shift, NEVER).int()
        caches = [OnnxCache(real, key_positions) for _ in architecture.blocks]
        for array, past in zip(arrays, rest, strict=False):
            caches[array.layer].arrays[array.name] = past
        values = list(zip(variables, rest[len(arrays) :], strict=True))
        with _Exportable(), keras.StatelessScope(values):
            logits = decoder(token_ids.int(), ForwardContext(positions.int(), caches))
        return [logits, *(caches[array.layer].arrays[array.name] for array in arrays)]

    inputs = TOKEN_INPUTS | {a.input: a.shape("batch_size", "past_sequence_length") for a in arrays}
    inputs |= {weight.path: weight.shape for weight in table}
    outputs = {"logits": (*TOKEN_INPUTS["input_ids"], architecture.vocab_size)}
    outputs |= {a.output: a.shape("batch_size", "total_sequence_length") for a in arrays}
    scans = _Scans()
    with reference(), mock.patch.object(backend, "scan", scans.mark):
        model = _export(step, inputs, outputs)
    scans.fill_in(model)
    return model


def _export(
    function: Callable[..., Any], inputs: dict[str, Shape], outputs: dict[str, Shape]
) -> onnx.ModelProto:
    def example(name: str, shape: Shape) -> Tensor:
        one = torch.ones((), dtype=torch.int64 if name in TOKEN_INPUTS else torch.float32)
        return one.expand([_EXAMPLE[size] if isinstance(size, str) else size for size in shape])

    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = function
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module,
            tuple(example(name, shape) for name, shape in inputs.items()),
            file,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={
                name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
                for name, shape in inputs.items()
            },
            opset_version=OPSET,
            dynamo=False,  # twenty times as fast
        )
    model = onnx.load_from_string(file.getvalue())
    del model.graph.output[:]
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in outputs.items()
    )
    return model


class _Scans:
    """A trace would unroll a loop. It gets one node, whose body is traced afterwards."""

    def __init__(self) -> None:
        self.bodies: list[tuple[Callable[..., Any], list[int]]] = []

    def mark(self, step: Callable[..., Any], carry: Tensor, inputs: Sequence[Tensor]) -> Any:
        index = len(self.bodies)
        self.bodies.append((step, [carry.ndim, *(x.ndim - 1 for x in inputs)]))

        class Node(torch.autograd.Function):
            @staticmethod
            def forward(_: Any, carry: Tensor, *inputs: Tensor) -> Any:
                return Backend.scan(backend, step, carry, list(inputs))

            @staticmethod
            def symbolic(graph: Any, *values: Any) -> Any:
                return graph.op("keras_llm::Scan", *values, body_i=index, outputs=2)

        return Node.apply(carry, *inputs)

    def fill_in(self, model: onnx.ModelProto) -> None:
        for node in model.graph.node:
            if node.domain == "keras_llm":
                body = self._body(node.attribute[0].i)
                options = {"body": body, "num_scan_inputs": len(node.input) - 1}
                node.CopyFrom(onnx.helper.make_node("Scan", node.input, node.output, **options))
        del model.opset_import[:], model.graph.value_info[:]
        model.opset_import.append(onnx.helper.make_opsetid("", OPSET))

    def _body(self, index: int) -> onnx.GraphProto:
        step, ranks = self.bodies[index]

        def flat(carry: Tensor, *inputs: Tensor) -> list[Tensor]:
            return [result.clone() for result in step(carry, inputs)]

        inputs: dict[str, Shape] = {
            f"in_{i}": ("batch_size",) * rank for i, rank in enumerate(ranks)
        }
        graph = _export(flat, inputs, dict.fromkeys(("carry", "output"), ())).graph
        for value in (*graph.input, *graph.output):
            value.type.tensor_type.ClearField("shape")
        return onnx.compose.add_prefix_graph(graph, f"scan_{index}/")


if __name__ == "__main__":
    request = read_json(Path(sys.argv[1]))
    LAYER_FOR.update(
        {kind.dials_class: kind for kind in map(pkgutil.resolve_name, request["layers"])}
    )
    onnx.save(trace(decode(request["architecture"])), sys.argv[2])
