"""Splits a reply, as it arrives, into reasoning, the answer and tool calls."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from keras_llm.text.chat.call_streams import CallStream
from keras_llm.text.chat.reply_formats import ReplyFormat
from keras_llm.text.chat.schemas import Schema
from keras_llm.text.chat.tool_calls import CallParser, Found
from keras_llm.text.stop_strings import StopStrings

# The states in which text is held back, because a call has begun. Reasoning may still be closed.
_CALLS, _CALLS_IN_REASONING = "calls", "calls in reasoning"
_LONGEST_MARKER = 100


class Part(NamedTuple):
    """More of a reply's `content` or `reasoning`; a `CallDelta`; or, at the end, a whole call."""

    kind: Literal["content", "reasoning", "delta", "call"]
    value: Any


class ReplyReader:
    """Text is given out once it cannot begin a marker.

    Args:
        format: The model's.
        tools: Each one's parameters, by its name. With none, nothing is taken for a call.
        is_thinking: The prompt has opened the reasoning.
        most_calls: Further ones are dropped.
        is_enforced: A grammar writes the calls.
        stop: Strings that end the reply where its content has them.

    Attributes:
        text: All that has arrived.
        places: Where in `text` each character of the content lies.
    """

    def __init__(
        self,
        format: ReplyFormat,
        tools: Mapping[str, Schema],
        is_thinking: bool = False,
        most_calls: int | None = None,
        is_enforced: bool = False,
        stop: Sequence[str] = (),
    ) -> None:
        self._format, self._tools, self._most_calls = format, tools, most_calls
        self._parser, self._stop = CallParser(format, tools, is_enforced), StopStrings(stop)
        self._stream = CallStream(self._parser, most_calls)
        self.text, self.places = "", list[int]()
        self._state = "reasoning" if is_thinking else "content"
        self._at = 0  # of the first character that is not yet given out
        self._space: list[int] = []  # the places of space before that, which may yet be
        self._begun: set[str] = set()  # the kinds that have had some text
        self._trims = is_thinking  # space next to a marker belongs to the marker

    @property
    def stopped(self) -> str:
        return self._stop.stopped

    @property
    def settled(self) -> int:
        """How much of `text` no stop string can cut off any more."""
        if not self._stop.strings:
            return len(self.text)
        return next(iter(self.places[self._stop.released :] + self._space), self._at)

    def push(self, piece: str) -> list[Part]:
        self.text += piece
        may_end = self._format.thought.closing in self.text[-len(piece) - _LONGEST_MARKER :]
        is_held = self._state == _CALLS_IN_REASONING and not may_end
        return [] if is_held else [*self._read(is_last=False), *self._deltas(is_last=False)]

    def _deltas(self, is_last: bool) -> Iterator[Part]:
        if self._state == _CALLS and not self.stopped:
            yield from (Part("delta", d) for d in self._stream.push(self.text, self._at, is_last))

    def finish(self, is_cut: bool) -> list[Part]:
        """A call that `is_cut` short is dropped. One that is otherwise broken stays as text."""
        parts = [*self._read(is_last=True), *self._deltas(is_last=True)]
        if self._state in (_CALLS, _CALLS_IN_REASONING):
            parts += self._calls(is_cut)
        self._at, self._space = len(self.text), []
        return [*parts, Part("content", rest)] if (rest := self._stop.finish()) else parts

    def _markers(self) -> tuple[dict[str, str], dict[str, str]]:
        """Two maps of marker -> next state: those valid anywhere, and only before any text."""
        format, thought = self._format, self._format.thought
        if self._state == "reasoning":
            calls = dict.fromkeys(format.starts if self._tools else (), _CALLS_IN_REASONING)
            return calls | {thought.closing: "content"}, {thought.opening: "reasoning"}
        anywhere, first = dict.fromkeys(format.silent, "content"), dict[str, str]()
        if thought.recurs or "reasoning" not in self._begun:
            (anywhere if thought.recurs else first)[thought.opening] = "reasoning"
        if self._tools:
            anywhere |= dict.fromkeys(format.starts, _CALLS)
            first |= dict.fromkeys(format.starts_alone, _CALLS)
        return anywhere, {} if "content" in self._begun else first

    def _read(self, is_last: bool) -> Iterator[Part]:
        while self._state != _CALLS and not self.stopped:
            if self._state == _CALLS_IN_REASONING:
                if (closed := self.text.find(self._format.thought.closing, self._at)) < 0:
                    return
                self._state = "reasoning"
                yield from self._say(self._trimmed(closed))
            at, marker, state = self._next_marker(is_last)
            is_open = not is_last and any(self._markers())
            trims = marker or is_open or self._state == "reasoning"
            yield from self._say(self._trimmed(at) if trims else at)
            if not marker:
                return
            if state not in (_CALLS, _CALLS_IN_REASONING):
                # Space that parts two stretches of one text is kept.
                kept = [*self._space, *range(self._at, at)] if state == self._state else []
                self._at, self._space, self._trims = at + len(marker), kept, True
            self._state = state

    def _next_marker(self, is_last: bool) -> tuple[int, str, str]:
        """Where the first one is, or could be. It is empty if more text has to tell."""
        text, (anywhere, first) = self.text[self._at :], self._markers()
        opening = -1 if self._state in self._begun else len(text) - len(text.lstrip())
        initials = {marker[0] for marker in anywhere | first}
        for at in (at for at, character in enumerate(text) if character in initials):
            markers = anywhere | first if at == opening else anywhere
            rest = text[at : at + _LONGEST_MARKER]
            if not is_last and any(m != rest and m.startswith(rest) for m in markers):
                return self._at + at, "", ""
            if found := max((m for m in markers if rest.startswith(m)), key=len, default=""):
                return self._at + at, found, markers[found]
        return len(self.text), "", ""

    def _trimmed(self, end: int) -> int:
        return self._at + len(self.text[self._at : end].rstrip())

    def _say(self, end: int) -> Iterator[Part]:
        """Give out the text up to there."""
        if end <= self._at or self.stopped:
            return
        places = [*self._space, *range(self._at, end)]
        self._at, self._space = end, []
        kind: Any = "reasoning" if self._state == "reasoning" else "content"
        text = "".join(self.text[place] for place in places)
        if text := text.lstrip() if self._trims and kind not in self._begun else text:
            self._begun.add(kind)
            if kind == "content":
                self.places += places[-len(text) :]
                text = self._stop.push(text)
        if text:
            yield Part(kind, text)

    def _calls(self, is_cut: bool) -> Iterator[Part]:
        found, end = self._parser.parse(self.text, self._at, is_cut)
        if self._state == _CALLS_IN_REASONING:
            self._state = "reasoning"
            if not found or (is_cut and self.text[found[-1].end : end].strip()):  # it only mused
                yield from self._say(self._trimmed(len(self.text)))
                return
        calls = list[Found]()
        for call in found:
            yield from self._say(self._trimmed(call.start))
            self._at, self._space, self._trims, self._state = call.end, [], True, _CALLS
            calls += [] if self.stopped else [call]
        yield from self._say(self._trimmed(end) if found or is_cut else end)
        deltas, ids = self._stream.finish(calls := calls[: self._most_calls])
        yield from (Part("delta", delta) for delta in deltas)
        yield from (Part("call", call.message(id)) for call, id in zip(calls, ids, strict=False))
