"""Continuous batching: requests join and leave between steps. It knows no text and no thread."""

import itertools
import time
from abc import ABC, abstractmethod

from keras_llm.architecture import Architecture
from keras_llm.backends import heap
from keras_llm.generation.batch import Batch, bucket
from keras_llm.generation.cache.budget import Budget
from keras_llm.generation.cache.disk import PromptCache, StoredText
from keras_llm.generation.cache.layout import LONGEST_CHUNK
from keras_llm.generation.cache.manager import CacheFullError, CacheManager, KVCache
from keras_llm.generation.engine import SHORTEST_CHUNK, Engine
from keras_llm.generation.options import BATCH_SIZE
from keras_llm.generation.prefilling import ChunkPolicy, Prefill
from keras_llm.generation.prefix_caching import Prefix, PrefixCache
from keras_llm.generation.requests import Request
from keras_llm.generation.sampling.sampler import Sampler
from keras_llm.generation.speculative.policy import DraftLengthPolicy
from keras_llm.generation.tokens import shared_length


class BaseScheduler(ABC):
    """`insert` and `remove` may be called at any time, even during a step."""

    sampler: Sampler
    budget: Budget | None = None
    prompt_cache: PromptCache | None = None

    def __init__(self, architecture: Architecture) -> None:
        self._ropes = architecture.ropes_that_follow_length
        self._requests: dict[Request, None] = {}
        self._most_requests = BATCH_SIZE

    def prepare_to_serve(self, slots: int, context: int) -> None:
        """For batches of so many requests, unless one asks for more, and of that length."""
        self._most_requests = slots

    def check_fits(self, prompt: int, new: int) -> None:
        """Raise if a text of so many tokens could not run even alone."""
        if self.budget:
            self.budget.check(prompt, new)

    def refresh_budget(self) -> None:  # noqa: B027  only a paged cache has one
        """Before a call's requests are checked."""

    def requests(self) -> list[Request]:
        return list(self._requests)

    def insert(self, request: Request) -> None:
        self._requests[request] = None

    def remove(self, request: Request) -> None:
        request.removed = True

    @abstractmethod
    def running(self) -> int: ...

    @abstractmethod
    def next(self) -> None:
        """Run one step. What comes of it is added to each request."""

    @abstractmethod
    def tidy(self) -> None:
        """Free what the requests that have ended held."""

    def _rope_regime(self, length: int) -> tuple[int, ...]:
        """Keys that were rotated for one cannot serve a sequence that has another."""
        return tuple(rope.regime(length) for rope in self._ropes)

    def _rope_switched(self, request: Request) -> bool:
        """A dynamic RoPE changes with each token, and leaves the earlier keys as they are."""
        pairs = zip(self._ropes, request.rope_regime, strict=True)
        return any(r.kind == "longrope" and r.regime(len(request.text)) != old for r, old in pairs)


class Scheduler(BaseScheduler):
    """A request waits, is prefilled alone a chunk at a time, and then takes a slot in the batch.

    When the KV cache is full, the latest request is preempted: it waits, and is prefilled again.
    """

    budget: Budget

    def __init__(
        self,
        engine: Engine,
        sampler: Sampler | None = None,
        memory: int | None = None,
        prompt_cache: PromptCache | None = None,
    ) -> None:
        super().__init__(architecture := engine.decoder.architecture)
        self.engine, self.sampler = engine, sampler or Sampler(architecture.vocab_size)
        self.budget, self.prompt_cache = Budget(engine.layout, memory), prompt_cache
        self.draft_policy, self.chunk_policy = DraftLengthPolicy(), ChunkPolicy()
        self.manager, self.preemptions = CacheManager(self.budget.bytes), 0
        self._start_over()

    def prepare_to_serve(self, slots: int, context: int) -> None:
        super().prepare_to_serve(slots, context)
        self.budget.is_fixed = True
        self.manager.expect(slots, context)

    def refresh_budget(self) -> None:
        if not self._requests:
            self.budget.refresh(self.manager.footprint())

    def running(self) -> int:
        return len(self._batch.caches)

    def next(self) -> None:
        """Decode a token for the batch, and prefill some of the prompts."""
        self.tidy()
        self._is_sound, self.manager.budget = False, self.budget.bytes
        if self.running():
            self._step()
            self._retire()
        if self._batch.ahead is None and self.manager.is_sound:
            self._admit()
        self._retire()
        self._is_sound = True

    def tidy(self) -> None:
        if not (self._is_sound and self.manager.is_sound):
            self._start_over()
        self._is_sound = False
        self._retire()
        self._is_sound = True

    def _start_over(self) -> None:
        """After an interruption no cache is to be trusted, so the requests are prefilled again."""
        self.manager.is_sound = False
        self.manager = self.manager.anew()
        self._batch = Batch(self.engine, self.sampler, self.draft_policy, self._rope_regime)
        self._prefixes = PrefixCache(self.budget.is_chosen)
        self._prefill: Prefill | None = None
        self.manager.evict = self._prefixes.evict
        for request in list(self._requests):
            request.start_over()
        self._is_sound = True

    # Decoding

    def _step(self) -> None:
        batch, size = self._batch, self._wanted_size()
        self._make_room()
        lasting = any(request.budget - len(request.events) > 8 for request in batch.caches)
        shrinks = lasting and self.running() <= size <= len(batch.slots) // 2
        if shrinks and batch.ahead is None:
            batch.resize(size)
            shrinks = False
        if self.running():
            awaits = self.running() < min(size, len(self._requests))
            batch.step(may_run_ahead=not (shrinks or awaits))
        for request, cache in batch.caches.items():
            if request.stored and self._is_steady(request, cache):
                request.save(cache)

    def _wanted_size(self) -> int:
        requests = self.requests()
        most = max([self._most_requests, *(request.options.batch_size for request in requests)])
        return min(bucket(len(requests)), most)

    def _make_room(self) -> None:
        """For the batch's next step. Unused prefixes have gone before the cache counts as full."""
        while True:
            try:
                return self._batch.reserve()
            except CacheFullError as error:
                self._preempt_latest(error)

    def _preempt_latest(self, error: CacheFullError) -> None:
        caches = self._caches()
        *earlier, latest = (request for request in self.requests() if request in caches)
        drafters = [d for r in caches if (d := r.params.drafter) and d.has_cache]
        if drafters:
            return drafters[-1].start_over()
        if not earlier:  # the budget has shrunk since it was checked
            latest.error = error
        self.preemptions += 1
        self._leave(latest, keep=True)

    def _caches(self) -> dict[Request, KVCache]:
        prefill = self._prefill
        return self._batch.caches | ({prefill.request: prefill.cache} if prefill else {})

    # Leaving

    def _retire(self) -> None:
        for request in self._caches():
            if request.finished:
                is_last = self.running() <= 1 or request not in self._batch.caches
                self._leave(
                    request, request.params.is_chat_turn or is_last or self.budget.is_chosen
                )
            elif self._rope_switched(request):
                self._leave(request, keep=False)  # it waits again, at the front
        ended = [r for r in self.requests() if r.finished and r not in self._caches()]
        for request in ended:
            del self._requests[request]
        if ended and not self._requests:
            self.sampler.rest()
            self.draft_policy.start()
            if self.manager.is_sound:
                self.manager.give_back()

    def _leave(self, request: Request, keep: bool) -> None:
        if self._prefill and request is self._prefill.request:
            self._prefill.close()
            cache, self._prefill = self._prefill.cache, None
        else:
            cache = self._batch.leave(request)
        if keep and cache.length and not request.error and self._is_steady(request, cache):
            self._prefixes.keep(request, cache, is_of_its_turn=True)
        cache.free()
        if request.params.drafter:
            request.params.drafter.start_over()

    def _is_steady(self, request: Request, cache: KVCache) -> bool:
        length = max(cache.length, len(request.params.prompt))
        return self._rope_regime(length) == request.rope_regime

    # Joining

    def _admit(self) -> None:
        spent = 0  # tokens
        while self.manager.is_sound and (self._prefill or self._begin()):
            if not (prefill := self._prefill):
                continue
            holds_up = any(other.call is not prefill.request.call for other in self._batch.caches)
            widest = self.chunk_policy.widest if holds_up else LONGEST_CHUNK
            spent += min(prefill.next_width(), widest)
            if spent > widest or not self._advance(prefill, widest, holds_up):
                return

    def _begin(self) -> bool:
        """Give the first that waits a cache. A prompt's short end goes into the batch's steps."""
        batch, size = self._batch, self._wanted_size()
        waiting = [r for r in self.requests() if r not in batch.caches and not r.finished]
        if not waiting or self.running() >= size:
            return False
        request = waiting[0]
        request.rope_regime = self._rope_regime(len(request.text))
        running = [
            Prefix(r, cache) for r, cache in batch.caches.items() if self._is_steady(r, cache)
        ]
        cache = self._prefixes.fork_for(request, running) or self.manager.new_cache(
            self.engine.layout
        )
        others = list(batch.caches.values())
        if others and not self.manager.has_room(cache, len(request.text) + 1, others):
            cache.free()
            return False
        request.note_reused(cache.length)
        request.stored = self._stored_text(request)
        if request.params.drafter:
            request.params.drafter.start_over(self.manager)

        joining = min(len(waiting), size - self.running())
        joining += sum(batch.pending(other) > 1 for other in batch.caches)
        short = SHORTEST_CHUNK if size > 1 and 2 * joining >= size else 2 * bool(cache.length)
        is_steady = self._rope_regime(cache.length + 1) == request.rope_regime
        takes_ids = request.params.inputs_embeds is None  # as a batch's steps do
        if is_steady and takes_ids and len(request.text) - cache.length <= short:
            self._join(request, cache)
        else:
            branches = itertools.chain(
                (
                    min(shared_length(request.text, o.text), o.first_needed)
                    for o in waiting[1:BATCH_SIZE]
                ),
                (prefix.shared_with(request) for prefix in (*self._prefixes, *running)),
            )
            self._prefill = Prefill(request, cache, branches)
        return True

    def _stored_text(self, request: Request) -> StoredText | None:
        files, revision = self.prompt_cache, request.revision
        if not files or request.params.inputs_embeds is not None:
            return None
        # If the weights have changed during its call, a shared prefix is of the old ones.
        revision.key = revision.key or files.model_key()
        is_current = revision.key == files.model_key()
        return StoredText(files, request.text, request.rope_regime) if is_current else None

    def _advance(self, prefill: Prefill, widest: int, is_timed: bool) -> bool:
        """False if it is the others' turn."""
        request = prefill.request
        try:
            if prefill.loads():
                return False
            started = time.perf_counter()
            hidden = prefill.step(self.engine, self.sampler, self._prefixes, widest)
            if is_timed:
                self.chunk_policy.note(hidden, started)
        except CacheFullError as error:
            self._preempt_latest(error)
            return False
        except Exception as error:  # such as too little memory. The others are prefilled again
            request.error, self.manager.is_sound = error, False
        if request.finished or self._rope_switched(request):
            self._retire()
        elif prefill.is_done:
            self._prefill = None
            if prefill.cache.length - request.reused > 4 * LONGEST_CHUNK:
                heap.give_back()  # its chunks' scratch
            self._join(request, prefill.cache)
        return True

    def _join(self, request: Request, cache: KVCache) -> None:
        if None not in self._batch.slots:
            self._batch.resize(max(self._wanted_size(), bucket(len(self._batch.slots) + 1)))
        self._batch.admit(request, cache)
