"""The prompt cache: blocks of the KV cache, kept in a folder for later processes.

A block's file is named by a hash of the block before it, and its own tokens and images. That chain
begins with all else that shapes a block. The file has the arrays' bytes, and then a checksum.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import sys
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
from keras_llm.vision.prompts import PromptImages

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
        if (revision := self.revision()) != self._hashed[0]:
            digest = hashlib.sha256(f"{source_digest()} {self._description}".encode())
            for weight in self._weights:
                digest.update(
                    np.ascontiguousarray(backend.to_numpy(weight)).ravel().view("uint8").data
                )
            self._hashed = revision, digest.digest()
        return self._hashed[1]

    def revision(self) -> object:
        return backend.revision(self._weights)

    def has(self, path: Path) -> bool:
        return path not in self._damaged and os.path.isfile(path)  # noqa: PTH113  it never raises

    def read(self, path: Path, pool: Pool, used_at: int) -> list[np.ndarray]:
        with contextlib.suppress(OSError), path.open("rb") as file:
            data = memoryview(file.read(pool.block_bytes + 5))
            if len(data) == pool.block_bytes + 4 and data[-4:] == _checksum(path, [data[:-4]]):
                parts = []
                for shape, dtype in pool.kind.arrays.values():
                    parts.append(np.ndarray((1, *shape), dtype, data).copy())
                    data = data[parts[-1].nbytes :]
                with contextlib.suppress(OSError):
                    os.utime(path, ns=(used_at, used_at))
                return parts
        self._damaged.add(path)
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            self._damaged.remove(path)
        raise DamagedError

    def write(self, path: Path, pool: Pool, block: Block, used_at: int) -> bool:
        """Write a block, if it is new. False if there is no room. A torn file costs only time."""
        with contextlib.suppress(OSError):
            if not path.exists():
                if not self._make_room(pool.block_bytes + 4, used_at):
                    return False
                parts = [memoryview(backend.to_numpy(x).tobytes()) for x in pool.read(block)]
                with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                    file.writelines([*parts, _checksum(path, parts)])
            os.utime(path, ns=(used_at, used_at))
            return True
        return False

    def _make_room(self, needed: int, used_at: int) -> bool:
        """Evict files that were last used before `used_at`. False if that is not enough."""
        if needed > self._room:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            files = [(path.stat(), path) for path in self.folder.glob(_PATTERN)]
            taken = sum(stat.st_size for stat, _ in files)
            room = min(self.size - taken, shutil.disk_usage(self.folder).free // 2)
            wanted = max(needed, int(_SPARE * self.size))
            oldest_first = sorted(files, key=lambda file: file[0].st_mtime_ns)
            for stat, path in oldest_first if room < needed else ():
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


class StoredPrefix:
    """One text's blocks in the prompt cache. The text may grow.

    Args:
        variant: All that shapes its blocks besides the model, its tokens and its images.
    """

    def __init__(
        self,
        files: PromptCache,
        token_ids: list[int],
        variant: object,
        images: PromptImages | None = None,
    ) -> None:
        self._images = images
        self.files, self._token_ids, self._revision = files, token_ids, files.revision()
        self._hashes = [files.model_key() + repr(variant).encode()]
        self._saved, self._began, self._saves = 0, time.time_ns(), True
        # A checksum misses a change that is undone between two looks, so it vouches only for a
        # prompt, which is looked at after each step.
        self._most = sys.maxsize if backend.revision_is_free else len(token_ids)

    def _path(self, pool: Pool, number: int, length: int) -> Path:
        """A state goes by the last block of the `length` tokens that made it."""
        blocks = length // BLOCK if pool.kind.is_state else number + 1
        for at in range((len(self._hashes) - 1) * BLOCK, blocks * BLOCK, BLOCK):
            tokens = np.array(self._token_ids[at : at + BLOCK], "<i4").tobytes()
            tokens += self._images.digest(at, at + BLOCK) if self._images else b""
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens).digest())
        kind = f"{pool.kind.window} {pool.kind.is_state}".encode()
        return self.files.folder / f"{hashlib.sha256(self._hashes[blocks] + kind).hexdigest()}.kv"

    def _used_at(self, pool: Pool, number: int, length: int) -> int:
        """A later block counts as older, since it is of no use without the earlier ones."""
        return self._began - 1000 * (length // BLOCK if pool.kind.is_state else number)

    def _missing(self, cache: KVCache, pool: Pool, length: int) -> range:
        """The pool's blocks that would bring the cache to that length."""
        span = pool.kind.span(length, length)
        return (
            span if pool.kind.is_state else range(max(span.start, cache.length // BLOCK), span.stop)
        )

    def longest(self, cache: KVCache, most: int) -> int:
        """The length, up to `most`, to which the files can bring the cache."""
        has = functools.cache(lambda *block: self.files.has(self._path(*block)))
        end = most // BLOCK
        for pool in (pool for pool in cache.tables if not pool.kind.forgets):
            end = next((n for n in range(cache.length // BLOCK, end) if not has(pool, n, 0)), end)
        forgetting = [pool for pool in cache.tables if pool.kind.forgets]
        for length in range(end * BLOCK, cache.length, -BLOCK):
            needed = ((p, n) for p in forgetting for n in self._missing(cache, p, length)[::-1])
            if all(has(pool, n, length if pool.kind.is_state else 0) for pool, n in needed):
                return length
        return cache.length

    def load(self, cache: KVCache, length: int) -> Iterator[None]:
        """Read blocks into the cache, pausing after each. An error leaves it unusable."""
        for pool, table in cache.tables.items():
            missing, kept = self._missing(cache, pool, length), pool.kind.span(length, length)
            for number in [n for n in table if n in missing or n not in kept]:
                pool.release(table.pop(number))
            for block in ((pool, number, length) for number in missing):
                parts = self.files.read(self._path(*block), pool, self._used_at(*block))
                table[block[1]] = cache.manager.allocate(pool)
                pool.write(table[block[1]], parts)
                yield
        cache.length = length

    def save(self, cache: KVCache, with_state: bool = False) -> None:
        """The blocks that are full. A state is large, and can be saved only at a block's end.

        It stops for good once the weights have changed, or there is no room.
        """
        numbers = range(self._saved, min(cache.length, len(self._token_ids), self._most) // BLOCK)
        with_state = with_state and cache.length == numbers.stop * BLOCK
        if not (self._saves and (numbers or with_state)):
            return
        self._saved, self._saves = numbers.stop, self.files.revision() == self._revision
        for pool, table in cache.tables.items():
            if pool.kind.is_state and not with_state:
                continue
            for number in [0] if pool.kind.is_state else numbers:
                if self._saves and number in table:
                    block = pool, number, cache.length
                    path, used_at = self._path(*block), self._used_at(*block)
                    self._saves = self.files.write(path, pool, table[number], used_at)
