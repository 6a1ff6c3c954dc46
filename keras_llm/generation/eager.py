"""Generation with nothing compiled, padded, batched or reused: for patches, and for debuggers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.generation.base import BaseScheduler
from keras_llm.generation.batch import point_at
from keras_llm.generation.cache.views import GrowingCache
from keras_llm.generation.engine import Steppable
from keras_llm.generation.prefilling import SCORED_AT_ONCE
from keras_llm.generation.requests import Request
from keras_llm.generation.sampling.sampler import Sampler
from keras_llm.layers.context import ForwardContext
from keras_llm.layers.hooks import Hooks
from keras_llm.layers.storage.lora_stacks import LoraStacks


class EagerScheduler(BaseScheduler):
    """Each request in turn gets one forward pass: over its whole prompt, and then over one token.

    Args:
        model: Gives a whole sequence's logits, with the hooks. It serves where a KV cache cannot.
        uses_cache: False if that is known from the start.
        hooks: Those that `model` runs.
    """

    def __init__(
        self,
        decoder: Steppable,
        model: Callable[..., Tensor],
        uses_cache: bool,
        hooks: Hooks,
        adapters: LoraStacks | None = None,
    ) -> None:
        super().__init__(decoder.architecture)
        self._decoder, self._model, self._uses_cache = decoder, model, uses_cache
        self._hooks, self._adapters = hooks, adapters
        self.sampler = Sampler(decoder.architecture.vocab_size, eager=True)
        self._caches: dict[Request, list[GrowingCache]] = {}

    def running(self) -> int:
        return min(len(self._requests), self._most_requests)

    def next(self) -> None:
        for request in self.requests()[: self._most_requests]:
            try:
                if not request.finished:
                    with backend.no_gradients(), self._adapted(request):
                        self._step(request)
            except Exception as error:
                request.error = error
        self.free_finished()

    def _adapted(self, request: Request) -> AbstractContextManager[None]:
        if not (self._adapters and (adapter := request.params.adapter)):
            return nullcontext()
        return self._adapters.applied(ops.convert_to_tensor(self._adapters.chosen([adapter])))

    def free_finished(self) -> None:
        for request in [request for request in self.requests() if request.finished]:
            self._caches.pop(request, None)
            del self._requests[request]

    def _step(self, request: Request) -> None:
        tokens = request.token_ids[:] if request.max_new_tokens else request.token_ids[:-1]
        wanted = range(request.first_needed, len(tokens))
        logits_between = (self._cached if self._uses_cache else self._whole)(request, tokens)
        for start in wanted[::SCORED_AT_ONCE]:
            some = range(start, min(start + SCORED_AT_ONCE, wanted.stop))
            logits = logits_between(some.start, some.stop)[0]
            self.sampler.sample(logits, [point_at(request, position, []) for position in some])

    def _whole(self, request: Request, tokens: list[int]) -> Callable[[int, int], Tensor]:
        token_ids = ops.convert_to_tensor(np.array([tokens], "int32"))
        embeds = self._embeds(request, token_ids)
        images = _of_images(request, 0, len(tokens))
        inputs = {"token_ids": token_ids, **images} if images else token_ids
        logits = self._model(inputs, **{} if embeds is None else {"inputs_embeds": embeds})
        return lambda start, stop: logits[:, start:stop]

    def _embeds(self, request: Request, token_ids: Tensor) -> Tensor | None:
        """For a sequence from its start, if the prompt's vectors were given."""
        if (given := request.params.inputs_embeds) is None:
            return None
        x = self._decoder.embed_tokens(token_ids)
        given = ops.cast(ops.convert_to_tensor(given[None, : x.shape[1]]), x.dtype)
        return ops.concatenate([given, x[:, given.shape[1] :]], axis=1)

    def _cached(self, request: Request, tokens: list[int]) -> Callable[[int, int], Tensor]:
        decoder, caches = self._decoder, self._caches.pop(request, None)  # Ctrl-C leaves none
        if not caches or caches[0].length > request.first_needed or self._rope_switched(request):
            request.rope_regime = self._rope_regime(len(tokens))
            dtype = decoder.policy.compute_dtype
            caches = [GrowingCache(block, dtype) for block in decoder.architecture.blocks]
        seen = caches[0].length
        positions = ops.arange(seen, len(tokens), dtype="int32")[None]
        context = ForwardContext(positions, caches, hooks=self._hooks)
        context = replace(context, **_of_images(request, seen, len(tokens)))
        context.lengths = ops.convert_to_tensor([len(request.token_ids)], "int32")
        token_ids = ops.convert_to_tensor(np.array([tokens[seen:]], "int32"))
        context.inputs_embeds = None if seen else self._embeds(request, token_ids)
        hidden = decoder.forward(decoder.embed(token_ids, context), context)
        # A patched layer that leaves its cache alone has to see the whole sequence each time.
        if all(cache.advance(len(tokens)) for cache in caches):
            self._caches[request] = caches
        elif seen:
            return self._cached(request, tokens)
        request.prefilled = min(len(tokens), len(request.params.prompt))

        def logits_between(start: int, stop: int) -> Tensor:
            some = slice(start - seen, stop - seen)
            return decoder.logits(hidden[:, some], replace(context, positions=positions[:, some]))

        return logits_between


def _of_images(request: Request, start: int, stop: int) -> dict[str, Tensor]:
    fields = images.fields(start, stop) if (images := request.params.images) else {}
    return {name: ops.convert_to_tensor(array[None]) for name, array in fields.items()}
