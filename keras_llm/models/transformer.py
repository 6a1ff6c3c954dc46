"""The forward pass of every family: `embed`, `forward` and `logits`."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_llm.architecture import Architecture
from keras_llm.backends import Tensor
from keras_llm.layers.base import maybe
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.images import with_deepstack, with_images
from keras_llm.models.building import build_layers


class Transformer:
    """The layers of a model, which `build_layers` makes from its dials.

    Attributes:
        embed_tokens: From token ids to vectors.
        layers: The `DecoderBlock`s.
        norm: After the blocks.
        lm_head: From vectors to logits.
    """

    embed_tokens: Any
    layers: list[Any]
    norm: Any
    lm_head: Any
    # GPT-2 has the first two, and Gemma 3n the others. For most families they are None.
    embed_positions = embed_dropout = per_layer = spread = merge = None

    def __init__(self, architecture: Architecture, dtype: Any) -> None:
        self.architecture, self.policy = architecture, keras.dtype_policies.get(dtype)
        build_layers(self)

    def __call__(
        self, token_ids: Tensor, context: ForwardContext, run: Callable[..., Tensor] = call_in
    ) -> Tensor:
        """[B, T] -> [B, T, vocab]"""
        return self.logits(self.forward(self.embed(token_ids, context), context, run), context)

    def embed(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        """[B, T] -> [B, T, width]"""
        if context.inputs_embeds is None:
            x = self.embed_tokens(token_ids)
        else:
            x = keras.ops.cast(context.inputs_embeds, self.policy.compute_dtype)
        x = context.site("embed", with_images(x, context))
        x = maybe(self.embed_positions, x, positions=context.positions)
        if self.embed_dropout:
            x = call_in(context, self.embed_dropout, x, mixes=False)
        if self.per_layer:
            context.per_layer_input = self.per_layer(x, token_ids)
        return x

    def forward(
        self, x: Tensor, context: ForwardContext, run: Callable[..., Tensor] = call_in
    ) -> Tensor:
        """Embeddings through the blocks. `run` calls each, and may compile or checkpoint it."""
        x = maybe(self.spread, x)
        contexts = context.for_blocks(self.architecture)
        for index, (block, own) in enumerate(zip(self.layers, contexts, strict=True)):
            x = run(own, block, own.site("input", x))
            x = own.site("output", with_deepstack(x, own, index, self.architecture.hidden_size))
        return x

    def logits(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        """[B, T, width] -> [B, T, vocab]"""
        return context.site("logits", self.head(self.final_norm(hidden, context)))

    def final_norm(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        return context.site("final_norm", self.norm(maybe(self.merge, hidden)))

    def head(self, x: Tensor) -> Tensor:
        if self.architecture.tied:  # the head's matrix is the embedding's
            return self.lm_head(x, scores=self.embed_tokens(x, reverse=True))
        return self.lm_head(x)

    def layer(self, path: str) -> Any:
        """A layer or a weight, by a path such as `layers.0.self_attn.q_norm`."""

        def step(owner: Any, name: str) -> Any:
            return owner[int(name)] if name.isdigit() else getattr(owner, name)

        return functools.reduce(step, path.split("."), self)

    def top_layers(self) -> dict[str, keras.Layer]:
        """Those with weights, by path."""
        blocks = [f"layers.{index}" for index in range(len(self.layers))]
        first = ("embed_tokens", "embed_positions", "per_layer", "spread")
        paths = (*first, *blocks, "merge", "norm", "lm_head")
        return {path: layer for path in paths if (layer := self.layer(path)) is not None}
