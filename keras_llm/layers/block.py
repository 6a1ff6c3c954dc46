"""The block that a decoder repeats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import keras
from keras import ops

from keras_llm.architecture import Branch, Norm, PerLayerInputs, Streams
from keras_llm.architecture.base import decode, encode
from keras_llm.architecture.block import ATTENTION, check_stages, in_turn
from keras_llm.backends import Tensor
from keras_llm.layers.attention import Memory
from keras_llm.layers.base import Layer, built, maybe, register
from keras_llm.layers.cache import Cache
from keras_llm.layers.embeddings import PerLayerGate
from keras_llm.layers.norm import add_norm
from keras_llm.layers.streams import StreamMixer


@register
class DecoderBlock(Layer):
    """`x + attention(norm(x))`, then `x + mlp(norm(x))`; or any other `stages` of branches.

    `DecoderBlock(GroupedQueryAttention(8, 2, 64), GatedMLP(2048))(x)`

    Args:
        attention: Any layer that mixes tokens and keeps its input's shape.
        mlp: Any layer that mixes channels and keeps its input's shape.
        norm: The dials of the block's norms.
        output_norms: Normalise the outputs of both layers too.
        per_layer_inputs: The dials of a last branch, which reads `per_layer_input`.
        output_scalar: Multiply the block's output by a stored, untrained number.
        dropout: The rate on the branches' outputs, in training.
        stages: In place of the first four, lists of `Branch`es. Those in a list read one input.
        streams: The input holds several residual streams, of which the stages read one.
    """

    def __init__(
        self,
        attention: keras.Layer | None = None,
        mlp: keras.Layer | None = None,
        norm: Norm = Norm(),
        output_norms: bool = False,
        per_layer_inputs: PerLayerInputs | None = None,
        output_scalar: bool = False,
        dropout: float = 0.0,
        *,
        stages: Sequence[Sequence[Branch]] | None = None,
        streams: Streams | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if [attention, mlp].count(None) != (0 if stages is None else 2):
            raise TypeError("Give DecoderBlock an attention and an mlp, or else stages.")
        if stages is None:
            stages = in_turn(attention, mlp, norm, norm if output_norms else None)
        check_stages(stages := tuple(map(tuple, stages)))
        # Files know a layer by the first attribute that reaches it, so the branches hold none.
        self.stages = tuple(tuple(replace(b, body=None) for b in stage) for stage in stages)
        self.norm, self.output_norms = stages[0][0].before, bool(stages[0][0].after)
        self.per_layer_inputs, self.output_scalar = per_layer_inputs, output_scalar
        self.dropout_rate, self.streams = dropout, streams
        for branch in chain(*stages):
            if hasattr(self, branch.name):
                raise ValueError(f"A block has an attribute {branch.name}. Rename that branch.")
            setattr(self, branch.name, branch.body)
            if not self.trainable:
                branch.body.trainable = False

    def build(self, input_shape: tuple[int, ...]) -> None:
        width = input_shape[-1] // (self.streams.count if self.streams else 1)
        for branch in chain(*self.stages):
            (before, dials_before), (after, dials_after) = branch.norms.items()
            setattr(self, before, add_norm(self, before, dials_before, width))
            built(getattr(self, branch.name), width)
            setattr(self, after, add_norm(self, after, dials_after, width))
        self.output_dropout = self.dropout(self.dropout_rate)
        if self.per_layer_inputs:
            gate = PerLayerGate(**vars(self.per_layer_inputs), **self.options("per_layer"))
            self.per_layer = built(gate, width)
        if self.output_scalar:
            self.layer_scalar = self.add_weight((1,), "ones", trainable=False, name="layer_scalar")
        if self.streams:
            self.altup = built(StreamMixer(**vars(self.streams), **self.options("altup")), width)

    def call(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        cache: Cache | None = None,
        per_layer_input: Tensor | None = None,
        memory: Memory | None = None,
        return_memory: bool = False,
        training: bool | None = None,
        lengths: Tensor | None = None,
        several_texts: bool = False,
    ) -> Any:
        """If it is `packed`, a row holds several texts, each of which starts at position 0."""
        if self.streams:
            predicted = self.altup.predict(x, training)
            x = predicted[self.streams.active]

        for stage in self.stages:
            stream, inputs = x, dict[Any, Tensor]()
            for branch in stage:
                before, after = (getattr(self, name) for name in branch.norms)
                inputs[branch.name] = maybe(before, inputs.get(branch.before, stream))
                body, given = getattr(self, branch.name), dict[str, Any]()
                if branch.name == ATTENTION:
                    given = {"memory": memory, "return_memory": return_memory or None}
                dials = getattr(body, "dials", None)
                if getattr(getattr(dials, "rope", None), "follows_length", False):
                    given["lengths"] = lengths
                if given or getattr(dials, "mixes_tokens", False):
                    own = cache and cache.within(branch.cache_prefix)
                    given |= {
                        "positions": positions,
                        "cache": own,
                        "several_texts": several_texts or None,
                    }
                # A user's own layer need not know the arguments that are not in use.
                y = body(inputs[branch.name], **{k: v for k, v in given.items() if v is not None})
                if given.get("return_memory"):
                    y, memory = y
                y = maybe(self.output_dropout, maybe(after, y), training=training)
                x = x + (y if branch.scale == 1 else y * branch.scale)
                x = x if branch.stream_scale == 1 else x * branch.stream_scale

        if self.streams:
            x = self._joined(self.altup.correct(predicted, x, training), per_layer_input)
        elif self.per_layer_inputs:
            x = x + self.per_layer(x, per_layer_input)
        if self.output_scalar:
            x = ops.multiply(x, self.layer_scalar)
        return (x, memory) if return_memory else x

    def _joined(self, streams: list[Tensor], per_layer_input: Tensor | None) -> Tensor:
        if self.per_layer_inputs:  # every stream but the first gains it
            gain = self.per_layer(self.altup.for_the_gate(streams), per_layer_input)
            streams = [streams[0], *(stream + gain for stream in streams[1:])]
        return ops.concatenate(streams, axis=-1)

    def compute_output_spec(self, x: Tensor, return_memory: bool = False, **_: Any) -> Any:
        if return_memory:
            return self.self_attn.compute_output_spec(x, return_memory=True)
        return keras.KerasTensor(x.shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        def described(branch: Branch) -> dict[str, Any]:
            # The block builds it, within its own name, and knows what was done to it.
            body = keras.layers.serialize(getattr(self, branch.name))
            body.pop("build_config", None)
            body["config"].pop("alterations", None)
            return encode(branch) | {"body": body}

        return super().get_config() | {
            "stages": [[described(branch) for branch in stage] for stage in self.stages],
            "per_layer_inputs": encode(self.per_layer_inputs),
            "output_scalar": self.output_scalar,
            "dropout": self.dropout_rate,
            "streams": encode(self.streams),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        load, fields = keras.layers.deserialize, dict(config)
        for name in config.keys() & {"norm", "per_layer_inputs", "streams"}:
            fields[name] = decode(config[name])
        for name in config.keys() & {"attention", "mlp"}:  # as the first release saved it
            fields[name] = load(config[name])
        if "stages" in config:
            stages = decode(config["stages"])
            fields["stages"] = [[replace(b, body=load(b.body)) for b in stage] for stage in stages]
        return super().from_config(fields)
