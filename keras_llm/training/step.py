"""The model that Keras trains: a batch goes in, and its loss comes out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_llm.backends import Tensor, backend
from keras_llm.backends.kernel_routes import in_step
from keras_llm.layers import probes
from keras_llm.models import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.training.losses import Softmax, balancing_loss
from keras_llm.training.objectives import Batch, Objective

_SCORED = ("tokens", "targets", "real", "positions")


class Step(keras.Model):
    """Its weights are the model's. It adds none."""

    train_function: Any
    test_function: Any

    def __init__(
        self, model: CausalLM, balancing: float, remat: bool, objective: Objective = Objective()
    ) -> None:
        super().__init__(dtype="float32", name="objective")
        self.model, self.objective = model, objective
        self.balancing, self.rematerializes = balancing, remat
        self.built = True

    def call(self, batch: Batch, training: bool = False) -> Tensor:
        """The loss to minimise, and then the objective's metrics."""
        if training:
            self._seed_dropout(ops.max(batch["seed"]))
        with probes.recording("routing") as routings:
            softmax, hidden, head = self._before_softmax(batch, training)
        if type(self.objective) is Objective:
            metrics = [softmax.cross_entropy(hidden, head, batch["targets"], batch["weights"])]
        else:
            metrics = self.objective(softmax.logprobs(hidden, head, batch["targets"]), batch)
        loss = metrics[0]
        if routings and self.balancing:
            balance = balancing_loss(routings, ops.reshape(batch["real"], (-1,)))
            loss = loss + self.balancing * balance * ops.sum(batch["weights"])
        return ops.stack([loss, *metrics])

    @functools.cached_property
    def scorer(self) -> Scorer:
        return Scorer(self)

    def logprobs(self, batch: Batch) -> Tensor:
        softmax, hidden, head = self._before_softmax(batch, training=False)
        return softmax.logprobs(hidden, head, batch["targets"])

    def _before_softmax(self, batch: Batch, training: bool) -> tuple[Softmax, Tensor, Tensor]:
        """With the hidden states and the head's matrix."""
        decoder, a = decoder_of(self.model), decoder_of(self.model).architecture
        own = {"training": training and self.objective.drops_out}
        own |= {"several_texts": True} if "positions" in batch else {}

        def run(layer: keras.Layer, x: Tensor, **inputs: Any) -> Any:
            if training and self.rematerializes:
                return _rematerialized(layer, layer.variables, x, inputs | own)
            return layer(x, **inputs, **own)

        given = {"lengths": ops.sum(batch["real"], axis=1), "training": own["training"]}
        hidden = decoder.hidden(batch["tokens"], batch.get("positions"), run=run, **given)
        hidden = decoder.normalized(hidden)
        hidden = hidden if a.logit_scale == 1 else hidden * a.logit_scale
        axes, head, is_trained = decoder.head_matrix(hidden.dtype)
        trains = (1 + is_trained) * training
        return Softmax(axes, a.logit_soft_cap, self.objective.temperature, trains), hidden, head

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            self.train_function = backend.step_function(self.train_step, self.jit_compile)
        super().make_train_function()

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            self.test_function = backend.step_function(self.test_step, self.jit_compile)
        super().make_test_function()

    def _seed_dropout(self, seed: Tensor) -> None:
        """Dropout follows from the batch, so a resumed or recomputed step drops the same units."""
        weights = set(map(id, self.model.weights))
        states = [v for v in self.model.non_trainable_variables if id(v) not in weights]
        for index, state in enumerate(s for s in states if s.name == "seed_generator_state"):
            state.assign(ops.cast(ops.stack([seed + index * 7919, seed * 0]), state.dtype))

    def compute_loss(self, x: Any, y: Any, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        if not self.rematerializes:
            backend.run_in_caller()
        return y_pred[0]

    def compute_metrics(self, x: Any, y: Any, y_pred: Tensor, sample_weight: Any = None) -> Any:
        """Of this batch, and not running means."""
        return {k: ops.stop_gradient(y_pred[i]) for i, k in enumerate(self.objective.metrics, 1)}


class Scorer:
    """The targets' log-probabilities, with no gradient and no dropout."""

    def __init__(self, step: Step) -> None:
        def score(state: Any, *arrays: Tensor) -> tuple[Any, Tensor]:
            in_step.set(False)  # the kernels round their inputs, and training does not
            return state, step.logprobs(dict(zip(_SCORED, arrays, strict=False)))

        self._score = backend.compile(score, step.model.weights)

    def __call__(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        arrays = (batch[name] for name in _SCORED if name in batch)
        return backend.to_numpy(self._score([], *arrays)[1])


def _rematerialized(
    block: keras.Layer, variables: Sequence[keras.Variable], x: Tensor, inputs: dict[str, Any]
) -> Any:
    """Call a block as a pure function, which the backward pass may call again."""
    trained = [variable for variable in variables if variable.trainable]
    fixed = [(v, ops.convert_to_tensor(v)) for v in variables if v.trainable is False]
    fixed = [
        (v, ops.copy(value) if v.name == "seed_generator_state" else value) for v, value in fixed
    ]
    given = (x, inputs, [ops.convert_to_tensor(variable) for variable in trained])
    leaves = tree.flatten(given)
    moving = [index for index, leaf in enumerate(leaves) if ops.is_tensor(leaf)]
    structure: list[Any] = []

    def pure(*tensors: Tensor) -> list[Tensor]:
        now = dict(enumerate(leaves)) | dict(zip(moving, tensors, strict=True))
        x, inputs, values = tree.pack_sequence_as(given, list(now.values()))
        scope = keras.StatelessScope([*fixed, *zip(trained, values, strict=True)])
        with scope, probes.recording("routing") as routings:
            results = block(x, **inputs), routings
        structure[:] = [tree.map_structure(lambda _: 0, results)]
        return tree.flatten(results)

    flat = backend.remat(pure)(*(leaves[i] for i in moving))
    output, routings = tree.pack_sequence_as(structure[0], tree.flatten(flat))
    for routing in routings:
        probes.record("routing", routing)
    return output
