"""Splits a reply, as it arrives, into reasoning, the answer and tool calls."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from keras_llm.text.notations import JSON, Schema
from keras_llm.text.reply_formats import ReplyFormat

_ARGUMENTS = {"arguments", "parameters"}


class Part(NamedTuple):
    """More of a reply's `content` or `reasoning`, or one whole call."""

    kind: Literal["content", "reasoning", "call"]
    value: Any


class ReplyReader:
    """Text is given out once it cannot begin a marker. Calls are given out at the end.

    Args:
        format: The model's.
        tools: Each one's parameters, by its name. With none, nothing is taken for a call.
        is_thinking: The prompt has opened the reasoning.
        most_calls: Further ones are dropped.
    """

    def __init__(
        self,
        format: ReplyFormat,
        tools: Mapping[str, Schema],
        is_thinking: bool = False,
        most_calls: int | None = None,
    ) -> None:
        self._format, self._tools, self._most_calls = format, tools, most_calls
        self._state = "reasoning" if is_thinking else "content"
        self._text = ""  # not yet given out
        self._begun: set[str] = set()  # the kinds that have had some text
        self._trims = is_thinking  # space next to a marker belongs to the marker

    def push(self, piece: str) -> list[Part]:
        self._text += piece
        return list(self._read(is_last=False))

    def finish(self, is_cut: bool) -> list[Part]:
        """A call that `is_cut` short is dropped. One that is otherwise broken stays as text."""
        parts = list(self._read(is_last=True))
        return parts + list(self._calls(is_cut) if self._state == "calls" else ())

    def _markers(self) -> tuple[dict[str, str], dict[str, str]]:
        """The state that each leads to: those that count anywhere, and only before any text."""
        format, thought = self._format, self._format.thought
        if self._state == "reasoning":
            return {thought.closing: "content"}, {thought.opening: "reasoning"}
        anywhere, first = dict.fromkeys(format.silent, "content"), dict[str, str]()
        if thought.recurs or "reasoning" not in self._begun:
            (anywhere if thought.recurs else first)[thought.opening] = "reasoning"
        if self._tools:
            anywhere |= dict.fromkeys(format.starts, "calls")
            first |= dict.fromkeys(format.starts_alone, "calls")
        return anywhere, first

    def _read(self, is_last: bool) -> Iterator[Part]:
        while self._state != "calls":
            at, marker, state = self._next_marker(is_last)
            before = self._text[:at]
            if marker or not is_last or self._state == "reasoning":
                before = before.rstrip()
            yield from self._said(before)
            space, rest = self._text[len(before) : at], self._text[at:]
            if not marker or state == "calls":
                self._text, self._state = space + rest, state or self._state
                return
            # Space that parts two stretches of one text is kept.
            self._text = space * (state == self._state) + rest[len(marker) :]
            self._state, self._trims = state, True

    def _next_marker(self, is_last: bool) -> tuple[int, str, str]:
        """Where the first one is, or could be. It is empty if more text has to tell."""
        text, (anywhere, first) = self._text, self._markers()
        opening = -1 if self._state in self._begun else len(text) - len(text.lstrip())
        initials = {marker[0] for marker in anywhere | first}
        for at in (at for at, character in enumerate(text) if character in initials):
            markers, rest = anywhere | first if at == opening else anywhere, text[at : at + 100]
            if not is_last and any(m != rest and m.startswith(rest) for m in markers):
                return at, "", ""
            if found := max((m for m in markers if rest.startswith(m)), key=len, default=""):
                return at, found, markers[found]
        return len(text), "", ""

    def _said(self, text: str) -> Iterator[Part]:
        kind: Any = "reasoning" if self._state == "reasoning" else "content"
        if text := text.lstrip() if self._trims and kind not in self._begun else text:
            self._begun.add(kind)
            yield Part(kind, text)

    def _calls(self, is_cut: bool) -> Iterator[Part]:
        text, calls, at = self._text, list[tuple[str, Any]](), 0
        head = re.compile(self._format.head, re.DOTALL)
        while found := head.search(text, at):
            try:
                more, end = self._calls_after(found)
            except (ValueError, SyntaxError, RecursionError, TypeError, AttributeError):
                # The call is broken, or its tool's schema is.
                at = found.end() + 1
                continue
            yield from self._said(text[: found.start()].rstrip())
            text, calls, at, self._trims = text[end:], calls + more, 0, True
        if is_cut:
            starts = "|".join([*map(re.escape, self._format.starts), head.pattern])
            begun = (found.start() for found in re.finditer(starts, text, re.DOTALL))
            cuts = (at for at in (0, *begun) if self._may_be_a_call(text[at : at + 200]))
            text = text[: next(cuts, None)].rstrip()
        yield from self._said(text.rstrip() if calls else text)
        for name, arguments in calls[: self._most_calls]:
            function = {"name": name, "arguments": arguments}
            # Mistral's templates want nine letters or digits.
            id = secrets.token_hex(5)[:9]
            yield Part("call", {"id": id, "type": "function", "function": function})

    def _may_be_a_call(self, text: str) -> bool:
        """Up to a tool's name, it has only the format's words, or their beginnings."""
        format, tools = self._format, self._tools
        lead = re.split("|".join(map(re.escape, tools)), text, maxsplit=1)[0]
        known = " ".join([*format.starts, *format.around, format.usual, "type function", *tools])
        return all(word in known for word in re.findall(r"\w+", lead))

    def _calls_after(self, head: re.Match[str]) -> tuple[list[tuple[str, Any]], int]:
        text, name, notation = head.string, head.groupdict().get("name"), self._format.notation
        if notation and name:
            value, end = notation.read(text, head.end(), self._tools.get(name, {}))
        else:
            value, end = JSON.raw_decode(text, len(text) - len(text[head.end() :].lstrip()))
        listed = value if isinstance(value, list) else [value]
        calls = [(name, value)] if name else list(map(_unwrapped, listed))
        tail = re.compile(self._format.tail).match(text, end)
        # With no marker before it, only its name and its keys tell a call from any other JSON.
        is_known = head[0] or (calls[0][0] in self._tools and value.keys() & _ARGUMENTS)
        if not (tail and calls and is_known and all(isinstance(a, dict) for _, a in calls)):
            raise ValueError("It is no call.")
        return calls, tail.end()


def _unwrapped(call: Any) -> tuple[str, Any]:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise ValueError("It is no call.")
    arguments = call.get("arguments", call.get("parameters", {}))
    return call["name"], JSON.decode(arguments) if isinstance(arguments, str) else arguments
