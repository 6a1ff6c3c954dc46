"""The model class that every family shares. Its forward pass is in `transformer.py`."""

from typing import Any

import keras

from keras_llm.backends import Tensor
from keras_llm.layers.context import ForwardContext
from keras_llm.layers.padding import positions_under
from keras_llm.layers.variants.block import connect
from keras_llm.models.decoder import Decoder
from keras_llm.models.generation.methods import Generating
from keras_llm.models.inputs import IDS, as_ids, ids_and_mask, per_token
from keras_llm.models.introspection.methods import Hookable
from keras_llm.models.pretrained import Pretrained
from keras_llm.models.vision.methods import Multimodal
from keras_llm.text.tokenizer import Tokenizer


class CausalLM(Generating, Hookable, Multimodal, Pretrained, keras.Model):
    """A functional model from token ids `[batch, length]` to logits `[batch, length, vocab]`.

    A family's class, called with fields of its config.json, gives random weights. Omitted fields
    take transformers' defaults for that family.

    Rows of unequal lengths take a `padding_mask`, which is 0 for padding: as a keyword, or in
    `{"token_ids": ..., "padding_mask": ...}`. Each row then gives what it gives alone.
    `inputs_embeds` `[batch, length, width]`, given likewise, replace the tokens' vectors.

    Args:
        dtype: A dtype or policy for this model alone. None means Keras' global policy.
        tokenizer: What `generate`, `chat` and `stream` use.
        name: The model's name.
        **config: Fields of config.json.

    Example:
        >>> small = keras_llm.Llama(vocab_size=64, hidden_size=64, num_hidden_layers=1)
        >>> small.predict([[1, 2, 3]], verbose=0).shape
        (1, 3, 64)
    """

    def __init__(
        self,
        # Without a positional parameter, Keras 3.13's `clone_model` would pass inputs and outputs.
        _decoder: Decoder | None = None,
        *,
        dtype: Any = None,
        tokenizer: Tokenizer | None = None,
        name: str | None = None,
        **config: Any,
    ) -> None:
        if not isinstance(_decoder, Decoder | None):
            raise TypeError("Give config fields as keywords, or a source to from_pretrained.")
        # A `Transformer` with its config and tokenizer.
        decoder = _decoder or Decoder(self._parse(config), dtype)
        # The same pass makes the graph that `summary` shows, and that other models can build on.
        token_ids = keras.Input((None,), dtype="int32", name=IDS)
        logits = decoder(token_ids, ForwardContext(), run=connect)
        super().__init__(token_ids, logits, name=name or decoder.config.family.model_type)
        self._view(decoder)
        self.tokenizer = tokenizer or decoder.tokenizer

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Tensor:
        decoder, (token_ids, padding_mask) = self._decoder, ids_and_mask(inputs)
        if padding_mask is None:
            context = decoder.context(training=training, **per_token(inputs))
            return decoder(as_ids(token_ids), context)
        hidden = self.backbone(inputs, training=training)  # it moves the padding out of the way
        context = decoder.context(positions=positions_under(padding_mask))
        return context.site("logits", decoder.head(hidden))

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return super().compute_output_spec(ids_and_mask(inputs)[0])
