"""Lets any threads share a scheduler. Whichever is waiting for a token runs the next step."""

from __future__ import annotations

import functools
import itertools
from collections import abc
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from keras_llm.backends import backend
from keras_llm.generation.base import BaseScheduler
from keras_llm.generation.engine import Engine
from keras_llm.generation.requests import Event, Request, RequestParams, Revision
from keras_llm.generation.scheduler import Scheduler
from keras_llm.generation.speculative.drafters import DraftModel
from keras_llm.layers.hooks import Hooks


class Generator:
    """It holds no lock, because Ctrl-C could leave one held, and other threads waiting for ever."""

    def __init__(self, engine: Engine, scheduler: BaseScheduler | None = None) -> None:
        self.engine, self.scheduler = engine, scheduler or Scheduler(engine)
        self._waiters: set[SimpleQueue[None]] = set()  # one for each wait
        self._steps = 0
        self._running: dict[str, object] = {}  # its "call" is the call that is running steps
        self._weights: tuple[object, Revision] = None, Revision()  # as the backend knows them

    @functools.cached_property
    def as_draft(self) -> DraftModel:
        return DraftModel(self.engine)

    def with_hooks(self, frozen: Hooks) -> Generator:
        """It has a batch and a prefix cache of its own, and shares what is compiled."""
        engine = self.engine.with_hooks(frozen)
        budget = self.scheduler.budget
        memory = budget.bytes if budget and budget.is_chosen else None
        return Generator(engine, Scheduler(engine, self.scheduler.sampler, memory))

    def run(
        self, wanted: Iterable[RequestParams], batch_size: int, is_chat: bool = False
    ) -> abc.Generator[tuple[int, Request, Event | None], None, None]:
        """Yield each request's index, its request and its events, and then None.

        `batch_size` of them are open at a time. To end a request early, set its `removed`.
        """
        revision, context = self._revision(is_chat), self.engine.decoder.architecture.longest_text
        context = min(context, budget.tokens) if (budget := self.scheduler.budget) else context
        pending, call = enumerate(wanted), object()
        indices: dict[Request, int] = {}
        seen: dict[Request, int] = {}
        try:
            while True:
                for index, params in itertools.islice(pending, batch_size - len(seen)):
                    # The default budget may have shrunk since the call was checked.
                    self.scheduler.check_fits(
                        len(params.prompt), min(params.options.max_new_tokens, 1)
                    )
                    request = Request(params, call, revision, context)
                    indices[request], seen[request] = index, 0
                    self.scheduler.insert(request)
                if not seen:
                    return
                self._until(lambda: any(r.finished or r.events[n:] for r, n in seen.items()), call)
                for request in list(seen):
                    for event in request.since(seen[request]):
                        seen[request] += 1
                        if event is None:
                            del seen[request]
                        yield indices[request] if event else indices.pop(request), request, event
        finally:
            for request in seen:
                self.scheduler.remove(request)
            try:
                if self._try_to_run(call):
                    with backend.on_device_of(self.engine.variables[0]):
                        self.scheduler.free_finished()
                self._release(call)
            finally:
                self._release(call)  # if that one was interrupted

    def step(self) -> None:
        """For a thread that inserts requests into the scheduler itself."""
        call, before = object(), self._steps
        try:
            self._until(lambda: self._steps > before, call)
        finally:
            self._release(call)

    def _until(self, is_ready: Callable[[], bool], call: object) -> None:
        while True:
            waiter = SimpleQueue[None]()
            self._waiters.add(waiter)  # before looking, so that no wake-up is missed
            if is_ready() or self._try_to_run(call):
                break
            waiter.get()
        # The reader's own code, between two tokens, keeps its device.
        while self._running.get("call") is call and not is_ready():
            with backend.on_device_of(self.engine.variables[0]):
                self.scheduler.next()
            self._steps += 1
            self._wake_all()
        self._release(call)

    def _try_to_run(self, call: object) -> bool:
        return self._running.setdefault("call", call) is call  # which is atomic

    def _release(self, call: object) -> None:
        if self._running.get("call") is call:
            self._running.clear()
        self._wake_all()

    def _wake_all(self) -> None:
        for waiter in list(self._waiters):
            waiter.put(None)
            self._waiters.discard(waiter)

    def _revision(self, is_chat: bool) -> Revision:
        """One object for all calls with unchanged weights, which may then share prefixes."""
        if not (is_chat or backend.revision_is_free):
            return Revision()
        now, known = backend.revision(self.engine.variables), self._weights
        if now != known[0]:
            known[1].is_outdated = True
            known = self._weights = now, Revision()
        return known[1]
