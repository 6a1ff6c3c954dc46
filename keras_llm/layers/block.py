"""The block that a decoder repeats."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_llm.architecture import Norm, PerLayerInputs
from keras_llm.backends import Tensor
from keras_llm.layers.attention import Memory
from keras_llm.layers.base import Layer, built, decode, encode, maybe, register
from keras_llm.layers.cache import Cache
from keras_llm.layers.embeddings import PerLayerGate
from keras_llm.layers.norm import add_norm


@register
class DecoderBlock(Layer):
    """`x + attention(norm(x))`, then `x + mlp(norm(x))`.

    `DecoderBlock(GroupedQueryAttention(8, 2, 64), GatedMLP(2048))(x)`

    Args:
        attention: Any layer that mixes tokens and keeps its input's shape.
        mlp: Any layer that mixes channels and keeps its input's shape.
        norm: The dials of the block's norms.
        output_norms: Normalise the outputs of both layers too.
        per_layer_inputs: The dials of a third branch, which reads `per_layer_input`.
        output_scalar: Multiply the block's output by a stored, untrained number.
        dropout: The rate on the outputs of both layers, in training.
    """

    def __init__(
        self,
        attention: keras.Layer,
        mlp: keras.Layer,
        norm: Norm = Norm(),
        output_norms: bool = False,
        per_layer_inputs: PerLayerInputs | None = None,
        output_scalar: bool = False,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.self_attn, self.mlp = attention, mlp
        self.norm, self.output_norms = norm, output_norms
        self.per_layer_inputs, self.output_scalar = per_layer_inputs, output_scalar
        self.dropout_rate = dropout

    def build(self, input_shape: tuple[int, ...]) -> None:
        width = input_shape[-1]
        before_mlp = None if getattr(self.mlp, "normalizes_input", False) else self.norm
        after = self.norm if self.output_norms else None
        self.input_layernorm = add_norm(self, "input_layernorm", self.norm, width)
        built(self.self_attn, width)
        self.post_attention_layernorm = add_norm(self, "post_attention_layernorm", after, width)
        self.pre_feedforward_layernorm = add_norm(
            self, "pre_feedforward_layernorm", before_mlp, width
        )
        built(self.mlp, width)
        self.post_feedforward_layernorm = add_norm(self, "post_feedforward_layernorm", after, width)
        self.output_dropout = self.dropout(self.dropout_rate)
        if self.per_layer_inputs:
            gate = PerLayerGate(**vars(self.per_layer_inputs), **self.options("per_layer"))
            self.per_layer = built(gate, width)
        if self.output_scalar:
            self.layer_scalar = self.add_weight((1,), "ones", trainable=False, name="layer_scalar")

    def call(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        cache: Cache | None = None,
        per_layer_input: Tensor | None = None,
        memory: Memory | None = None,
        return_memory: bool = False,
        training: bool | None = None,
    ) -> Any:
        # A user's own attention layer need not know these arguments.
        given = {"positions": positions, "cache": cache, "memory": memory}
        given = {name: value for name, value in given.items() if value is not None}
        if return_memory:
            given["return_memory"] = True
        y = self.self_attn(maybe(self.input_layernorm, x), **given)
        if return_memory:
            y, memory = y
        y = maybe(self.post_attention_layernorm, y)
        x = x + maybe(self.output_dropout, y, training=training)

        y = self.mlp(maybe(self.pre_feedforward_layernorm, x))
        y = maybe(self.post_feedforward_layernorm, y)
        x = x + maybe(self.output_dropout, y, training=training)

        if self.per_layer_inputs:
            x = x + self.per_layer(x, per_layer_input)
        if self.output_scalar:
            x = ops.multiply(x, self.layer_scalar)
        return (x, memory) if return_memory else x

    def compute_output_spec(self, x: Tensor, return_memory: bool = False, **_: Any) -> Any:
        if return_memory:
            return self.self_attn.compute_output_spec(x, return_memory=True)
        return keras.KerasTensor(x.shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "attention": keras.layers.serialize(self.self_attn),
            "mlp": keras.layers.serialize(self.mlp),
            "norm": encode(self.norm),
            "output_norms": self.output_norms,
            "per_layer_inputs": encode(self.per_layer_inputs),
            "output_scalar": self.output_scalar,
            "dropout": self.dropout_rate,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> DecoderBlock:
        layers = {name: keras.layers.deserialize(config[name]) for name in ("attention", "mlp")}
        return cls(**{name: decode(value) for name, value in config.items()} | layers)
