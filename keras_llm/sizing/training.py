"""The memory that one training step needs. docs/sizing.md states the formulas."""

from __future__ import annotations

from dataclasses import dataclass

from keras_llm.architecture import (
    Architecture,
    Block,
    DeltaNet,
    DenseAndExperts,
    FeedForward,
    GatedFeedForward,
)
from keras_llm.parameters import count_parameters, lora_targets
from keras_llm.sizing.counts import experts_of, head_widths, stored_bytes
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
        for weight in lora_targets(architecture)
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
    scores = [4 * tokens * _scores_per_token(block, length) for block in blocks]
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
    _, keys, values = head_widths(block)
    norms = (6 if block.output_norms else 4) * width
    dense = block.mlp.dense if isinstance(block.mlp, DenseAndExperts) else block.mlp
    mlp = 0
    if isinstance(dense, FeedForward):
        mlp = (4 if isinstance(dense, GatedFeedForward) else 2) * dense.width
    if experts := experts_of(block):
        mlp += experts.top_k * (4 * experts.width + 2 * width) + 4 * experts.shared_width
    return norms + 2 * (keys + values) + mlp


def _scores_per_token(block: Block, length: int) -> int:
    return head_widths(block)[0] * (32 if isinstance(block.attention, DeltaNet) else length)
