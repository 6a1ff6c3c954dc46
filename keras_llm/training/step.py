"""The model that Keras trains: a batch goes in, and its loss comes out."""

from __future__ import annotations

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.backends.kernel_calls import in_plain_call, in_step
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.experts import Router
from keras_llm.layers.hooks import Hook, HookContext
from keras_llm.layers.storage.alterations import named_layers
from keras_llm.models import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.models.distribution import by_rows
from keras_llm.models.edits import Edits, edits_of
from keras_llm.models.hooks.scope import adding, hooks_of
from keras_llm.models.inputs import IDS, as_tensors
from keras_llm.models.recompiling import FollowsEdits
from keras_llm.training.images import image_fields, trained_tower
from keras_llm.training.losses import ChunkedLogSoftmax, balancing_loss, head_matrix
from keras_llm.training.objectives import Batch, Objective
from keras_llm.training.remat import checkpointed
from keras_llm.utils.context_variables import setting


class Step(FollowsEdits, keras.Model):
    """Its weights are the model's, and those of its vision tower if that is trained."""

    def __init__(
        self, model: CausalLM, balancing: float, remat: bool, objective: Objective = Objective()
    ) -> None:
        super().__init__(dtype="float32", name="objective")
        self.model, self.objective = model, objective
        self.tower = trained_tower(decoder_of(model))
        self.balancing, self.rematerializes = balancing, remat
        self.built = True

    def call(self, batch: Batch, training: bool = False) -> Tensor:
        """The loss to minimise, and then the objective's metrics."""
        if training:
            self._seed_dropout(ops.max(batch["seed"]))
        real, routings = ops.reshape(batch["real"], (-1,)), list[Tensor]()
        if self.has_eager_edits:
            logprobs, real = self._plain_logprobs(batch, training, routings)
            metrics = self.objective(logprobs, batch)
        elif type(self.objective) is Objective and not self._logits_are_hooked():
            softmax, hidden, head = self._before_softmax(batch, training, routings)
            metrics = [softmax.cross_entropy(hidden, head, batch["targets"], batch["weights"])]
        else:
            metrics = self.objective(self.logprobs(batch, training, routings), batch)
        loss = metrics[0]
        if routings:
            balance = balancing_loss(routings, real) * ops.sum(batch["weights"])
            loss = loss + self.balancing * balance
        return ops.stack([loss, *metrics])

    def current_edits(self) -> Edits:
        return edits_of(self.model)

    @functools.cached_property
    def scorer(self) -> Scorer:
        return Scorer(self)

    def logprobs(self, batch: Batch, training: bool = False, routings: Any = None) -> Tensor:
        """Of the targets, [B, T]. The routers' scores and choices are added to `routings`."""
        routings = [] if routings is None else routings
        if self.has_eager_edits:
            return self._plain_logprobs(batch, training, routings)[0]
        if self._logits_are_hooked():
            logits = decoder_of(self.model).logits(*self._forward(batch, training, routings))
            return self._of_targets(logits, batch["targets"])
        softmax, hidden, head = self._before_softmax(batch, training, routings)
        return softmax.logprobs(hidden, head, batch["targets"])

    def _logits_are_hooked(self) -> bool:
        return bool(hooks_of(decoder_of(self.model)).at("logits"))

    def _router_hooks(self, routings: list[Tensor]) -> list[tuple[str, Hook]]:
        def note(x: Tensor, context: HookContext) -> None:
            if context.name.endswith("logits"):
                inside = named_layers(decoder_of(self.model).layers[context.layer or 0], "")
                x = next(layer for _, layer, _ in inside if isinstance(layer, Router)).scores(x)
            routings.append(ops.reshape(x, (-1, x.shape[-1])))

        return [("**.router.{logits,experts}", note)] if self.balancing else []

    def _forward(
        self, batch: Batch, training: bool, routings: list[Tensor]
    ) -> tuple[Tensor, ForwardContext]:
        decoder, lengths = decoder_of(self.model), ops.sum(batch["real"], axis=1)
        images = image_fields(batch, self.tower, training and self.rematerializes)
        context = decoder.context(positions=batch.get("positions"), lengths=lengths, **images)
        context.training = training and self.objective.drops_out
        if "positions" in batch:
            context.segment_ids = ops.cumsum(ops.cast(batch["positions"] == 0, "int32"), axis=1)

        def noted(
            own: ForwardContext, block: keras.Layer, x: Tensor
        ) -> tuple[Tensor, list[Tensor]]:
            hooks, found = own.hooks, list[Tensor]()
            own.hooks = hooks.plus(*self._router_hooks(found))
            y, own.hooks = call_in(own, block, x), hooks
            return y, found

        def run(own: ForwardContext, block: keras.Layer, x: Tensor) -> Tensor:
            recomputes = training and self.rematerializes
            y, found = checkpointed(noted, own, block, x) if recomputes else noted(own, block, x)
            routings.extend(found)
            return by_rows(y)

        x = by_rows(decoder.embed(batch["tokens"], context))
        return decoder.forward(x, context, run), context

    def _before_softmax(
        self, batch: Batch, training: bool, routings: list[Tensor]
    ) -> tuple[ChunkedLogSoftmax, Tensor, Tensor]:
        """The chunked `ChunkedLogSoftmax`, the final hidden states and the head's matrix."""
        decoder, a = decoder_of(self.model), decoder_of(self.model).architecture
        hidden = decoder.final_norm(*self._forward(batch, training, routings))
        hidden = hidden if a.logit_scale == 1 else hidden * a.logit_scale
        axes, head, is_trained = head_matrix(decoder, hidden.dtype)
        gradient_count = (2 if is_trained else 1) if training else 0
        return (
            ChunkedLogSoftmax(axes, a.logit_soft_cap, self.objective.temperature, gradient_count),
            hidden,
            head,
        )

    def _of_targets(self, logits: Tensor, targets: Tensor) -> Tensor:
        logprobs = ops.log_softmax(ops.cast(logits, "float32") / self.objective.temperature)
        return ops.take_along_axis(logprobs, targets[..., None], axis=-1)[..., 0]

    def _plain_logprobs(
        self, batch: Batch, training: bool, routings: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """As a user calls the model: each sequence alone. With the weights of the `routings`."""
        real, (rows, width) = backend.to_numpy(batch["real"]) > 0, batch["tokens"].shape
        positions = backend.to_numpy(batch["positions"]) if "positions" in batch else range(width)
        starts = np.flatnonzero((real & (np.array(positions) == 0))[real])
        places, scores, found = np.split(np.flatnonzero(real), starts[1:]), [], list[Tensor]()
        images = image_fields(batch, self.tower, recomputes=False)
        images = {name: ops.reshape(x, (-1, *x.shape[2:])) for name, x in images.items()}
        for own in places:
            tokens, targets = (ops.take(ops.ravel(batch[k]), own) for k in ("tokens", "targets"))
            noting = adding(decoder_of(self.model), *self._router_hooks(found))
            with noting, setting(in_plain_call, False):
                given = {name: ops.take(x, own, axis=0)[None] for name, x in images.items()}
                inputs = {IDS: tokens[None], **given} if given else tokens[None]
                logits = self.model(inputs, training=training and self.objective.drops_out)
            scores.append(self._of_targets(logits[0], targets))
        each = len(found) // len(places)
        routings += [ops.concatenate(found[index::each]) for index in range(each)]
        by_place = ops.take(ops.concatenate(scores), np.maximum(real.cumsum() - 1, 0))
        return ops.reshape(by_place, (rows, width)) * batch["real"], ops.ones((int(real.sum()),))

    def make_train_function(self, force: bool = False) -> None:
        self.follow_edits()
        if (force or self.train_function is None) and not self.has_eager_edits:
            self.train_function = backend.step_function(self.train_step, self.jit_compile)
        keras.Model.make_train_function(self)

    def make_test_function(self, force: bool = False) -> None:
        self.follow_edits()
        if (force or self.test_function is None) and not self.has_eager_edits:
            self.test_function = backend.step_function(self.test_step, self.jit_compile)
        keras.Model.make_test_function(self)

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
        def score(names: tuple[str, ...], state: Any, *arrays: Tensor) -> tuple[Any, Tensor]:
            in_step.set(False)  # the kernels round their inputs, and training does not
            return state, step.logprobs(dict(zip(names, arrays, strict=True)))

        self._step = step
        self._score = functools.cache(
            lambda names: backend.compile(functools.partial(score, names), step.weights)
        )

    def __call__(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        self._step.follow_edits()
        if self._step.has_eager_edits:
            with backend.no_gradients():
                return backend.to_numpy(self._step.logprobs(as_tensors(batch)))
        return backend.to_numpy(self._score((*batch,))([], *batch.values())[1])
