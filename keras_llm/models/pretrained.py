"""The methods with which a language model is loaded, changed and saved."""

import copy
import os
import weakref
from pathlib import Path
from typing import Any, Self

import keras

from keras_llm.checkpoints import adapters
from keras_llm.checkpoints.opening import paths_read
from keras_llm.checkpoints.source import Source
from keras_llm.families import FAMILIES, ModelConfig, read_config
from keras_llm.generation.cache.settings import CacheSettings
from keras_llm.models.backbone import Backbone
from keras_llm.models.base import DecoderGraph
from keras_llm.models.changes import lora, named_adapters, quantizing, replacing
from keras_llm.models.decoder import Decoder, decoder_of
from keras_llm.models.io import loading, saving


class Pretrained(DecoderGraph):
    _has_head = True

    @classmethod
    def _around(cls, decoder: Decoder, name: str | None = None) -> Self:
        own = {"dtype": decoder.policy, "name": name, "_decoder": decoder}
        return cls.class_for(decoder.config)(**decoder.config.fields | own)

    @classmethod
    def _families(cls) -> list[str]:
        """The model types of this class, or of the family class that it derives from."""
        names = {base.__name__ for base in cls.__mro__}
        return [model_type for model_type, family in FAMILIES.items() if family.name in names]

    @classmethod
    def class_for(cls, config: ModelConfig) -> type[Self]:
        if Pretrained in cls.__bases__:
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
        cls.class_for(config)
        if config.architecture.is_two_way:
            raise ValueError("With use_bidirectional_attention, a model can only be an Embedder.")
        if config.unknown and "model_type" not in fields:  # typed by hand, not read from a file
            raise TypeError(f"{cls.__name__} has no config field {config.unknown[0]!r}.")
        return config

    @property
    def generation_config(self) -> dict[str, Any]:
        """The content of generation_config.json: the defaults of the options."""
        return self._decoder.generation_config

    @generation_config.setter
    def generation_config(self, fields: dict[str, Any]) -> None:
        self._decoder.generation_config = dict(fields)

    @property
    def backbone(self) -> Backbone:
        """This model without its head. The two share their weights."""
        return Backbone._around(self._decoder)

    def __dir__(self) -> list[str]:
        # Keras saves every layer that `dir` leads it to, and the files have no place for these.
        return [name for name in super().__dir__() if name not in ("backbone", "vision_tower")]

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
        vision: bool = True,
        kv_cache_memory: int | str | None = None,
        kv_cache_dtype: str | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_size: int | str | None = None,
    ) -> Self:
        """Load a checkpoint with its tokenizer and generation defaults.

        Args:
            source: A Hub id, a Hugging Face folder, a `.keras` or GGUF file, or a repository of
                those with a tag, as in `owner/repo:Q4_K_M`. A PEFT adapter is merged, into the
                weights beside it or else into the base model that it names.
            dtype: `"float32"`, `"bfloat16"`, `"float16"` or a mixed policy. `"auto"` is Keras'
                global policy, if you set one. Else it is float32 on a CPU, and elsewhere the
                checkpoint's dtype, or the nearest that the device is good at.
            revision: A branch, tag or commit on the Hub.
            load_weights: False gives random weights and downloads none.
            token: A Hub access token. The default is that of `hf auth login` or HF_TOKEN.
            quantize: A format, such as `"q4"`. Each tensor is rounded as it is read, so the model
                never exists in floats. What a checkpoint holds quantized stays so.
            vision: False leaves out a multimodal checkpoint's vision tower, which is otherwise read
                when the first image comes.
            kv_cache_memory: The KV cache's budget, such as `"4GB"`. The default is half of the
                memory that is free.
            kv_cache_dtype: `"float32"`, `"bfloat16"`, `"float16"` or `"q8"`. The default is the
                model's dtype, or float16 for a quantized model that computes in float32.
            prompt_cache: A folder in which prefixes are kept for later processes.
            prompt_cache_size: The most that it may hold. The default is 8 GiB.

        Returns:
            The model, of its family's class.

        Example:
            >>> model = keras_llm.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        """
        settings = CacheSettings.of(
            kv_cache_memory, kv_cache_dtype, prompt_cache, prompt_cache_size
        )
        model = load(cls, source, dtype, revision, token, load_weights, quantize, vision)
        decoder_of(model).cache_settings = settings
        return model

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
                Experts in MXFP4 stay so, unless a dtype is given.
            max_shard_size: The most gigabytes in one file, unless a single tensor is larger.

        Example:
            >>> model.save_pretrained("saved")
        """
        saving.save_pretrained(self._decoder, Path(folder).expanduser(), dtype, max_shard_size)

    def save_gguf(
        self, path: str | os.PathLike[str], *, quantize: str | None = None, strict: bool = True
    ) -> None:
        """Write a file for llama.cpp, Ollama or LM Studio, with any adapter merged.

        Args:
            path: It ends in `.gguf`. An earlier file is replaced.
            quantize: `"bf16"`, `"q8"`, `"q4"` or `"q4_0"`. By default no value changes.
            strict: Refuse a tokenizer or a rule of generation that llama.cpp would not reproduce.

        Example:
            >>> model.save_gguf("saved.gguf", quantize="q8")
        """
        from keras_llm.models.io.gguf_files import save_gguf  # its library is slow to import

        save_gguf(self._decoder, Path(path).expanduser(), quantize, strict)

    def _default_loss(self) -> keras.losses.Loss:
        """A token whose `sample_weight` is 0 does not count in the mean."""
        reduction = "mean_with_sample_weight"
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)

    def load_adapter(
        self,
        source: str | os.PathLike[str],
        revision: str | None = None,
        *,
        name: str | None = None,
    ) -> None:
        """Merge an adapter in PEFT's format into the weights. A quantized model keeps it apart.

        Args:
            source: A folder or a Hub id.
            revision: A branch, tag or commit on the Hub.
            name: Leaves the model as it is. The adapter then serves only where `generate`, `chat`
                or `score` is given `adapter=name`, and is not saved.

        Example:
            >>> model.load_adapter("adapter")
        """
        files, decoder = Source(source, revision, marker=adapters.CONFIG), self._decoder
        if name is not None:
            decoder.adapters = {**decoder.adapters, name: named_adapters.read(decoder, files, name)}
            return
        adapter, tokenizer = loading.adapter_for(decoder, files), files.tokenizer()
        (lora.attach if quantizing.mode_of(decoder) else lora.merge)(decoder, adapter)
        if tokenizer and decoder.tokenizer and tokenizer.vocab_size > decoder.tokenizer.vocab_size:
            decoder.tokenizer = tokenizer
        loading.take_generation_config(decoder, files)
        refresh_graph(self)

    def delete_adapter(self, name: str) -> None:
        """Forget an adapter that was loaded under a name.

        Args:
            name: As `load_adapter` was given it.

        Example:
            >>> model.load_adapter("adapter", name="first")
            >>> model.delete_adapter("first")
        """
        named_adapters.named(decoder := self._decoder, name)
        decoder.adapters = {key: own for key, own in decoder.adapters.items() if key != name}

    def replace_layer(self, path: str, layer: keras.Layer) -> None:
        """Put a layer of your own in the place of one of this model's.

        A new layer takes the old one's weights wherever their paths and shapes agree. One that is
        built already keeps its own. A `.keras` file holds it, and other formats refuse the model.

        Args:
            path: Such as `"layers.3.mlp"`, `"layers.3.self_attn.q_norm"` or `"norm"`.
            layer: Any Keras layer that takes and gives what the old one does.

        Example:
            >>> width = model.config["intermediate_size"]
            >>> model.replace_layer("layers.0.mlp", keras_llm.layers.GatedMLP(width, "relu"))
        """
        replacing.replace_layer(self._decoder, path, layer)
        refresh_graph(self)


def paths_behind(model: Pretrained | str | os.PathLike[str]) -> list[Path]:
    """What it was loaded from on this disk, or would be. No output may replace those."""
    return paths_read(
        decoder_of(model).provenance.source if isinstance(model, Pretrained) else model
    )


def refresh_graph(model: Pretrained) -> None:
    """Rebuild the Keras graph, which cannot change, if the top layers have been replaced."""
    decoder = decoder_of(model)
    if not set(map(id, decoder.top_layers().values())) <= set(map(id, model.layers)):
        model.__dict__ = model._around(decoder, model.name).__dict__
        decoder.views.append(weakref.ref(model))


def load(
    cls: Any,
    source: str | os.PathLike[str],
    dtype: Any,
    revision: str | None = None,
    token: str | bool | None = None,
    load_weights: bool = True,
    quantize: Any = None,
    vision: bool = True,
) -> Any:
    """`from_pretrained`, with the choices of dtype and format that only the package makes."""

    def prepare(config: ModelConfig) -> ModelConfig:
        cls.class_for(config)
        if config.architecture.headless:
            raise ValueError(
                f"{source} has no head. Use keras_llm.Classifier or keras_llm.Embedder."
            )
        return config

    loaded = loading.load(prepare, source, dtype, revision, token, load_weights, quantize, vision)
    unchanged = loaded.saved is not None and decoder_of(loaded.saved) is loaded.decoder
    return loaded.saved if unchanged else cls._around(loaded.decoder)
