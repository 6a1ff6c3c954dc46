"""Finds the longest part of a prompt that some cache holds already."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from keras_llm.generation.rows import Row
from keras_llm.generation.sequences import LONGEST_CHUNK, Sequences
from keras_llm.generation.tokens import shared_length

MOST_KEPT, KEPT_SLOTS = 4, 8192  # the latest is kept whatever its size
_REWRITTEN = 8  # the tokens at a prompt's end that a template may change in the next turn


@dataclass(eq=False)
class Prefix:
    """The start of a row's text, as it lies in a cache."""

    row: Row
    cache: Sequences
    index: int = 0

    @property
    def length(self) -> int:
        return int(self.cache.lengths[self.index])

    def shared_with(self, row: Row) -> int:
        if (row.revision, row.regime) != (self.row.revision, self.row.regime):
            return 0
        shared = min(shared_length(self.row.text, row.text), self.length, row.first_needed)
        if (unit := self._unit(row)) > 1:
            shared = min(shared, len(self.row.request.prompt))
        return shared - shared % unit

    def of_use_to(self, row: Row) -> int:
        if not self.needs_a_mark(shared := self.shared_with(row)):
            return shared
        marks = (mark for mark in self.row.marks if mark <= shared and not mark % self._unit(row))
        return max(marks, default=0)

    def _unit(self, row: Row) -> int:
        """Only whole chunks round as they would if read again, so that a call repeats exactly."""
        is_past = self.row.finished and row.call is not self.row.call
        return LONGEST_CHUNK if is_past and not row.request.is_turn else 1

    def is_superseded_by(self, row: Row) -> bool:
        """Another conversation with the same beginning leaves this one its cache, if both fit."""
        shared = self.shared_with(row)
        if self.row.request.is_turn and 2 * self.cache.slots <= KEPT_SLOTS:
            return shared >= len(self.row.request.prompt) - _REWRITTEN
        return 2 * shared >= self.length

    def needs_a_mark(self, length: int) -> bool:
        return length < self.length and not self.cache.can_forget(self.length)


class Prefixes:
    """The caches of the latest rows that have ended."""

    def __init__(self) -> None:
        self._kept: list[Prefix] = []

    def keep(self, new: Prefix) -> None:
        """`new` has a cache of its own, with one row."""
        self._kept = [new, *self._kept[: MOST_KEPT - 1]]
        while self._kept[1:] and sum(each.cache.slots for each in self._kept) > KEPT_SLOTS:
            self._kept.pop()

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self._kept)

    def best_for(self, row: Row, running: Iterable[Prefix]) -> tuple[Prefix | None, int]:
        found = [(each, each.of_use_to(row)) for each in (*self._kept, *running)]
        best, length = max(found, key=lambda pair: pair[1], default=(None, 0))
        if not best or not length:
            return None, 0
        below = [mark for mark in best.row.marks if mark <= length]
        row.marks = {mark: best.row.marks[mark] for mark in sorted(below)[-1:]}
        return best, length

    def cache_of(self, row: Row, prefix: Prefix, length: int) -> Sequences:
        """A cache for the row, with that many tokens."""
        needs_a_mark = prefix.needs_a_mark(length)
        if prefix in self._kept and prefix.is_superseded_by(row):
            self._kept.remove(prefix)
            cache = prefix.cache
        else:
            cache = prefix.cache.take([prefix.index])
        cache.rewind(prefix.row.marks[length] if needs_a_mark else {}, {0: length})
        return cache
