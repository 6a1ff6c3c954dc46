"""The rows of a file in JSONL, JSON, CSV or Parquet, each with its place for messages."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_llm.data.filetypes import DataFile
from keras_llm.data.nulls import as_written
from keras_llm.utils import extras
from keras_llm.utils.files import MAX_TEXT_BYTES, refuse_lfs_pointer

MAX_ROW = 2**24
Rows = Iterator[tuple[str, Any]]
_SEPARATORS = ",;\t|"
_OF_A_MESSAGE = {"role", "content"}, {"role", "tool_calls"}, {"from", "value"}


def rows_of(source: DataFile) -> Rows:
    return {"json": _json_file, "csv": _table, "parquet": _parquet}[source.kind](source)


def lines(source: DataFile, limit: int, blanks: bool = False) -> Iterator[tuple[int, str]]:
    """The numbered lines, with `blanks` or without. One longer than `limit` comes in parts."""
    refuse_lfs_pointer(source.path)
    number, fresh = 1, True
    with source.opened("surrogateescape") as file:
        while line := file.readline(limit):
            if re.search("[\0\udc80-\udcff]", line):
                raise ValueError(
                    f"{source.name}, line {number} is not UTF-8 text. Save the file as UTF-8."
                )
            line = line.removeprefix("\ufeff") if fresh else line  # of files that `cat` joined
            if blanks or line.strip() or not fresh:
                yield number, line
            fresh = line.endswith("\n")
            number += fresh


def _json_file(source: DataFile) -> Rows:
    for index, (number, line) in enumerate(lines(source, MAX_ROW)):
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
        yield f"{source.name}, line {number}", _parsed(line.rstrip(), source, number)


def _json_array(source: DataFile) -> Rows:
    parts, size = [], 0
    for _, line in lines(source, MAX_ROW, blanks=True):
        parts.append(line)
        if (size := size + len(line)) > MAX_TEXT_BYTES:
            raise ValueError(
                f"{source.name} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB for a "
                "JSON array. Give one row on each line."
            )
    text = "".join(parts)
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    number, start, end = 1, 0, text.index("[") + 1
    for row in _parsed(text, source, 1):  # parsed again, row by row, only to learn its line
        previous, start = start, gap.match(text, end).end()  # type: ignore[union-attr]
        number, end = number + text.count("\n", previous, start), decoder.raw_decode(text, start)[1]
        yield f"{source.name}, line {number}", row


def _parsed(text: str, source: DataFile, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        line, problem = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise ValueError(f"{source.name}, line {line} is not valid JSON: {problem}.") from error


def _table(source: DataFile) -> Rows:
    """The rows of a CSV or TSV file. The separator is inferred from the header."""
    numbered = lines(source, MAX_ROW, blanks=True)
    skipped, header = next(((n, line) for n, line in numbered if line.strip()), (0, ""))
    if stated := re.fullmatch(r"sep=(.)\s*", header):  # as Excel can write it
        skipped, header = next(numbered, (0, ""))
    bare = re.sub('"[^"]*"', "", header)
    usual = "\t" if ".tsv" in Path(source.name.lower()).suffixes else ","  # for a single column
    separator = stated[1] if stated else max(usual + _SEPARATORS, key=bare.count)
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    rest = (line for _, line in numbered)
    dialect: Any = {"delimiter": separator, "skipinitialspace": f"{separator} " in bare}
    reader, where = csv.reader(itertools.chain([header], rest), strict=True, **dialect), source.name
    try:
        names = [name.strip() for name in next(reader, [])]
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise ValueError(f"{source.name} has two columns named {twice}.")
        while True:
            where = f"{source.name}, line {skipped + reader.line_num}"
            if (cells := next(reader, None)) is None:
                return
            if len(cells) != len(names) and "".join(cells).strip():
                raise ValueError(
                    f"{where} has {len(cells)} cells, and the header has {len(names)}. Put a cell "
                    f"that holds {separator!r} in double quotes."
                )
            if "".join(cells).strip():
                yield where, dict(zip(names, map(_cell, cells), strict=True))
    except csv.Error as error:
        raise ValueError(f"{where} is not valid CSV: {error}. Check its quotes.") from error


def _cell(text: str) -> Any:
    """A list of messages in JSON is parsed. Any other cell stays text."""
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        if re.match(r"\s*\[\s*\{", text) and any(map(_is_message, listed := json.loads(text))):
            return listed
    return text


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(keys <= item.keys() for keys in _OF_A_MESSAGE)


def _parquet(source: DataFile) -> Rows:
    extras.require("data", f"Reading {source.name}", "pyarrow")
    import pyarrow.parquet

    refuse_lfs_pointer(source.path)
    try:
        with pyarrow.parquet.ParquetFile(source.path) as file:
            stored = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            columns = list(file.schema_arrow)
            rows = ({c.name: as_written(row[c.name], c.type) for c in columns} for row in stored)
            yield from ((f"{source.name}, row {index}", row) for index, row in enumerate(rows))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{source.name} is not a whole Parquet file: {error}") from error
