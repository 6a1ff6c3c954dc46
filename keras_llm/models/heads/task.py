"""A backbone with a head that gives one result for each row, and that reads raw texts."""

import inspect
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_llm.backends import backend
from keras_llm.families import ModelConfig
from keras_llm.generation.tokens import check_ids
from keras_llm.models.backbone import Backbone
from keras_llm.models.base import DecoderModel
from keras_llm.models.decoder import decoder_of
from keras_llm.models.heads import feeding
from keras_llm.models.io import loading
from keras_llm.text.chat.conversation import Chat
from keras_llm.text.tokenizer import codec_of
from keras_llm.utils.fields import MAX_CONTEXT, Config

_BATCH_SIZE = 32  # as in Keras


class Task(DecoderModel, keras.Model):
    """An example is a text, a conversation or a list of token ids. Arrays are padded ids."""

    def __init__(self, backbone: Backbone, max_length: int | None, **kwargs: Any) -> None:
        if not isinstance(backbone, Backbone):
            raise TypeError(f"Give a model's backbone, not a {type(backbone).__name__}.")
        super().__init__(**kwargs)
        self.backbone, self.max_length = backbone, max_length
        self._view(decoder_of(backbone))
        context = self._decoder.architecture.context
        Config({"max_length": max_length}).optional_count("max_length", most=context)
        self.built = True

    @classmethod
    def _load(
        cls, source: str | os.PathLike[str], dtype: Any, revision: Any, token: Any, quantize: Any
    ) -> tuple[Backbone, loading.Loaded, Self | None]:
        """The last is the model itself, if a `.keras` file held one of this class."""
        loaded = loading.load(
            ModelConfig.without_head, source, dtype, revision, token, True, quantize
        )
        backbone, saved = Backbone._around(loaded.decoder), loaded.saved
        if not isinstance(saved, cls):
            return backbone, loaded, None
        if saved.backbone is not backbone:  # it is of another dtype
            values = list(map(backend.to_numpy, saved._own_weights()))
            saved = type(saved)(backbone, **saved._settings())
            saved._set_own_weights(values)
        return backbone, loaded, saved

    def _settings(self) -> dict[str, Any]:
        return {"name": self.name, "max_length": self.max_length}

    def _own_weights(self) -> list[keras.Variable]:
        shared = set(map(id, self.backbone.weights))
        return [variable for variable in self.weights if id(variable) not in shared]

    def _set_own_weights(self, values: Sequence[np.ndarray]) -> None:
        shapes = [tuple(variable.shape) for variable in self._own_weights()]
        if shapes != [value.shape for value in values]:
            raise ValueError(f"The head's tensors must have the shapes {shapes}.")
        for variable, value in zip(self._own_weights(), values, strict=True):
            backend.assign(variable, np.array(value))

    def count_params(self) -> int:
        own = sum(int(np.prod(variable.shape)) for variable in self._own_weights())
        return self.backbone.count_params() + own

    def get_config(self) -> dict[str, Any]:
        own = (layer for layer in self.layers if layer is not self.backbone)
        frozen = [layer.name for layer in own if not layer.trainable]
        backbone = keras.saving.serialize_keras_object(self.backbone)
        return self._settings() | {"backbone": backbone, "frozen": frozen}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        settings = dict(config)
        backbone = keras.layers.deserialize(settings.pop("backbone"))
        frozen = settings.pop("frozen")
        model = cls(backbone, **settings)
        for name in frozen:
            model.get_layer(name).trainable = False
        return model

    # From examples to rows of ids.

    @property
    def _limit(self) -> int:
        own = self.tokenizer and codec_of(self.tokenizer).settings.get("model_max_length")
        return self.max_length or int(min(own or MAX_CONTEXT, self._decoder.architecture.context))

    def _row(self, item: Any, **variables: Any) -> tuple[list[int], bool]:
        """Its ids, and whether they were cut. A conversation keeps the end of its last turn."""
        if isinstance(item, str):
            return codec_of(self._decoder.required_tokenizer()).truncated(item, self._limit)
        if not isinstance(item, Iterable) or isinstance(item, Mapping):
            raise TypeError(f"It is {item!r:.40}, not a text, a conversation or a list of ids.")
        settings = codec_of(self.tokenizer).settings if self.tokenizer else {}
        on_left = settings.get("truncation_side") == "left"
        if not (isinstance(item, Sequence) and item and isinstance(item[0], Mapping)):
            ids = check_ids(item, self._decoder.architecture.vocab_size, "It")
            return ids[-self._limit :] if on_left else ids[: self._limit], len(ids) > self._limit
        codec = codec_of(self._decoder.required_tokenizer())
        variables = {"add_generation_prompt": False} | variables
        ids = Chat(codec, item, variables).ids()
        if len(ids) <= self._limit or on_left:
            return ids[-self._limit :], len(ids) > self._limit
        probes = ([*item[:-1], {**item[-1], "content": text}] for text in "ab")
        ends: Any = [Chat(codec, probe, variables).ids()[::-1] for probe in probes]
        end = os.path.commonprefix(ends)[: self._limit][::-1]  # noqa: RUF071
        return [*ids[: self._limit - len(end)], *end], True

    def _rows(self, items: Sequence[Any], **variables: Any) -> feeding.Rows:
        rows, cut = [], 0
        for index, item in enumerate(items):
            try:
                row, was_cut = self._row(item, **variables)
                check_ids(row and [max(row)], self._decoder.architecture.vocab_size, "It")
            except (TypeError, ValueError) as error:
                raise type(error)(f"Example {index}: {error}") from error
            rows.append(row)
            cut += was_cut
        if cut:
            warnings.warn(f"{cut:,} examples are cut to {self._limit:,} tokens.", stacklevel=2)
        return rows

    def _targets(self, labels: Any) -> np.ndarray:
        return np.asarray(labels)

    def _encoded(self, items: Sequence[Any], *others: Any) -> tuple[Any, ...]:
        labels = [self._targets(each) for each in others[:1]]
        return self._rows(items), *labels, *(np.asarray(w, "float32") for w in others[1:])

    def _checked_input(self, x: Any, padding_mask: Any = None) -> Any:
        if padding_mask is None and (items := feeding.as_items(x)) is not None:
            return feeding.padded(self._rows(items), self._decoder.architecture.context)
        return super()._checked_input(x, padding_mask)

    # Keras' own entry points.

    def _fed(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of one of them, with examples turned into batches."""
        signature = inspect.signature(getattr(keras.Model, method))
        given = signature.bind(self, *args, **kwargs).arguments
        given = given.pop("kwargs", {}) | {k: v for k, v in given.items() if k != "self"}
        x, longest = given.get("x"), self._decoder.architecture.context
        size = given.get("batch_size") or _BATCH_SIZE
        if (held := given.get("validation_data")) is not None:
            names = ("x", "y", "sample_weight")
            own = dict(zip(names, held if isinstance(held, tuple | list) else [held], strict=False))
            own["batch_size"] = given.get("validation_batch_size") or size
            own = self._fed("evaluate", (), own | {"steps": given.get("validation_steps")})
            given["validation_data"] = (
                tuple(own[n] for n in names if n in own) if "y" in own else own["x"]
            )
        if (items := feeding.as_items(x)) is not None:
            others = [given.pop(name, None) for name in ("y", "sample_weight")]
            if others[0] is None and method != "predict":
                raise ValueError("Give the labels as y.")
            rows, *others = self._encoded(items, *(each for each in others if each is not None))
            if split := given.pop("validation_split", 0):
                at = int(len(rows) * (1 - split))
                held = feeding.in_batches(
                    rows[at:], [a[at:] for a in others], longest, feeding.by_length(rows[at:], size)
                )
                given.setdefault("validation_data", held)
                rows, others = rows[:at], [array[:at] for array in others]
            shuffle = method == "fit" and given.get("shuffle", True)
            keeps_order = method == "fit" or given.get("steps")
            plan = (feeding.in_order if keeps_order else feeding.by_length)(rows, size)
            given["x"] = feeding.in_batches(rows, others, longest, plan, shuffle)
            if method == "predict" and not keeps_order:
                given["order"] = np.argsort(np.concatenate(plan))
        elif isinstance(x, Mapping) or hasattr(x, "shape"):
            if given.get("y") is not None and not keras.ops.is_tensor(given["y"]):
                given["y"] = self._targets(given["y"])
            return given
        elif x is not None:
            endless = bool(given.get("steps") or given.get("steps_per_epoch"))
            given["x"] = feeding.streamed(x, self._encoded, longest, endless)
        if method == "fit" and given.get("x") is not x:
            given["shuffle"] = False
        return given

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        return super().fit(**self._fed("fit", args, kwargs))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(**self._fed("evaluate", args, kwargs))

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        given = self._fed("predict", args, kwargs)
        order = given.pop("order", slice(None))
        return keras.tree.map_structure(lambda each: each[order], super().predict(**given))

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(self._checked_input(x))
