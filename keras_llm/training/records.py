"""Reads training data from files or from Python, one checked record at a time."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keras_llm.files import read_text, refuse_lfs_pointer

Data = str | os.PathLike[str] | Iterable[Any]

JSON_SUFFIXES, TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".txt", ".md", ".rst")
_OTHER_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".xlsx", ".pdf")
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
    """

    where: str
    text: str = ""
    opens: bool = True
    closes: bool = True
    messages: list[Any] = field(default_factory=list)
    first_target: int = 0
    pair: bool = False


def read_records(data: Data) -> Iterator[Record]:
    if (files := files_of(data)) is not None:
        for path in files:
            yield from (
                _json_file(path) if path.suffix.lower() in JSON_SUFFIXES else _text_file(path)
            )
    elif isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            f"The data is a {type(data).__name__}, but must be a path or an iterable of rows. Of "
            'a dataset with splits, pass one: dataset["train"].'
        )
    else:
        for index, row in enumerate(data):
            yield _record(f"Row {index}", {"text": row} if isinstance(row, str) else row)


def files_of(data: Data) -> list[Path] | None:
    """The files that `data` names, or None if it is itself the rows."""
    given: Any = [Path(data)] if isinstance(data, str | os.PathLike) else data
    if not isinstance(given, list | tuple) or not given or not all(map(_is_path, given)):
        return None
    files, known = [], JSON_SUFFIXES + TEXT_SUFFIXES
    for path in (Path(item).expanduser() for item in given):
        if path.is_dir():
            files += sorted(p for p in path.rglob("*") if p.suffix.lower() in known and p.is_file())
        elif not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        elif path.suffix.lower() in _OTHER_SUFFIXES:
            raise ValueError(f"{path} is a {path.suffix} file. Give text, JSONL or a JSON array.")
        else:
            files.append(path)
    return files


def _is_path(item: Any) -> bool:
    """In a list, a string is a text, unless it is the name of a data file."""
    if isinstance(item, str):
        return item.endswith(JSON_SUFFIXES + TEXT_SUFFIXES) and os.path.isfile(item)  # noqa: PTH113
    return isinstance(item, os.PathLike)


def _lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank. One longer than `limit` comes in parts."""
    refuse_lfs_pointer(path)
    number, fresh = 1, True
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while line := file.readline(limit):
            if re.search("[\0\udc80-\udcff]", line):
                raise ValueError(
                    f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8."
                )
            if line.strip() or not fresh:
                yield number, line
            fresh = line.endswith("\n")
            number += fresh


def _text_file(path: Path) -> Iterator[Record]:
    """A file is one document."""
    piece, opens, where = "", True, str(path)
    for number, line in _lines(path, PIECE):
        if len(piece) >= PIECE:
            yield Record(where, piece, opens, closes=False)
            piece, opens, where = "", False, f"{path}, line {number}"
        piece += line
    if piece:
        yield Record(where, piece.removesuffix("\n") + "\n", opens)


def _json_file(path: Path) -> Iterator[Record]:
    for index, (number, line) in enumerate(_lines(path, MAX_ROW)):
        if index == 0 and line.lstrip().startswith("["):
            yield from _json_array(path)
            return
        if len(line) == MAX_ROW:
            raise ValueError(f"{path}, line {number} is past the limit of {MAX_ROW:,} characters.")
        yield _record(f"{path}, line {number}", _parsed(line.rstrip(), path, number))


def _json_array(path: Path) -> Iterator[Record]:
    text = read_text(path)
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    number, start, end = 1, 0, text.index("[") + 1
    for row in _parsed(text, path, 1):  # parsed again, row by row, only to learn its line
        previous, start = start, gap.match(text, end).end()  # type: ignore[union-attr]
        number, end = number + text.count("\n", previous, start), decoder.raw_decode(text, start)[1]
        yield _record(f"{path}, line {number}", row)


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        line, problem = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise ValueError(f"{path}, line {line} is not valid JSON: {problem}.") from error


def _record(where: str, row: Any) -> Record:
    fields = {k: v for k, v in row.items() if v is not None} if isinstance(row, Mapping) else {}
    try:
        json.dumps(fields, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{where} holds half of a surrogate pair, which is not text.") from error
    match fields:
        case {"messages": messages}:
            return Record(where, messages=_messages(where, "messages", messages))
        case {"prompt": str(prompt), "completion": str(reply)}:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
            return Record(where, messages=turns, pair=True)
        case {"prompt": list(prompt), "completion": list(reply)}:
            turns = _messages(where, "prompt", prompt) + _messages(where, "completion", reply)
            return Record(where, messages=turns, first_target=len(prompt))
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
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f"{where}: {name}[{index}] needs a string as its content.")
    return list(messages)
