"""Lets all the blocks of a kind share one traced or compiled program, whatever their weights."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras

from keras_llm.backends import Step, Tensor, Tree
from keras_llm.generation.cache.paged import PagedCache, PagedKV, Rows
from keras_llm.layers.context import ForwardContext, call_in
from keras_llm.layers.hooks import Hooks
from keras_llm.layers.patches import blueprint
from keras_llm.layers.storage.lora_stacks import LoraStacks

_KEPT_PROGRAMS = 256


class Blockwise:
    """A `run` for `Transformer.forward`, which calls `prepare` once for each kind of block."""

    def __init__(
        self,
        prepare: Callable[[Step], Step],
        blocks: Sequence[keras.Layer],
        variables: Sequence[keras.Variable],
        adapters: LoraStacks | None = None,
    ) -> None:
        # A block that was changed by hand may read weights that lie outside it.
        owned = {id(weight) for block in blocks for weight in block.weights}
        outside = [variable for variable in variables if id(variable) not in owned]
        first_of_kind: dict[object, keras.Layer] = {}
        self._weights, self._alike, self._run = {}, {}, runner_for(adapters)
        for block in blocks:
            stacks = adapters.variables(block) if adapters else []
            adapted = (*adapters.by_block.get(id(block), ()),) if adapters else ()
            self._weights[id(block)] = [*block.weights, *stacks, *outside]
            self._alike[id(block)] = first_of_kind.setdefault((blueprint(block), adapted), block)
        self._prepare_with(prepare)

    def _prepare_with(self, prepare: Callable[[Step], Step]) -> None:
        self._program = functools.lru_cache(_KEPT_PROGRAMS)(
            lambda b, *rest: prepare(_as_function(self._run, b, self._weights[id(b)], *rest))
        )

    def prepared_by(self, prepare: Callable[[Step], Step]) -> Self:
        """A copy for the same blocks, whose programs another function prepares."""
        (other := copy.copy(self))._prepare_with(prepare)
        return other

    def __call__(self, context: ForwardContext, block: keras.Layer, x: Tensor) -> Tensor:
        prefix, cache = context.site_prefix, context.cache
        # A block's input and output are hooked outside it, and do not change its program.
        inner = {name for name, _ in context.hooks.pairs if name.startswith(prefix)}
        hooks = context.hooks if inner - {f"{prefix}input", f"{prefix}output"} else Hooks()
        # Borrowed keys and values go in as the lender's arrays. As a result they would be copied.
        lender = context.shared_kv and context.shared_kv.cache
        layouts = cache.dtype, (*cache.placed.items(),), lender and (*lender.placed.items(),)
        program = self._program(
            self._alike[id(block)], hooks.template(), prefix if hooks else "", *layouts
        )
        values = [weight.value for weight in self._weights[id(block)]]
        given = [*cache.rows], context.tensors(), lender.arrays if lender else {}, [*hooks.tensors]
        cache.arrays, y = program(cache.arrays, values, x, *given)
        context.shared_kv = PagedKV(cache, length=x.shape[1])
        return y


def runner_for(adapters: LoraStacks | None) -> Callable[..., Tensor]:
    """`call_in`, with each row's adapter."""

    def run(context: ForwardContext, block: keras.Layer, x: Tensor) -> Tensor:
        assert adapters
        with adapters.applied(context.adapters):
            return call_in(context, block, x)

    return run if adapters else call_in


def _as_function(run: Any, block: keras.Layer, weights: list[Any], *static: Any) -> Step:
    hooks, prefix, dtype, placed, lenders_placed = static

    def step(arrays: Tree, values: list[Tensor], x: Tensor, *rest: Tree) -> tuple[Tree, Tensor]:
        rows, tensors, borrowed, read_by_hooks = rest
        cache = PagedCache(arrays, dict(placed), dtype, Rows(*rows))
        context = ForwardContext(**tensors, cache=cache, site_prefix=prefix)
        context.hooks = hooks.reading(read_by_hooks)
        if borrowed:
            lender = PagedCache(borrowed, dict(lenders_placed), dtype, cache.rows)
            context.shared_kv = PagedKV(lender, length=x.shape[1])
        with keras.StatelessScope(list(zip(weights, values, strict=True))):
            y = run(context, block, x)
        return cache.arrays, y

    return step
