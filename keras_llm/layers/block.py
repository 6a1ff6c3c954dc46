"""The block that a decoder repeats."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import keras

from keras_llm.architecture import Branch, HyperConnections, Norm, PerLayerInputs, Streams
from keras_llm.architecture.base import decode, encode
from keras_llm.architecture.block import check_stages, sequential_stages
from keras_llm.backends import Tensor
from keras_llm.layers.base import Layer, built, register
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.norm import add_norm
from keras_llm.layers.variants import block as variants
from keras_llm.migrations import block_with_stages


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
        streams: The input holds several residual streams, side by side.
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
        streams: Streams | HyperConnections | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if [attention, mlp].count(None) != (0 if stages is None else 2):
            raise TypeError("Give DecoderBlock an attention and an mlp, or else stages.")
        if stages is None:
            stages = sequential_stages(attention, mlp, norm, norm if output_norms else None)
        check_stages(stages := tuple(map(tuple, stages)))
        # Files know a layer by the first attribute that reaches it, so the branches hold none.
        self.stages = tuple(tuple(replace(b, body=None) for b in stage) for stage in stages)
        first: Any = stages[0][0].before
        extras = per_layer_inputs, output_scalar, dropout, streams, not first
        self.is_plain = self.stages == sequential_stages(None, None, first) and not any(extras)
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
        variants.build(self, width)

    def call(
        self,
        x: Tensor,
        context: ForwardContext | None = None,
        training: bool | None = None,
        return_memory: bool = False,
        **edges: Any,
    ) -> Any:
        """The last two arguments are for a Keras graph, whose edges cannot carry a context."""
        context = context or variants.context_in_graph(edges, training)
        if self.is_plain:  # as in Llama, Mistral and Qwen3
            y = call_in(context, self.self_attn, self.input_layernorm(x))
            x = x + context.site(f"{variants.mixer_name(self)}.output", y)
            # transformers calls this norm post_attention_layernorm.
            y = call_in(context, self.mlp, self.pre_feedforward_layernorm(x), mixes=False)
            x = x + context.site("mlp.output", y)
        else:
            x = variants.call(self, x, context, training)
        return (x, context.shared_kv) if return_memory else x

    def compute_output_spec(self, x: Tensor, return_memory: bool = False, **_: Any) -> Any:
        y = keras.KerasTensor(x.shape, self.compute_dtype)
        return (y, variants.shared_kv_spec(y)) if return_memory else y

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
        load, fields = keras.layers.deserialize, block_with_stages(config)
        for name in fields.keys() & {"stages", "per_layer_inputs", "streams"}:
            fields[name] = decode(fields[name])
        fields["stages"] = [[replace(b, body=load(b.body)) for b in s] for s in fields["stages"]]
        return super().from_config(fields)
