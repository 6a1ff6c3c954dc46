"""What kind of data a file holds, by its name or its start, and how it is opened."""

import bz2
import contextlib
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

KINDS = dict.fromkeys((".txt", ".md", ".rst"), "text") | {".parquet": "parquet"}
KINDS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "json") | {".csv": "csv", ".tsv": "csv"}
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
UNREADABLE_SUFFIXES = tuple(
    ".arrow .feather .avro .orc .pkl .sqlite .xlsx .xls .ods .docx .doc .pdf .zst .lz4 .zip .tar "
    ".tgz .7z .rar".split()
)
SUFFIXES = (*KINDS, *_OPENERS, *UNREADABLE_SUFFIXES)
_KEYS = ("text", "messages", "prompt", "completion", "conversations", "instruction", "chosen")


@dataclass(frozen=True)
class DataFile:
    """`name` is what the user calls it. `path` differs from that for the copy of a pipe."""

    name: str
    path: Path
    kind: str  # "text", "json", "csv" or "parquet"

    @contextlib.contextmanager
    def opened(self, errors: str) -> Iterator[IO[str]]:
        opener = _OPENERS.get(self.path.suffix.lower(), open)
        try:
            with opener(self.path, "rt", encoding="utf-8-sig", errors=errors) as file:
                yield file
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.name} is truncated or damaged: {error}") from error

    def start(self) -> str:
        with self.opened("replace") as file:
            return file.read(2**20)


def suffix_of(path: Path) -> str:
    """The suffix in lower case, ignoring compression: `.jsonl` for `a.jsonl.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def data_file(name: Path, path: Path) -> DataFile:
    file = DataFile(str(name), path, KINDS.get(suffix_of(name), "text"))
    is_plain_text = file.kind == "text" and suffix_of(name) not in (".md", ".rst")
    is_rows = is_plain_text and starts_as_rows(file.start())
    return replace(file, kind="json") if is_rows else file


def starts_as_rows(text: str, columns: Iterable[str] = _KEYS) -> bool:
    """Whether a text opens with a row of JSON that has one of `columns`."""
    row = rf'\s*(\[\s*)?\{{.*?"({"|".join(map(re.escape, columns))})"\s*:'
    if not (found := re.match(row, text, re.DOTALL | re.IGNORECASE)):
        return False
    try:
        json.JSONDecoder().raw_decode(text, text.index("{"))
    except json.JSONDecodeError as error:  # the text may be only the start of a long row
        return error.pos >= found.end()
    except RecursionError:
        return False
    return True
