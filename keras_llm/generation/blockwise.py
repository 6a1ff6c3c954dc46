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

_KEPT_PROGRAMS = 256


class Blockwise:
    """A `run` for `Transformer.forward`, which calls `prepare` once for each kind of block."""

    def __init__(
        self,
        prepare: Callable[[Step], Step],
        blocks: Sequence[keras.Layer],
        variables: Sequence[keras.Variable],
    ) -> None:
        # A block that was changed by hand may read weights that lie outside it.
        owned = {id(weight) for block in blocks for weight in block.weights}
        outside = [variable for variable in variables if id(variable) not in owned]
        first_of_kind: dict[object, keras.Layer] = {}
        self._weights = {id(block): [*block.weights, *outside] for block in blocks}
        self._alike = {id(b): first_of_kind.setdefault(blueprint(b), b) for b in blocks}
        self._prepare_with(prepare)

    def _prepare_with(self, prepare: Callable[[Step], Step]) -> None:
        self._program = functools.lru_cache(_KEPT_PROGRAMS)(
            lambda block, *rest: prepare(_as_function(block, self._weights[id(block)], *rest))
        )

    def prepared_by(self, prepare: Callable[[Step], Step]) -> Self:
        """For the same blocks."""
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
            self._alike[id(block)], hooks.template(), prefix * bool(hooks), *layouts
        )
        values = [weight.value for weight in self._weights[id(block)]]
        given = [*cache.rows], context.tensors(), lender.arrays if lender else {}, [*hooks.tensors]
        cache.arrays, y = program(cache.arrays, values, x, *given)
        context.shared_kv = PagedKV(cache, length=x.shape[1])
        return y


def _as_function(block: keras.Layer, weights: list[Any], *static: Any) -> Step:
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
            y = call_in(context, block, x)
        return cache.arrays, y

    return step
