"""A model without its head."""

from typing import Any, Self

import keras

from keras_llm.layers.base import register
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.padding import TokensBack, TokensFirst
from keras_llm.layers.variants.block import connect
from keras_llm.models.base import DecoderGraph
from keras_llm.models.decoder import Decoder
from keras_llm.models.inputs import EMBEDS, IDS, MASK, as_ids, per_token, with_embeds, with_mask


@register
class Backbone(DecoderGraph, keras.Model):
    """A functional model from token ids to the final hidden states, `[batch, length, width]`.

    Get one from `model.backbone`, whose weights it shares. It takes what that model takes. Padding
    gives zeros, and carries Keras' mask to the layers that follow.
    """

    _has_head = False

    def __init__(self, decoder: Decoder, name: str | None = None) -> None:
        ids, mask = (keras.Input((None,), dtype="int32", name=key) for key in (IDS, MASK))
        ends = (
            TokensFirst(name="tokens_first"),
            TokensBack(dtype=decoder.policy.name, name="tokens_back"),
        )
        hidden = _hidden_states(decoder, ends, ids, mask, ForwardContext(), connect)
        super().__init__(inputs={IDS: ids, MASK: mask}, outputs=hidden, name=name or "backbone")
        self._view(decoder)
        decoder.backbone = self

    @classmethod
    def _around(cls, decoder: Decoder, name: str | None = None) -> Self:
        return decoder.backbone or cls(decoder, name)

    def __call__(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        inputs = with_embeds(inputs, kwargs.pop(EMBEDS, None))
        inputs = with_mask(self._checked_input(inputs, kwargs.pop(MASK, None)))
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        inputs = with_mask(inputs)  # JAX's `fit` comes straight here
        ends = self.get_layer("tokens_first"), self.get_layer("tokens_back")
        ids, real = as_ids(inputs[IDS]), as_ids(inputs[MASK])
        context = self._decoder.context(training=training)
        for name, array in per_token(inputs).items():
            setattr(context, name, ends[0]([array, real]))
        return _hidden_states(self._decoder, ends, ids, real, context, call_in)


def _hidden_states(
    decoder: Decoder, ends: Any, ids: Any, mask: Any, context: ForwardContext, run: Any
) -> Any:
    context.lengths = keras.ops.sum(keras.ops.cast(keras.ops.not_equal(mask, 0), "int32"), axis=1)
    hidden = decoder.forward(decoder.embed(ends[0]([ids, mask]), context), context, run)
    return ends[1]([decoder.final_norm(hidden, context), mask])
