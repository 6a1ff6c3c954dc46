"""Writes a run's checkpoints in the background. Each process writes its own shards."""

import contextlib
import math
import socket
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

from keras_llm.backends import backend
from keras_llm.training.output import state
from keras_llm.training.output.state import Progress, Tensors
from keras_llm.utils.memory import free_memory
from keras_llm.utils.swap import SCRATCH

FILE_BYTES = 2**30


class StateWriter:
    """Every process makes the same calls. The first gives the `path`, or None to write nothing.

    Attributes:
        saved_step: That of the last checkpoint that is known to be whole.
    """

    def __init__(self, path: Path | None, step: keras.Model, saved_step: int) -> None:
        place = backend.from_each_process(path and str(path.resolve()))[0]
        self._path, self._variables = place and Path(place), state.variables_of(step)
        self._spans = any(
            backend.is_sharded(v) and backend.spans_processes(v) for v in self._variables.values()
        )
        # Without a disk that they share, the first process gathers one tensor after another.
        self._gathers = self._spans and bool(place) and not _is_shared(self._path.parent)
        self._thread, self.saved_step = ThreadPoolExecutor(1), saved_step
        self._writing: Future[list[str]] | None = None

    def save(self, progress: Progress) -> None:
        """It returns once the tensors are copied or, where a copy would not fit, written."""
        self.commit_if_written(wait=True)
        self._progress, files = replace(progress), self._files()
        folder = backend.from_each_process(state.new_shard_folder())[0]
        if self._has_room_for_copy() and self._path and not self._gathers:
            self._writing = self._thread.submit(self._write, folder, list(files))
        else:
            self._writing = Future()
            self._writing.set_result(self._write(folder, files))

    def commit_if_written(self, wait: bool = False) -> None:
        """Commit the pending checkpoint, if every process has written its part."""
        if not self._writing:
            return
        own = self._writing.result() if wait or self._writing.done() else None
        if None in (written := backend.from_each_process(own)):
            return
        if self._path and self._writes_jointly() and backend.is_first_process():
            state.commit(self._path, self._progress, {}, [name for one in written for name in one])
        self._writing, self.saved_step = None, self._progress.step

    def close(self) -> None:
        """After an error too, so it asks nothing of the other processes."""
        self._thread.shutdown()
        if self._writing and not self._writing.exception() and not self._writes_jointly():
            self.saved_step = self._progress.step

    def _writes_jointly(self) -> bool:
        return self._spans and not self._gathers

    def _has_room_for_copy(self) -> bool:
        hosts = len(set(backend.from_each_process(socket.gethostname()))) if self._spans else 1
        size = sum(4 * math.prod(v.shape) for v in self._variables.values())  # in float32
        return 2 * size / hosts < free_memory()

    def _tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        for name, variable in self._variables.items():
            if backend.is_sharded(variable) and not self._gathers:
                for region, shard in backend.shards_to_save(variable):
                    yield state.shard_name(name, region), shard
            elif backend.is_first_process():
                yield name, backend.to_numpy(variable)
            elif backend.is_sharded(variable):
                backend.to_numpy(variable)  # the first process needs our part

    def _files(self) -> Iterator[Tensors]:
        tensors, size = Tensors(), 0
        for name, tensor in self._tensors():
            if tensors and size + tensor.nbytes > FILE_BYTES:
                yield tensors
                tensors, size = {}, 0
            tensors[name], size = tensor, size + tensor.nbytes
        yield tensors

    def _write(self, folder: str, files: Iterable[Tensors]) -> list[str]:
        """Gives the files' names. A lone writer commits too, with its last tensors."""
        names, last = list[str](), Tensors()

        def write_last() -> None:
            if self._path and last:
                names.append(f"{folder}/{backend.process_index()}-{len(names)}.safetensors")
                state.write_shards(self._path.parent / names[-1], last)

        for tensors in files:
            write_last()
            if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
                raise FloatingPointError("The weights are no longer finite")
            last = tensors
        if self._writes_jointly():
            write_last()
        elif self._path and backend.is_first_process():
            state.commit(self._path, self._progress, last, names)
        return names


def _is_shared(folder: Path) -> bool:
    with contextlib.ExitStack() as stack:
        name = None
        if backend.is_first_process():
            name = stack.enter_context(tempfile.TemporaryDirectory("", SCRATCH, folder))
        is_seen = Path(backend.from_each_process(name)[0]).is_dir()
        return all(backend.from_each_process(is_seen))
