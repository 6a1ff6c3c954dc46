"""Reads training data from files or from Python, one checked record at a time."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_llm.data import nulls
from keras_llm.data.containers import lines, rows_of
from keras_llm.data.datafiles import Data, gathered
from keras_llm.data.filetypes import DataFile, starts_as_rows
from keras_llm.data.layouts import Record, record_of

PIECE = 2**14  # characters of a text file in one record


def read_records(
    data: Data, kind: str = "texts", columns: Mapping[str, str] = {}, verbatim: bool = False
) -> Iterator[Record]:
    """`kind` and `columns` are `record_of`'s. A `verbatim` text file keeps its blank lines."""
    with gathered(data) as source:
        features = getattr(source, "features", None)  # of a dataset from `datasets`
        schema = getattr(features, "arrow_schema", None)
        for index, item in enumerate(source):
            if isinstance(item, DataFile):
                yield from _of_file(item, kind, columns, verbatim)
                continue
            record = _checked(f"Row {index}", _as_row(item, kind, schema), kind, columns)
            turns = [*record.messages, *itertools.chain(*record.replies)]
            yield replace(record, has_nulls=schema is None and nulls.has_null_argument(turns))


def _as_row(item: Any, kind: str, schema: Any) -> Any:
    if schema is not None and isinstance(item, Mapping):
        return {
            **item,
            **{c.name: nulls.as_written(item[c.name], c.type) for c in schema if c.name in item},
        }
    if not isinstance(item, str):
        return item
    with contextlib.suppress(json.JSONDecodeError):
        if starts_as_rows(item) and isinstance(row := json.loads(item), dict):  # a line of JSONL
            return row
    return {"prompt" if kind == "prompts" else "text": item}


def _of_file(
    source: DataFile, kind: str, columns: Mapping[str, str], verbatim: bool
) -> Iterator[Record]:
    if source.kind == "text" and columns and starts_as_rows(source.start(), columns.values()):
        source = replace(source, kind="json")
    if source.kind != "text":
        records = (_checked(where, row, kind, columns) for where, row in rows_of(source))
        yield from (replace(record, folder=Path(source.name).parent) for record in records)
    elif kind == "texts":
        yield from _text_file(source, verbatim)
    else:
        raise ValueError(f"{source.name} is plain text. Give {kind} as JSONL, CSV or Parquet.")


def _checked(where: str, row: Any, kind: str, columns: Mapping[str, str]) -> Record:
    fields = dict(row) if isinstance(row, Mapping) else {}
    try:
        json.dumps(fields, ensure_ascii=False, default=lambda _: "").encode()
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
