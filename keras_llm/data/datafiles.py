"""Decides which files the data names, and says which it passes over."""

import contextlib
import itertools
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_llm.data import hub_datasets
from keras_llm.data.filetypes import (
    SUFFIXES,
    UNREADABLE_SUFFIXES,
    DataFile,
    data_file,
    suffix_of,
)
from keras_llm.data.folders import files_in, listed

Data = str | os.PathLike[str] | Iterable[Any]

_PATH_LIKE = re.compile(rf"{re.escape(os.sep)}|\w\.[a-z]{{2,6}}$")
_SAMPLE = 64  # items that show whether a list holds texts or names of files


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
                files += [data_file(file, file) for file in files_in(path, output, passed)]
            elif not path.exists() and suffix_of(path) not in SUFFIXES and hub_datasets.is_id(path):
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows.parquet")
                hub_datasets.download(path.as_posix(), copy)
                files.append(DataFile(path.as_posix(), copy, "parquet"))
            elif not path.exists():
                raise FileNotFoundError(f"{path} does not exist.")
            elif suffix_of(path) in UNREADABLE_SUFFIXES:
                raise ValueError(
                    f"{path} is a {suffix_of(path)} file. Give text, JSONL, JSON, CSV or Parquet."
                )
            else:
                files.append(data_file(path, path if path.is_file() else _spooled(path, stack)))
        _report(files, passed, verbose)
        yield files


def paths_of(data: Data) -> list[Path]:
    return [file.path for file in data] if isinstance(data, Files) else []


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
    suffixed = [item.lower().endswith(SUFFIXES) for item in items]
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


def _report(files: Files, passed: dict[str, list[Path]], verbose: bool) -> None:
    lines = [f"Reading {listed([file.name for file in files])}"]
    counts = Counter(file.path.resolve() for file in files)
    if repeated := [path for path, count in counts.items() if count > 1]:
        warnings.warn(f"Named more than once, and read as often: {listed(repeated)}", stacklevel=2)
    lines += [f"Passed over ({why}): {listed(paths)}" for why, paths in passed.items() if paths]
    if verbose:
        print(*lines, sep="\n", file=sys.stderr)
