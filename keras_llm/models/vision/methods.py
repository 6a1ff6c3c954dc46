"""The methods and attributes of a model that have to do with images."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_llm.models.decoder import Decoder
from keras_llm.models.inputs import MASK
from keras_llm.models.io import tower_files
from keras_llm.models.io.tower import required_vision, tower_of
from keras_llm.models.vision.inputs import batch_of, batch_with_images, ids_of_chat, is_conversation
from keras_llm.text.tokenizer import Messages

if TYPE_CHECKING:
    from keras import Model
else:
    Model = object


class Multimodal(Model):
    """A mixin of `CausalLM`."""

    _decoder: Decoder

    @property
    def vision_tower(self) -> Any:
        """A Keras layer, or None. Its weights are not among the model's, and start frozen."""
        return tower_of(self._decoder) if self._decoder.vision else None

    @property
    def image_processor(self) -> dict[str, Any] | None:
        """A copy of the fields of preprocessor_config.json, or None. It can be set."""
        return copy.deepcopy(self._decoder.vision.settings) if self._decoder.vision else None

    @image_processor.setter
    def image_processor(self, settings: Mapping[str, Any]) -> None:
        vision = required_vision(self._decoder).with_settings(copy.deepcopy(settings))
        vision.processor  # noqa: B018  which checks them
        self._decoder.vision = vision

    def prepare_inputs(self, messages: Messages | list[Messages]) -> dict[str, np.ndarray]:
        """Turn conversations into what a plain call, `predict` and `fit` take.

        Args:
            messages: A conversation, or a list of them. Each asks for a reply, unless it ends
                with one.

        Returns:
            `token_ids`, a `padding_mask` if rows differ in length, and the features of any images.

        Example:
            >>> logits = model(model.prepare_inputs([{"role": "user", "content": "Hi"}]))
        """
        each: Any = [messages] if is_conversation(messages) else messages
        if not (isinstance(each, list | tuple) and each and all(map(is_conversation, each))):
            raise ValueError(f"Give a conversation or a list of them, not {messages!r:.60}.")
        return batch_of([ids_of_chat(self._decoder, own) for own in each])

    def __call__(self, inputs: Any = None, *args: Any, images: Any = None, **kwargs: Any) -> Any:
        if images is not None:
            inputs = batch_with_images(self._decoder, inputs, kwargs.pop(MASK, None), images)
        elif isinstance(inputs, list) and any(map(is_conversation, (inputs, *inputs[:1]))):
            inputs = self.prepare_inputs(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        tower_files.save(self._decoder, store)

    def load_own_variables(self, store: Any) -> None:
        tower_files.load(self._decoder, store)
