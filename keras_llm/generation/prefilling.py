"""One request's prompt on its way into the KV cache, a chunk at a time."""

import functools
from collections import deque
from collections.abc import Generator, Iterable

import numpy as np

from keras_llm.backends import backend
from keras_llm.generation.batch import point_at
from keras_llm.generation.cache.disk import DamagedError
from keras_llm.generation.cache.layout import BLOCK, LONGEST_CHUNK
from keras_llm.generation.cache.manager import CacheFullError, KVCache
from keras_llm.generation.engine import SHORTEST_CHUNK, Engine, Hidden, chunk_for
from keras_llm.generation.prefix_caching import PrefixCache
from keras_llm.generation.requests import Request
from keras_llm.generation.sampling.sampler import Sampler
from keras_llm.vision.prompts import Fields, stacked

SCORED_AT_ONCE = 64
_WORTH_A_SNAPSHOT = 16  # tokens that requests share
_PAUSE, _NARROWEST = 0.5, 8  # the seconds for which a chunk may hold up other streams


class ChunkPolicy:
    """How wide a chunk may be while other calls wait for their next token."""

    def __init__(self) -> None:
        self.widest = SHORTEST_CHUNK
        self._per_token = deque[float](maxlen=2)  # of which one may have been compiling

    def note(self, hidden: Hidden, started: float) -> None:
        backend.to_numpy(hidden.states)  # which waits for it
        width = hidden.positions.shape[1]
        self._per_token.append((backend.clock() - started) / width)
        if len(self._per_token) == 2:
            fitting = min(_PAUSE / min(self._per_token), 2 * max(width, self.widest // 2))
            self.widest = 1 << int(min(max(fitting, _NARROWEST), LONGEST_CHUNK)).bit_length() - 1


class Prefill:
    """It loads what the prompt cache has of the text, encodes any images, and computes the rest.

    Args:
        end: The length to reach.
        branches: The lengths that other requests share with this one.

    Attributes:
        gives_way: So much is left that a short prompt may go before its next chunk.
    """

    def __init__(self, request: Request, cache: KVCache, end: int, branches: Iterable[int]) -> None:
        self.request, self.cache, self._end = request, cache, end
        self._snapshots = self._planned_snapshots(branches) if cache.forgets else {}
        self._features: dict[bytes, np.ndarray] = {}
        self._loading, self.gives_way = self._prepare(), False

    def _planned_snapshots(self, branches: Iterable[int]) -> dict[int, bool]:
        """The lengths at which to snapshot, and whether each is only for the next turn."""
        request, kept = self.request, self.cache.length
        planned = {}
        if request.params.is_chat_turn or request.stored:  # a template may rewrite the end
            planned[max(self._end - SHORTEST_CHUNK, kept)] = True
        for length in sorted(n for n in branches if n >= kept + _WORTH_A_SNAPSHOT)[:1]:
            planned[length] = False
        unit = BLOCK if request.stored else 1
        rounded = {max(length - length % unit, kept): own for length, own in planned.items()}
        if images := request.params.images:  # for another question about them
            rounded = {n: own for n, own in rounded.items() if n == request.resumable(n)}
            rounded |= {images.end: False} if images.end > kept else {}
        return {length: own for length, own in rounded.items() if 0 < length < self._end}

    @property
    def remaining(self) -> int:
        return self._end - self.cache.length

    def next_width(self) -> int:
        return chunk_for(self.remaining)

    def loads(self) -> bool:
        """Load stored blocks and encode images for a while. False once that is done."""
        deadline = backend.clock() + _PAUSE
        return any(backend.clock() > deadline for _ in self._loading)

    def _prepare(self) -> Generator[None, None, None]:
        yield from self._load()
        if images := self.request.params.images:
            for image, _ in images.within(self.cache.length, self._end):
                self._features[image.digest] = yield from images.encoder.steps(image)

    def _load(self) -> Generator[None, None, None]:
        request, stored = self.request, self.request.stored
        while stored:
            most = min(request.first_needed, self._end - 1)
            while (length := stored.longest(self.cache, most)) != request.resumable(length):
                most = request.resumable(length)
            if length == self.cache.length:
                return
            loaded = self.cache.fork(self.cache.length)
            try:
                yield from stored.load(loaded, length)
                self.cache, loaded = loaded, self.cache
                request.note_reused(length)
            except DamagedError:
                continue  # with what comes before that block
            except CacheFullError:
                return
            finally:
                loaded.free()

    def close(self) -> None:
        self._loading.close()

    def _next_chunk(self, widest: int) -> tuple[range, int]:
        """Its positions and its width. It stops for a snapshot, and never within a two-way span."""
        params, start = self.request.params, self.cache.length
        given = 0 if params.inputs_embeds is None else len(params.inputs_embeds)
        end = min(stop for stop in (*self._snapshots, given, self._end) if stop > start)
        width = min(chunk_for(end - start), widest)
        end = min(end, start + width)
        if span := params.images and params.images.two_way_span(end):
            end = span.start if span.start > start else span.stop
            width = end - start + (start - end) % (2 * SHORTEST_CHUNK)
        return range(start, end), width

    def _fields(self, chunk: range, width: int) -> Fields:
        """What a chunk has besides its ids, each [1, width, ...]."""
        embeds, images = self.request.params.inputs_embeds, self.request.params.images
        fields = images.fields(chunk.start, chunk.stop, self._features) if images else {}
        if embeds is not None and chunk.start < len(embeds):
            fields = {"inputs_embeds": embeds[chunk.start : chunk.stop]}
        return stacked([fields], width)

    def step(self, engine: Engine, sampler: Sampler, prefixes: PrefixCache, widest: int) -> Hidden:
        request, cache = self.request, self.cache
        if cache.length in self._snapshots:
            prefixes.keep(request, cache, self._snapshots.pop(cache.length))
            request.save(cache, with_state=True)
        chunk, width = self._next_chunk(widest)
        tokens, fields = request.token_ids[chunk.start : chunk.stop], self._fields(chunk, width)
        hidden = engine.extend([cache], [tokens], width, [self._end], **fields)
        request.prefilled, self.gives_way = chunk.stop, self.remaining > 2 * LONGEST_CHUNK
        if request.params.drafter:
            request.params.drafter.observe(hidden, 0, len(chunk))
        positions = range(max(chunk.start, request.first_needed), chunk.stop)
        for at in range(0, len(positions), SCORED_AT_ONCE):
            some = positions[at : at + SCORED_AT_ONCE]
            wanted = {p - chunk.start: point_at(request, p, []) for p in some}
            sampler.sample_at(functools.partial(engine.logits_at, hidden), wanted)
        request.save(cache)
        return hidden
