"""How every file is written: under a lock, beside its place, and moved in once all is whole."""

import contextlib
import filecmp
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from keras_llm.utils.links import place_of, real_folder, write_target
from keras_llm.utils.swap import JOURNAL, SCRATCH, Swap, files_in

Owned = Callable[[Path], Iterable[Path]]  # a folder -> the files of an earlier output in it
Inputs = Iterable[str | os.PathLike[str] | None]
_LOCK = "lock"


class Output:
    """A folder that this writer alone holds. Get one from `claimed`."""

    def __init__(self, folder: Path, swap: Swap, inputs: Inputs) -> None:
        self.folder, self._swap, self._inputs = folder, swap, _files_of(inputs)

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder on the same disk, which is gone afterwards."""
        new = self._swap.scratch / "new"
        try:
            new.mkdir()
            yield new
        finally:
            _clear(self._swap.scratch)

    @contextlib.contextmanager
    def staged(self, owned: Owned | None = None) -> Iterator[Path]:
        """A `draft` that is adopted if all goes well."""
        with self.draft() as new:
            yield new
            self.adopt(new, owned)

    def adopt(self, new: Path, owned: Owned | None) -> None:
        """Move the files of `new`, which lies within the folder, in place of the `owned` ones."""
        self._swap.apply(new.resolve(), *self.changes(new, owned))

    def changes(self, new: Path, owned: Owned | None) -> tuple[list[str], list[str]]:
        """The names to write and to remove. Without `owned`, the caller chose every name."""
        names = list(files_in(new))
        ours = {p.relative_to(self.folder).as_posix() for p in owned(self.folder)} if owned else ()
        removed = sorted(n for n in ours if n not in names and os.path.lexists(self.folder / n))
        for name in removed:
            self._refuse_input(self.folder / name)
        written = []
        for name in names:
            path = self.folder / name
            if path.exists() and not path.is_file():
                kind = IsADirectoryError if path.is_dir() else FileExistsError
                raise kind(f"{path} is not a plain file, and a file is to go there.")
            foreign = bool(owned) and name not in ours
            if path.exists() and (foreign or place_of(path) in self._inputs):
                if filecmp.cmp(path, new / name, shallow=False):
                    continue
                self._refuse_input(path)
                raise FileExistsError(
                    f"{path} is not part of an earlier output, so it is not replaced. Move it "
                    "away, or choose another output."
                )
            written.append(name)
        return written, removed

    def _refuse_input(self, path: Path) -> None:
        if place_of(path) in self._inputs:
            raise ValueError(f"{path} is an input, and would be replaced. Choose another output.")


@contextlib.contextmanager
def claimed(folder: Path, inputs: Inputs = (), part: str = "") -> Iterator[Output]:
    """Hold a folder, or the file `part` of it. `inputs` are files or folders never to change."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, where a folder is needed.")
    real = real_folder(folder)
    created = [each for each in (real, *real.parents) if not each.exists()]
    try:
        real.mkdir(parents=True, exist_ok=True)
        scratch = real / f"{SCRATCH}{zlib.crc32(os.fsencode(part)):08x}"
        with _held(Swap(real, scratch), folder / part) as swap:
            yield Output(folder, swap, inputs)
    except BaseException:
        with contextlib.suppress(OSError):
            for each in created:
                each.rmdir()
        raise


@contextlib.contextmanager
def staged(folder: Path, owned: Owned | None = None, part: str = "") -> Iterator[Path]:
    """Yield an empty folder, whose files replace the `owned` ones. After an error, none has."""
    with claimed(folder, part=part) as output, output.staged(owned) as new:
        yield new


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a path of the same name, whose file then replaces `path`."""
    real = write_target(path)
    with staged(real.parent, part=real.name) as new:
        yield new / path.name
        (new / path.name).replace(new / real.name)


def recover(folder: Path) -> None:
    """Put back the files that a killed writer was replacing."""
    for journal in folder.glob(f"{SCRATCH}*/{JOURNAL}"):
        swap = Swap(folder.resolve(), folder.resolve() / journal.parent.name)
        with contextlib.suppress(OSError), _held(swap, folder):  # it may be alive, or read-only
            pass


def is_occupied(path: Path) -> bool:
    recover(path)
    return path.is_file() or any(files_in(path))


@contextlib.contextmanager
def _held(swap: Swap, shown: Path) -> Iterator[Swap]:
    import filelock  # slow to import, and most programs write nothing

    if swap.scratch.is_symlink():
        raise FileExistsError(f"{swap.scratch} is a link, where a folder is needed.")
    lock = filelock.FileLock(swap.scratch / _LOCK, thread_local=False)
    try:
        swap.scratch.mkdir(mode=0o700, exist_ok=True)
        lock.acquire(blocking=False)
        swap.undo()
        _clear(swap.scratch)
        yield swap
    except filelock.Timeout:
        raise FileExistsError(
            f"{shown} is being written by another run. Wait for it, or choose another output."
        ) from None
    finally:
        if lock.is_locked:
            _clear(swap.scratch)
            with contextlib.suppress(OSError):
                (swap.scratch / _LOCK).unlink()
            lock.release()
        with contextlib.suppress(OSError):
            swap.scratch.rmdir()


def _clear(scratch: Path) -> None:
    if not (scratch / JOURNAL).exists():  # else the only copy of some file may be here
        for name in ("new", "earlier"):
            shutil.rmtree(scratch / name, ignore_errors=True)
        with contextlib.suppress(OSError):
            (scratch / "draft").unlink()


def _files_of(inputs: Inputs) -> set[object]:
    paths = [Path(each).expanduser() for each in inputs if each is not None]
    return {place_of(file) for p in paths for file in (p.iterdir() if p.is_dir() else [p])}
