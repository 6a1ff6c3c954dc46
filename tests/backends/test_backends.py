"""The fast routes, which the tiny checkpoints are too small to take, against NumPy."""

import gc
import weakref
from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

from helpers import H100, T4, TPU, assert_close, in_a_step, pretending
from keras_llm.backends import backend
from keras_llm.layers.attention import attend
from keras_llm.layers.storage.products import project

RANDOM = np.random.default_rng(0)


def compiled(function, *arrays, dtype="float32"):
    def narrowed(*tensors):
        return function(*(ops.cast(t, dtype) if len(t.shape) > 1 else t for t in tensors))

    return in_a_step(narrowed, *arrays)


def small_integers(*shape):
    """Their products add up without rounding."""
    return RANDOM.integers(-1, 2, shape).astype("float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 256, 384), (1, 301, 257), (3, 256, 384), (1, 1024, 1032)]
)
def test_project(rows, inputs, outputs, transposed, dtype):
    x, kernel = small_integers(rows, 1, inputs), small_integers(inputs, outputs)
    stored = np.ascontiguousarray(kernel.T) if transposed else kernel
    actual = compiled(lambda x, k: project(x, k, transposed), x, stored, dtype=dtype)
    assert_close(actual, x @ kernel, 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "groups", [[4], [0, 2, 2, 5], [*range(0, 24, 2), *[23] * 8], [1] * 70 + [3, 5]]
)
def test_grouped_matmul(groups, dtype):
    rows, kernels = small_integers(len(groups), 200), small_integers(24, 384, 200)
    actual = compiled(backend.grouped_matmul, rows, kernels, np.array(groups, "int32"), dtype=dtype)
    assert_close(actual, np.einsum("ni,noi->no", rows, kernels[groups]), 0)


def check_attention(length, starts, window, dtype, tolerance):
    query = small_integers(len(starts), 6, length, 8)
    keys, values = small_integers(2, len(starts), 2, 768, 8)
    positions = np.array(starts)[:, None, None] + np.arange(length)[:, None]
    ages = positions - np.arange(768)
    mask = (ages >= 0) & (ages < window)

    def attention(query, keys, values, mask):
        return attend(query, keys, values, mask > 0, 0.25)

    actual = compiled(attention, query, keys, values, mask.astype("float32"), dtype=dtype)
    weights = np.exp(0.25 * query @ keys.repeat(3, 1).swapaxes(2, 3)) * mask[:, None]
    assert_close(actual, weights / weights.sum(-1, keepdims=True) @ values.repeat(3, 1), tolerance)


# bfloat16 keeps 8 bits, and the results lie within 1 of zero.
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-6)])
@pytest.mark.parametrize(
    ("length", "starts", "window"),
    [(1, [0, 700], 768), (32, [225], 768), (32, [0, 736], 768), (32, [600, 300], 40)],
)
def test_attention_over_a_long_cache(length, starts, window, dtype, tolerance):
    check_attention(length, starts, window, dtype, tolerance)


@pytest.mark.only_on("jax")
@pytest.mark.parametrize("device", [H100, T4, TPU])
def test_fused_attention_is_asked_for_from_ampere_on(device):
    fused = mock.Mock(wraps=ops.dot_product_attention)
    with pretending(device), mock.patch.object(ops, "dot_product_attention", fused):
        check_attention(32, [0, 600], 40, "bfloat16", 2**-6)
    assert fused.called == (device is H100)


def test_float16_scores_do_not_overflow():
    x = np.full((1, 1, 2, 8), 200, "float32")
    mask = np.ones((1, 2, 2), "float32")
    y = compiled(lambda x, m: attend(x, x, x, m > 0, 0.1, soft_cap=1e6), x, mask, dtype="float16")
    assert_close(y, x, 0)


def test_a_step_tells_apart_inputs_that_were_the_same_at_first():
    step, ones = backend.compile(lambda state, a, b: (state, a - b), []), ops.ones(3)
    for _ in range(2):
        step([], ones, ones)
    assert_close(backend.to_numpy(step([], 5 * ones, ones)[1]), [4, 4, 4], 0)


def test_a_step_does_not_keep_the_arrays_that_it_was_compiled_for():
    step = backend.compile(lambda state, x: ([state[0] + x], ops.sum(state[0])), [])
    state, other = [backend.buffer(ops.ones((2, 3)))], backend.buffer(ops.ones((2, 3)))
    # On TensorFlow, the memory lives as long as a variable's handle.
    held = [weakref.ref(getattr(array, "handle", array)) for array in (*state, other)]
    for expected in (6, 12):
        state, total = step(state, other)
        assert backend.to_numpy(total) == expected
    del state, other
    gc.collect()
    assert [array() for array in held] == [None, None]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_filled_variable_keeps_its_values_and_can_be_trained(dtype):
    variable, values = (
        keras.Variable(backend.blank((5, 7), dtype), dtype=dtype),
        small_integers(5, 7),
    )
    assert not backend.to_numpy(variable).any()
    backend.fill(variable, lambda array: np.copyto(array, values, "unsafe"))
    gc.collect()
    variable.assign_add(ops.ones((5, 7), dtype))
    assert_close(backend.to_numpy(variable).astype("float32"), values + 1, 0)
    backend.assign(variable, (-values).astype("float64", order="F"))
    assert_close(backend.to_numpy(variable).astype("float32"), -values, 0)


@pytest.mark.only_on("torch")
def test_a_product_as_a_convolution_has_a_products_values_and_gradients(monkeypatch):
    import torch

    from keras_llm.backends.torch import products

    monkeypatch.setattr(products, "_is_amd", lambda: True)
    torch.manual_seed(0)
    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((3, 200, 256), (300, 256)))
    upstream = torch.randn(200, 3, 300)

    def results(product):
        y = product(x.transpose(0, 1), weight)
        return y.detach(), *torch.autograd.grad(y, (x, weight), upstream)

    expected = results(lambda x, weight: (x.double() @ weight.double().T).float())
    monkeypatch.setattr(torch.nn.functional, "linear", None)
    for found, wanted in zip(results(products.multiply_to_train), expected, strict=True):
        assert (found - wanted).abs().max() < 1e-5 * wanted.abs().max()
    monkeypatch.setattr(torch, "bmm", None)
    found = products.multiply_on_cpu(x.detach().transpose(0, 1), weight.detach())
    assert (found - expected[0]).abs().max() < 1e-5 * expected[0].abs().max()
