"""Our code for a GPU or TPU, on a machine that has none."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from keras_llm.backends import backend
from keras_llm.backends.devices import Device

import keras  # isort: skip  (keras_llm chooses its backend)


@contextlib.contextmanager
def pretending(device: Device) -> Iterator[None]:
    """Our code takes the routes that it would take on `device`, but for Triton and CUDA graphs."""
    with contextlib.ExitStack() as stack:
        answers = {"device": lambda: device.kind, "describe_device": lambda: device}
        stack.enter_context(mock.patch.multiple(backend, **answers))
        if keras.config.backend() == "torch":
            stack.enter_context(mock.patch("torch.Tensor.is_cpu", False, create=True))
        yield
