"""Which file a path means. A write through a link never goes into a cache that others share."""

import re
import stat
import unicodedata
from pathlib import Path, PurePath

_MOST_LINKS = 40


def write_target(path: Path) -> Path:
    """The file that a write to `path` changes. A link into a cache is itself replaced."""
    own = real = in_real_folder(path)
    for _ in range(_MOST_LINKS):
        if not real.is_symlink():
            return real
        target = real.parent / real.readlink()
        real = target.parent.resolve() / target.name
        if _is_shared(real):
            return own
    raise OSError(f"{path} is a link that leads in a circle.")


def stays_inside(name: str | PurePath) -> bool:
    """Whether a name that a file gives cannot lead out of the folder that it is joined to."""
    return not PurePath(name).anchor and ".." not in PurePath(name).parts


def place_of(path: Path) -> tuple[str, int | None]:
    """Equal for two ways to name one file, even where a disk ignores case, as a Mac's does."""
    name = unicodedata.normalize("NFC", str(path.resolve())).casefold()
    return name, path.stat().st_ino if path.exists() else None


def in_real_folder(path: Path) -> Path:
    return real_folder(path.parent) / path.name


def real_folder(folder: Path) -> Path:
    real, named = folder.resolve(), folder.absolute()
    if real != named and _in_a_repository(real) and not _in_a_repository(named):
        raise FileExistsError(
            f"{folder} is a link into the Hub's cache, which a write would change for every "
            "program that loads that model. Choose another output."
        )
    return real


def _in_a_repository(path: Path) -> bool:
    return bool(re.search(r"/(models|datasets)--[^/]+/(snapshots|blobs)(/|$)", path.as_posix()))


def _is_shared(file: Path) -> bool:
    """A cache may lie anywhere. It names a file by a hash of its content, or locks it."""
    from huggingface_hub.constants import HF_HUB_CACHE  # slow to import, and links are rare

    is_blob = "blobs" in file.parts[-3:-1] or re.search("[0-9a-f]{32}", file.name)
    is_locked = file.is_file() and not file.stat().st_mode & stat.S_IWUSR
    is_the_hubs = _in_a_repository(file) or file.is_relative_to(Path(HF_HUB_CACHE).resolve())
    return bool(is_blob or is_locked or is_the_hubs)
