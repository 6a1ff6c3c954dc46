"""JAX: jit with the weights as arguments and the cache donated."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import keras
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from keras_llm.backends.base import Backend, Step, Tensor, Tree


@functools.cache
def _keep_programs_between_runs() -> None:
    if jax.config.jax_compilation_cache_dir is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        compilation_cache.set_cache_dir(str(home / "keras_llm" / "jax"))
        compilation_cache.reset_cache()  # JAX looks at the setting only once


class Jax(Backend):
    def device(self) -> str:
        return jax.default_backend()

    def compile(self, step: Step, variables: Sequence[keras.Variable]) -> Step:
        _keep_programs_between_runs()

        @functools.partial(jax.jit, donate_argnums=1)
        def pure(values: list[Tensor], state: Tree, *inputs: Tensor) -> tuple[Tree, Tensor]:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                return step(state, *inputs)

        return lambda *arguments: pure([variable.value for variable in variables], *arguments)

    def write(self, cache: Tensor, slots: Tensor, new: Tensor) -> Tensor:
        write_row = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1)
        return jax.vmap(write_row)(cache, new, slots)

    def assign(self, variable: keras.Variable, value: np.ndarray) -> None:
        variable.value.delete()
        variable.assign(jax.device_put(value.astype(variable.dtype, copy=False)))


BACKEND = Jax()
