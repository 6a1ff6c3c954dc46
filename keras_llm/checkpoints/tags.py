"""Which GGUF files a name stands for: a tag chooses among them, and a large one is split."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = re.compile(r"(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|(MX|NV)FP4\w*)$", re.IGNORECASE)
# A vision tower, or an importance matrix. A model that was made with one ends in its type.
_NO_MODEL = re.compile(r"mmproj|(^|/)imatrix(?![^/]*Q\d)[^/]*$|imatrix\.gguf$", re.IGNORECASE)
_MOST_SHARDS = 1024


def shards_of(name: str) -> list[str]:
    """The names of all the files of a split GGUF model, from the name of any one."""
    if not (found := _SHARD.search(name)) or not 0 < int(found[2]) <= _MOST_SHARDS:
        return [name]
    return [_SHARD.sub(f"-{index + 1:05}-of-{found[2]}", name) for index in range(int(found[2]))]


def without_shard(name: str) -> str:
    return PurePosixPath(_SHARD.sub("", name)).stem


def gguf_files(names: Iterable[str]) -> list[str]:
    """Without hidden ones: on some disks, macOS puts a `._NAME` beside each file."""
    shown = (name for name in names if not PurePosixPath(name).name.startswith("."))
    return sorted(name for name in shown if name.lower().endswith(".gguf"))


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each model."""
    return sorted({shards_of(name)[0] for name in gguf_files(names) if not _NO_MODEL.search(name)})


def tag_of(name: str) -> str:
    return found[0] if (found := _TYPE.search(without_shard(name))) else without_shard(name)


def without_type(name: str) -> str:
    return _TYPE.sub("", without_shard(name).removesuffix("-mmproj"))


def tags_among(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(tag_of, models_among(names))))


def tagged(owner: str, names: Iterable[str], tag: str) -> str:
    """`tag` is a type, such as Q4_K_M, or a file's name."""
    files, wanted = models_among(names), tag.lower()
    ending = re.compile(rf"(^|[-._]){re.escape(wanted)}$")
    for matches in (
        lambda name: shards_of(wanted)[0] in (name.lower(), PurePosixPath(name).name.lower()),
        lambda name: tag_of(name).lower() == wanted,
        lambda name: ending.search(without_shard(name).lower()),
    ):
        if len(found := list(filter(matches, files))) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"{owner} has several files in {tag}: {', '.join(found)}. Name one, as in "
                f"{owner}:{found[0]}."
            )
    others = f"It has {', '.join(tags_among(files))}." if files else "It has no GGUF files."
    raise FileNotFoundError(f"{owner} has no file in {tag}. {others}")
