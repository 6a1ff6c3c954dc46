"""The model that `fit` trains: a batch goes in, and its loss comes out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops, tree

from keras_llm.backends import Tensor, backend
from keras_llm.layers import probes
from keras_llm.models import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.training.losses import CrossEntropy, balancing_loss


class Objective(keras.Model):
    """Its weights are the model's. It adds none."""

    def __init__(self, model: CausalLM, balancing: float, remat: bool) -> None:
        super().__init__(dtype="float32", name="objective")
        self.model = model
        self.balancing, self.rematerializes = balancing, remat
        self.built = True

    def call(self, batch: dict[str, Tensor], training: bool = False) -> Tensor:
        """The loss to minimise, and its cross-entropy part."""
        decoder, tokens = decoder_of(self.model), batch["tokens"]
        if training:
            self._seed_dropout(ops.max(batch["seed"]))

        def run(layer: keras.Layer, x: Tensor, **inputs: Any) -> Any:
            if training and self.rematerializes:
                return _rematerialized(layer, layer.variables, x, inputs)
            return layer(x, **inputs, training=training)

        with probes.recording("routing") as routings:
            lengths = ops.sum(batch["real"], axis=1)
            hidden = decoder.normalized(decoder.hidden(tokens[:, :-1], run=run, lengths=lengths))
        if (scale := decoder.architecture.logit_scale) != 1:
            hidden = hidden * scale
        tied = decoder.architecture.tied
        head = decoder.weight("embed_tokens.table.embeddings" if tied else "lm_head.project.kernel")
        trains = (1 + head.trainable) if training else 0
        entropy = CrossEntropy("vh" if tied else "hv", decoder.architecture.logit_soft_cap, trains)
        head = ops.cast(ops.convert_to_tensor(head), hidden.dtype)
        loss = surprise = entropy(hidden, head, tokens[:, 1:], batch["weights"])
        if routings and self.balancing:
            balance = balancing_loss(routings, ops.reshape(batch["real"], (-1,)))
            loss = loss + self.balancing * balance * ops.sum(batch["weights"])
        return ops.stack([loss, surprise])

    def _seed_dropout(self, seed: Tensor) -> None:
        """Dropout follows from the batch, so a resumed or recomputed step drops the same units."""
        weights = set(map(id, self.model.weights))
        states = [v for v in self.model.non_trainable_variables if id(v) not in weights]
        for index, state in enumerate(s for s in states if s.name == "seed_generator_state"):
            state.assign(ops.cast(ops.stack([seed + index * 7919, seed * 0]), state.dtype))

    def compute_loss(self, x: Any, y: Any, y_pred: Tensor, sample_weight: Any = None) -> Tensor:
        return y_pred[0]

    def compute_metrics(self, x: Any, y: Any, y_pred: Tensor, sample_weight: Any = None) -> Any:
        return {"loss": ops.stop_gradient(y_pred[1])}  # of this batch, not a running mean


def _rematerialized(
    block: keras.Layer, variables: Sequence[keras.Variable], x: Tensor, inputs: dict[str, Any]
) -> Any:
    """Call a block as a pure function, which the backward pass may call again."""
    trained = [variable for variable in variables if variable.trainable]
    fixed = [(v, ops.convert_to_tensor(v)) for v in variables if v.trainable is False]
    fixed = [(v, ops.copy(value) if "int" in v.dtype else value) for v, value in fixed]
    given = (x, inputs, [ops.convert_to_tensor(variable) for variable in trained])
    leaves = tree.flatten(given)
    moving = [index for index, leaf in enumerate(leaves) if ops.is_tensor(leaf)]
    structure: list[Any] = []

    def pure(*tensors: Tensor) -> list[Tensor]:
        now = dict(enumerate(leaves)) | dict(zip(moving, tensors, strict=True))
        x, inputs, values = tree.pack_sequence_as(given, list(now.values()))
        scope = keras.StatelessScope([*fixed, *zip(trained, values, strict=True)])
        with scope, probes.recording("routing") as routings:
            results = block(x, **inputs, training=True), routings
        structure[:] = [tree.map_structure(lambda _: 0, results)]
        return tree.flatten(results)

    flat = backend.remat(pure)(*(leaves[i] for i in moving))
    output, routings = tree.pack_sequence_as(structure[0], tree.flatten(flat))
    for routing in routings:
        probes.record("routing", routing)
    return output
