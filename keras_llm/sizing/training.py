"""The memory that one training step needs. docs/sizing.md states the formulas."""

from __future__ import annotations

from dataclasses import dataclass

from keras_llm.architecture import (
    Architecture,
    Block,
    Norm,
)
from keras_llm.architecture.parameters import count_parameters, weights
from keras_llm.sizing.counts import stored_bytes
from keras_llm.sizing.units import size_of

LORA_RANK = 16
LOGITS_AT_ONCE = 2**25  # the loss takes as many tokens at a time as have this many logits


@dataclass(frozen=True)
class TrainingMemory:
    """Bytes. `attention` is the part that a fused attention kernel does not need."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    attention: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def lora_parameters(architecture: Architecture, rank: int) -> int:
    return sum(
        rank * (weight.shape[0] + width)
        for weight in weights(architecture)
        if weight.adapted
        for width in weight.parts.values() or weight.shape[1:]
    )


def training_memory(
    architecture: Architecture,
    length: int,
    batch_size: int,
    dtype: str,
    remat: bool,
    lora_rank: int | None = None,
) -> TrainingMemory:
    """With AdamW. What is trained is float32; activations and frozen weights are `dtype`."""
    compute = "float32" if dtype == "float32" else "bfloat16"
    trained, frozen_bytes = count_parameters(architecture), 0
    if lora_rank:
        trained = lora_parameters(architecture, lora_rank)
        frozen_bytes = stored_bytes(architecture, dtype)
    tokens, width, blocks = batch_size * length, architecture.hidden_size, architecture.blocks
    kept = [size_of(tokens * _kept_per_token(block, width), compute) for block in blocks]
    scores = [4 * tokens * sum(body.scores(length) for body in block.bodies) for block in blocks]
    # The logits, their gradient, and its transpose if the head is trained.
    loss = (2 if lora_rank else 3) * 4 * min(tokens * architecture.vocab_size, LOGITS_AT_ONCE)
    activations, attention = sum(kept) + loss, 2 * sum(scores)  # before and after the softmax
    if remat:  # each block's input, and the inside of the loss or of one block at a time
        activations = size_of(tokens * len(blocks) * width, compute) + max(*kept, loss)
        attention = 2 * max(scores)
    return TrainingMemory(
        weights=4 * trained + frozen_bytes,
        gradients=4 * trained,
        optimizer=8 * trained,
        activations=activations,
        attention=attention,
    )


def _kept_per_token(block: Block, width: int) -> int:
    """Each branch keeps its input, before and after a norm, and the input of a norm after it."""
    norms = sum(
        1 + bool(branch.after) + isinstance(branch.before, Norm) for branch in block.branches
    )
    return norms * width + sum(body.activations(width) for body in block.bodies)
