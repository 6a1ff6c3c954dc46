"""The rows that are being decoded together, and one step of theirs."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator

import numpy as np

from keras_llm.backends import Tensor, backend, heap
from keras_llm.generation.drafters import Drafter
from keras_llm.generation.engine import Engine
from keras_llm.generation.pacing import WIDTHS, Offer, Pace
from keras_llm.generation.rows import Row
from keras_llm.generation.sampler import Place, Sampler, deliver
from keras_llm.generation.sequences import Sequences
from keras_llm.generation.tokens import power_of_two, shared_length

Regime = Callable[[int], tuple[int, ...]]


def bucket(rows: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, ..."""
    size = power_of_two(rows, 1)
    return size * 3 // 4 if 4 * rows <= 3 * size else size


def place_in(row: Row, position: int, drafts: list[int]) -> Place | None:
    """What the logits at a position of a row's text, and of its drafts after that, are for."""
    if position < row.first_needed:
        return None
    if position < len(row.text) - 1:
        return Place(row, known=row.text[position + 1])
    return Place(row, drafts[: position + 1 - len(row.text)]) if row.budget else None


class Batch:
    """A row's cache may lag behind its text. What is unread goes in with the next steps.

    That is its last token, the end of a short prompt, or tokens that a rewind took back.
    """

    def __init__(self, engine: Engine, sampler: Sampler, pace: Pace, regime: Regime) -> None:
        self.engine, self.sampler, self.pace, self.regime = engine, sampler, pace, regime
        self.seats: list[Row | None] = []
        self.cache = Sequences(engine, 0)
        self.ahead: Tensor | None = None  # the logits of a step that is queued already
        self._was_resized = False

    def rows(self) -> Iterator[tuple[int, Row]]:
        return ((index, row) for index, row in enumerate(self.seats) if row)

    def unread(self, index: int, row: Row) -> int:
        return len(row.text) - int(self.cache.lengths[index])

    def resize(self, size: int) -> None:
        taken = dict(self.rows())
        spare = size - len(taken)
        if taken:
            self.cache = self.cache.take([*taken, *[min(taken)] * spare], consume=True)
            self.cache.lengths[len(taken) :] = 0
        else:
            self.cache, self.ahead = Sequences(self.engine, size), None
        if len(self.seats) > 1:
            heap.give_back()
        self.seats, self._was_resized = [*taken.values(), *[None] * spare], bool(taken)

    def seat(self, row: Row, source: Sequences, index: int, length: int, owned: bool) -> None:
        """With the first `length` tokens of a row of `source`."""
        free = self.seats.index(None)
        if owned and len(self.seats) == 1:
            self.cache = source
        else:
            self.cache.put(free, source, index)
        self.cache.forget(free, length)
        self.seats[free] = row

    def leave(self, index: int) -> None:
        self.seats[index] = None
        if not any(self.seats):
            self.resize(0)
        else:
            self.cache.forget(index, 0)

    def step(self, may_run_ahead: bool) -> None:
        rows, size = dict(self.rows()), len(self.seats)
        if self.ahead is not None:
            logits, self.ahead = self.ahead, None
            return self._choose(logits, rows, may_run_ahead)
        width, drafts = self._plan(rows)
        made, started = sum(len(row.events) for row in rows.values()), time.perf_counter()
        if width > 1:
            self._wide_step(rows, width, drafts)
        else:
            self._choose(self._decode(rows), rows, may_run_ahead)
        if any(row.request.drafter for row in rows.values()):
            self.pace.note_step(size, width, time.perf_counter() - started)
            drafted = [(rows[i].request.drafter, len(tokens)) for i, tokens in drafts.items()]
            gained = (sum(len(row.events) for row in rows.values()) - made) / len(rows)
            self.pace.settle(size, width, [(d, count) for d, count in drafted if d], gained)

    def _plan(self, rows: dict[int, Row]) -> tuple[int, dict[int, list[int]]]:
        """The step's width, and the drafts that fill it."""
        unread = {index: self.unread(index, row) for index, row in rows.items()}
        size, widest = len(self.seats), WIDTHS[-1]
        behind = sum(min(count, widest) - 1 for count in unread.values())
        offers = {i: offer for i, row in rows.items() if (offer := self._offer(row, unread[i]))}
        width = self.pace.width(size, len(rows), list(offers.values()))
        if behind >= size:  # else the few who lag take a token in each step
            width = max(width, min(power_of_two(max(unread.values()), 1), widest))
            offers = offers if width > max(unread.values()) else {}
        drafts = {}
        for index, (drafter, count) in offers.items():
            if (count := min(count, width - unread[index])) > 0:
                started = time.perf_counter()
                drafts[index] = self._drafts(rows[index], drafter, count)
                self.pace.note_draft(drafter, (time.perf_counter() - started) / count)
        needed = max(min(unread[i] + len(drafts.get(i, ())), width) for i in rows)
        return power_of_two(needed, 1), drafts

    def _offer(self, row: Row, unread: int) -> Offer | None:
        if not (drafter := row.request.drafter) or row.unscored or unread >= WIDTHS[-1]:
            return None
        count = min(drafter.available(row.text), row.budget - len(row.events) - 1)
        steady = self.regime(len(row.text)) == self.regime(len(row.text) + count)
        return (drafter, count) if count > 0 and steady else None

    def _drafts(self, row: Row, drafter: Drafter, count: int) -> list[int]:
        try:
            return self._usable(row, drafter.propose(row.text, count))
        except Exception as error:  # the drafter and the grammar are this row's alone
            row.error = error
            return []

    def _usable(self, row: Row, drafts: list[int]) -> list[int]:
        ends = row.options.stop_token_ids
        unfit = (i for i, t in enumerate(drafts) if t in ends or t >= self.sampler.vocab_size)
        drafts = drafts[: next(unfit, len(drafts))]
        return row.request.grammar.valid_part(row.new, drafts) if row.request.grammar else drafts

    def _decode(self, rows: dict[int, Row]) -> Tensor:
        tokens = np.zeros(len(self.seats), "int32")
        for index, row in rows.items():
            tokens[index] = row.text[self.cache.lengths[index]]
        if self._has_whole_step():
            return self.cache.decode(tokens, self._active())
        chunks = [[token] if row else [] for token, row in zip(tokens, self.seats, strict=True)]
        return self.engine.logits_at(self.cache.read(chunks, 1), range(len(chunks)))

    def _has_whole_step(self) -> bool:
        """A size that rows only pass through is not worth compiling the whole step for."""
        return self.cache.has_whole_step(may_compile=not self._was_resized)

    def _active(self) -> np.ndarray:
        return np.array([row is not None for row in self.seats])

    def _choose(self, logits: Tensor, rows: dict[int, Row], may_run_ahead: bool) -> None:
        lengths = self.cache.lengths.tolist()
        places = [
            place_in(row, length - 1, []) if row else None
            for row, length in zip(self.seats, lengths, strict=True)
        ]
        if not any(places):
            return
        tokens = self.sampler.choose(logits, places)
        events = self.sampler.read(logits, tokens, places)
        # The device need not wait while Python reads these tokens. A stop then wastes a step.
        if may_run_ahead and backend.queues_steps() and self._can_run_ahead(rows):
            self.ahead = self.cache.decode(tokens, self._active())
        deliver(places, events())

    def _can_run_ahead(self, rows: dict[int, Row]) -> bool:
        def is_plain(index: int, row: Row) -> bool:
            steady = self.regime(len(row.text)) == self.regime(len(row.text) + 1)
            return steady and not (self.unread(index, row) or row.request.drafter or row.error)

        goes_on = any(len(row.events) + 1 < row.budget for row in rows.values())
        return goes_on and all(map(is_plain, rows, rows.values())) and self._has_whole_step()

    def _wide_step(self, rows: dict[int, Row], width: int, drafts: dict[int, list[int]]) -> None:
        starts, chunks = self.cache.lengths.tolist(), [list[int]() for _ in self.seats]
        wanted: dict[int, Place] = {}
        for index, row in rows.items():
            own = drafts.get(index, [])
            chunks[index] = row.text[starts[index] :][:width] + own
            for offset in range(len(chunks[index])):
                if place := place_in(row, starts[index] + offset, own):
                    wanted[index * width + offset] = place
        risky = any(drafts.values()) and not self.cache.can_forget(max(starts) + width)
        mark = self.cache.mark() if risky else None
        hidden = self.cache.read(chunks, width, [len(row.text) if row else 0 for row in self.seats])
        if wanted:
            logits_at = functools.partial(self.engine.logits_at, hidden)
            self.sampler.settle(logits_at, wanted, bucket(len(self.seats)))

        wrong = {}
        for index, own in drafts.items():
            valid = shared_length(chunks[index], rows[index].text[starts[index] :])
            if drafter := rows[index].request.drafter:
                drafter.note(len(own), valid - (len(chunks[index]) - len(own)))
            if valid < len(chunks[index]):
                wrong[index] = starts[index] + (valid if mark is None else 0)
        if wrong:
            self.cache.rewind(mark or {}, wrong)
