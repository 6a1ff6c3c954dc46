"""Runs a model over a KV cache, in compiled steps of a few fixed shapes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import keras
import numpy as np
from keras import ops

from keras_llm.architecture import Architecture, Attention, Latent
from keras_llm.backends import Step, Tensor, Tree, backend
from keras_llm.backends.kernel_calls import rounds_to_bfloat16
from keras_llm.generation.blockwise import Blockwise, runner_for
from keras_llm.generation.cache.layout import BLOCK, LONGEST_CHUNK, CacheLayout
from keras_llm.generation.cache.manager import CacheManager, KVCache
from keras_llm.generation.cache.paged import PagedCache, Rows, rows_of
from keras_llm.generation.tokens import power_of_two
from keras_llm.layers.attention import causal_attention
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.hooks import Hooks
from keras_llm.layers.storage.lora_stacks import LoraStacks
from keras_llm.utils.context_variables import setting

SHORTEST_CHUNK = 32
_KEPT_HOOKS = 8  # the steps of so many stay compiled
# The fewest tokens that a block table lists. Each doubling compiles. A kernel reads only the
# filled blocks, but the reference implementation gathers them all.
_LISTED_FOR_KERNELS, _LISTED = 32768, 256
_CHEAP_TO_GATHER = 1024  # tokens of all rows, on an accelerator
Caches = Sequence[KVCache | None]  # a step's rows, of one manager. None is padding


def chunk_for(tokens: int) -> int:
    """The width in which to prefill the next of so many tokens. Two beat one that is half empty."""
    width = min(power_of_two(tokens, SHORTEST_CHUNK), LONGEST_CHUNK)
    return width // 2 if width > 2 * SHORTEST_CHUNK and 4 * tokens <= 3 * width else width


class Steppable(Protocol):
    """A `models.transformer.Transformer`."""

    architecture: Architecture
    policy: keras.DTypePolicy
    embed_tokens: keras.Layer
    layers: list[keras.Layer]

    def embed(self, token_ids: Tensor, context: ForwardContext) -> Tensor: ...
    def forward(self, x: Tensor, context: ForwardContext, run: Any = call_in) -> Tensor: ...
    def logits(self, hidden: Tensor, context: ForwardContext) -> Tensor: ...


class Hidden(NamedTuple):
    """What the last block gives for a chunk: `states` [B, width, hidden] at `positions`."""

    states: Tensor
    positions: np.ndarray


class Engine:
    """The compiled steps of one model. It holds no request's state, so threads can share it."""

    def __init__(
        self,
        decoder: Steppable,
        variables: Sequence[keras.Variable],
        cache_dtype: str | None = None,
        has_own_layers: bool = False,
        adapters: LoraStacks | None = None,
    ) -> None:
        self.decoder, self.variables, dtype = decoder, list(variables), decoder.policy.compute_dtype
        self.layout = CacheLayout(decoder.architecture, dtype, cache_dtype or dtype)
        self._has_own_layers, self.adapters = has_own_layers, adapters
        self._traced_block = runner_for(adapters)
        if backend.subroutine:
            traced = Blockwise(backend.subroutine, decoder.layers, variables, adapters)
            self._traced_block = traced
            self._compiled_block = traced.prepared_by(lambda step: backend.compile(step, []))
        # If so, batches of every size will come, and none may stall to compile a whole step.
        self.is_served = False
        self._compile(Hooks())
        self._for_hooks = functools.lru_cache(_KEPT_HOOKS)(lambda h: copy.copy(self)._compile(h))

    def _compile(self, hooks: Hooks) -> Self:
        self.hooks = hooks
        self._steps: dict[tuple[str, ...], tuple[Step, Step]] = {}
        self.decode_step, self.chunk_step = self._steps_with(())
        self._logits_step = backend.compile(self._logits_at, self.variables)
        self._decoded_shapes: set[tuple[int, ...]] = set()
        self._listed = _LISTED_FOR_KERNELS if self._attends_in_place() else _LISTED
        self._cheap = 0 if backend.device() == "cpu" else _CHEAP_TO_GATHER
        return self

    def _rows(self, caches: Caches, counts: Sequence[int]) -> Rows:
        return rows_of(caches, counts, max(self._listed, self._cheap // len(caches)) // BLOCK)

    def _steps_with(self, fields: tuple[str, ...]) -> tuple[Step, Step]:
        """To decode and to add a chunk. Their last arguments are these fields of the context."""
        if fields not in self._steps:
            each = self._decode, self._chunk_by_blocks if backend.subroutine else self._chunk
            decode, chunk = (functools.partial(step, fields=fields) for step in each)
            read = [*self.variables, *(self.adapters.variables() if self.adapters else ())]
            compiled = chunk if backend.subroutine else backend.compile(chunk, read)
            self._steps[fields] = backend.compile(decode, read), compiled
        return self._steps[fields]

    def _attends_in_place(self) -> bool:
        """Whether a kernel will take every layer's attention."""
        architecture = self.decoder.architecture
        sites = "scores", "weights", "query", "key", "value"
        for body in architecture.bodies:
            for kept in (kept for kept in body.cache().values() if not kept.is_state):
                takes = backend.attends_in_place(kept.shape(0)[-1], self.layout.dtype)
                if not (takes and type(body) in (Attention, Latent)):
                    return False
        names = (
            f"layers.{i}.attention.{s}" for i in range(len(architecture.blocks)) for s in sites
        )
        is_hooked = self.hooks and any(map(self.hooks.at, names))
        return vars(causal_attention)["is_tested"] and not (self._has_own_layers or is_hooked)

    def with_hooks(self, frozen: Hooks) -> Engine:
        """Hooks that differ only in their tensors' values share their compiled steps."""
        engine = copy.copy(self._for_hooks(frozen))
        engine.hooks = frozen
        return engine

    def new_cache(self) -> KVCache:
        """With pools of its own, and no budget."""
        return CacheManager().new_cache(self.layout)

    def prefill(self, cache: KVCache, tokens: Sequence[int]) -> Iterator[tuple[range, Hidden]]:
        """Add the rest of `tokens` to the cache. Gives each chunk's positions and states."""
        while (start := cache.length) < len(tokens):
            width = chunk_for(len(tokens) - start)
            hidden = self.extend([cache], [tokens[start : start + width]], width, [len(tokens)])
            yield range(start, cache.length), hidden

    def logits_after(self, cache: KVCache, tokens: Sequence[int]) -> Tensor:
        """A whole `prefill`, and the logits [1, vocab] of the next token."""
        for chunk, hidden in self.prefill(cache, tokens):  # noqa: B007  only the last is kept
            pass
        return self.logits_at(hidden, [len(chunk) - 1])

    def prefilled(self, prompts: Sequence[Sequence[int]]) -> tuple[list[KVCache], Tensor]:
        """A batch's caches and its next logits, made as the scheduler does: each prompt alone."""
        manager = CacheManager()
        caches = [manager.new_cache(self.layout) for _ in prompts]
        return caches, ops.concatenate([*map(self.logits_after, caches, prompts)])

    def extend(
        self,
        caches: Caches,
        chunks: Sequence[Sequence[int]],
        width: int,
        lengths: Sequence[int] | None = None,
        **fields: Tensor,
    ) -> Hidden:
        """Add up to `width` tokens to each row, whose whole sequences have these `lengths`.

        `fields` are those of a `ForwardContext` that have an entry for each token.
        """
        token_ids = np.zeros((len(caches), width), "int32")
        for index, chunk in enumerate(chunks):
            token_ids[index, : len(chunk)] = chunk
        rows = self._rows(caches, [*map(len, chunks)])
        totals = rows.start + rows.count if lengths is None else np.array(lengths, "int32")
        fields = self._fields_of(caches, width) | fields
        step, more = self._steps_with((*fields,))[1], [*self.hooks.tensors, *fields.values()]
        # Whoever keeps the KV cache in float32 wants exact results.
        may_round_inputs = width >= SHORTEST_CHUNK and self.layout.dtype != "float32"
        with setting(rounds_to_bfloat16, may_round_inputs):
            states = _run(step, caches, token_ids, rows, totals, *more)
        return Hidden(states, rows.start[:, None] + np.arange(width, dtype="int32"))

    def decode(self, caches: Caches, tokens: Tensor) -> Tensor:
        """Add one token to each row, and give the logits [B, vocab] that follow."""
        rows, shape = self._rows_to_decode(caches)
        self._decoded_shapes.add(shape)
        fields = self._fields_of(caches, 1)
        step, more = self._steps_with((*fields,))[0], [*self.hooks.tensors, *fields.values()]
        return _run(step, caches, tokens, rows, *more)

    def _fields_of(self, caches: Caches, width: int) -> dict[str, np.ndarray]:
        own = [cache.adapter if cache else None for cache in caches]
        chosen = {"adapters": self.adapters.chosen(own)} if self.adapters else {}
        return chosen | _after_images(caches, width)

    def can_decode(self, caches: Caches, may_compile: bool) -> bool:
        """Whether to use `decode`. Else `extend` by one token, which has less to compile."""
        is_free = not backend.subroutine or (len(caches) == 1 if self.is_served else may_compile)
        return is_free or self._rows_to_decode(caches)[1] in self._decoded_shapes

    def knows_size(self, rows: int) -> bool:
        """Whether a batch of so many needs no compiling that it would not need anyway."""
        return self.is_served or any(shape[1] == rows for shape in list(self._decoded_shapes))

    def _rows_to_decode(self, caches: Caches) -> tuple[Rows, tuple[int, ...]]:
        """The rows, and the shapes that decide which compiled program serves them."""
        rows = self._rows(caches, [int(cache is not None) for cache in caches])
        pools = next(filter(None, caches)).tables
        sizes = *rows.tables.shape, *(pool.capacity for pool in pools)
        return rows, (*sizes, len(_after_images(caches, 1)))

    def logits_at(self, hidden: Hidden, places: Sequence[int]) -> Tensor:
        """`places` count the tokens of a chunk through all its rows."""
        indices = np.array(places, "int32")
        positions = hidden.positions.ravel()[indices]
        return self._logits_step([], hidden.states, indices, positions, *self.hooks.tensors)[1]

    # What is compiled. After the tokens come the three tensors of `Rows`. The last arguments are
    # the tensors that the hooks read, and then the `fields`.

    def _decode(
        self, state: Tree, tokens: Tensor, *rest: Tensor, fields: Sequence[str] = ()
    ) -> tuple[Tree, Tensor]:
        rows, more = Rows(*rest[:3]), rest[3:]
        # The sampler's INVALID may come here before the scheduler has seen it.
        token_ids = ops.maximum(tokens, 0)[:, None]
        state, hidden = self._chunk(state, token_ids, *rows, None, *more, fields=fields)
        return state, self._logits(hidden, rows.start, more[: len(self.hooks.tensors)])

    def _chunk(
        self,
        state: Tree,
        token_ids: Tensor,
        start: Tensor,
        *rest: Tensor,
        fields: Sequence[str] = (),
    ) -> tuple[Tree, Tensor]:
        positions = start[:, None] + ops.arange(token_ids.shape[1], dtype="int32")
        return self._forward(self._traced_block, fields, state, token_ids, positions, start, *rest)

    def _chunk_by_blocks(
        self,
        state: Tree,
        token_ids: np.ndarray,
        start: np.ndarray,
        *rest: Tensor,
        fields: Sequence[str],
    ) -> tuple[Tree, Tensor]:
        """`_chunk`, as a call for each block: a chunk of a new shape then compiles only one."""
        positions = start[:, None] + np.arange(token_ids.shape[1], dtype="int32")
        tensors = map(ops.convert_to_tensor, (token_ids, positions, start, *rest))
        return self._forward(self._compiled_block, fields, state, *tensors)

    def _forward(
        self, run: Any, fields: Sequence[str], state: Tree, *tensors: Tensor
    ) -> tuple[Tree, Tensor]:
        token_ids, positions, start, count, tables, lengths, *more = tensors
        given = dict(zip(fields, more[len(self.hooks.tensors) :], strict=True))
        rows, dtype = Rows(start, count, tables), self.layout.compute_dtype
        each = zip(state, self.layout.layers, strict=True)
        views = [PagedCache(arrays, placed, dtype, rows) for arrays, placed in each]
        context = ForwardContext(positions, views, lengths=lengths, **given)
        context.hooks = self.hooks.reading(more[: len(self.hooks.tensors)])
        hidden = self.decoder.forward(self.decoder.embed(token_ids, context), context, run)
        return [view.arrays for view in views], hidden

    def _logits_at(
        self, nothing: Tree, hidden: Tensor, places: Tensor, positions: Tensor, *more: Tensor
    ) -> tuple[Tree, Tensor]:
        hidden = ops.take(ops.reshape(hidden, (-1, 1, hidden.shape[-1])), places, axis=0)
        return nothing, self._logits(hidden, positions, more)

    def _logits(self, hidden: Tensor, positions: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """[N, 1, hidden] at `positions` [N] -> [N, vocab]"""
        context = ForwardContext(positions[:, None], hooks=self.hooks.reading(tensors))
        return self.decoder.logits(hidden, context)[:, 0]


def _after_images(caches: Caches, width: int) -> dict[str, np.ndarray]:
    """Under M-RoPE an image takes fewer positions than it has tokens, which shifts the rest."""
    if all(cache is None or cache.rope_shift is None for cache in caches):
        return {}
    starts = [cache.length + (cache.rope_shift or 0) if cache else 0 for cache in caches]
    positions = np.array(starts, "int32")[:, None] + np.arange(width, dtype="int32")
    return {"rope_positions": positions[..., None].repeat(3, axis=-1)}


def _run(step: Step, caches: Caches, tokens: Tensor, rows: Rows, *more: Tensor) -> Tensor:
    any_cache = next(filter(None, caches))
    manager, state = any_cache.manager, any_cache.state
    was_sound, manager.is_sound = manager.is_sound, False
    state[:], output = step(state, tokens, *rows, *more)
    manager.is_sound = was_sound
    for cache, count in zip(caches, rows.count.tolist(), strict=True):
        if cache:
            cache.length += count
    return output
