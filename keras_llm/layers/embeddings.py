"""The two ends of a decoder: from token ids to vectors, and from vectors to logits."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_llm.backends import Tensor
from keras_llm.layers.base import Layer, Shape, register
from keras_llm.layers.linear import Table
from keras_llm.layers.sites import positions_of
from keras_llm.layers.storage.lora import TokenRows


@register
class TokenEmbedding(Layer):
    """Looks up each token's vector, and multiplies it by `scale`."""

    def __init__(self, vocab_size: int, width: int, scale: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = scale
        self.table = Table(
            vocab_size,
            width,
            embeddings_initializer=self.initializer(),
            dtype=self.dtype_policy,
            trainable=self.trainable,
            name="table",
        )

    def build(self, input_shape: Shape) -> None:
        self.table.build()

    def call(self, token_ids: Tensor, reverse: bool = False) -> Tensor:
        """With `reverse` it takes vectors, and gives their products with every token's."""
        if reverse:
            return self.table(token_ids, reverse=True)
        x = self.table(token_ids)
        # Gemma was trained with the scale rounded first: in bfloat16, sqrt(3072) is 55.5.
        return x if self.scale == 1 else x * ops.cast(self.scale, self.compute_dtype)

    def compute_output_spec(self, token_ids: Tensor, reverse: bool = False) -> keras.KerasTensor:
        shape = self.compute_output_shape(token_ids.shape)
        scores = (*token_ids.shape[:-1], self.table.input_dim)
        return keras.KerasTensor(scores if reverse else shape, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self.table.output_dim)

    def get_config(self) -> dict[str, Any]:
        sizes = {"vocab_size": self.table.input_dim, "width": self.table.output_dim}
        return super().get_config() | sizes | {"scale": self.scale}


@register
class OutputHead(Layer):
    """Gives logits through a kernel of its own or, if it is tied, from an embedding's `scores`."""

    def __init__(
        self, vocab_size: int, tied: bool, soft_cap: float | None, scale: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.vocab_size, self.tied, self.soft_cap, self.scale = vocab_size, tied, soft_cap, scale
        self.project: Callable[[Tensor], Tensor] | None = None
        self.token_rows = TokenRows()

    def build(self, input_shape: tuple[int, ...]) -> None:
        if not self.tied:
            self.project = self.dense("project", input_shape[-1], self.vocab_size)

    def call(self, x: Tensor, scores: Tensor | None = None) -> Tensor:
        if scores is None:
            if self.project is None:
                raise ValueError(f"{self.name} is tied, so it needs the embedding's `scores`.")
            scores = self.project(x)
            scores = self.token_rows.scores(x, scores) if self.token_rows.ids else scores
        scores = scores if self.scale == 1 else scores * self.scale
        return self.soft_cap * ops.tanh(scores / self.soft_cap) if self.soft_cap else scores

    def compute_output_spec(self, x: Tensor, scores: Tensor | None = None) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(x.shape), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.vocab_size)

    def get_config(self) -> dict[str, Any]:
        own = {"vocab_size": self.vocab_size, "tied": self.tied, "soft_cap": self.soft_cap}
        return super().get_config() | own | {"scale": self.scale}


@register
class LearnedPositions(Layer):
    """Adds a learned vector for each position."""

    def __init__(self, context: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.context = context

    def build(self, input_shape: tuple[int, ...]) -> None:
        shape = (self.context, input_shape[-1])
        self.embeddings = self.add_weight(shape, self.initializer(), name="embeddings")

    def call(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        if positions is None and (x.shape[1] or 0) > self.context:
            raise ValueError(f"The input has {x.shape[1]} tokens; the context is {self.context}.")
        positions = positions_of(x, positions)
        positions = ops.minimum(positions, self.context - 1)  # only padding can lie past it here
        return x + ops.take(self.embeddings, positions, axis=0)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"context": self.context}
