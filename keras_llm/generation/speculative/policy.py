"""How many drafts a step should check, from the times that steps take on this machine."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from keras_llm.generation.speculative.drafters import Drafter

WIDTHS = (2, 4, 8)  # the tokens of a request in a step with drafts
_MOST_TOKENS = 64  # with more in a step, each costs what it does alone
_TOKEN_COST = 0.13  # a first guess, in steps of one token
_ALLOWANCE, _OPENING = 0.01, 1.0  # what failed drafts may cost: a share of all, and so many steps
_WORTHWHILE = 1.1  # times the plain rate. A plain step can also be queued ahead
_SAVED_AT_MOST = 4.0  # steps. An easy passage does not pay for a long hard one

Offer = tuple[Drafter, int]  # and how many tokens it has


class _Typical:
    """A time that falls at once and rises slowly, since a slow call may have been compiling."""

    def __init__(self) -> None:
        self.value: float | None = None
        self._calls = 0

    def note(self, value: float, guess: float | None = None) -> None:
        self._calls += 1
        if self._calls > 2:  # Torch records the second
            self.value = min(value, 1.3 * (self.value or guess or value))


class DraftLengthPolicy:
    """Costs are in plain steps of the same batch. Drafts change no token, so timing may decide."""

    def __init__(self) -> None:
        self._plain: defaultdict[int, _Typical] = defaultdict(_Typical)  # seconds, by batch size
        self._wide: defaultdict[tuple[int, int], _Typical] = defaultdict(_Typical)
        self._drafting: weakref.WeakKeyDictionary[Any, _Typical] = weakref.WeakKeyDictionary()
        self.start()

    def start(self) -> None:
        self._credit = _OPENING

    def knows(self, batch: int) -> bool:
        """Whether a plain step has been timed."""
        return bool(self._plain[batch].value)

    def width(self, batch: int, requests: int, offers: Sequence[Offer]) -> int:
        """The tokens per request, drafts included, with which a step gains most."""
        widths = [width for width in WIDTHS if batch * width <= _MOST_TOKENS]
        if not (widths and offers and self.knows(batch) and self._credit > 0):
            return 1

        def rate(width: int) -> float:
            counts = [(drafter, min(count, width - 1)) for drafter, count in offers]
            kept = sum(d.acceptance**n for d, count in counts for n in range(1, count + 1))
            return (1 + kept / requests) / self._cost(batch, width, counts)

        best = max(widths, key=rate)
        if rate(best) > _WORTHWHILE:
            return best
        # Only by trying does a model learn that the text has become easier.
        tries = self._credit > _OPENING and any(drafter.source for drafter, _ in offers)
        return widths[0] if tries else 1

    def note_step(self, batch: int, width: int, seconds: float) -> None:
        if width == 1:
            self._plain[batch].note(seconds)
        elif plain := self._plain[batch].value:
            self._wide[batch, width].note(seconds / plain, self._guess(batch, width))

    def note_draft(self, drafter: Drafter, seconds_per_token: float) -> None:
        if drafter.source:
            self._drafting.setdefault(drafter.source, _Typical()).note(seconds_per_token)

    def note_outcome(self, batch: int, width: int, drafted: Sequence[Offer], gained: float) -> None:
        """A step has given each request `gained` tokens, on average."""
        cost = self._cost(batch, width, drafted) if width > 1 and self.knows(batch) else 1
        self._credit = min(self._credit + gained * (1 + _ALLOWANCE) - cost, _SAVED_AT_MOST)

    def _guess(self, batch: int, width: int) -> float:
        return (1 + _TOKEN_COST * (batch * width - 1)) / (1 + _TOKEN_COST * (batch - 1))

    def _cost(self, batch: int, width: int, drafted: Sequence[Offer]) -> float:
        cost = max(self._wide[batch, width].value or self._guess(batch, width), 1)
        for drafter, count in drafted:
            if drafter.source and count:
                seconds = self._drafting.setdefault(drafter.source, _Typical()).value
                cost += count * (
                    seconds / (self._plain[batch].value or 1) if seconds else _TOKEN_COST
                )
        return cost
