"""All that a checkpoint holds. A Keras model is a view of it, and several may share one."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_llm.architecture import Weight
from keras_llm.architecture.parameters import weights
from keras_llm.architecture.quantization import Quantization
from keras_llm.backends import backend
from keras_llm.families import ModelConfig
from keras_llm.families.generation_fields import end_ids_in
from keras_llm.families.vision.config import VisionConfig
from keras_llm.generation import options
from keras_llm.generation.cache.settings import CacheSettings
from keras_llm.layers.base import built
from keras_llm.layers.context import ForwardContext
from keras_llm.layers.storage.alterations import named_layers
from keras_llm.layers.storage.lora import LowRank, TokenRows
from keras_llm.layers.storage.quantized import QuantizedMatrix
from keras_llm.models import placement
from keras_llm.models.building import coming_quantization, make_head, zero_weights
from keras_llm.models.hooks.scope import Site, hooks_of
from keras_llm.models.provenance import Provenance
from keras_llm.models.transformer import Transformer
from keras_llm.text.tokenizer import NO_FILES, Tokenizer


class Decoder(Transformer):
    """A transformer with its config, its tokenizer and its defaults.

    Attributes:
        frozen_for_lora: The paths of the weights that are trained again once LoRA is merged.
        adapters: Each `NamedAdapter`, by its name. It is replaced, and never changed.
        known_sites: Its sites, after the `Edits` for which they were found.
        prediction_layer: The one for `draft="mtp"`, once a call has used it.
        vision: The config of its vision tower, if it takes images.
        vision_tower: Once something has needed it. `image_encoder` runs it.
    """

    def __init__(self, config: ModelConfig, dtype: Any) -> None:
        policy = keras.dtype_policies.get(dtype)
        placement.check_memory(config, policy, coming_quantization())
        placement.warn_of_dtype(config, policy)
        super().__init__(config.architecture, policy)
        self.config, self.provenance = config, Provenance(wrapper=config.outer.get("model_type"))
        self.tokenizer: Tokenizer | None = None
        self.generation_config: dict[str, Any] = {}
        self.cache_settings = CacheSettings()
        self.frozen_for_lora: list[str] = []
        self.adapters: Mapping[str, Any] = {}
        self.backbone: Any = None
        self.views: list[weakref.ref[keras.Model]] = []
        self.known_sites: tuple[object, dict[str, Site]] = None, {}
        self.prediction_layer: Any = None
        self.vision: VisionConfig | None = None
        self.vision_tower: Any = None
        self.image_encoder: Any = None

    def context(self, **fields: Any) -> ForwardContext:
        """A `ForwardContext` with the hooks that this thread has on the model."""
        return ForwardContext(**fields, hooks=hooks_of(self))

    def on_its_device(self) -> AbstractContextManager[Any]:
        """Computes on the device of its weights."""
        return backend.on_device_of(self.embed_tokens.weights[0])

    def models(self) -> list[keras.Model]:
        return [model for view in self.views if (model := view()) is not None]

    def changed(self) -> None:
        """Drop what was compiled. Call it when layers have gained or lost variables."""
        self.prediction_layer = None  # it shares some
        for model in self.models():
            model.forget_compiled()
        for layer in self.models() or self.top_layers().values():
            backend.retrack(layer)
        if self.vision_tower:
            backend.retrack(self.vision_tower)

    def all_layers(self) -> Iterator[tuple[str, keras.Layer, keras.Layer | None]]:
        """Each one's path, the layer and its parent."""
        for path, layer in self.top_layers().items():
            yield from named_layers(layer, path)

    def weight(self, path: str) -> keras.Variable:
        return self.layer(path)

    def owner(self, path: str) -> keras.Layer:
        """The layer that has the weight of this path."""
        return self.layer(path.rpartition(".")[0])

    def table(self) -> list[Weight]:
        """The weights that its dials declare, less those that a replaced layer took with it."""

        def is_there(weight: Weight) -> bool:
            name = weight.path.rpartition(".")[2]
            name = f"packed_{name}" if weight.role else name
            try:
                return hasattr(self.owner(weight.path), name)
            except AttributeError:
                return False

        return list(filter(is_there, weights(self.architecture)))

    def table_with_tower(self) -> list[Weight]:
        """`table`, and the vision tower's weights if that has been read."""
        return [*self.table(), *(self.vision_tower.dials.weights() if self.vision_tower else ())]

    def quantized(self, weight: Weight) -> QuantizedMatrix | None:
        owner, _, name = weight.path.rpartition(".")
        matrix = weight.role and self.layer(f"{owner}.packed_{name}")
        return matrix if matrix and matrix.parts else None

    def quantization(self) -> Quantization:
        matrices = {weight.path: self.quantized(weight) for weight in self.table()}
        return {path: tuple(matrix.parts) for path, matrix in matrices.items() if matrix}

    def value(self, weight: Weight) -> np.ndarray:
        """A weight in NumPy. A quantized one is dequantized, to float32."""
        if matrix := self.quantized(weight):
            return matrix.to_numpy().T if weight.transposed else matrix.to_numpy()
        return backend.to_numpy(self.weight(weight.path))

    def lora_layers(self) -> list[LowRank]:
        """Those that `enable_lora` has filled."""
        owners = (self.owner(weight.path) for weight in self.table_with_tower() if weight.adapted)
        return [owner.adapter for owner in owners if owner.adapter.parts]

    def token_rows(self) -> list[TokenRows]:
        """The embedding's, and those of a head that has a matrix of its own."""
        own = [self.lm_head.token_rows] if self.lm_head and not self.architecture.tied else []
        return [self.embed_tokens.table.token_rows, *own]

    def untie(self) -> None:
        """Give the head a matrix of its own. A graph that has the old head is then out of date."""
        table = self.value(next(weights(self.architecture)))
        self.config = self.config.untied()
        self.architecture = replace(self.architecture, tied=False)
        with zero_weights(), self.on_its_device():
            self.lm_head = built(make_head(self), self.architecture.hidden_size)
        backend.lay_out(kernel := self.weight("lm_head.project.kernel"))
        backend.assign(kernel, np.array(table.T, order="C"))
        self.provenance.stored_dtypes = {}

    def required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(
                f"This model has no tokenizer: its folder has {NO_FILES}. Add one, set "
                "model.tokenizer, or give token ids, as generate_ids takes them."
            )
        return self.tokenizer

    def end_ids(self) -> list[int]:
        own = self.tokenizer and self.tokenizer.eos_token_id
        declared = [self.config.get("eos_token_id"), end_ids_in(self.generation_config)]
        ends = keras.tree.flatten([*declared, own])
        return list(dict.fromkeys(int(end) for end in ends if end is not None))

    def stop_also_at(self, tokens: Sequence[int]) -> None:
        """Add stop tokens to the generation config, the only place where transformers looks."""
        declared = self.generation_config.get("eos_token_id", self.config.get("eos_token_id"))
        if set(tokens) - set(keras.tree.flatten(declared)):
            ends = list(dict.fromkeys([*self.end_ids(), *tokens]))
            self.generation_config = self.generation_config | {"eos_token_id": ends}

    def generation_options(
        self, given: Mapping[str, Any], default_length: int, default_top_k: int = options.TOP_K
    ) -> options.Options:
        return options.resolve(
            given,
            self.generation_config,
            end_ids=self.end_ids(),
            vocab_size=self.architecture.vocab_size,
            default_length=default_length,
            default_top_k=default_top_k,
        )


def decoder_of(model: Any) -> Decoder:
    return model._decoder
