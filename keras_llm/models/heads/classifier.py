"""A label or a score for each text."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.layers.base import register
from keras_llm.models import placement
from keras_llm.models.backbone import Backbone
from keras_llm.models.decoder import Decoder
from keras_llm.models.heads.pooling import pool
from keras_llm.models.heads.task import Task
from keras_llm.models.inputs import IDS, MASK, with_mask
from keras_llm.models.io import saving
from keras_llm.utils.fields import Config

SINGLE, MULTIPLE = "single_label_classification", "multi_label_classification"
REGRESSION = "regression"
_OUR_OPTIMIZER = "default_adamw"


@register
class Classifier(Task):
    """Gives logits `[batch, num_labels]`, as transformers' `...ForSequenceClassification` does.

    `fit`, `evaluate` and `predict` take texts, conversations or token ids. Labels are numbers or
    their names. Unless you call `compile`, `fit` uses AdamW and the loss of `problem_type`.

    Args:
        backbone: A model's `backbone`. Its weights are shared, not copied.
        num_labels: 1 gives a score, as a reward model does.
        labels: A name for each. They can stand for `num_labels`.
        problem_type: `"single_label_classification"`, `"multi_label_classification"` or
            `"regression"`. The default is the first, or for one label the last.
        pad_token_id: A row is read at its last token that is neither this nor masked.
        max_length: Longer examples are cut. Without it, one beyond the context is an error.
    """

    def __init__(
        self,
        backbone: Backbone,
        num_labels: int | None = None,
        *,
        labels: Sequence[str] | None = None,
        problem_type: str | None = None,
        pad_token_id: int | None = None,
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, max_length, **kwargs)
        given = {"num_labels": len(labels) if labels and num_labels is None else num_labels}
        fields = Config(given | {"problem_type": problem_type})
        self.num_labels = count = fields.count("num_labels")
        self.labels = tuple(labels or (f"LABEL_{index}" for index in range(count)))
        if len(self.labels) != count or not all(isinstance(name, str) for name in self.labels):
            raise ValueError(f"labels is {labels!r:.60}, but must be {count} names.")
        usual = REGRESSION if count == 1 else SINGLE
        chosen = fields.choice("problem_type", [None, SINGLE, MULTIPLE, REGRESSION])
        self.problem_type = chosen or usual
        self.pad_token_id, architecture = pad_token_id, self._decoder.architecture
        initializer = keras.initializers.RandomNormal(stddev=architecture.initializer_range)
        self.score = keras.layers.Dense(
            count, use_bias=False, kernel_initializer=initializer, dtype="float32", name="score"
        )
        with self._decoder.on_its_device():
            self.score.build((None, architecture.hidden_size))
        self._compiled_for: str | None = None  # what was trainable, if `fit` chose the optimizer

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        num_labels: int | None = None,
        *,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        dtype: Any = "auto",
        revision: str | None = None,
        token: str | bool | None = None,
        quantize: str | None = None,
        **options: Any,
    ) -> Self:
        """Load a classifier, or put a new head on a language model.

        Args:
            source: A Hub id, a folder, a PEFT adapter or a `.keras` file.
            num_labels: For a new head, unless `labels` names them.
            lora_rank: Train the head and adapters of this rank, and nothing else.
            lora_alpha: As in `enable_lora`.
            dtype: As in `keras_llm.from_pretrained`, and so are `revision`, `token` and
                `quantize`. With labels given, `"auto"` is a dtype to train in.
            **options: The constructor's.

        Returns:
            The `Classifier`.

        Example:
            >>> classifier = keras_llm.Classifier.from_pretrained(source, labels=["bad", "good"])
        """
        if lora_alpha and not lora_rank:
            raise ValueError("lora_alpha needs a lora_rank.")
        count = (
            len(options["labels"]) if num_labels is None and options.get("labels") else num_labels
        )
        if dtype == "auto" and count and not quantize:
            dtype = placement.TO_ADAPT if lora_rank else placement.TO_TRAIN
        backbone, loaded, model = cls._load(source, dtype, revision, token, quantize)
        score, own = loaded.score, dict[str, Any](pad_token_id=_pad_token(loaded.decoder))
        if model is not None:
            score, own = backend.to_numpy(model.score.kernel).T, model._settings()
        elif score is not None:
            own = _described({**loaded.decoder.config.fields, **loaded.fields}, len(score))
        elif count is None:
            raise ValueError(f"{source} has no classifier's head. Give num_labels for a new one.")
        if score is not None and count not in (None, len(score)):
            raise ValueError(
                f"{source} has a head for {len(score)} labels, not {count}. For a new head, load "
                f"it as it is, and make Classifier(model.backbone, {count})."
            )
        if model is None or options:
            model = cls(backbone, **dict[str, Any](num_labels=count) | own | options)
            if score is not None:
                model._set_own_weights([score.T])
        if lora_rank is not None:
            model.enable_lora(lora_rank, lora_alpha)
        return model

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        inputs = with_mask(inputs)
        counted = ops.cast(inputs[MASK], "bool")
        if self.pad_token_id is not None:
            others = counted & ops.not_equal(inputs[IDS], self.pad_token_id)
            counted = ops.where(ops.any(others, axis=1, keepdims=True), others, counted)
        return self.score(pool(self.backbone(inputs, training=training), counted, "lasttoken"))

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        max_shard_size: float = 2.0,
    ) -> None:
        """Write a folder for `AutoModelForSequenceClassification`, with any adapters merged.

        Args:
            folder: As for `CausalLM.save_pretrained`, and so are `dtype` and `max_shard_size`.

        Example:
            >>> keras_llm.Classifier.from_pretrained(source, 2).save_pretrained("classifier")
        """
        path = Path(folder).expanduser()
        saving.save_pretrained(self._decoder, path, dtype, max_shard_size, head=self._head())

    def _head(self) -> saving.Head:
        stem = self._decoder.config.family.transformers_stem
        fields = {
            "architectures": [f"{stem}ForSequenceClassification"],
            "id2label": {str(index): name for index, name in enumerate(self.labels)},
            "label2id": {name: index for index, name in enumerate(self.labels)},
            "problem_type": self.problem_type,
            "pad_token_id": self.pad_token_id,
        }
        return saving.Head(np.ascontiguousarray(backend.to_numpy(self.score.kernel).T), fields)

    def _settings(self) -> dict[str, Any]:
        own = {"num_labels": self.num_labels, "labels": list(self.labels)}
        own |= {"problem_type": self.problem_type, "pad_token_id": self.pad_token_id}
        return super()._settings() | own

    @property
    def _limit(self) -> int:
        return self.max_length or self._decoder.architecture.context

    def _row(self, item: Any, **variables: Any) -> tuple[list[int], bool]:
        row, was_cut = super()._row(item, **variables)
        if was_cut and not self.max_length:
            raise ValueError(
                f"It is longer than the context of {self._limit:,} tokens. Shorten it, or give "
                "max_length to have it cut."
            )
        return row, was_cut

    def _targets(self, labels: Any) -> np.ndarray:
        values = np.asarray(labels)
        if self.problem_type != SINGLE:
            return values.astype("float32")
        if values.dtype.kind in "OSU":
            places = {name: index for index, name in enumerate(self.labels)}
            names = (each.decode() if isinstance(each, bytes) else each for each in values.flat)
            values = np.array([places.get(name, name) for name in names], object)
        if values.ndim > 1 and values.shape[-1] > 1:  # for a loss of the user's own
            return values.astype("float32")
        if wrong := [label for label in set(values.flat) if label not in range(self.num_labels)]:
            raise ValueError(
                f"{wrong[0]} is no label. Give 0 to {self.num_labels - 1}, or one of the names "
                f"{', '.join(self.labels):.200}."
            )
        return values.astype("int32")

    def _default_loss(self) -> keras.losses.Loss:
        return {
            SINGLE: keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            MULTIPLE: keras.losses.BinaryCrossentropy(from_logits=True),
            REGRESSION: keras.losses.MeanSquaredError(),
        }[self.problem_type]

    def _compile_by_default(self) -> None:
        trained = str([id(variable) for variable in self.trainable_weights])
        if self.compiled and getattr(self.optimizer, "name", None) != _OUR_OPTIMIZER:
            return
        if self.compiled and self._compiled_for in (None, trained):  # None, if it was loaded
            self._compiled_for = trained
            return
        metrics = {
            SINGLE: ["accuracy"],
            MULTIPLE: [keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)],
        }.get(self.problem_type)
        few = self._decoder.lora_layers() or not self.backbone.trainable_weights
        optimizer = keras.optimizers.AdamW(5e-4 if few else 2e-5, name=_OUR_OPTIMIZER)
        self.compile(optimizer, metrics=metrics)
        self._compiled_for = trained

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        self._compile_by_default()
        return super().fit(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._compile_by_default()
        return super().evaluate(*args, **kwargs)


def _pad_token(decoder: Decoder) -> int | None:
    """transformers needs one to classify a batch."""
    tokenizer = decoder.tokenizer
    known = [tokenizer.pad_token_id, tokenizer.eos_token_id] if tokenizer else []
    usable = range(decoder.architecture.vocab_size)
    return next((t for t in (decoder.config.get("pad_token_id"), *known) if t in usable), None)


def _described(fields: dict[str, Any], count: int) -> dict[str, Any]:
    names = Config(fields).section("id2label")
    labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]
    own = {name: fields.get(name) for name in ("problem_type", "pad_token_id")}
    return own | {"num_labels": count, "labels": labels}
