"""Finds the tool calls in a reply's text."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_llm.text.chat.notations import JSON
from keras_llm.text.chat.reply_formats import ReplyFormat
from keras_llm.text.chat.schemas import Schema

_ARGUMENTS = {"arguments", "parameters"}
BROKEN = ValueError, SyntaxError, RecursionError, TypeError, AttributeError  # a call, or its schema


def new_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates want nine letters or digits


class Found(NamedTuple):
    """A call, and where it lies. Those that one list holds all lie where that does."""

    name: str
    arguments: Any
    start: int
    end: int

    def message(self, id: str) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": id, "type": "function", "function": function}


@dataclass(frozen=True)
class CallParser:
    """`tools` has each one's parameters. With `is_enforced`, a grammar wrote the calls."""

    format: ReplyFormat
    tools: Mapping[str, Schema]
    is_enforced: bool

    @property
    def head(self) -> re.Pattern[str]:
        return re.compile(self.format.head, re.DOTALL)

    def parse(self, reply: str, start: int, is_cut: bool) -> tuple[list[Found], int]:
        """The whole calls from `start` on, and where one begins that `is_cut`, or else the end."""
        text, calls, at = reply[start:], list[Found](), 0
        while found := self.head.search(text, at):
            try:
                more, end = self.calls_after(found)
            except BROKEN:
                at = found.end() + 1
                continue
            calls += [Found(*call, start + found.start(), start + end) for call in more]
            text, start, at = text[end:], start + end, 0
        starts = "|".join([*map(re.escape, self.format.starts), self.format.head])
        begun = (found.start() for found in re.finditer(starts, text, re.DOTALL))
        cuts = (at for at in (0, *begun) if is_cut and self._may_be_a_call(text[at : at + 200]))
        return calls, start + next(cuts, len(text))

    def _may_be_a_call(self, text: str) -> bool:
        """Up to a tool's name, it has only the format's words, or their beginnings."""
        format, tools = self.format, self.tools
        lead = re.split("|".join(map(re.escape, tools)), text, maxsplit=1)[0]
        known = " ".join([*format.starts, *format.around, format.usual, "type function", *tools])
        return all(word in known for word in re.findall(r"\w+", lead))

    def calls_after(
        self, head: re.Match[str], needs_tail: bool = True
    ) -> tuple[list[tuple[str, Any]], int]:
        """Each one's name and arguments, and where they end. If none is there, one of `BROKEN`."""
        text, name, notation = head.string, head.groupdict().get("name"), self.format.notation
        if notation and name:
            value, end = notation.read(text, head.end(), self.tools.get(name, {}), self.is_enforced)
        else:
            value, end = JSON.raw_decode(text, len(text) - len(text[head.end() :].lstrip()))
        listed = value if isinstance(value, list) else [value]
        calls = [(name, value)] if name else list(map(_unwrapped, listed))
        tail = re.compile(self.format.tail if needs_tail else "").match(text, end)
        # With no marker before it, only its name and its keys tell a call from any other JSON.
        is_known = head[0] or (calls[0][0] in self.tools and value.keys() & _ARGUMENTS)
        if not (tail and calls and is_known and all(isinstance(a, dict) for _, a in calls)):
            raise ValueError("It is no call.")
        return calls, tail.end()


def _unwrapped(call: Any) -> tuple[str, Any]:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise ValueError("It is no call.")
    arguments = call.get("arguments", call.get("parameters"))
    if arguments in (None, ""):
        return call["name"], {}
    return call["name"], JSON.decode(arguments) if isinstance(arguments, str) else arguments
