"""Replaces several files of a folder as one step, which can be undone even after a kill."""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from keras_llm.utils.links import in_real_folder, stays_inside, write_target

SCRATCH = ".writing-"
JOURNAL = "journal"


@dataclass(frozen=True)
class _Change:
    """`incoming` becomes `target`, whose content waits in `backup`. A removal has no `incoming`."""

    target: Path
    incoming: Path | None
    backup: Path
    linked: bool


@dataclass(frozen=True)
class Swap:
    """`folder` has no symlink in it, and holds `scratch`. Names are relative to it."""

    folder: Path
    scratch: Path

    def apply(self, new: Path, written: Collection[str], removed: Collection[str]) -> None:
        changes = {name: self._change(new, name, name in written) for name in [*removed, *written]}
        try:
            for name, change in changes.items():
                self._prepare(new / name, change)
            if len(written) == 1 and not removed:  # one rename is atomic
                self._move_in(changes.values())
                return
            present = [name for name, change in changes.items() if os.path.lexists(change.target)]
            entry = [new.relative_to(self.folder).as_posix(), [*written], [*removed], present]
            (draft := self.scratch / "draft").write_text(json.dumps(entry), encoding="utf-8")
            flush(draft)
            draft.replace(self.scratch / JOURNAL)
            # All leave before any arrives, so that no reader finds old and new files together.
            for name in present:
                changes[name].backup.parent.mkdir(parents=True, exist_ok=True)
                changes[name].target.replace(changes[name].backup)
            self._move_in(changes.values())
            (self.scratch / JOURNAL).unlink()
        finally:
            self.undo(trusted=True)
            self._tidy(changes)

    def undo(self, trusted: bool = False) -> None:
        """Take back a swap that has not finished. It can be repeated."""
        if not (self.scratch / JOURNAL).is_file():
            return
        new, written, removed, present = json.loads((self.scratch / JOURNAL).read_bytes())
        # A folder may be a stranger's, and its journal must move nothing outside it.
        if not all(map(stays_inside, [new, *written, *removed])):
            raise ValueError(f"{self.scratch / JOURNAL} is damaged. Delete it.")
        changes = {
            name: self._change(self.folder / new, name, name in written)
            for name in [*removed, *written]
        }
        for name, change in changes.items():
            kept = os.path.lexists(change.backup)
            added = name not in present and (trusted or not change.linked)
            arrived = change.incoming and not change.incoming.exists() and change.target.exists()
            if change.incoming and arrived and (kept or added):
                change.target.replace(change.incoming)
            if kept:
                change.backup.replace(change.target)
        (self.scratch / JOURNAL).unlink()
        self._tidy(changes)

    def _change(self, new: Path, name: str, written: bool) -> _Change:
        path = self.folder / name
        target = write_target(path) if written else in_real_folder(path)
        incoming, backup = new / name, self.scratch / "earlier" / name
        if linked := target != path:  # a rename cannot reach another disk
            incoming, backup = (target.with_name(f"{SCRATCH}{s}-{target.name}") for s in "01")
        return _Change(target, incoming if written else None, backup, linked)

    def _prepare(self, file: Path, change: _Change) -> None:
        if change.linked:
            change.backup.unlink(missing_ok=True)
        if change.incoming:
            change.target.parent.mkdir(parents=True, exist_ok=True)
            if change.linked:
                shutil.copyfile(file, change.incoming)
            flush(change.incoming)
            if change.target.exists() and not change.target.is_symlink():
                shutil.copymode(change.target, change.incoming)

    def _move_in(self, changes: Collection[_Change]) -> None:
        for change in changes:
            if change.incoming:
                change.incoming.replace(change.target)

    def _tidy(self, changes: dict[str, _Change]) -> None:
        for name, change in changes.items():
            with contextlib.suppress(OSError):
                for spare in filter(
                    None, (change.incoming, change.backup) if change.linked else ()
                ):
                    spare.unlink(missing_ok=True)
                for parent in PurePath(name).parents[:-1]:
                    (self.folder / parent).rmdir()  # fails unless it is empty


def files_in(folder: Path) -> Iterator[str]:
    """The names of the files at any depth, without those that a writer is working on."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(SCRATCH)]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in sorted(files))


def flush(file: Path) -> None:
    """fsync before a rename, or a power cut could leave the new name with no content."""
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
