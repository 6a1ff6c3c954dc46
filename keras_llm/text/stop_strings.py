"""Ends a text at a stop string."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on up to the first of the `strings`, and holds back what could begin one.

    Attributes:
        stopped: The one that it has met, or else empty.
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings, self.stopped, self._held = strings, "", ""
        self.released = 0  # characters

    def push(self, new: str) -> str:
        text = self._held + new
        if found := [(text.index(stop), stop) for stop in self.strings if stop in text]:
            (cut, self.stopped), self._held = min(found), ""
        else:
            starts = range(len(text)) if self.strings else ()
            could_begin = (i for i in starts if any(s.startswith(text[i:]) for s in self.strings))
            cut = next(could_begin, len(text))
            self._held = text[cut:]
        self.released += cut
        return text[:cut]

    def finish(self) -> str:
        held, self._held = self._held, ""
        self.released += len(held)
        return held
