"""Continuous batching: requests join and leave between steps. It knows no text and no thread."""

import weakref
from collections.abc import Iterator

from keras_llm.backends import backend, heap
from keras_llm.generation.base import BaseScheduler
from keras_llm.generation.batch import Batch, bucket
from keras_llm.generation.cache.budget import Budget
from keras_llm.generation.cache.disk import PromptCache, StoredPrefix
from keras_llm.generation.cache.layout import LONGEST_CHUNK
from keras_llm.generation.cache.manager import CacheFullError, CacheManager, KVCache
from keras_llm.generation.engine import SHORTEST_CHUNK, Engine
from keras_llm.generation.options import BATCH_SIZE
from keras_llm.generation.prefilling import ChunkPolicy, Prefill
from keras_llm.generation.prefix_caching import Prefix, PrefixCache
from keras_llm.generation.requests import Request
from keras_llm.generation.sampling.sampler import Sampler
from keras_llm.generation.speculative.policy import DraftLengthPolicy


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
        self._reset()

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
        self.free_finished()
        self._is_sound, self.manager.budget = False, self.budget.bytes
        if self.running():
            self._step()
            self._retire()
        if self._batch.ahead is None and self.manager.is_sound:
            self._admit()
        self._retire()
        self._is_sound = True

    def free_finished(self) -> None:
        if not (self._is_sound and self.manager.is_sound):
            self._reset()
        self._is_sound = False
        self._retire()
        self._is_sound = True

    def _reset(self) -> None:
        """After an interruption no cache is to be trusted, so the requests are prefilled again."""
        self.manager.is_sound = False
        self.manager = self.manager.anew()
        self._batch = Batch(self.engine, self.sampler, self.draft_policy, self._rope_regime)
        self._prefixes = PrefixCache(self.budget.is_chosen)
        self._prefills: dict[Request, Prefill] = {}  # whose turn it is comes first
        prefixes = weakref.proxy(self._prefixes)  # a cycle would keep the pools until a collection
        self.manager.evict = lambda: prefixes.evict()
        for request in list(self._requests):
            request.reset()
        self._is_sound = True

    # Decoding

    def _step(self) -> None:
        self._make_room()
        if not self.running():
            return
        batch, size = self._batch, self._size_for_step()
        if size < len(batch.slots) and batch.ahead is None:
            batch.resize(size)
        awaits = self._prefills or self.running() < min(self._wanted_size(), len(self._requests))
        batch.step(may_run_ahead=size == len(batch.slots) and not awaits)
        for request, cache in batch.caches.items():
            if request.stored and self._is_steady(request, cache):
                request.save(cache)

    def _size_for_step(self) -> int:
        """An empty slot costs what a request does, but a new size has to be compiled."""
        batch, wanted = self._batch, self._wanted_size()
        fitting = min(bucket(self.running()), len(batch.slots))
        if self.engine.knows_size(fitting):
            return fitting
        lasting = any(request.max_new_tokens - len(request.events) > 8 for request in batch.caches)
        shrinks = lasting and self.running() <= wanted <= len(batch.slots) // 2
        return wanted if shrinks else len(batch.slots)

    def _wanted_size(self) -> int:
        requests = self.requests()
        most = max([self._most_requests, *(request.options.batch_size for request in requests)])
        return min(bucket(len(requests)), most)

    def _make_room(self) -> None:
        """Reserve blocks for the next step: evict unused prefixes, and then preempt."""
        while True:
            try:
                return self._batch.reserve()
            except CacheFullError as error:
                self._preempt_latest(error)

    def _preempt_latest(self, error: CacheFullError) -> None:
        """Free a draft model's cache if there is one, or else preempt the latest request."""
        caches = self._caches()
        *earlier, latest = (request for request in self.requests() if request in caches)
        if drafters := [d for r in caches if (d := r.params.drafter) and d.has_cache]:
            drafters[-1].reset()
        elif earlier:
            self.preemptions += 1
            self._leave(latest, keep=True)
        elif not self.manager.compact():  # the budget has shrunk since it was checked
            latest.error = error
            self._leave(latest, keep=False)

    def _caches(self) -> dict[Request, KVCache]:
        return self._batch.caches | {request: own.cache for request, own in self._prefills.items()}

    # Leaving

    def _retire(self) -> None:
        for request in self._caches():
            if request.finished:
                is_last = self.running() <= 1 or request not in self._batch.caches
                keep = request.params.is_chat_turn or is_last or self.budget.is_chosen
                self._leave(request, keep)
            elif self._rope_switched(request):
                self._leave(request, keep=False)  # it waits again, at the front
        begun = self._caches()
        ended = [r for r in self.requests() if r.finished and r not in begun]
        for request in ended:
            del self._requests[request]
        if ended and not self._requests:
            self.sampler.free_buffers()
            self.draft_policy.start()
            if self.manager.is_sound:
                self.manager.shrink_idle_pools()

    def _leave(self, request: Request, keep: bool) -> None:
        if prefill := self._prefills.pop(request, None):
            prefill.close()
            cache = prefill.cache
        else:
            cache = self._batch.leave(request)
        if keep and cache.length and not request.error and self._is_steady(request, cache):
            self._prefixes.keep(request, cache, is_of_its_turn=True)
        cache.free()
        if request.params.drafter:
            request.params.drafter.reset()

    def _is_steady(self, request: Request, cache: KVCache) -> bool:
        length = max(cache.length, len(request.params.prompt))
        return self._rope_regime(length) == request.rope_regime

    # Joining

    def _admit(self) -> None:
        spent = 0  # tokens
        while self.manager.is_sound:
            if any(map(self._begin, self._next_to_begin())):
                continue
            if not (prefill := next(iter(self._prefills.values()), None)):
                return
            delays_others = any(
                other.call is not prefill.request.call for other in self._batch.caches
            )
            widest = self.chunk_policy.widest if delays_others else LONGEST_CHUNK
            spent += min(prefill.next_width(), widest)
            if spent > widest or not self._advance(prefill, widest, delays_others):
                return

    def _waiting(self) -> list[Request]:
        begun = self._caches()
        return [r for r in self.requests() if r not in begun and not r.finished]

    def _next_to_begin(self) -> Iterator[Request]:
        """The first that waits. But another call's short prompt need not wait for a long one."""
        if len(self._caches()) >= self._wanted_size() or len(self._prefills) > 1:
            return
        if not self._prefills:
            yield from self._waiting()[:1]
        for long in [prefill for prefill in self._prefills.values() if prefill.gives_way]:
            for request in self._waiting()[:BATCH_SIZE]:
                left = len(request.token_ids) - self._prefixes.longest_for(request)
                if request.call is not long.request.call and left <= LONGEST_CHUNK:
                    long.gives_way = False  # until it has had a turn
                    yield request

    def _begin(self, request: Request) -> bool:
        """Give a request its KV cache, and start its prefill. False if there is no room."""
        end, running = self._prefill_end(request), self._running_prefixes()
        request.rope_regime = self._rope_regime(end)
        cache = self._prefixes.fork_for(request, running)
        cache = cache or self.manager.new_cache(self.engine.layout)
        lengths = {own: len(other.token_ids) for other, own in self._caches().items()}
        if lengths and not self.manager.has_room(lengths | {cache: len(request.token_ids)}):
            cache.free()
            return False
        request.note_reused(cache.length)
        cache.rope_shift = None  # each chunk of a prefill has its own
        cache.adapter = request.params.adapter
        request.stored = self._stored_text(request)
        if request.params.drafter:
            request.params.drafter.reset(self.manager)
        if cache.length >= end or self._joins_at_once(request, cache):
            self._join(request, cache)
            return True
        others = [other for other in self._waiting()[:BATCH_SIZE] if other is not request]
        branches = [min(request.shared_with(o), o.first_needed) for o in others]
        branches += [prefix.shared_with(request) for prefix in (*self._prefixes, *running)]
        self._prefills = {request: Prefill(request, cache, end, branches)} | self._prefills
        return True

    def _prefill_end(self, request: Request) -> int:
        """A dynamic RoPE rotated each new token for its own length, so those are decoded again."""
        prompt, length = len(request.params.prompt), len(request.token_ids)
        is_dynamic = any(rope.kind == "dynamic" for rope in self._ropes)
        has_moved = is_dynamic and self._rope_regime(prompt) != self._rope_regime(length)
        return prompt if has_moved else length

    def _running_prefixes(self) -> list[Prefix]:
        return [Prefix(*own) for own in self._batch.caches.items() if self._is_steady(*own)]

    def _joins_at_once(self, request: Request, cache: KVCache) -> bool:
        """A prompt's short end goes into the batch's steps, if enough of its rows have one."""
        batch, size = self._batch, self._wanted_size()
        joining = min(len(self._waiting()), size - self.running())
        joining += sum(batch.pending(other) > 1 for other in batch.caches)
        short = 2 if cache.length else 0  # tokens
        if size > 1 and 2 * joining >= size:
            short = SHORTEST_CHUNK
        is_steady = self._rope_regime(cache.length + 1) == request.rope_regime
        has_images = request.params.images and cache.length < request.params.images.end
        takes_ids = request.params.inputs_embeds is None and not has_images  # as a batch's steps do
        return is_steady and takes_ids and len(request.token_ids) - cache.length <= short

    def _stored_text(self, request: Request) -> StoredPrefix | None:
        files, revision = self.prompt_cache, request.revision
        if not files or request.params.inputs_embeds is not None:
            return None
        # If the weights have changed during its call, a shared prefix is of the old ones.
        key = files.model_key()
        revision.key = revision.key or key
        own = (
            request.token_ids,
            (request.rope_regime, request.params.adapter),
            request.params.images,
        )
        return StoredPrefix(files, *own) if revision.key == key else None

    def _advance(self, prefill: Prefill, widest: int, is_timed: bool) -> bool:
        """Prefill one chunk. False if it is now the batch's turn."""
        request = prefill.request
        self._prefills[request] = self._prefills.pop(request)  # two take turns
        try:
            if prefill.loads():
                return False
            started = backend.clock()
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
        elif not prefill.remaining:
            del self._prefills[request]
            if prefill.cache.length - request.reused > 4 * LONGEST_CHUNK:
                heap.trim()  # its chunks' scratch
            self._join(request, prefill.cache)
        return True

    def _join(self, request: Request, cache: KVCache) -> None:
        if None not in self._batch.slots:
            self._batch.resize(max(self._wanted_size(), bucket(len(self._batch.slots) + 1)))
        cache.rope_shift = images.rope_shift if (images := request.params.images) else None
        self._batch.admit(request, cache)
