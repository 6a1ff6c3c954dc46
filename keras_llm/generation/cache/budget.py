"""The memory that a model's KV cache may take, and the requests that can never fit in it."""

from keras_llm.backends import backend
from keras_llm.generation.cache.layout import CacheLayout
from keras_llm.utils.memory import free_memory
from keras_llm.utils.units import show_bytes

_LEAST = 2**25  # by default, so that a short text runs even on a full machine


class OverBudgetError(ValueError):
    """A request would not fit in the KV cache even alone."""


class Budget:
    """`kv_cache_memory`. Unless it was chosen or is fixed, it follows the memory that is free.

    Attributes:
        bytes: For all the pools.
        tokens: The length of one sequence that fills it.
    """

    def __init__(self, layout: CacheLayout, chosen: int | None) -> None:
        self._layout, self.is_chosen, self.is_fixed = layout, bool(chosen), bool(chosen)
        self._set(chosen or _half_of_free(0))

    def _set(self, size: int) -> None:
        self.bytes, self.tokens = size, self._layout.tokens_in(size)

    def refresh(self, taken: int) -> None:
        """Follow the free memory. `taken` is the bytes that the cache has now."""
        if not self.is_fixed:
            self._set(max(_half_of_free(taken), taken))

    def share_among(self, models: int) -> None:
        """The default is for all the models of a server together."""
        if not self.is_chosen:
            self._set(max(self.bytes // models, _LEAST))
        self.is_fixed = True

    def check(self, prompt: int, new: int) -> None:
        if prompt + new <= self.tokens:
            return
        needed = show_bytes(self._layout.bytes_for(prompt + new))
        what = f"The prompt is too long: its {prompt:,} tokens"
        if prompt < self.tokens:
            what = f"The prompt's {prompt:,} tokens and {new:,} new ones"
        default = "" if self.is_chosen else ", half of the free memory"
        raise OverBudgetError(
            f"{what} need {needed} of KV cache. kv_cache_memory is {show_bytes(self.bytes)}"
            f"{default}, which holds {self.tokens:,} tokens in {self._layout.dtype}."
        )


def _half_of_free(taken: int) -> int:
    on_device = None if backend.device() == "cpu" else backend.describe_device().free_bytes
    free = backend.min_over_processes(free_memory() if on_device is None else on_device)
    return max((free + taken) // 2, _LEAST)
