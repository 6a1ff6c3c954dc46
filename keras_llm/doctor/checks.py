"""One family's tiny model on the present device, against itself in float32 on the CPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import weights
from keras_llm.backends import backend
from keras_llm.families import read_config, tiny
from keras_llm.generation.cache.manager import CacheManager
from keras_llm.generation.engine import Engine
from keras_llm.models import placement
from keras_llm.models.building import zero_weights
from keras_llm.models.causal_lm import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.training.step import Step

# The largest error, as a share of the largest expected value.
EXACT = 1e-3
# The median token's. In 16 bits or fewer, an odd token may well choose another expert.
ROUNDED = 0.1
# These have every kind of layer that a fast route touches, and get the longer checks.
TYPICAL = ("qwen3", "qwen3_5_moe")
_LENGTH, _PROMPTS, _STEPS = 16, (9, 3), 6


class FamilyChecks:
    """One family's tiny model under test. Each public method returns a relative error."""

    def __init__(self, name: str, **changes: Any) -> None:
        self.name, wide = name, read_config(tiny.wide(name) | changes)
        no_dropout = dict.fromkeys(wide.family.dropout_fields, 0.0)  # devices would differ
        fields = wide.fields | no_dropout
        if len(set(wide.architecture.blocks)) == 1:  # a second block would only take time
            fields["num_hidden_layers"] = 1
        self.config = read_config(fields)
        self.typical, random = name in TYPICAL, np.random.default_rng(0)
        self.table = list(weights(self.config.architecture))
        self.values = [_draw(weight, random) for weight in self.table]
        self.tokens = random.integers(3, 96, (len(_PROMPTS), _LENGTH + 1), dtype="int32")
        self.narrow = placement.choose_dtype("auto", self.config, "bfloat16", set())

    def logits(self) -> float:
        with backend.exact_products():
            return _max_error(self._plain_logits(self._model()), self._expected_logits)

    def generation(self) -> float:
        with backend.exact_products():
            return _max_error(*self._decoded(self._model(), self._expected_logits))

    def quantized(self) -> float:
        """In the dtype that `auto` gives a bfloat16 checkpoint."""
        model = self._model(self.narrow)
        model.quantize("q4")
        rounded = [decoder_of(model).value(weight).astype("float32") for weight in self.table]
        expected = self._on_reference(rounded, self._plain_logits)
        return _median_error(*self._decoded(model, expected, prompts=self.typical))

    def training(self) -> float:
        """The loss and the gradients of a step."""
        with backend.exact_products():
            actual = self._step(self._model())
        return float(np.max([*map(_max_error, actual, self._expected_step)]))

    def loss(self) -> float:
        """A CPU has no other device to differ from, so its step's loss is held to NumPy's."""
        (loss, gradients), logits = self._expected_step, self._expected_logits.astype("float64")
        chosen = np.take_along_axis(logits, self.tokens[:, 1:, None], -1)[..., 0]
        expected = np.mean(np.log(np.exp(logits).sum(-1)) - chosen)
        return _max_error(loss, expected) if 0 < np.abs(gradients).max() < math.inf else math.nan

    def generation_16_bit(self) -> float:
        return _median_error(*self._decoded(self._model(self.narrow), self._expected_logits))

    def training_16_bit(self) -> float:
        dtype = placement.choose_dtype(placement.TO_TRAIN, self.config, "float32", set())
        # One token that chose another expert would outweigh all rounding, so here each takes all.
        experts = self.config.fields.get("num_experts")
        patient = FamilyChecks(self.name, num_experts_per_tok=experts) if experts else self
        actual, expected = patient._step(patient._model(dtype))[1], patient._expected_step[1]
        return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

    def _model(self, dtype: str = "float32") -> CausalLM:
        with zero_weights():
            model = CausalLM.class_for(self.config)(**self.config.fields, dtype=dtype)
        self._assign(model, self.values)
        return model

    def _assign(self, model: CausalLM, values: list[np.ndarray]) -> None:
        for weight, value in zip(self.table, values, strict=True):
            backend.assign(decoder_of(model).weight(weight.path), np.array(value, "float32"))

    @functools.cached_property
    def _reference(self) -> CausalLM:
        return self._model()

    def _on_reference(self, values: list[np.ndarray], work: Callable[[CausalLM], Any]) -> Any:
        with keras.device("cpu"):
            self._assign(self._reference, values)
            return work(self._reference)

    @functools.cached_property
    def _expected_logits(self) -> np.ndarray:
        return self._on_reference(self.values, self._plain_logits)

    @functools.cached_property
    def _expected_step(self) -> tuple[float, np.ndarray]:
        return self._on_reference(self.values, self._step)

    def _plain_logits(self, model: CausalLM) -> np.ndarray:
        return np.asarray(model.predict_on_batch(self.tokens[:, :-1]), "float32")

    def _decoded(
        self, model: CausalLM, expected: np.ndarray, prompts: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """The logits of two rows, step by step, and the part of `expected` for those."""
        rows = np.arange(len(_PROMPTS))
        ends = np.array(_PROMPTS if prompts else [1, 1]) + np.arange(_STEPS + 1)[:, None]
        engine = Engine(decoder_of(model), model.weights)
        if prompts:
            caches, first = engine.prefilled(
                [[*self.tokens[r, :n]] for r, n in enumerate(_PROMPTS)]
            )
        else:
            manager = CacheManager()
            caches = [manager.new_cache(engine.layout) for _ in rows]
            first = engine.decode(caches, self.tokens[rows, 0])
        logits = [first, *(engine.decode(caches, self.tokens[rows, end]) for end in ends[:-1])]
        return np.array(list(map(backend.to_numpy, logits)), "float32"), expected[rows, ends - 1]

    def _step(self, model: CausalLM) -> tuple[float, np.ndarray]:
        """The loss, and the gradients: at a rate of 1, a step subtracts just those."""
        step = Step(model, 0.0, False)
        step.compile(keras.optimizers.SGD(1.0), jit_compile=backend.compiles_shapes)
        real = np.ones(self.tokens[:, 1:].shape, "float32")
        batch = {"tokens": self.tokens[:, :-1], "targets": self.tokens[:, 1:], "real": real}
        batch["weights"] = real / real.size
        before = self._flat(model)
        loss = step.train_on_batch(batch | {"seed": self.tokens[:, 0]}, return_dict=True)
        return float(loss["loss"]), before - self._flat(model)

    def _flat(self, model: CausalLM) -> np.ndarray:
        return np.concatenate([decoder_of(model).value(weight).ravel() for weight in self.table])


def _draw(weight: Weight, random: np.random.Generator) -> np.ndarray:
    """Random weights that keep activations near 1, so that rounding is not amplified."""
    if len(weight.shape) == 1:
        return random.normal(0.5 if "norm" in weight.path else 0.2, 0.1, weight.shape)
    return random.normal(0, weight.matrix_shape[-1] ** -0.5, weight.shape)


def _max_error(actual: Any, expected: Any) -> float:
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def _median_error(actual: np.ndarray, expected: np.ndarray) -> float:
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.median(errors)) if np.isfinite(errors).all() else math.nan
