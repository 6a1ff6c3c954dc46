"""How much the model's predictions change with an error in each matrix's outputs.

To second order, a small error `e` in an output adds `(gradient * e)² / 2` to the KL divergence,
where the gradient is that of the log-probability of tokens drawn from the model itself. It is taken
a block at a time, from the last to the first.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_llm.architecture import Weight
from keras_llm.backends import Tensor, backend
from keras_llm.calibration.streaming import StreamedModel, as_rows, hooked
from keras_llm.layers.base import maybe
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.storage.products import grouped_matmul, project


class Sensitivity(NamedTuple):
    """Errors `e` in a matrix add about `outputs @ e² @ inputs` to the KL divergence of a token.

    A stack of experts has the sum over them. `entries` is for a table that is looked up.
    llama.cpp rounds the inputs of a type with blocks of 256 coarsely: `noise` is the share of their
    energy that it adds, above what other types' rounding does.
    """

    outputs: np.ndarray
    inputs: np.ndarray
    entries: float = 0.0
    noise: float = 0.0


class _Use(NamedTuple):
    """Of a matrix in a forward pass: each input's energy, or None for a look-up."""

    weight: Weight
    energies: np.ndarray | None
    shape: tuple[int, ...]


@dataclass
class _Stage:
    """A part of a forward pass, which can be run again."""

    function: Callable[..., list[Tensor]]
    inputs: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)
    uses: list[_Use] = field(default_factory=list)


class SensitivityEstimator:
    """Accumulates each matrix's `Sensitivity` over rows of calibration tokens."""

    def __init__(self, model: StreamedModel) -> None:
        self._model, self._tokens, self._random = model, 0, np.random.default_rng(0)
        shapes = {path: weight.matrix_shape for path, weight in model.matrices.items()}
        self._outputs = {path: np.zeros(shape[-2]) for path, shape in shapes.items()}
        self._inputs = {path: np.zeros(shape[-1]) for path, shape in shapes.items()}
        self._entries, self._noise = dict.fromkeys(shapes, 0.0), dict.fromkeys(shapes, 0.0)

    def result(self) -> dict[str, Sensitivity]:
        return {
            path: Sensitivity(
                self._outputs[path] / (2 * self._tokens),
                inputs / max(inputs.sum(), 1e-30),
                self._entries[path] / (2 * self._tokens),
                self._noise[path] / max(inputs.sum(), 1e-30),
            )
            for path, inputs in self._inputs.items()
        }

    def add(self, ids: np.ndarray) -> None:
        """`ids` are [1, T]."""
        self._tokens += ids.size
        stages = self._forward(ids)
        gradients = {id(stages[-1].outputs[0]): ops.ones(())}  # by the tensor that they are of
        while stages:
            self._backward(stages.pop(), gradients)

    def _forward(self, ids: np.ndarray) -> list[_Stage]:
        decoder, context, stages = self._model.decoder, ForwardContext(), list[_Stage]()

        def record(function: Callable[..., list[Tensor]], *inputs: Tensor) -> list[Tensor]:
            stages.append(stage := _Stage(function, [*inputs]))

            def looked_up(weight: Weight, rows: Tensor) -> Tensor:
                stage.uses.append(_Use(weight, None, tuple(rows.shape)))
                return rows

            with hooked(functools.partial(self._noted, stage), looked_up), backend.no_gradients():
                stage.outputs = function(*inputs)
            return stage.outputs

        def embed() -> list[Tensor]:
            own = ForwardContext()
            x = maybe(decoder.spread, decoder.embed(ops.convert_to_tensor(ids), own))
            return [x, *(own.per_layer_input or ())]

        x, *per_layer = record(embed)
        context.per_layer_input = per_layer or None
        for block, own in zip(
            decoder.layers, context.for_blocks(decoder.architecture), strict=True
        ):
            borrowed = own.shared_kv[:2] if own.shared_kv else ()
            extras = [each for each in (own.per_layer_input, *borrowed) if each is not None]
            x, *lent = record(functools.partial(_through, block, replace(own)), x, *extras)
            own.shared_kv = lent and (*lent, ops.arange(ids.shape[1], dtype="int32")[None])
        drawn = functools.cache(lambda: self._random.random((ids.size, 1), "float32"))
        record(lambda x: [_drawn_logprob(self._model.logits(x), drawn())], x)
        return stages

    def _noted(self, stage: _Stage, weight: Weight, x: Tensor, owners: Tensor | None) -> Tensor:
        squares, y = np.square(rows := as_rows(x)), self._model.exactly(weight, x, owners)
        stage.uses.append(_Use(weight, squares.sum(-1), tuple(y.shape)))
        self._inputs[weight.path] += squares.sum(0)
        if not rows.shape[1] % 256:
            self._noise[weight.path] += _error_in_8_bits(rows, 256) - _error_in_8_bits(rows, 32)
        return y

    def _backward(self, stage: _Stage, gradients: dict[int, Tensor]) -> None:
        upstream = [gradients.pop(id(output), None) for output in stage.outputs]

        def scalar(at: list[Tensor]) -> Tensor:
            probes = iter(at[len(stage.inputs) :])  # zeros, added to each product in turn

            def multiply(weight: Weight, x: Tensor, owners: Tensor | None) -> Tensor:
                return self._product(weight, x, owners) + next(probes)

            with hooked(multiply, lambda weight, rows: rows + next(probes)):
                outputs = stage.function(*at[: len(stage.inputs)])
            pairs = zip(outputs, upstream, strict=True)
            return sum(ops.sum(y * gradient) for y, gradient in pairs if gradient is not None)

        found = backend.gradients(
            scalar, [*stage.inputs, *(ops.zeros(u.shape) for u in stage.uses)]
        )
        for x, gradient in zip(stage.inputs, found, strict=False):
            gradients[id(x)] = gradients.get(id(x), 0) + gradient
        for use, gradient in zip(stage.uses, found[len(stage.inputs) :], strict=True):
            squares = np.square(as_rows(gradient))
            if use.energies is None:
                self._entries[use.weight.path] += float(squares.mean(-1).sum())
            else:
                self._outputs[use.weight.path] += use.energies @ squares

    def _product(self, weight: Weight, x: Tensor, owners: Tensor | None) -> Tensor:
        """As the backend's own operations, which have gradients."""
        if owners is None:
            return project(x, ops.convert_to_tensor(self._model.read(weight)), transposed=True)
        stack = np.zeros(weight.matrix_shape, "float32")
        for index in range(len(stack)):
            stack[index] = self._model.read(weight, index)
        return grouped_matmul(x, ops.convert_to_tensor(stack), owners, None)


def _error_in_8_bits(rows: np.ndarray, block: int) -> float:
    """The squared error of rounding `rows` to int8, with one scale per `block` values."""
    blocks = rows.reshape(-1, block)
    steps = np.abs(blocks).max(-1, keepdims=True) / 127 + 1e-30
    return float(np.square(np.rint(blocks / steps) * steps - blocks).sum())


def _through(block: keras.Layer, context: ForwardContext, x: Tensor, *extras: Any) -> list[Tensor]:
    """`extras` take the place of the context's tensors. A block's lent keys are outputs too."""
    context, rest = replace(context), iter(extras)
    if context.per_layer_input is not None:
        context.per_layer_input = next(rest)
    if context.shared_kv:
        context.shared_kv = (*rest, context.shared_kv[2])
    y = call_in(context, block, x)
    return [y, *context.shared_kv[:2]] if context.lends_kv else [y]


def _drawn_logprob(logits: Tensor, uniform: np.ndarray) -> Tensor:
    """The sum over the positions, of a token that is drawn at each."""
    logprobs = ops.log_softmax(logits[0])
    below = ops.cumsum(ops.exp(ops.stop_gradient(logprobs)), axis=-1)
    drawn = ops.sum(ops.cast(below < below[:, -1:] * ops.convert_to_tensor(uniform), "int32"), -1)
    return ops.sum(ops.take_along_axis(logprobs, drawn[:, None], axis=-1))
