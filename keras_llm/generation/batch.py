"""The requests that are being decoded together, and one step of theirs."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from keras_llm.backends import Tensor, backend
from keras_llm.generation.cache.manager import CacheFullError, KVCache
from keras_llm.generation.engine import Engine
from keras_llm.generation.requests import Request
from keras_llm.generation.sampling.sampler import SamplePoint, Sampler, append_events
from keras_llm.generation.speculative.drafters import Drafter
from keras_llm.generation.speculative.policy import WIDTHS, DraftLengthPolicy, Offer
from keras_llm.generation.tokens import power_of_two, shared_length

Regime = Callable[[int], tuple[int, ...]]


def bucket(requests: int) -> int:
    """The batch size that is compiled for so many: 1, 2, 3, 4, 6, 8, 12, 16, ..."""
    size = power_of_two(requests, 1)
    return size * 3 // 4 if 4 * requests <= 3 * size else size


def point_at(request: Request, position: int, drafts: list[int]) -> SamplePoint | None:
    """What the logits at a position of a request's text, and of its drafts after that, are for."""
    if position < request.first_needed:
        return None
    if position < len(request.token_ids) - 1:
        return SamplePoint(request, known=request.token_ids[position + 1])
    return (
        SamplePoint(request, drafts[: position + 1 - len(request.token_ids)])
        if request.max_new_tokens
        else None
    )


def _tokens_made(requests: dict[int, Request]) -> int:
    return sum(len(request.events) for request in requests.values())


class Batch:
    """A request's cache may lag behind its text. What is pending goes in with the next steps.

    That is its last token, the end of a short prompt, or tokens that a rewind took back.
    """

    def __init__(
        self, engine: Engine, sampler: Sampler, draft_policy: DraftLengthPolicy, rope_regime: Regime
    ) -> None:
        self.engine, self.sampler = engine, sampler
        self.draft_policy, self.rope_regime = draft_policy, rope_regime
        self.slots: list[Request | None] = []
        self.caches: dict[Request, KVCache] = {}
        self.ahead: Tensor | None = None  # the logits of a step that is queued already
        self._first_size = 0

    def requests(self) -> Iterator[tuple[int, Request]]:
        return ((index, request) for index, request in enumerate(self.slots) if request)

    def pending(self, request: Request) -> int:
        return len(request.token_ids) - self.caches[request].length

    def resize(self, size: int) -> None:
        self.slots = [*self.caches, *[None] * (size - len(self.caches))]
        self.ahead, self._first_size = None, self._first_size if self.caches else size

    def admit(self, request: Request, cache: KVCache) -> None:
        self.slots[self.slots.index(None)], self.caches[request] = request, cache

    def leave(self, request: Request) -> KVCache:
        self.slots[self.slots.index(request)], cache = None, self.caches.pop(request)
        if not self.caches:
            self.resize(0)
        return cache

    def reserve(self) -> None:
        """Allocate KV blocks for the widest step, or for the one that runs ahead."""
        for request, cache in self.caches.items():
            left = request.final_length - cache.length
            cache.reserve(cache.length + max(min(WIDTHS[-1], left), 1))

    def _rows(self) -> list[KVCache | None]:
        return [self.caches[request] if request else None for request in self.slots]

    def step(self, may_run_ahead: bool) -> None:
        requests, size = dict(self.requests()), len(self.slots)
        if self.ahead is not None:
            logits, self.ahead = self.ahead, None
            self.draft_policy.note_outcome(size, 1, [], gained=1)
            return self._choose(logits, requests, may_run_ahead)
        width, drafts = self._plan(requests)
        is_timed = any(request.params.drafter for request in requests.values())
        made, started = _tokens_made(requests), backend.clock() if is_timed else 0
        if width > 1:
            self._wide_step(requests, width, drafts)
        else:
            self._choose(self._decode(requests), requests, may_run_ahead)
        if is_timed:
            self.draft_policy.note_step(size, width, backend.clock() - started)
            drafted = [(requests[i].params.drafter, len(tokens)) for i, tokens in drafts.items()]
            gained = (_tokens_made(requests) - made) / len(requests)
            self.draft_policy.note_outcome(
                size, width, [(d, count) for d, count in drafted if d], gained
            )

    def _plan(self, requests: dict[int, Request]) -> tuple[int, dict[int, list[int]]]:
        """The step's width, and the drafts that fill it."""
        pending = {index: self.pending(request) for index, request in requests.items()}
        size, widest = len(self.slots), WIDTHS[-1]
        behind = sum(min(count, widest) - 1 for count in pending.values())
        offers = {i: offer for i in requests if (offer := self._offer(requests[i], pending[i]))}
        width = self.draft_policy.width(size, len(requests), list(offers.values()))
        if behind >= size:  # else the few who lag take a token in each step
            width = max(width, min(power_of_two(max(pending.values()), 1), widest))
            offers = offers if width > max(pending.values()) else {}
        drafts = {}
        for index, (drafter, count) in offers.items():
            if (count := min(count, width - pending[index])) > 0:
                started = backend.clock()
                drafts[index] = self._drafts(requests[index], drafter, count)
                self.draft_policy.note_draft(drafter, (backend.clock() - started) / count)
        needed = max(min(pending[i] + len(drafts.get(i, ())), width) for i in requests)
        return power_of_two(needed, 1), drafts

    def _offer(self, request: Request, pending: int) -> Offer | None:
        if not (drafter := request.params.drafter) or request.unscored or pending >= WIDTHS[-1]:
            return None
        count = min(
            drafter.available(request.token_ids), request.max_new_tokens - len(request.events) - 1
        )
        first, last = len(request.token_ids) - pending + 1, len(request.token_ids) + count
        steady = self.rope_regime(first) == self.rope_regime(last)
        return (drafter, count) if count > 0 and steady else None

    def _drafts(self, request: Request, drafter: Drafter, count: int) -> list[int]:
        try:
            return self._usable(request, drafter.propose(request.token_ids, count))
        except Exception as error:  # the drafter and the grammar are this request's alone
            request.error = error
            return []

    def _usable(self, request: Request, drafts: list[int]) -> list[int]:
        ends = request.options.stop_token_ids
        unfit = (i for i, t in enumerate(drafts) if t in ends or t >= self.sampler.vocab_size)
        drafts = drafts[: next(unfit, len(drafts))]
        grammar = request.params.grammar
        return grammar.valid_part(request.new_ids, drafts) if grammar else drafts

    def _decode(self, requests: dict[int, Request]) -> Tensor:
        tokens = np.zeros(len(self.slots), "int32")
        for index, request in requests.items():
            tokens[index] = request.token_ids[self.caches[request].length]
        if self._has_whole_step():
            return self.engine.decode(self._rows(), tokens)
        chunks = [
            [token] if request else [] for token, request in zip(tokens, self.slots, strict=True)
        ]
        hidden = self.engine.extend(self._rows(), chunks, 1)
        return self.engine.logits_at(hidden, range(len(chunks)))

    def _has_whole_step(self) -> bool:
        """A size that requests only pass through is not worth compiling the whole step for."""
        return self.engine.can_decode(self._rows(), may_compile=len(self.slots) == self._first_size)

    def _choose(self, logits: Tensor, requests: dict[int, Request], may_run_ahead: bool) -> None:
        points = [point_at(r, self.caches[r].length - 1, []) if r else None for r in self.slots]
        if not any(points):
            return
        tokens = self.sampler.choose(logits, points)
        events = self.sampler.read(logits, tokens, points)
        # The device need not wait while Python reads these tokens. A stop then wastes a step.
        if may_run_ahead and backend.queues_steps() and self._can_run_ahead(requests):
            self.ahead = self.engine.decode(self._rows(), tokens)
        append_events(points, events())

    def _can_run_ahead(self, requests: dict[int, Request]) -> bool:
        def is_plain(request: Request) -> bool:
            steady = self.rope_regime(len(request.token_ids)) == self.rope_regime(
                len(request.token_ids) + 1
            )
            return steady and not (self.pending(request) or request.error)

        goes_on = any(
            len(request.events) + 1 < request.max_new_tokens for request in requests.values()
        )
        are_plain = all(map(is_plain, requests.values()))
        return goes_on and are_plain and self._has_whole_step() and not self._may_draft(requests)

    def _may_draft(self, requests: dict[int, Request]) -> bool:
        """Whether the next step may speculate, judged before this step's token is known."""
        if not any(request.params.drafter for request in requests.values()):
            return False
        offers = [offer for request in requests.values() if (offer := self._offer(request, 1))]
        size, policy = len(self.slots), self.draft_policy
        return not policy.knows(size) or policy.width(size, len(requests), offers) > 1

    def _wide_step(
        self, requests: dict[int, Request], width: int, drafts: dict[int, list[int]]
    ) -> None:
        starts = [cache.length if cache else 0 for cache in self._rows()]
        snapshots = self._snapshots(requests, drafts)
        chunks, lengths = [list[int]() for _ in self.slots], [0] * len(self.slots)
        wanted: dict[int, SamplePoint] = {}
        for index, request in requests.items():
            own = drafts.get(index, [])
            # Under a dynamic RoPE, tokens that are decoded again go one at a time.
            steady = self.rope_regime(starts[index] + 1) == self.rope_regime(len(request.token_ids))
            lengths[index] = len(request.token_ids) if steady else starts[index] + 1
            chunks[index] = request.token_ids[starts[index] : lengths[index]][:width] + own
            for offset in range(len(chunks[index])):
                if point := point_at(request, starts[index] + offset, own):
                    wanted[index * width + offset] = point
        hidden = self.engine.extend(self._rows(), chunks, width, lengths)
        if wanted:
            logits_at = functools.partial(self.engine.logits_at, hidden)
            self.sampler.sample_at(logits_at, wanted, bucket(len(self.slots)))

        for index, request in requests.items():
            valid = shared_length(chunks[index], request.token_ids[starts[index] :])
            if drafter := request.params.drafter:
                drafter.observe(hidden, index, valid)
            if not (drafter and (own := drafts.get(index, []))):
                continue
            drafter.note(len(own), valid - (len(chunks[index]) - len(own)))
            cache, snapshot = self.caches[requests[index]], snapshots.get(index)
            if not snapshot:
                cache.length = starts[index] + valid
            elif valid < len(chunks[index]):
                self.caches[requests[index]] = snapshot
                cache.free()
            else:
                snapshot.free()

    def _snapshots(
        self, requests: dict[int, Request], drafts: dict[int, list[int]]
    ) -> dict[int, KVCache]:
        """A state cannot take a draft back. Where there is no room to copy it, none is tried."""
        snapshots = {}
        for index in [i for i in drafts if drafts[i] and self.caches[requests[i]].has_state]:
            cache = self.caches[requests[index]]
            snapshots[index] = cache.fork(cache.length)
            try:
                cache.reserve(cache.length + 1)
            except CacheFullError:
                snapshots.pop(index).free()
                drafts[index] = []
        return snapshots
