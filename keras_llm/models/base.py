"""What every model over a decoder can do: adapters, quantizing, checked input and safe files."""

import copy
import os
import weakref
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import keras

from keras_llm.architecture.parameters import count_parameters
from keras_llm.backends import backend
from keras_llm.backends.kernel_calls import in_plain_call
from keras_llm.models import inputs as model_inputs
from keras_llm.models.changes import lora, quantizing
from keras_llm.models.decoder import Decoder
from keras_llm.models.io import keras_files, saving, serialization
from keras_llm.models.recompiling import FollowsEdits
from keras_llm.text.tokenizer import Tokenizer, codec_of, has_tokenizer
from keras_llm.utils.context_variables import setting


def _on_kernels(wanted: bool) -> AbstractContextManager[None]:
    """Whether a plain call multiplies quantized weights on the kernels. The outermost wins."""
    decided = in_plain_call.get()
    return setting(in_plain_call, wanted if decided is None else decided)


class DecoderModel(FollowsEdits):
    def _view(self, decoder: Decoder) -> None:
        self.input_spec = None  # `_checked_input` knows the forms that it takes
        self.__dict__.pop("quantize", None)  # Keras 3.13 wraps it, and would refuse our modes
        self.dtype_policy, self._decoder = decoder.policy, decoder
        decoder.views.append(weakref.ref(self))

    @property
    def tokenizer(self) -> Tokenizer | None:
        """A `Tokenizer`, or None."""
        return self._decoder.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        self._decoder.tokenizer = tokenizer

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the fields of config.json; for a multimodal checkpoint, the text model's."""
        return copy.deepcopy(self._decoder.config.fields)

    def enable_lora(
        self,
        rank: int,
        alpha: float | None = None,
        *,
        targets: Collection[str] | None = None,
        seed: int | None = None,
    ) -> None:
        """Freeze the decoder, and add adapters that train in its place. Call `compile` afterwards.

        A layer that is frozen gets none, unless all the blocks are.

        Args:
            rank: The inner width of each adapter.
            alpha: Adapters are multiplied by `alpha / rank`. The default makes that 2.
            targets: Names such as `["q_proj", "v_proj"]`. The default is every plain projection.
            seed: For their first values. The default follows `keras.utils.set_random_seed`.

        Example:
            >>> model.enable_lora(rank=4)
        """
        lora.enable(self._decoder, rank, alpha, targets, seed)

    def merge_lora(self) -> None:
        """Add the adapters into the weights, remove them, and thaw what `enable_lora` froze.

        Example:
            >>> model.enable_lora(rank=4)
            >>> model.merge_lora()
        """
        self._require_adapters()
        lora.merge(self._decoder, lora.snapshot(self._decoder))
        lora.remove(self._decoder)

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapters alone, for PEFT, `load_adapter` and `from_pretrained`.

        Args:
            folder: Created if need be.

        Example:
            >>> model.enable_lora(rank=4)
            >>> model.save_adapter("adapter")
        """
        self._require_adapters()
        saving.save_adapter(self._decoder, Path(folder).expanduser(), self._head())

    def _require_adapters(self) -> None:
        if not self._decoder.lora_layers():
            raise ValueError("This model has no adapters. Call enable_lora first.")

    def _head(self) -> saving.Head | None:
        return None

    def quantize(self, mode: str) -> None:
        """Store the large matrices in fewer bits, in place. They are then not trained.

        Args:
            mode: `"bf16"`, `"q8"`, `"q4"` or `"q4_0"`. `"int8"` and `"int4"` mean q8 and q4.

        Example:
            >>> model.quantize("q8")
        """
        quantizing.quantize(self._decoder, quantizing.format_named(mode))

    # Keras' own entry points, with checked token ids and atomic files.

    def _checked_input(self, x: Any, padding_mask: Any = None) -> Any:
        return model_inputs.checked(x, self._decoder.architecture, padding_mask)

    def _default_loss(self) -> Any:
        return None

    def compile(
        self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Without a `loss`, a language model takes cross-entropy, and a classifier its own."""
        self.forget_compiled()
        super().compile(optimizer, self._default_loss() if loss is None else loss, *args, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras leaves this to a model that has its own `compile`."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def __call__(
        self,
        inputs: Any = None,
        *args: Any,
        padding_mask: Any = None,
        inputs_embeds: Any = None,
        **kwargs: Any,
    ) -> Any:
        inputs = self._checked_input(model_inputs.with_embeds(inputs, inputs_embeds), padding_mask)
        is_traced = any(map(backend.is_traced, keras.tree.flatten(inputs)))
        with _on_kernels(not (is_traced or kwargs.get("training"))):
            return super().__call__(model_inputs.as_tensors(inputs), *args, **kwargs)

    def predict_step(self, *args: Any) -> Any:
        with _on_kernels(backend.kernels_under_jit or not self.jit_compile):
            return super().predict_step(*args)

    def test_step(self, *args: Any) -> Any:
        with _on_kernels(backend.kernels_under_jit or not self.jit_compile):
            return super().test_step(*args)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._checked_input(x), *args, **kwargs)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().fit(self._checked_input(x), *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self._checked_input(x), *args, **kwargs)

    def save(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        kind = "folder" if kwargs.get("zipped") is False else "file"
        with keras_files.writing(self, filepath, overwrite, kind) as path:
            super().save(path, overwrite=overwrite, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        super().load_weights(*args, **kwargs)
        self._decoder.changed()  # a migration may have given it other variables

    def save_weights(
        self, filepath: Any, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        kind = "file" if max_shard_size is None else "shards"
        with keras_files.writing(self, filepath, overwrite, kind) as path:
            super().save_weights(path, overwrite=overwrite, max_shard_size=max_shard_size)


class DecoderGraph(DecoderModel):
    """A functional model of the decoder's own layers. It saves as a config.json, not as a graph."""

    _has_head: bool

    @classmethod
    def _around(cls, decoder: Decoder, name: str | None = None) -> Self:
        raise NotImplementedError

    def count_params(self) -> int:
        """Count the parameters, as transformers does.

        Returns:
            The learned ones, quantized or not, with any vision tower's.

        Example:
            >>> billions = model.count_params() / 1e9
        """
        config, vision = self._decoder.config, self._decoder.vision
        if not self._has_head:
            return count_parameters(config.without_head().architecture)
        in_tower = vision.tower.count_parameters() if vision else 0
        return count_parameters(config.architecture) + in_tower

    def get_config(self) -> dict[str, Any]:
        own = {"name": self.name, "trainable": self.trainable}
        return serialization.describe(self._decoder, self._has_head) | own

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        decoder = serialization.decoder_from(config, cls._has_head)
        model = cls._around(decoder, config["name"])
        serialization.restore_alterations(model, decoder, config)
        return model

    def save_assets(self, dir_path: str) -> None:
        if self.tokenizer:
            codec_of(self.tokenizer).write(Path(dir_path))

    def load_assets(self, dir_path: str | None) -> None:
        if dir_path and has_tokenizer(Path(dir_path)):
            self.tokenizer = Tokenizer.from_folder(dir_path)
