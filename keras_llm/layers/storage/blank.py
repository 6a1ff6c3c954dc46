"""The initializer of weights that a file is about to fill."""

from typing import Any

import keras

from keras_llm.backends import Tensor, backend


@keras.saving.register_keras_serializable("keras_llm")
class Blank(keras.Initializer):
    """Zeros, for weights that are about to be loaded. A clone draws them with `stddev`."""

    def __init__(self, stddev: float = 0.02) -> None:
        self.stddev = stddev

    def get_config(self) -> dict[str, Any]:
        return {"stddev": self.stddev}

    def __call__(self, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        return backend.blank(tuple(shape), dtype or keras.config.floatx())
