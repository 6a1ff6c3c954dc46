"""The one loop of generation. Rows join and leave between steps. It knows no text or thread."""

from __future__ import annotations

import functools
import itertools

from keras_llm.generation.batch import Batch, bucket, place_in
from keras_llm.generation.engine import Engine
from keras_llm.generation.options import BATCH_SIZE
from keras_llm.generation.pacing import WIDTHS, Pace
from keras_llm.generation.prefixes import Prefix, Prefixes
from keras_llm.generation.rows import Row
from keras_llm.generation.sampler import Sampler
from keras_llm.generation.sequences import (
    LONGEST_CHUNK,
    SHORTEST_CHUNK,
    Sequences,
    chunk_for,
    slots_for,
)
from keras_llm.generation.tokens import shared_length

_SCORED_AT_ONCE = 64
_WORTH_A_MARK = 16  # tokens that rows share


class Scheduler:
    """A row waits, is read alone a chunk at a time, and then takes a seat in the batch.

    `insert` and `remove` may be called at any time, even during a step.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, architecture = engine, engine.decoder.architecture
        self._ropes = architecture.ropes_that_follow_length
        self._sampler, self.pace = Sampler(architecture.vocab_size), Pace()
        self._rows: dict[Row, None] = {}
        self._most_rows, self._most_tokens = BATCH_SIZE, 0
        self._start_over()

    def limit(self, rows: int, tokens: int) -> None:
        """A batch then has so many rows, unless one asks for more, and its cache so many slots."""
        self._most_rows, self._most_tokens = rows, tokens

    def rows(self) -> list[Row]:
        return list(self._rows)

    def running(self) -> int:
        return sum(map(bool, self._batch.seats))

    def insert(self, row: Row) -> None:
        self._rows[row] = None

    def remove(self, row: Row) -> None:
        row.removed = True

    def next(self) -> None:
        """Run one step, and read some of the prompts. What comes of it is added to each row."""
        self.tidy()
        self._is_sound = False
        if any(self._batch.seats):
            self._step()
            self._retire()
        if self._batch.ahead is None:
            self._admit()
        self._retire()
        self._is_sound = True

    def tidy(self) -> None:
        """Free what the rows that have ended held."""
        if not self._is_sound:
            self._start_over()
        self._is_sound = False
        self._retire()
        self._is_sound = True

    def _start_over(self) -> None:
        """After an interruption no cache is to be trusted, so the rows are read again."""
        self._batch = Batch(self.engine, self._sampler, self.pace, self._regime)
        self._prefixes = Prefixes()
        self._reading: Prefix | None = None
        self._stops: list[int] = []  # the lengths at which that row gets a mark
        self._blank: Sequences | None = None
        for row in list(self._rows):
            row.start_over()
        self._is_sound = True

    def _regime(self, length: int) -> tuple[int, ...]:
        """Keys that were turned for one cannot serve a text that has another."""
        return tuple(rope.regime(length) for rope in self._ropes)

    def _waiting(self) -> list[Row]:
        busy = {*self._batch.seats, self._reading and self._reading.row}
        return [row for row in list(self._rows) if row not in busy and not row.finished]

    def _wanted_size(self) -> int:
        rows = list(self._rows)
        most = max([self._most_rows, *(row.options.batch_size for row in rows)])
        size = min(bucket(len(rows)), most)
        if not self._most_tokens:
            return size
        # Every row of a batch has the slots of its longest.
        longest = itertools.accumulate((len(row.text) + WIDTHS[-1] for row in rows[:size]), max)
        sizes = {min(bucket(count), most): each for count, each in enumerate(longest, 1)}
        return max((n for n in sizes if n * slots_for(sizes[n]) <= self._most_tokens), default=1)

    def _step(self) -> None:
        batch, size = self._batch, self._wanted_size()
        if self._is_too_large(size) and batch.ahead is None:
            staying = self.rows()[:size]
            for index, row in list(batch.rows()):
                if row not in staying:
                    batch.leave(index)  # it waits, and is read again
            batch.resize(size)
            if not self.running():
                return
        rows = [row for _, row in batch.rows()]
        lasting = any(row.budget - len(row.events) > 8 for row in rows)
        shrinks = lasting and len(rows) <= size <= len(batch.seats) // 2
        if shrinks and batch.ahead is None:
            batch.resize(size)
            shrinks = False
        awaits = len(rows) < min(size, len(self._rows))
        batch.step(may_run_ahead=not (shrinks or awaits or self._is_too_large(size)))

    def _is_too_large(self, size: int) -> bool:
        seats, rows = len(self._batch.seats), (row for _, row in self._batch.rows())
        longest = max((len(row.text) for row in rows), default=0) + WIDTHS[-1]
        return seats > size and 0 < self._most_tokens < seats * slots_for(longest)

    def _retire(self) -> None:
        batch = self._batch
        for index, row in list(batch.rows()):
            if row.finished:
                is_last = self.running() == 1
                if row.request.is_turn or is_last:
                    alone = len(batch.seats) == 1
                    self._keep(Prefix(row, batch.cache if alone else batch.cache.take([index])))
                batch.leave(index)
            elif self._has_switched(row):
                batch.leave(index)  # it waits again, at the front
        if self._reading and self._reading.row.finished:
            self._keep(self._reading)
            self._reading = None
        for row in list(self._rows):
            if row.finished and row not in batch.seats:
                self._rows.pop(row)
                if row.request.drafter:
                    row.request.drafter.start_over()
        if not self._rows:
            self._blank = None
            self._sampler.rest()
            self.pace.start()

    def _has_switched(self, row: Row) -> bool:
        """A dynamic RoPE changes with each token, and leaves the earlier keys as they are."""
        pairs = zip(self._ropes, row.regime, strict=True)
        return any(r.kind == "longrope" and r.regime(len(row.text)) != old for r, old in pairs)

    def _keep(self, prefix: Prefix) -> None:
        if prefix.length and not prefix.row.error and self._is_steady(prefix):
            self._prefixes.keep(prefix)

    def _is_steady(self, prefix: Prefix) -> bool:
        row = prefix.row
        return self._regime(max(prefix.length, len(row.request.prompt))) == row.regime

    def _admit(self) -> None:
        budget = LONGEST_CHUNK
        while budget > 0:
            if not self._reading:
                waiting = self._waiting()
                if not waiting or self.running() >= self._wanted_size():
                    return
                if not self._begin(waiting):
                    continue
            budget -= self._read_on()

    def _begin(self, waiting: list[Row]) -> bool:
        """Whether the first has to be read alone. Short ends are read together, in the batch."""
        row, batch, size = waiting[0], self._batch, self._wanted_size()
        row.regime = self._regime(len(row.text))
        if size > 1:
            self._make_room(size)
        source, kept = self._prefixes.best_for(row, self._running())
        row.read, row.reused = kept, row.reused if row.events else kept
        seated = dict(batch.rows())
        joining = min(len(waiting), size - len(seated))
        joining += sum(batch.unread(index, other) > 1 for index, other in seated.items())
        short = SHORTEST_CHUNK if size > 1 and 2 * joining >= size else 2 * bool(kept)
        joins = len(row.text) - kept <= short and self._regime(kept + 1) == row.regime

        if joins and size > 1 and not (source and source.needs_a_mark(kept)):
            cache, index = (source.cache, source.index) if source else (self._blank_cache(), 0)
            batch.seat(row, cache, index, kept, owned=False)
            return False
        cache = self._prefixes.cache_of(row, source, kept) if source else Sequences(self.engine, 1)
        if joins:
            self._seat(row, cache)
        else:
            self._reading, self._stops = Prefix(row, cache), self._planned_marks(cache, waiting)
        return not joins

    def _running(self) -> list[Prefix]:
        prefixes = (Prefix(row, self._batch.cache, index) for index, row in self._batch.rows())
        return list(filter(self._is_steady, prefixes))

    def _blank_cache(self) -> Sequences:
        if not self._blank:
            self._blank = Sequences(self.engine, 1)
            self._blank.reserve(1)
        return self._blank

    def _make_room(self, size: int) -> None:
        if None not in self._batch.seats:
            self._batch.resize(max(size, bucket(len(self._batch.seats) + 1)))

    def _seat(self, row: Row, cache: Sequences) -> None:
        size = self._wanted_size()
        if size < len(self._batch.seats) and self._most_tokens and self.running() < size:
            self._batch.resize(size)  # before a long row widens all the empty seats
        self._make_room(size)
        self._batch.seat(row, cache, 0, int(cache.lengths[0]), owned=True)

    def _planned_marks(self, cache: Sequences, waiting: list[Row]) -> list[int]:
        """Where other rows branch off, and before the end that a template may rewrite."""
        if not cache.needs_marks:
            return []
        (row, *others), kept = waiting[:BATCH_SIZE], int(cache.lengths[0])
        shared = [min(shared_length(row.text, o.text), o.first_needed) for o in others]
        shared += [prefix.shared_with(row) for prefix in (*self._prefixes, *self._running())]
        stops = sorted(length for length in shared if length >= kept + _WORTH_A_MARK)[:1]
        if row.request.is_turn:
            stops.append(max(len(row.text) - SHORTEST_CHUNK, kept))
        return sorted({stop for stop in stops if 0 < stop < len(row.text)})

    def _read_on(self) -> int:
        """One chunk of the prompt that is being read. Gives its width."""
        assert self._reading
        row, cache, start = self._reading.row, self._reading.cache, self._reading.length
        if start in self._stops:
            row.marks[start] = cache.mark()
        end = next((stop for stop in self._stops if stop > start), len(row.text))
        width = chunk_for(end - start)
        end = min(end, start + width)
        is_last = end == len(row.text)
        try:
            hidden = cache.read([row.text[start:end]], width, [len(row.text)])
            row.read = end
            positions = range(max(start, row.first_needed), end)
            for at in range(0, len(positions), _SCORED_AT_ONCE):
                some = positions[at : at + _SCORED_AT_ONCE]
                wanted = {position - start: place_in(row, position, []) for position in some}
                self._sampler.settle(functools.partial(self.engine.logits_at, hidden), wanted)
        except Exception as error:  # such as too little memory. No other row's cache was touched
            row.error = error
        if row.finished:
            self._retire()
        elif is_last:
            self._reading = None
            if not self._has_switched(row):
                self._seat(row, cache)
        return width
