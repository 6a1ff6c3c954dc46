"""The folder in which a run keeps what it has done, so that a stopped one can go on."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_llm.architecture import Weight
from keras_llm.checkpoints.gguf.imatrix import Squares
from keras_llm.utils.outputs import claimed, staged_file

_ENDING = ".calibration.npz"  # of each file of ours. No other is deleted


class Workspace:
    def __init__(self, folder: Path, identity: str) -> None:
        """What a run with another identity has left is removed."""
        self._folder, self._identity = folder, identity
        earlier = self.read("identity")
        self.is_resumed = bool(earlier) and str(earlier["digest"]) == identity
        if not self.is_resumed:
            self.clear()
            self.write("identity", digest=identity)

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}{_ENDING}"

    def read(self, name: str) -> dict[str, np.ndarray]:
        """Empty if there is no such file."""
        with contextlib.suppress(FileNotFoundError), np.load(self._file(name)) as arrays:
            return dict(arrays)
        return {}

    def write(self, name: str, **arrays: Any) -> None:
        with staged_file(self._file(name)) as new:
            np.savez(new, **arrays)

    def clear(self) -> None:
        for file in self._folder.glob(f"*{_ENDING}"):
            file.unlink()

    def has(self, weight: Weight) -> bool:
        return self._file(weight.path).exists()

    def save(self, weight: Weight, tensors: Sequence[np.ndarray], squares: Squares | None) -> None:
        """`tensors` are its pieces, each [matrices, outputs, blocks, bytes]."""
        named = {f"piece{index}": tensor for index, tensor in enumerate(tensors)}
        self.write(weight.path, **named, **squares._asdict() if squares else {})

    def tensors(self, weight: Weight) -> list[np.ndarray]:
        return [own for name, own in self.read(weight.path).items() if name.startswith("piece")]

    def squares(self, weight: Weight) -> Squares | None:
        with np.load(self._file(weight.path)) as arrays:
            return Squares(arrays["sums"], arrays["counts"]) if "sums" in arrays else None

    def save_streams(self, block: int, inputs: Sequence[np.ndarray]) -> None:
        self.write("streams", block=block, **{f"x{index}": x for index, x in enumerate(inputs)})

    def streams(self, count: int) -> tuple[int, list[np.ndarray | None]]:
        """The block that the passes had reached, and each one's input to it."""
        saved = self.read("streams")
        return int(saved.get("block", 0)), [saved.get(f"x{index}") for index in range(count)]


@contextlib.contextmanager
def workspace_for(output: Path, identity: str) -> Iterator[Workspace]:
    """The folder `OUTPUT.partial`. It is removed on success, and kept after a failure."""
    with claimed(folder := output.with_name(f"{output.name}.partial")):
        yield (workspace := Workspace(folder, identity))
        workspace.clear()
    with contextlib.suppress(OSError):
        folder.rmdir()
