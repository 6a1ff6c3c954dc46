"""The dials of a whole decoder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from keras_llm.architecture.base import BY_INPUT, Body, Dials
from keras_llm.architecture.block import Block
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.per_layer import PerLayerInputs


@dataclass(frozen=True)
class Architecture(Dials):
    """A whole decoder.

    Attributes:
        vocab_size: Rows of the embedding.
        hidden_size: The width of the residual stream.
        context: The most tokens that a sequence may have.
        blocks: One entry for each layer.
        norm: The norm after the blocks.
        tied: The output head reuses the embedding.
        embedding_scale: Multiplies the embeddings.
        learned_positions: A learned vector for each position is added to them.
        embedding_dropout: The rate on them, in training.
        per_layer_inputs: A further embedding for each block.
        logit_soft_cap: Logits become `cap * tanh(logits / cap)`.
        initializer_range: The standard deviation of fresh weights.
        headless: It ends with the hidden states, and gives no logits.
    """

    vocab_size: int
    hidden_size: int
    context: int
    blocks: tuple[Block, ...]
    norm: Norm = Norm()
    tied: bool = False
    embedding_scale: float = 1.0
    learned_positions: bool = False
    embedding_dropout: float = 0.0
    per_layer_inputs: PerLayerInputs | None = None
    logit_soft_cap: float | None = None
    initializer_range: float = 0.02
    headless: bool = False

    splits: ClassVar = {  # by width: a vocabulary's size need not divide evenly
        "table/embeddings": (False, True),
        "lm_head/project/kernel": BY_INPUT,
    }

    @property
    def bodies(self) -> list[Body]:
        return [body for block in self.blocks for body in block.bodies]
