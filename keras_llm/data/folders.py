"""Which of a folder's files are data."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_llm.checkpoints.adapters import adapter_files
from keras_llm.checkpoints.writer import checkpoint_files
from keras_llm.data.filetypes import KINDS, UNREADABLE_SUFFIXES, data_file, suffix_of
from keras_llm.text import tokenizer
from keras_llm.utils.links import place_of

_ABOUT = re.compile(
    r"(readme|licen[cs]e|changelog|notice|citation|contributing|datasheet|data(set)?[-_]?card"
    r"|dataset_(infos?|dict))(\..*)?"
    r"|(readme[-_]|licen[cs]e-).*\.(txt|md|rst)",
    re.IGNORECASE,
)
LOG_COLUMNS = ("step", "loss", "learning_rate", "tokens_per_second", "val_loss", "val_perplexity")
UNREADABLE = "a kind of file that is not read"
_OTHER, _LINKED = "another kind", "a link to a folder"


def files_in(folder: Path, output: Path | None, passed: dict[str, list[Path]]) -> list[Path]:
    left: dict[str, list[Path]] = defaultdict(list)
    found: dict[Path, Path] = {}  # by its real path, so that a link adds no copy
    for path in sorted(_walk(folder, output, left)):
        if found.setdefault(path.resolve(), path) != path:
            left["a link to a file that is read"].append(path)
    outside = [p for p in left[_LINKED] if not p.resolve().is_relative_to(folder.resolve())]
    for reason, paths in ((UNREADABLE, left[UNREADABLE]), (_LINKED, outside)):
        if paths:  # it may well be data
            raise ValueError(
                f"{folder} holds {reason}: {listed(paths)}. Move that away, or name the data to "
                "read: text, JSONL, JSON, CSV or Parquet."
            )
    files = list(found.values())
    about = [path for path in files if _ABOUT.fullmatch(path.name)]
    # Among documents a README is one more. Beside rows it only describes them.
    unread = [*left[_OTHER], *left["hidden"]] if about == files else []
    if unread or any(KINDS[suffix_of(path)] != "text" for path in files):
        files, left["about the data"] = [path for path in files if path not in about], about
    if not files:
        others = f" It has {listed(unread)}." if unread else ""
        kinds = ", ".join(KINDS)
        raise ValueError(f"{folder} is empty of data that can be read: {kinds}.{others}")
    for reason, paths in left.items():
        passed[reason] += paths
    return files


def _walk(folder: Path, output: Path | None, left: dict[str, list[Path]]) -> Iterator[Path]:
    products = _products(folder)
    for path in sorted(folder.iterdir()):
        suffix = suffix_of(path)
        if path.name.startswith((".", "__MACOSX", "~$")):
            left["hidden"].append(path)
        elif path in products or (output and place_of(path) == place_of(output)):
            left["part of a model or a run"].append(path)
        elif path.is_dir() and path.is_symlink():
            left[_LINKED].append(path)
        elif path.is_dir():
            yield from _walk(path, output, left)
        elif suffix in KINDS:
            if not path.is_file():
                raise FileNotFoundError(f"{path} is a broken link, or is not a plain file.")
            yield path
        elif suffix in UNREADABLE_SUFFIXES or (
            path.is_file() and data_file(path, path).kind == "json"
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


def listed(names: Sequence[Any], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more
