"""Reads training data from files or from Python, one checked record at a time."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from keras_llm.support.files import read_text, refuse_lfs_pointer
from keras_llm.text.chat import OPTIONS
from keras_llm.text.chat_template import function_of
from keras_llm.training.datafiles import Data, DataFile, gathered, starts_as_rows

PIECE = 2**14  # characters of a text file in one record
MAX_ROW = 2**24


@dataclass(frozen=True)
class Record:
    """A text or a conversation.

    Attributes:
        where: Its file and line, for messages.
        text: A document, or a piece of one. `opens` and `closes` say which piece.
        messages: A conversation. Only those from `first_target` on are replies to learn.
        pair: The messages were given as a prompt and a completion in plain text.
        variables: The chat template's, such as `tools`.
        unread: Columns that look like a part of the conversation, and are none.
    """

    where: str
    text: str = ""
    opens: bool = True
    closes: bool = True
    messages: list[Any] = field(default_factory=list)
    first_target: int = 0
    pair: bool = False
    variables: dict[str, Any] = field(default_factory=dict)
    unread: tuple[str, ...] = ()


def read_records(data: Data) -> Iterator[Record]:
    with gathered(data) as source:
        warned = False
        for record in _records(source):
            if record.opens and not warned and (warned := starts_as_rows(record.text)):
                warnings.warn(
                    f"{record.where} looks like rows of JSON, and is read as plain text. For rows, "
                    "name a .jsonl file or pass dicts.",
                    stacklevel=2,
                )
            yield record


def _records(source: Iterable[Any]) -> Iterator[Record]:
    for index, item in enumerate(source):
        if isinstance(item, DataFile):
            yield from _json_file(item) if item.is_json else _text_file(item)
        else:
            yield _record(f"Row {index}", {"text": item} if isinstance(item, str) else item)


def _lines(source: DataFile, limit: int) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank. One longer than `limit` comes in parts."""
    refuse_lfs_pointer(source.path)
    number, fresh = 1, True
    with source.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while line := file.readline(limit):
            if re.search("[\0\udc80-\udcff]", line):
                raise ValueError(
                    f"{source.name}, line {number} is not UTF-8 text. Save the file as UTF-8."
                )
            if line.strip() or not fresh:
                yield number, line
            fresh = line.endswith("\n")
            number += fresh


def _text_file(source: DataFile) -> Iterator[Record]:
    """A file is one document."""
    piece, opens, where = "", True, source.name
    for number, line in _lines(source, PIECE):
        if len(piece) >= PIECE:
            yield Record(where, piece, opens, closes=False)
            piece, opens, where = "", False, f"{source.name}, line {number}"
        piece += line
    if piece:
        yield Record(where, piece.removesuffix("\n") + "\n", opens)


def _json_file(source: DataFile) -> Iterator[Record]:
    for index, (number, line) in enumerate(_lines(source, MAX_ROW)):
        if index == 0 and line.lstrip().startswith("["):
            yield from _json_array(source)
            return
        if index == 0 and line.strip() == "{":
            raise ValueError(
                f"{source.name} starts with an object over several lines. Give one row on each "
                "line, or an array of rows."
            )
        if len(line) == MAX_ROW:
            raise ValueError(
                f"{source.name}, line {number} is past the limit of {MAX_ROW:,} characters."
            )
        yield _record(f"{source.name}, line {number}", _parsed(line.rstrip(), source, number))


def _json_array(source: DataFile) -> Iterator[Record]:
    text = read_text(source.path)
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    number, start, end = 1, 0, text.index("[") + 1
    for row in _parsed(text, source, 1):  # parsed again, row by row, only to learn its line
        previous, start = start, gap.match(text, end).end()  # type: ignore[union-attr]
        number, end = number + text.count("\n", previous, start), decoder.raw_decode(text, start)[1]
        yield _record(f"{source.name}, line {number}", row)


def _parsed(text: str, source: DataFile, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        line, problem = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise ValueError(f"{source.name}, line {line} is not valid JSON: {problem}.") from error


def _record(where: str, row: Any) -> Record:
    fields = {k: v for k, v in row.items() if v is not None} if isinstance(row, Mapping) else {}
    try:
        json.dumps(fields, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{where} holds half of a surrogate pair, which is not text.") from error

    def conversation(turns: list[Any], *stray: str, **kind: Any) -> Record:
        unread, variables = tuple(filter(fields.get, stray)), _variables(where, fields)
        return Record(where, messages=turns, variables=variables, unread=unread, **kind)

    match fields:
        case {"messages": messages}:
            return conversation(_messages(where, "messages", messages), "system", "completion")
        case {"prompt": str(prompt), "completion": str(reply)}:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
            return conversation(turns, "system", pair=True)
        case {"prompt": list(prompt), "completion": list(reply)}:
            turns = _messages(where, "prompt", prompt) + _messages(where, "completion", reply)
            return conversation(turns, "system", first_target=len(prompt))
        case {"prompt": str(), "completion": list()} | {"prompt": list(), "completion": str()}:
            raise ValueError(f"{where}: prompt and completion must be two strings or two lists.")
        case {"text": str(text)}:
            return Record(where, text)
    found = ", ".join(f"{k} ({type(v).__name__})" for k, v in fields.items()) or "none of them"
    raise ValueError(
        f'{where} needs "text", "messages", or "prompt" and "completion" as strings. '
        f"It has {found}."
    )


def _messages(where: str, name: str, messages: Any) -> list[Any]:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"{where}: {name} must be a list of one or more messages.")
    roles = ("system", "developer", "user", "assistant", "tool")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in roles:
            raise ValueError(f"{where}: {name}[{index}] needs a role, one of {', '.join(roles)}.")
        content, calls = message.get("content"), message.get("tool_calls")
        if message.get("function_call") and not calls:
            raise ValueError(
                f"{where}: {name}[{index}] has a function_call. Give it in tool_calls."
            )
        if not isinstance(content, str) and not calls:
            raise ValueError(f"{where}: {name}[{index}] needs a string as its content.")
        if calls and not (isinstance(calls, list | tuple) and all(map(_is_call, calls))):
            raise ValueError(f"{where}: {name}[{index}] needs tool_calls to list named functions.")
        if message.get("weight") not in (None, 0, 1):
            raise ValueError(f"{where}: {name}[{index}] needs a weight of 0 or 1.")
    return list(messages)


def _is_call(call: Any) -> bool:
    function = function_of(call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def _variables(where: str, row: Mapping[str, Any]) -> dict[str, Any]:
    """Datasets often keep these as JSON text, because their fields differ from row to row."""
    found: dict[str, Any] = {}
    for name, kind in (("tools", list), ("documents", list), ("chat_template_kwargs", dict)):
        value = row.get(name) or kind()
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            value = json.loads(value) if isinstance(value, str) else value
        if not isinstance(value, kind):
            if name == "documents":  # a column of that name may be anything
                continue
            raise ValueError(f"{where}: {name} must be a {kind.__name__}, or one as JSON text.")
        found |= value if isinstance(value, dict) else {name: value} if value else {}
    if options := found.keys() & OPTIONS:
        raise ValueError(f"{where}: {options.pop()} cannot be set by a row.")
    return {name: value for name, value in found.items() if value is not None}
