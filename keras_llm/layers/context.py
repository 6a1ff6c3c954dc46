"""What a forward pass hands to each block, besides the residual stream."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import keras

from keras_llm.architecture import Architecture
from keras_llm.backends import Tensor
from keras_llm.layers.images import ImageFields
from keras_llm.layers.sites import Sites, positions_of


@dataclass
class ForwardContext(Sites, ImageFields):
    """Throughout the layers, B is the batch, T the new tokens, and S all the tokens in view.

    `context.site(name, x)` is `x`, unless a hook replaces it.

    Attributes:
        positions: [B or 1, T]. By default each row counts from 0.
        cache: transformers' `past_key_values`, while generating: a `LayerCache` for each block,
            from `generation/cache/`. A block's context has only its own.
        segment_ids: [B, T], if a row packs several sequences. Each starts at position 0.
        lengths: [B], of the whole sequences, for a RoPE or two-way attention that needs them.
        per_layer_input: For each block, Gemma's further embedding or Qwen4's token ids.
        shared_kv: What `update_cache` gave this block, or the block that it borrows from.
        lends_kv: A later block borrows this one's.
        training: Turns dropout on.
        inputs_embeds: [B, T, width], to take the place of the tokens' vectors.
        key_mask: [B, T, S], if a layer narrows what its queries see.
        adapters: [B, 2]: where each row's lies in the `LoraStacks`.
    """

    positions: Tensor | None = None
    cache: Any = None
    segment_ids: Tensor | None = None
    lengths: Tensor | None = None
    per_layer_input: Any = None
    shared_kv: Any = None
    lends_kv: bool = False
    training: bool | None = None
    inputs_embeds: Tensor | None = None
    key_mask: Tensor | None = None
    adapters: Tensor | None = None

    def for_blocks(self, architecture: Architecture) -> Iterator[ForwardContext]:
        """A context for each block, with its part of the cache."""
        blocks = architecture.blocks
        lengths = self.lengths if architecture.needs_lengths else None
        lenders: dict[int | None, Any] = dict.fromkeys(block.borrows_from for block in blocks)
        for index, block in enumerate(blocks):
            own = replace(self, cache=self.cache and self.cache[index], lends_kv=index in lenders)
            own.per_layer_input = self.per_layer_input and self.per_layer_input[index]
            own.shared_kv, own.lengths = lenders[block.borrows_from], lengths
            own.site_prefix = f"layers.{index}."
            yield own
            if own.lends_kv:
                lenders[index] = own.shared_kv

    def update_cache(self, keys: Tensor, values: Tensor, window: int | None) -> Any:
        """Add to the KV cache. The result unpacks to the keys and values in view, and positions."""
        seen = keys, values, self.positions
        if self.cache is not None:
            seen = self.cache.update(keys, values, window)
        self.shared_kv = seen  # in case a later block reuses them
        return seen

    def tensors(self) -> dict[str, Any]:
        """The fields that are arguments when a block is traced alone."""
        names: tuple[str, ...] = ("positions", "segment_ids", "lengths", "per_layer_input")
        names += ("rope_positions", "lookahead", "window_lookahead", "lookbehind", "adapters")
        names += ("shared_kv",) if isinstance(self.shared_kv, tuple | list) else ()
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def context_for(x: Tensor, context: ForwardContext | None) -> ForwardContext:
    """A context that has positions. A layer that is called alone makes its own."""
    context = context or ForwardContext()
    context.positions = positions_of(x, context.positions)
    return context


def call_in(context: ForwardContext, layer: keras.Layer, x: Tensor, mixes: bool = True) -> Tensor:
    """`layer(x, context)`; or with those of its fields that a user's `call` accepts."""
    names = inspect.signature(layer.call).parameters
    takes_all = mixes and any(each.kind is each.VAR_KEYWORD for each in names.values())
    given = {"positions": context.positions, "cache": context.cache}
    given["several_texts"] = context.segment_ids is not None or None
    given = {name: value for name, value in given.items() if name in names and value is not None}
    if takes_all or "context" in names:
        given["context"] = context
    return layer(x, **given, **{} if context.training is None else {"training": context.training})
