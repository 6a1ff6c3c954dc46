"""Reading the small files of a checkpoint, and writing files without risking earlier ones."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_TEXT_BYTES = 256 * 2**20


def cache_folder() -> Path:
    """For what can be made again, such as compiled programs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "keras_llm"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
                "folder, or load the model by its Hub id."
            )


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def staged(folder: Path, supersedes: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty directory whose files move into `folder` once all of them are written.

    Files that match a pattern in `supersedes` are removed then; all others stay. After an error
    or an interrupt, `folder` is as it was.
    """
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, earlier = scratch / "new", scratch / "earlier"
    try:
        new.mkdir()
        earlier.mkdir()
        yield new
        stale = {path.name for pattern in supersedes for path in folder.glob(pattern)}
        _swap(folder, new, earlier, stale)
    except BaseException:
        if not any(earlier.glob("*")):  # should the roll-back itself fail, keep the only copy
            shutil.rmtree(scratch)
        if created and not any(folder.iterdir()):
            folder.rmdir()
        raise
    shutil.rmtree(scratch)


def _swap(folder: Path, new: Path, earlier: Path, stale: set[str]) -> None:
    incoming = {path.name for path in new.iterdir()}
    outgoing = {name for name in incoming | stale if (folder / name).exists()}
    if directories := [name for name in outgoing if (folder / name).is_dir()]:
        raise IsADirectoryError(f"{folder / directories[0]} is a folder, where a file is to go.")
    if len(incoming | outgoing) == 1:
        outgoing = set()  # one rename replaces one file atomically
    moves = [(folder / name, earlier / name) for name in sorted(outgoing)]
    moves += [(new / name, folder / name) for name in sorted(incoming)]
    done = []
    try:
        for source, target in moves:
            done.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(done if len(moves) > 1 else []):
            if not source.exists():
                target.replace(source)
        raise
