"""The model class that every family shares."""

from __future__ import annotations

import contextlib
import copy
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from keras_llm.backends import backend
from keras_llm.checkpoints import adapters
from keras_llm.checkpoints.table import HEAD, weight_table
from keras_llm.families import FAMILIES, ModelConfig, read_config
from keras_llm.generation.options import check_ids
from keras_llm.models import keras_files, loading, placement, quantizing, saving
from keras_llm.models.activations import Activations, read_activations
from keras_llm.models.decoder import Decoder, coming_packing, zero_weights
from keras_llm.models.generating import Generating
from keras_llm.models.origin import Origin
from keras_llm.packing import FORMATS
from keras_llm.parameters import count_parameters
from keras_llm.source import Source
from keras_llm.text.tokenizer import Tokenizer, has_tokenizer

FORMAT_VERSION = 2  # only a model with packed weights needs it; the others are saved as 1


class CausalLM(Generating, keras.Model):
    """A functional model from token ids `[batch, length]` to logits `[batch, length, vocab]`.

    A family's class, called with fields of its config.json, gives random weights. Omitted fields
    take transformers' defaults for that family.

    Args:
        dtype: A dtype or policy for this model alone. None means Keras' global policy.
        tokenizer: What `generate`, `chat` and `stream` use.
        name: The model's name.
        **config: Fields of config.json.

    Attributes:
        tokenizer: A `Tokenizer`, or None.
        generation_config: The content of generation_config.json: the defaults of the options.
    """

    def __init__(
        self,
        *,
        dtype: Any = None,
        tokenizer: Tokenizer | None = None,
        name: str | None = None,
        **config: Any,
    ) -> None:
        parsed = self._parse(config)
        policy = keras.dtype_policies.get(dtype)
        placement.check_memory(parsed, policy, coming_packing())
        placement.warn_of_dtype(parsed, policy)
        decoder = Decoder(parsed.architecture, policy)
        token_ids = keras.Input((None,), dtype="int32", name="token_ids")
        logits = decoder.logits(decoder.hidden(token_ids))
        super().__init__(inputs=token_ids, outputs=logits, name=name or parsed.family.model_type)
        vars(self).pop("quantize", None)  # Keras 3.13 wraps it, and would refuse our modes
        self.dtype_policy = policy
        self.tokenizer = tokenizer
        self.generation_config = {}
        self._config, self._decoder = parsed, decoder
        self._stored_dtypes: dict[str, str] = {}  # by weight, as its checkpoint had it
        self._source: str | None = None
        self._origin: Origin | None = None
        self._multimodal_source = parsed.multimodal
        self._tuned_from: str | None = None  # a digest of the weights that a stopped run began with

    @classmethod
    def _families(cls) -> list[str]:
        """The model types of this class, or of the family class that it derives from."""
        names = {base.__name__ for base in cls.__mro__}
        return [model_type for model_type, family in FAMILIES.items() if family.name in names]

    @classmethod
    def _class_for(cls, config: ModelConfig) -> type[Self]:
        if cls is CausalLM:
            return keras.saving.get_registered_object(f"keras_llm>{config.family.name}")
        if config.family.model_type not in cls._families():
            raise ValueError(
                f"This is a {config.family.name} model, not a {cls.__name__}. Use "
                f"keras_llm.{config.family.name}, or keras_llm.from_pretrained for any family."
            )
        return cls

    @classmethod
    def _parse(cls, fields: dict[str, Any]) -> ModelConfig:
        own = cls._families()
        if not own:
            raise TypeError("Use a family's class, such as keras_llm.Llama, to make a model.")
        # Of a class's variants, the one that has the given fields: Qwen3_5 with experts, say.
        fitting = max(own, key=lambda kind: len(FAMILIES[kind].defaults.keys() & fields.keys()))
        config = read_config({"model_type": fitting, **copy.deepcopy(fields)})
        cls._class_for(config)
        if config.unknown and "model_type" not in fields:  # typed by hand, not read from a file
            raise TypeError(f"{cls.__name__} has no config field {config.unknown[0]!r}.")
        return config

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the fields of config.json; for a multimodal checkpoint, the text model's."""
        return copy.deepcopy(self._config.fields)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        dtype: Any = "auto",
        revision: str | None = None,
        load_weights: bool = True,
        *,
        token: str | bool | None = None,
        quantize: str | None = None,
    ) -> Self:
        """Load a checkpoint with its tokenizer and generation defaults.

        Args:
            source: A Hub id, a Hugging Face folder, or a `.keras` file. A PEFT adapter there is
                merged, into the weights beside it or else into the base model that it names.
            dtype: `"float32"`, `"bfloat16"`, `"float16"` or a mixed policy. `"auto"` is float32 on
                a CPU. Elsewhere it is the checkpoint's, or the nearest that the device is good at.
            revision: A branch, tag or commit on the Hub.
            load_weights: False gives random weights and downloads none.
            token: A Hub access token. The default is that of `hf auth login` or HF_TOKEN.
            quantize: A mode of `quantize`. `"bf16"`, `"q8"` and `"q4"` pack each tensor as it is
                read, so the model never exists in floats.
        """
        return loading.load(cls._class_for, source, dtype, revision, token, load_weights, quantize)

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        max_shard_size: float = 2.0,
    ) -> None:
        """Write a folder that transformers and `from_pretrained` load.

        Args:
            folder: Created if need be. An earlier checkpoint in it is replaced. Other files stay,
                and one that is in the way is an error.
            dtype: That of the tensors. By default it is the model's, or the source checkpoint's
                if the model was loaded with `dtype="auto"` and its weights still fit that exactly.
            max_shard_size: The most gigabytes in one file, unless a single tensor is larger.
        """
        saving.save_pretrained(self, Path(folder).expanduser(), dtype, max_shard_size)

    def load_adapter(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        """Merge a LoRA adapter in PEFT's format, from a folder or a Hub id, into the weights."""
        files = Source(source, revision, marker=adapters.CONFIG)
        self._merge_adapter(adapters.read_adapter(files, self._config))
        loading.take_generation_config(self, files)

    def _merge_adapter(self, adapter: adapters.Adapter) -> None:
        if quantizing.mode_of(self._decoder):
            raise ValueError("A quantised model takes no adapter. Load it first, then quantise.")
        self._origin = None
        if self._config.architecture.tied and HEAD in adapter:
            loading.untie(self)
        for weight, links in weight_table(self._config.architecture, self._config.family.tensors):
            if any(link.name in adapter for link in links):
                variable = self._decoder.weight(weight.path)
                backend.assign(
                    variable, adapters.merged(backend.to_numpy(variable), links, adapter)
                )

    def activations(self, prompt: str | Sequence[int]) -> Activations:
        """The hidden states, attention maps and chosen experts for one text or row of token ids."""
        ids = self._required_tokenizer().encode(prompt) if isinstance(prompt, str) else prompt
        with backend.beside(self.weights[0]):
            return read_activations(self._decoder, self._checked([ids])[0])

    def count_params(self) -> int:
        """The learned parameters, as transformers counts them, quantised or not."""
        return count_parameters(self._config.architecture)

    def quantize(self, mode: str | None = None, config: Any = None, **kwargs: Any) -> Any:
        """Store the large matrices in fewer bits, in place. They are then not trained.

        Args:
            mode: `"bf16"`, `"q8"` or `"q4"`, which run on our CPU kernels; or one of Keras' own,
                `"int8"` and `"int4"`, to which the other arguments apply.
        """
        if mode not in FORMATS:
            if self._decoder.packing():
                quantizing.refuse_twice(self._decoder, mode)
            with quantizing.keras_quantizing(), backend.beside(self.weights[0]):
                if quantizing.KERAS_REACHES_OUR_LAYERS:
                    return super().quantize(mode, config, **{"verbose": False} | kwargs)
                self._forget_compiled()
                return quantizing.quantize_layers(self._decoder, mode, config, **kwargs)
        if extra := ["config"] * (config is not None) + list(kwargs):
            raise TypeError(f"{extra[0]} applies to Keras' own modes, not to {mode}.")
        try:
            with backend.beside(self.weights[0]):
                quantizing.pack(self._decoder, mode)
        finally:
            backend.retrack(self)
            self._forget_compiled()
        return None

    def _forget_compiled(self) -> None:
        """For when the model comes to read other variables."""
        self.train_function = self.test_function = self.predict_function = None
        self._generator = None

    # Keras' own entry points, with checked token ids and atomic files.

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self._checked_input(inputs), *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._checked_input(x), *args, **kwargs)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().fit(self._checked_input(x), *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self._checked_input(x), *args, **kwargs)

    def _checked_input(self, x: Any) -> Any:
        """A backend would wrap a bad id around, or give NaN. Ids on a device are not looked at."""
        if isinstance(x, list) and x and isinstance(x[0], list):
            x = np.array(x)
        if isinstance(x, np.ndarray) and x.size:
            check_ids(
                [int(x.min()), int(x.max())], self._config.architecture.vocab_size, "The input"
            )
        return x

    def save(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        kind = "folder" if kwargs.get("zipped") is False else "file"
        with keras_files.writing(self, filepath, overwrite, kind) as path:
            super().save(path, overwrite=overwrite, **kwargs)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        kind = "file" if max_shard_size is None else "shards"
        with keras_files.writing(self, filepath, overwrite, kind) as path:
            super().save_weights(path, overwrite=overwrite, max_shard_size=max_shard_size)

    def get_config(self) -> dict[str, Any]:
        config = {
            "format_version": 1,
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype_policy.name,
            # As text, because Keras would take a nested dict for an object to rebuild.
            "config_json": json.dumps(self._config.fields),
            "generation_config_json": json.dumps(self.generation_config),
            "stored_dtypes": dict(self._stored_dtypes),
            "quantized": quantizing.describe_quantization(self._decoder),
        }
        if packed := quantizing.describe_packing(self._decoder):
            config |= {"format_version": FORMAT_VERSION, "packed": packed}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        if config["format_version"] > FORMAT_VERSION:
            raise ValueError("This model was saved by a later keras_llm. Upgrade keras_llm.")
        fields = json.loads(config["config_json"])
        packing = quantizing.read_packing(config.get("packed", {}))
        with zero_weights(packing) if packing else contextlib.nullcontext():
            model = cls(**fields | {"dtype": config["dtype"], "name": config["name"]})
        model.generation_config = json.loads(config["generation_config_json"])
        model._stored_dtypes = dict(config["stored_dtypes"])
        quantizing.restore_quantization(model._decoder, config["quantized"])
        if not config["trainable"]:
            model.trainable = False
        return model

    def save_assets(self, dir_path: str) -> None:
        if self.tokenizer:
            self.tokenizer._write(Path(dir_path))

    def load_assets(self, dir_path: str | None) -> None:
        if dir_path and has_tokenizer(Path(dir_path)):
            self.tokenizer = Tokenizer.from_folder(dir_path)
