"""Tries hooks on random values, to find whether compiled steps with a KV cache can run them.

A step gives a hook a few tokens of several sequences, padded. It is then right only if it treats
each token by itself. Other hooks get whole sequences, eagerly.
"""

import functools
import math
from collections.abc import Set
from typing import NamedTuple, Self

import numpy as np
from keras import ops

from keras_llm.backends import Step, Tensor, Tree, backend
from keras_llm.generation.tokens import power_of_two
from keras_llm.layers.hooks import Hooks
from keras_llm.models.hooks.freezing import Frozen, freeze
from keras_llm.models.hooks.scope import Scope, Site

_MOST_NUMBERS = 2**22  # at one site
_FAR = 2**17  # padding has positions too, beyond any table in which a hook looks them up


def compilable(scope: Scope) -> Frozen | None:
    """The scope's hooks, frozen as they are now. None if they have to run eagerly."""
    for numbers_vary in (True, False):  # as in `if scale > 0`, a number may have to be known
        try:
            frozen = freeze(scope.hooks, numbers_vary)
            if frozen not in scope.trials:
                scope.trials[frozen] = False
                with backend.no_gradients():
                    scope.trials[frozen] = _passes(scope, frozen.integers, numbers_vary)
            if scope.trials[frozen]:
                return frozen
        except Exception:  # a real fault of a hook shows when it runs eagerly
            continue
    return None


class _Sample(NamedTuple):
    """`values` at a site, for the tokens at `positions` [B, T] and the keys at `keys` [1, S]."""

    name: str
    site: Site
    values: np.ndarray
    positions: np.ndarray
    keys: np.ndarray

    @classmethod
    def drawn(cls, name: str, site: Site, positions: np.ndarray) -> Self:
        shape = (1, *(size or positions.size for size in site.shape[1:]))
        values = np.random.default_rng(0).random(shape, "float32") * 2
        values -= "float" in site.dtype and not site.has_keys
        if site.has_keys:
            values = np.where(np.tri(positions.size), values, _hidden(name))
        return cls(name, site, values, positions, positions)

    def in_rows(self, size: int) -> Self:
        """Cut into rows of so many tokens, the last first."""
        values, keys, rows = self.values, self.keys, self.positions.size // size
        if self.site.has_keys:  # a KV cache has them in another order, and has empty places
            keys = np.roll(np.pad(keys, [(0, 0), (0, 2)], constant_values=2 * _FAR), 3)
            values = np.pad(values, [(0, 0)] * 3 + [(0, 2)], constant_values=_hidden(self.name))
            values = np.roll(values, 3, axis=-1)
        values = np.concatenate(np.split(values, rows, 2 if self.site.has_keys else 1)[::-1])
        positions = self.positions.reshape(rows, size)[::-1]
        return self._replace(values=values, positions=positions, keys=keys)

    def arrays(self) -> list[np.ndarray]:
        """Copies, because on Torch a hook may change its value in place."""
        return [self.values.copy(), self.positions.copy(), self.keys.copy()]

    def under(self, hooks: Hooks) -> Self:
        values = _run(hooks, self.name, self.site, *map(ops.convert_to_tensor, self.arrays()))
        return self._replace(values=backend.to_numpy(values))


def _passes(scope: Scope, integers: Set[int], numbers_vary: bool) -> bool:
    hooks, sites = scope.hooks, scope.sites.items()
    short = [_Sample.drawn(name, site, _positions(integers, 8)) for name, site in sites]
    long = (_Sample.drawn(name, site, _positions(integers, _room(site))) for name, site in sites)
    # The user's own functions are run only once their copies have shown no effect.
    return (
        _leave_their_tensors(freeze(hooks, False).hooks, short)
        and _compile_to_the_same(hooks, freeze(hooks, numbers_vary).hooks, short)
        and all(_treat_each_token_alone(hooks, sample) for sample in long)
    )


def _leave_their_tensors(copies: Hooks, samples: list[_Sample]) -> bool:
    """Whether hooks leave the tensors that they read unchanged. On Torch they need not."""
    before = [backend.to_numpy(tensor).tobytes() for tensor in copies.tensors]
    for sample in samples:
        sample.under(copies)
    return before == [backend.to_numpy(tensor).tobytes() for tensor in copies.tensors]


def _compile_to_the_same(hooks: Hooks, copies: Hooks, samples: list[_Sample]) -> bool:
    step = _step(copies, tuple((sample.name, sample.site) for sample in samples))
    for _ in range(2):  # Torch records a step when it comes again
        arrays = [array for sample in samples for array in sample.arrays()]
        found = backend.to_numpy(step([], *arrays, *copies.tensors)[1])
    expected = np.concatenate([sample.under(hooks).values.ravel() for sample in samples])
    return _agree(found, expected, *(sample.site for sample in samples))


def _treat_each_token_alone(hooks: Hooks, sample: _Sample) -> bool:
    whole, length = sample.under(hooks), sample.positions.size
    return all(
        _agree(sample.in_rows(size).under(hooks).values, whole.in_rows(size).values, sample.site)
        for size in (length // 2, 1)
    )


def _agree(found: np.ndarray, expected: np.ndarray, *sites: Site) -> bool:
    tolerance = 1e-4 if all(site.dtype.endswith("32") for site in sites) else 2e-2
    return np.allclose(found, expected, tolerance, tolerance)


def _room(site: Site) -> int:
    """The most tokens that are tried there."""
    tokens = _MOST_NUMBERS // math.prod(filter(None, site.shape))
    return max(math.isqrt(tokens) if site.has_keys else tokens, 8)


def _positions(integers: Set[int], room: int) -> np.ndarray:
    """An even number. Any integer in a hook may be a token's index, or its position."""
    named = sorted(n for n in integers if 0 <= n < _FAR)
    length = min(power_of_two(max([0, *named]) + 1, 256), room // 2 * 2)
    late = [n for n in named if n >= length][:7]
    return np.array([[*range(length), *late, *range(_FAR, _FAR + 8 - len(late))]], "int32")


def _hidden(name: str) -> float:
    return -1e30 if name.endswith("scores") else 0.0


def _run(hooks: Hooks, name: str, site: Site, x: Tensor, positions: Tensor, keys: Tensor) -> Tensor:
    y = hooks.run(name, ops.cast(x, site.dtype), positions, keys if site.has_keys else None)
    y = ops.cast(y, "float32")
    if site.has_keys:
        y = ops.where(keys[:, None, None] <= positions[:, None, :, None], y, _hidden(name))
    return y


@functools.lru_cache(maxsize=8)
def _step(hooks: Hooks, sites: tuple[tuple[str, Site], ...]) -> Step:
    def step(nothing: Tree, *tensors: Tensor) -> tuple[Tree, Tensor]:
        own = hooks.reading(tensors[3 * len(sites) :])
        results = [_run(own, *site, *tensors[3 * i : 3 * i + 3]) for i, site in enumerate(sites)]
        return nothing, ops.concatenate([ops.reshape(y, (-1,)) for y in results])

    return backend.compile(step, [])
