"""Forward passes that stop at each matrix, so that it can be rounded on the inputs of them all."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_llm.architecture import Weight
from keras_llm.backends import Tensor
from keras_llm.calibration.streaming import hooked


class PausedMatmul(NamedTuple):
    """A paused matmul: its weight, its input and, for experts, each row's expert."""

    weight: Weight
    x: Tensor
    owners: Tensor | None


class Pass:
    """A forward pass in a thread, which pauses at each large matmul until given the result.

    Attributes:
        stop: Where it waits, or None at its end.
    """

    stop: PausedMatmul | None

    def __init__(self, forward: Callable[[], Any]) -> None:
        self._stops, self._products = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
        self._thread = threading.Thread(target=self._run, args=(forward,), daemon=True)
        self._thread.start()
        self._wait()

    def resume(self, product: Tensor) -> None:
        self.stop = None  # its inputs may be freed
        self._products.put(product)
        self._wait()

    def close(self) -> None:
        self._products.put(None)
        self._thread.join()

    def _wait(self) -> None:
        if isinstance(found := self._stops.get(), BaseException):
            raise found
        self.stop = found

    def _run(self, forward: Callable[[], Any]) -> None:
        try:
            with hooked(self._hook), contextlib.suppress(GeneratorExit):
                forward()
            self._stops.put(None)
        except Exception as error:
            self._stops.put(error)

    def _hook(self, weight: Weight, x: Tensor, owners: Tensor | None) -> Tensor:
        self._stops.put(PausedMatmul(weight, x, owners))
        if (product := self._products.get()) is None:
            raise GeneratorExit
        return product
