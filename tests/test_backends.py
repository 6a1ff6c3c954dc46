"""The fast routes, which the tiny checkpoints are too small to take, against NumPy."""

import numpy as np
import pytest
from keras import ops

from helpers import assert_close
from keras_llm.backends import backend

RANDOM = np.random.default_rng(0)


def compiled(function, *arrays, dtype="float32"):
    def step(state, *tensors):
        narrowed = [ops.cast(t, dtype) if len(t.shape) > 1 else t for t in tensors]
        return state, ops.cast(function(*narrowed), "float32")

    step = backend.compile(step, [])
    return [backend.to_numpy(step([], *arrays)[1]) for _ in range(3)][-1]  # Torch replays the third


def small_integers(*shape):
    """Their products add up without rounding."""
    return RANDOM.integers(-1, 2, shape).astype("float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 256, 384), (1, 301, 257), (3, 256, 384)]
)
def test_project(rows, inputs, outputs, transposed, dtype):
    x, kernel = small_integers(rows, 1, inputs), small_integers(inputs, outputs)
    stored = np.ascontiguousarray(kernel.T) if transposed else kernel
    actual = compiled(lambda x, k: backend.project(x, k, transposed), x, stored, dtype=dtype)
    assert_close(actual, x @ kernel, 0)


@pytest.mark.parametrize("groups", [[4], [0, 2, 2, 5], [1] * 9 + [3, 5]])
def test_grouped_matmul(groups):
    rows, kernels = small_integers(len(groups), 200), small_integers(6, 384, 200)
    actual = compiled(backend.grouped_matmul, rows, kernels, np.array(groups, "int32"))
    assert_close(actual, np.einsum("ni,noi->no", rows, kernels[groups]), 0)
