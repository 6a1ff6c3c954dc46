"""The prompt cache: blocks of the KV cache, kept in a folder for later processes.

A block's file is named by a hash of the block before it and its own tokens. That chain begins with
all else that shapes a block. The file has the arrays' bytes, and then a checksum.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
import numpy as np

from keras_llm.backends import backend
from keras_llm.generation.cache.layout import BLOCK
from keras_llm.generation.cache.manager import KVCache
from keras_llm.generation.cache.pool import Block, Pool
from keras_llm.utils.files import source_digest

DEFAULT_SIZE = 8 * 2**30
_PATTERN = f"{'[0-9a-f]' * 64}.kv"
_SPARE = 0.1  # of the size. It is freed at once, so that the folder is seldom listed


class DamagedError(Exception):
    """A file is gone, or is not as it was written."""


class PromptCache:
    """The files, of at most `size` bytes. The least recently used go first.

    Args:
        description: Of the model and the cache's dtype: all but the `weights`.
    """

    def __init__(
        self, folder: Path, size: int | None, description: str, weights: Sequence[keras.Variable]
    ) -> None:
        self.folder, self.size = folder, size or DEFAULT_SIZE
        self._description, self._weights = description, weights
        self._hashed: tuple[object, bytes] = None, b""
        self._room = 0  # bytes that can be written before the folder is listed again
        self._damaged: set[Path] = set()  # and not removed

    def model_key(self) -> bytes:
        """A hash of the model as it is now."""
        if (revision := backend.revision(self._weights)) != self._hashed[0]:
            digest = hashlib.sha256(f"{source_digest()} {self._description}".encode())
            for weight in self._weights:
                digest.update(
                    np.ascontiguousarray(backend.to_numpy(weight)).ravel().view("uint8").data
                )
            self._hashed = revision, digest.digest()
        return self._hashed[1]

    def has(self, path: Path) -> bool:
        return path not in self._damaged and path.is_file()

    def read(self, path: Path, pool: Pool) -> list[np.ndarray]:
        with contextlib.suppress(OSError), path.open("rb") as file:
            data = memoryview(file.read(pool.block_bytes + 5))
            if len(data) == pool.block_bytes + 4 and data[-4:] == _checksum(path, [data[:-4]]):
                parts = []
                for shape, dtype in pool.kind.arrays.values():
                    parts.append(np.ndarray((1, *shape), dtype, data).copy())
                    data = data[parts[-1].nbytes :]
                return parts
        self._damaged.add(path)
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            self._damaged.remove(path)
        raise DamagedError

    def write(self, path: Path, pool: Pool, block: Block, used_at: int) -> None:
        """If it is not there yet. A full disk costs only time, and so does a file cut short."""
        with contextlib.suppress(OSError):
            if not path.exists():
                if not self._make_room(pool.block_bytes + 4, used_at):
                    return
                parts = [memoryview(backend.to_numpy(x).tobytes()) for x in pool.read(block)]
                with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                    file.writelines([*parts, _checksum(path, parts)])
            os.utime(path, ns=(used_at, used_at))

    def _make_room(self, needed: int, used_at: int) -> bool:
        """By removing files that were used before then."""
        if needed > self._room:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            files = [(path.stat(), path) for path in self.folder.glob(_PATTERN)]
            taken = sum(stat.st_size for stat, _ in files)
            room = min(self.size - taken, shutil.disk_usage(self.folder).free // 2)
            wanted = max(needed, int(_SPARE * self.size))
            for stat, path in sorted(files, key=lambda file: file[0].st_mtime_ns) * (room < needed):
                if room < wanted and stat.st_mtime_ns < used_at:
                    path.unlink(missing_ok=True)
                    room += stat.st_size
            self._room = min(room, wanted)  # another process may be writing too
        if needed > self._room:
            return False
        self._room -= needed
        return True


def _checksum(path: Path, parts: list[memoryview]) -> bytes:
    crc = zlib.crc32(path.name.encode())
    for part in parts:
        crc = zlib.crc32(part, crc)
    return crc.to_bytes(4, "little")


class StoredText:
    """One text's blocks in the prompt cache. The text may grow."""

    def __init__(self, files: PromptCache, text: list[int], rope_regime: object) -> None:
        self.files, self._key, self._text = files, files.model_key(), text
        self._hashes = [self._key + repr(rope_regime).encode()]
        self._saved, self._used_at = 0, time.time_ns()

    def _path(self, pool: Pool, number: int, length: int) -> Path:
        """A state goes by the last block of the `length` tokens that made it."""
        blocks = length // BLOCK if pool.kind.is_state else number + 1
        for at in range((len(self._hashes) - 1) * BLOCK, blocks * BLOCK, BLOCK):
            tokens = np.array(self._text[at : at + BLOCK], "<i4").tobytes()
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens).digest())
        kind = f"{pool.kind.window} {pool.kind.is_state}".encode()
        return self.files.folder / f"{hashlib.sha256(self._hashes[blocks] + kind).hexdigest()}.kv"

    def _missing(self, cache: KVCache, length: int) -> Iterator[tuple[Pool, int, Path]]:
        """The blocks that would bring the cache to that length."""
        for pool in cache.tables:
            span = pool.kind.span(length, length)
            first = 0 if pool.kind.is_state else max(span.start, cache.length // BLOCK)
            yield from ((pool, n, self._path(pool, n, length)) for n in range(first, span.stop))

    def longest(self, cache: KVCache, most: int) -> int:
        """The length, up to `most`, to which the files can bring the cache."""
        best, plain = cache.length, [p for p in cache.tables if not p.kind.forgets]
        for length in range(cache.length // BLOCK * BLOCK + BLOCK, most + 1, BLOCK):
            if not all(self.files.has(self._path(p, length // BLOCK - 1, length)) for p in plain):
                break
            others = (path for p, _, path in self._missing(cache, length) if p not in plain)
            if not cache.forgets or all(map(self.files.has, others)):
                best = length
        return best

    def load(self, cache: KVCache, length: int) -> Iterator[None]:
        """A block at a time. If this raises, the cache is of no use."""
        for pool, number, path in list(self._missing(cache, length)):
            parts, table = self.files.read(path, pool), cache.tables[pool]
            if number in table:
                pool.release(table.pop(number))
            table[number] = cache.manager.allocate(pool)
            pool.write(table[number], parts)
            yield
        cache.length = length

    def save(self, cache: KVCache, with_state: bool = False) -> None:
        """The blocks that are full. A state is large, and can be saved only at a block's end."""
        numbers = range(self._saved, min(cache.length, len(self._text)) // BLOCK)
        with_state = with_state and cache.length == numbers.stop * BLOCK
        if not (numbers or with_state) or self.files.model_key() != self._key:
            return
        for pool, table in cache.tables.items():
            own = [0] * with_state if pool.kind.is_state else numbers
            for number in filter(table.__contains__, own):
                # A later block counts as older, since it is of no use without the earlier ones.
                age = 1000 * (numbers.stop if pool.kind.is_state else number)
                path = self._path(pool, number, cache.length)
                self.files.write(path, pool, table[number], self._used_at - age)
        self._saved = numbers.stop
