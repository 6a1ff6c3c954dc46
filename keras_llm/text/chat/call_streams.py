"""Gives out a tool call's arguments as JSON, while the model is still writing them.

What has arrived is closed off, with a mark where it stops, and read as a whole call. The JSON up
to that mark can no longer change.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from keras_llm.text.chat import schemas
from keras_llm.text.chat.tool_calls import BROKEN, CallParser, Found, new_id

_MARK, _RAW = "\ufdd1", '<|"|>'  # a noncharacter, and Gemma's quote
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_PIECE = re.compile(
    r"""<\|"\|>.*?<\|"\|> | "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+'
    | (?P<quote><\|"\|>|["']) | [][{}(),]""",
    re.DOTALL | re.VERBOSE,
)
_WHOLE_CHARACTERS = re.compile(
    r"(?:[^\\]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4}|\\[^u])*+", re.DOTALL
)
_READINGS = 64  # a call is read again once it is longer by this part, so the time stays linear


class CallDelta(NamedTuple):
    """A call opens with its id and name, has pieces of its arguments, and closes if it is whole."""

    kind: Literal["open", "arguments", "close"]
    text: str = ""
    id: str = ""


class CallStream:
    """A call that is cut or broken never closes, and its arguments are never valid JSON."""

    def __init__(self, parser: CallParser, most_calls: int | None) -> None:
        self._parser, self._most_calls = parser, most_calls
        self._closed: list[str] = []  # their ids
        self._id = self._name = self._sent = ""  # of the call that is open
        self._at = self._read = 0  # where the next call is sought, and how far the text was read

    def push(self, reply: str, start: int, is_last: bool = False) -> Iterator[CallDelta]:
        """The calls begin at `start`."""
        self._at = max(self._at, start)
        if not is_last and len(reply) - self._read < (self._read - self._at) // _READINGS:
            return
        self._read = len(reply)
        while (head := self._parser.head.search(reply[self._at :])) and self._has_room():
            try:
                calls, end = self._parser.calls_after(head)
            except BROKEN:
                yield from self._so_far(head)
                return
            self._at += end
            for call in calls[: self._most_calls and self._most_calls - len(self._closed)]:
                yield from self._whole(*call)

    def finish(self, calls: Sequence[Found]) -> tuple[list[CallDelta], list[str]]:
        """What is left to give of all the reply's `calls`, and their ids."""
        deltas, given = list[CallDelta](), len(self._closed)
        for call in calls[given:]:
            deltas += self._whole(call.name, call.arguments)
        return deltas, self._closed

    def _has_room(self) -> bool:
        return self._most_calls is None or len(self._closed) < self._most_calls

    def _whole(self, name: str, arguments: Any) -> Iterator[CallDelta]:
        text = json.dumps(arguments, ensure_ascii=False)
        if name != self._name or not text.startswith(self._sent):  # as when a key comes twice
            self._id = ""
        yield from self._more(name, text)
        self._closed.append(self._id)
        self._id = self._name = self._sent = ""
        yield CallDelta("close")

    def _more(self, name: str, text: str) -> Iterator[CallDelta]:
        if not self._id:
            self._id, self._name, self._sent = new_id(), name, ""
            yield CallDelta("open", name, self._id)
        if name == self._name and text.startswith(self._sent) and text != self._sent:
            new, self._sent = text[len(self._sent) :], text
            yield CallDelta("arguments", new)

    def _so_far(self, head: re.Match[str]) -> Iterator[CallDelta]:
        """Stream what is settled of an unfinished call. Of a list of calls, only the first."""
        notation, text = self._parser.format.notation, head.string[head.end() :]
        closed = self._closed_pairs(head) if notation and notation.pair else _closed_brackets(text)
        again = self._parser.head.match(head.string[: head.end()] + closed, head.start())
        try:
            if not (text and again):  # the name may go on
                return
            (name, arguments), *_ = self._parser.calls_after(again, needs_tail=False)[0]
        except BROKEN:
            return
        settled, mark, _ = json.dumps(arguments, ensure_ascii=False).partition(_MARK)
        if _MARK not in name:
            yield from self._more(name, settled if mark else settled.rstrip("]}"))

    def _closed_pairs(self, head: re.Match[str]) -> str:
        """Between tags, only a value that is sure to be a string can be given before its end."""
        notation, text = self._parser.format.notation, head.string[head.end() :]
        assert notation and notation.pair
        ending = notation.after_value.rstrip()
        closed = _without_start_of(ending, text) + _MARK + ending
        pairs = [*re.finditer(notation.pair, closed, re.DOTALL)]
        if not pairs or _MARK not in pairs[-1][2]:
            return text
        parameters = self._parser.tools.get(head["name"], {})
        schema = schemas.property_of(parameters, pairs[-1][1])
        is_string = schemas.types_of(schema, parameters) - {"null"} == {"string"}
        is_json = self._parser.is_enforced and schemas.plain_string(schema, parameters) is None
        may_be_null = len(pairs[-1][2].removesuffix(_MARK).strip()) <= len("null")
        return closed if is_string and not (is_json or may_be_null) else text


def _closed_brackets(text: str) -> str:
    """Complete partial JSON: close an open string or cut at the last comma, and add brackets."""
    closing, at_comma = "", (0, "")
    for piece in _PIECE.finditer(text):
        if quote := piece["quote"]:
            rest = text[piece.end() :]
            whole = _WHOLE_CHARACTERS.findall(rest)[0]
            rest = _without_start_of(_RAW, rest) if quote == _RAW else whole
            return text[: piece.end()] + rest + _MARK + quote + closing
        if piece[0] in _CLOSING:
            closing = _CLOSING[piece[0]] + closing
        elif piece[0] == ",":
            at_comma = piece.start(), closing
        elif piece[0] in _CLOSING.values() and not (closing := closing[1:]):
            break
    return text[: at_comma[0]] + at_comma[1]


def _without_start_of(marker: str, text: str) -> str:
    starts = (marker[:size] for size in range(len(marker) - 1, 0, -1))
    return text.removesuffix(next((start for start in starts if text.endswith(start)), ""))
