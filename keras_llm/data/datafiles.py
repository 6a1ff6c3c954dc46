"""Decides which files the data names, and says which it passes over."""

import bz2
import contextlib
import gzip
import itertools
import json
import lzma
import os
import re
import shutil
import sys
import tempfile
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from keras_llm.checkpoints.adapters import adapter_files
from keras_llm.checkpoints.writer import checkpoint_files
from keras_llm.data import hub_datasets
from keras_llm.text import tokenizer
from keras_llm.utils.links import place_of

Data = str | os.PathLike[str] | Iterable[Any]

_KINDS = dict.fromkeys((".txt", ".md", ".rst"), "text") | {".parquet": "parquet"}
_KINDS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "json") | {".csv": "csv", ".tsv": "csv"}
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNREADABLE_SUFFIXES = tuple(
    ".arrow .feather .avro .orc .pkl .sqlite .xlsx .xls .ods .docx .doc .pdf .zst .lz4 .zip .tar "
    ".tgz .7z .rar".split()
)
_SUFFIXES = (*_KINDS, *_OPENERS, *_UNREADABLE_SUFFIXES)
_ABOUT = re.compile(
    r"(readme|licen[cs]e|changelog|notice|citation|contributing|datasheet|data(set)?[-_]?card"
    r"|dataset_(infos?|dict))(\..*)?"
    r"|(readme[-_]|licen[cs]e-).*\.(txt|md|rst)",
    re.IGNORECASE,
)
_KEYS = ("text", "messages", "prompt", "completion", "conversations", "instruction", "chosen")
_PATH_LIKE = re.compile(rf"{re.escape(os.sep)}|\w\.[a-z]{{2,6}}$")
LOG_COLUMNS = ("step", "loss", "learning_rate", "tokens_per_second", "val_loss", "val_perplexity")
_SAMPLE = 64  # items that show whether a list holds texts or names of files
UNREADABLE = "a kind of file that is not read"
_OTHER, _LINKED = "another kind", "a link to a folder"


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


class Files(list[DataFile]):
    """The files that `gathered` has found. It passes these through unchanged."""


@contextlib.contextmanager
def gathered(
    data: Data, output: Path | None = None, verbose: bool = False
) -> Iterator[Files | Iterable[Any]]:
    """The files that `data` names, outside `output`; or else its rows."""
    if isinstance(data, Files):
        yield data
        return
    rows, names = _rows_or_names(data)
    if not names:
        yield rows
        return
    files, passed = Files(), defaultdict[str, list[Path]](list)
    with contextlib.ExitStack() as stack:
        for path in (Path(name).expanduser() for name in names):
            if path.is_dir():
                files += [_named(file, file) for file in _files_in(path, output, passed)]
            elif not path.exists() and _suffix(path) not in _SUFFIXES and hub_datasets.is_id(path):
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows.parquet")
                hub_datasets.download(path.as_posix(), copy)
                files.append(DataFile(path.as_posix(), copy, "parquet"))
            elif not path.exists():
                raise FileNotFoundError(f"{path} does not exist.")
            elif _suffix(path) in _UNREADABLE_SUFFIXES:
                raise ValueError(
                    f"{path} is a {_suffix(path)} file. Give text, JSONL, JSON, CSV or Parquet."
                )
            else:
                files.append(_named(path, path if path.is_file() else _spooled(path, stack)))
        _report(files, passed, verbose)
        yield files


def paths_of(data: Data) -> list[Path]:
    return [file.path for file in data] if isinstance(data, Files) else []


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


def _rows_or_names(data: Any) -> tuple[Iterable[Any], list[Any]]:
    if isinstance(data, str | os.PathLike):
        return (), [data]
    # A table would give the names of its columns.
    if isinstance(data, Mapping) or not isinstance(data, Iterable) or hasattr(data, "columns"):
        raise TypeError(
            f"The data is a {type(data).__name__}, but must be a path or an iterable of rows. Of "
            'a dataset with splits, pass dataset["train"]; of a table, table.to_dict("records").'
        )
    if not isinstance(data, Iterator) and not hasattr(data, "__len__"):
        return data, []  # a stream, whose start may not come twice
    first = list(itertools.islice(data, _SAMPLE))
    rows = itertools.chain(first, data) if isinstance(data, Iterator) else data
    if not _are_names(first):
        return rows, []
    names = list(rows)
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise TypeError("The data mixes paths and rows. Give either.")
    return (), sorted(names, key=os.fspath) if isinstance(data, set | frozenset) else names


def _are_names(items: Sequence[Any]) -> bool:
    """A string in a list is a text, unless the list reads as one of files."""
    if any(isinstance(item, os.PathLike) for item in items):
        return True
    if not items or not all(isinstance(item, str) and "\n" not in item for item in items):
        return False
    exists = [bool(item.strip("./")) and os.path.exists(os.path.expanduser(item)) for item in items]  # noqa: PTH110, PTH111
    suffixed = [item.lower().endswith(_SUFFIXES) for item in items]
    sure = sum(e and (s or os.sep in i) for e, s, i in zip(exists, suffixed, items, strict=True))
    all_files = all(e or s for e, s in zip(exists, suffixed, strict=True))
    words = not any(" " in item for item in items)
    shaped = all(_PATH_LIKE.search(item) and "://" not in item for item in items)
    placed = all(item.endswith(os.sep) or _in_a_folder(item) for item in items)
    return all_files or placed or 2 * sure >= len(items) or (words and (any(exists) or shaped))


def _in_a_folder(name: str) -> bool:
    folder = name.rpartition(os.sep)[0]
    return bool(folder) and os.path.isdir(os.path.expanduser(folder))  # noqa: PTH111, PTH112


def _spooled(pipe: Path, stack: contextlib.ExitStack) -> Path:
    """A pipe can be read only once."""
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "piped")
    with pipe.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy


def _suffix(path: Path) -> str:
    """The suffix in lower case, ignoring compression: `.jsonl` for `a.jsonl.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def _named(name: Path, path: Path) -> DataFile:
    file = DataFile(str(name), path, _KINDS.get(_suffix(name), "text"))
    is_plain_text = file.kind == "text" and _suffix(name) not in (".md", ".rst")
    is_rows = is_plain_text and starts_as_rows(file.start())
    return replace(file, kind="json") if is_rows else file


def _files_in(folder: Path, output: Path | None, passed: dict[str, list[Path]]) -> list[Path]:
    left: dict[str, list[Path]] = defaultdict(list)
    found: dict[Path, Path] = {}  # by its real path, so that a link adds no copy
    for path in sorted(_walk(folder, output, left)):
        if found.setdefault(path.resolve(), path) != path:
            left["a link to a file that is read"].append(path)
    outside = [p for p in left[_LINKED] if not p.resolve().is_relative_to(folder.resolve())]
    for reason, paths in ((UNREADABLE, left[UNREADABLE]), (_LINKED, outside)):
        if paths:  # it may well be data
            raise ValueError(
                f"{folder} holds {reason}: {_listed(paths)}. Move that away, or name the data to "
                "read: text, JSONL, JSON, CSV or Parquet."
            )
    files = list(found.values())
    about = [path for path in files if _ABOUT.fullmatch(path.name)]
    # Among documents a README is one more. Beside rows it only describes them.
    unread = [*left[_OTHER], *left["hidden"]] if about == files else []
    if unread or any(_KINDS[_suffix(path)] != "text" for path in files):
        files, left["about the data"] = [path for path in files if path not in about], about
    if not files:
        others = f" It has {_listed(unread)}." if unread else ""
        kinds = ", ".join(_KINDS)
        raise ValueError(f"{folder} is empty of data that can be read: {kinds}.{others}")
    for reason, paths in left.items():
        passed[reason] += paths
    return files


def _walk(folder: Path, output: Path | None, left: dict[str, list[Path]]) -> Iterator[Path]:
    products = _products(folder)
    for path in sorted(folder.iterdir()):
        suffix = _suffix(path)
        if path.name.startswith((".", "__MACOSX", "~$")):
            left["hidden"].append(path)
        elif path in products or (output and place_of(path) == place_of(output)):
            left["part of a model or a run"].append(path)
        elif path.is_dir() and path.is_symlink():
            left[_LINKED].append(path)
        elif path.is_dir():
            yield from _walk(path, output, left)
        elif suffix in _KINDS:
            if not path.is_file():
                raise FileNotFoundError(f"{path} is a broken link, or is not a plain file.")
            yield path
        elif suffix in _UNREADABLE_SUFFIXES or (
            path.is_file() and _named(path, path).kind == "json"
        ):
            left[UNREADABLE].append(path)
        else:
            left[_OTHER].append(path)


def is_log(path: Path) -> bool:
    """Whether it is a training run's own."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return ",".join(LOG_COLUMNS).encode() in file.readline(1024)


def _products(folder: Path) -> set[Path]:
    names = [*tokenizer.FILES, *tokenizer.FALLBACK_FILES] if tokenizer.has_tokenizer(folder) else []
    names += ["log.csv"] if is_log(folder / "log.csv") else []
    names += ["checkpoint"] if (folder / "checkpoint" / "tokens.bin").is_file() else []
    if (folder / "model.onnx").is_file():  # an export, with or without its page
        names += ["config.json", "generation_config.json", "web.json"]
    return {*checkpoint_files(folder), *adapter_files(folder), *(folder / n for n in names)}


def _report(files: Files, passed: dict[str, list[Path]], verbose: bool) -> None:
    lines = [f"Reading {_listed([file.name for file in files])}"]
    counts = Counter(file.path.resolve() for file in files)
    if repeated := [path for path, count in counts.items() if count > 1]:
        warnings.warn(f"Named more than once, and read as often: {_listed(repeated)}", stacklevel=2)
    lines += [f"Passed over ({why}): {_listed(paths)}" for why, paths in passed.items() if paths]
    if verbose:
        print(*lines, sep="\n", file=sys.stderr)


def _listed(names: Sequence[Any], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
