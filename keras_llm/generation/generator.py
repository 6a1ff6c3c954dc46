"""Lets any threads share a scheduler. Whichever is waiting for a token runs the next step."""

from __future__ import annotations

import itertools
from collections import abc
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from keras_llm.backends import backend
from keras_llm.generation.drafters import DraftModel
from keras_llm.generation.engine import Engine
from keras_llm.generation.rows import Event, Request, Row
from keras_llm.generation.scheduler import Scheduler


class Generator:
    """It holds no lock, because Ctrl-C could leave one held, and other threads waiting for ever."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.scheduler = engine, Scheduler(engine)
        self.as_draft = DraftModel(engine)
        self._bells: set[SimpleQueue[None]] = set()  # one for each wait
        self._steps = 0
        self._wheel: dict[str, object] = {}  # its "driver" is the call that is running steps
        self._weights: tuple[object, object] = (None, None)  # their revision, and a label for it

    def run(
        self, requests: Iterable[Request], batch_size: int, is_chat: bool = False
    ) -> abc.Generator[tuple[int, Row, Event | None], None, None]:
        """Yield each request's index, its row and its events, and then None.

        `batch_size` of them are open at a time. To end a row early, set its `removed`.
        """
        revision, context = self._revision(is_chat), self.engine.decoder.architecture.longest_text
        pending, call = enumerate(requests), object()
        indices: dict[Row, int] = {}
        seen: dict[Row, int] = {}
        try:
            while True:
                for index, request in itertools.islice(pending, batch_size - len(seen)):
                    row = Row(request, call, revision, context)
                    indices[row], seen[row] = index, 0
                    self.scheduler.insert(row)
                if not seen:
                    return
                self._until(lambda: any(r.finished or r.events[n:] for r, n in seen.items()), call)
                for row in list(seen):
                    for event in row.since(seen[row]):
                        seen[row] += 1
                        if event is None:
                            del seen[row]
                        yield indices[row] if event else indices.pop(row), row, event
        finally:
            for row in seen:
                self.scheduler.remove(row)
            try:
                if self._take_the_wheel(call):
                    with backend.beside(self.engine.variables[0]):
                        self.scheduler.tidy()
                self._hand_over(call)
            finally:
                self._hand_over(call)  # if that one was interrupted

    def step(self) -> None:
        """For a thread that inserts rows into the scheduler itself."""
        call, before = object(), self._steps
        try:
            self._until(lambda: self._steps > before, call)
        finally:
            self._hand_over(call)

    def _until(self, is_ready: Callable[[], bool], call: object) -> None:
        while True:
            self._bells.add(
                bell := SimpleQueue[None]()
            )  # before looking, so that no ring is missed
            if is_ready() or self._take_the_wheel(call):
                break
            bell.get()
        # The reader's own code, between two tokens, keeps its device.
        while self._wheel.get("driver") is call and not is_ready():
            with backend.beside(self.engine.variables[0]):
                self.scheduler.next()
            self._steps += 1
            self._ring()
        self._hand_over(call)

    def _take_the_wheel(self, call: object) -> bool:
        return self._wheel.setdefault("driver", call) is call  # which is atomic

    def _hand_over(self, call: object) -> None:
        if self._wheel.get("driver") is call:
            self._wheel.clear()
        self._ring()

    def _ring(self) -> None:
        for bell in list(self._bells):
            bell.put(None)
            self._bells.discard(bell)

    def _revision(self, is_chat: bool) -> object:
        """Equal for calls that find the same weights, if that is worth finding out."""
        if not (is_chat or backend.revision_is_free):
            return object()
        now, known = backend.revision(self.engine.variables), self._weights
        if now != known[0]:
            known = self._weights = now, object()
        return known[1]
