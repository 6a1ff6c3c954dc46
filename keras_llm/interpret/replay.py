"""Runs one batch again and again, from the block and the token at which a hook first changes it."""

import copy
from dataclasses import replace
from typing import Any

import keras
from keras import ops

from keras_llm.backends import Tensor
from keras_llm.generation.cache.views import GrowingCache
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.hooks import Hook, HookContext, layer_of
from keras_llm.layers.padding import take_tokens
from keras_llm.models import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.models.edits import edits_of
from keras_llm.models.introspection.traces import Trace


def can_replay(model: CausalLM) -> bool:
    """Whether a block depends on nothing but its input and its KV cache."""
    edits, blocks = edits_of(model), decoder_of(model).architecture.blocks
    borrows = any(block.borrows_from is not None for block in blocks)
    return not (borrows or edits.eager or edits.own_layers)


def tiled(x: Tensor, copies: int) -> Tensor:
    """The whole batch, so many times over."""
    return ops.concatenate([ops.convert_to_tensor(x)] * copies)


class Replay:
    """Reruns a batch from the hooked block on. The first `start` tokens are cached once."""

    def __init__(self, model: CausalLM, batch: Trace, start: int) -> None:
        self._decoder = decoder = decoder_of(model)
        self._batch, self._start, self._inputs = batch, start, dict[Any, Tensor]()
        dtype, rows = decoder.policy.compute_dtype, len(batch.token_ids)
        self._cached = [GrowingCache(block, dtype, rows) for block in decoder.architecture.blocks]
        if start:
            self._cached = self._forward(range(start), 0, 1)[1].cache
        self.last_logits("layers.*.input", self._keep, 1)

    def _keep(self, x: Tensor, context: HookContext) -> None:
        self._inputs[context.layer] = x

    def last_logits(self, site: str, hook: Hook, copies: int) -> Tensor:
        """[copies * B, 1, vocab], under one more hook."""
        first, hooks = (layer_of(site) or 0) if self._inputs else 0, [(site, hook)]
        if first:
            hooks.insert(
                0, (f"layers.{first}.input", lambda *_: tiled(self._inputs[first], copies))
            )
        rest = range(self._start, self._batch.token_ids.shape[1])
        hidden, context = self._forward(rest, first, copies, *hooks)
        last = tiled(self._batch.lengths[:, None].astype("int32") - 1, copies)
        hidden = take_tokens(hidden, last - self._start)
        return self._decoder.logits(hidden, replace(context, positions=last))

    def _forward(
        self, span: range, first: int, copies: int, *hooks: tuple[str, Hook]
    ) -> tuple[Tensor, ForwardContext]:
        decoder, lengths = self._decoder, tiled(self._batch.lengths.astype("int32"), copies)
        positions = 0 * lengths[:, None] + ops.arange(span.start, span.stop, dtype="int32")
        context = decoder.context(positions=positions, cache=[*map(copy.copy, self._cached)])
        context.lengths, context.hooks = lengths, context.hooks.plus(*hooks)

        def run(own: ForwardContext, block: keras.Layer, x: Tensor) -> Tensor:
            if block in decoder.layers[:first]:
                return x
            own.cache.arrays = {name: tiled(old, copies) for name, old in own.cache.arrays.items()}
            return call_in(own, block, x)

        token_ids = tiled(self._batch.token_ids[:, span.start : span.stop], copies)
        return decoder.forward(decoder.embed(token_ids, context), context, run), context
