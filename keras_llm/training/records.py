"""Reads training data from files or from Python, one checked record at a time."""

from __future__ import annotations

import itertools
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keras_llm.training.containers import lines, rows_of
from keras_llm.training.datafiles import Data, DataFile, gathered, starts_as_rows
from keras_llm.training.layouts import Record, record_of

PIECE = 2**14  # characters of a text file in one record


def read_records(
    data: Data, kind: str = "texts", columns: Mapping[str, str] = {}, verbatim: bool = False
) -> Iterator[Record]:
    """`kind` and `columns` are `record_of`'s. A `verbatim` text file keeps its blank lines."""
    with gathered(data) as source:
        warned = False
        for record in _records(source, kind, columns, verbatim):
            if record.opens and not warned and (warned := starts_as_rows(record.text)):
                warnings.warn(
                    f"{record.where} looks like rows of JSON, and is read as plain text. For rows, "
                    "name a .jsonl file or pass dicts.",
                    stacklevel=2,
                )
            yield record


def _records(
    source: Iterable[Any], kind: str, columns: Mapping[str, str], verbatim: bool
) -> Iterator[Record]:
    for index, item in enumerate(source):
        if not isinstance(item, DataFile):
            name = "prompt" if kind == "prompts" else "text"
            yield _checked(
                f"Row {index}", {name: item} if isinstance(item, str) else item, kind, columns
            )
            continue
        records = _of_file(item, kind, columns, verbatim)
        try:
            first = list(itertools.islice(records, 1))
        except (ValueError, ImportError) as error:
            if not item.incidental:
                raise
            warnings.warn(f"Passed over: {error}", stacklevel=2)
        else:
            yield from itertools.chain(first, records)


def _of_file(
    source: DataFile, kind: str, columns: Mapping[str, str], verbatim: bool
) -> Iterator[Record]:
    if source.kind != "text":
        yield from (_checked(where, row, kind, columns) for where, row in rows_of(source))
    elif kind == "texts":
        yield from _text_file(source, verbatim)
    else:
        raise ValueError(f"{source.name} is plain text. Give {kind} as JSONL, CSV or Parquet.")


def _checked(where: str, row: Any, kind: str, columns: Mapping[str, str]) -> Record:
    fields = dict(row) if isinstance(row, Mapping) else {}
    try:
        json.dumps(fields, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{where} holds half of a surrogate pair, which is not text.") from error
    return record_of(where, row, kind, columns)


def _text_file(source: DataFile, verbatim: bool) -> Iterator[Record]:
    """A file is one document."""
    piece, opens, where = "", True, source.name
    for number, line in lines(source, PIECE, blanks=verbatim):
        if len(piece) >= PIECE:
            yield Record(where, piece, opens, closes=False)
            piece, opens, where = "", False, f"{source.name}, line {number}"
        piece += line
    if piece:
        yield Record(where, piece if verbatim else piece.removesuffix("\n") + "\n", opens)
