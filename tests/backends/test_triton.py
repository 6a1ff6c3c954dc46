"""Torch's GPU kernels against NumPy: on a GPU if there is one, and else in Triton's interpreter."""

import contextlib
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

from helpers import (
    H100,
    assert_close,
    fresh_model,
    in_a_step,
    pretending,
    run,
    stepped_logits,
    thorough,
)
from keras_llm import verify
from keras_llm.backends import backend
from keras_llm.families.tiny import CONFIGS
from keras_llm.layers.mlp import gated
from keras_llm.layers.norm import rms_norm
from keras_llm.layers.rotary import rotate
from keras_llm.layers.storage import dequantization
from keras_llm.quantization import BY_NAME, Q8, Part
from kernel_cases import check_paged_attention, normal, paged_cases, taken
from tiny import FIXTURES

pytestmark = [
    pytest.mark.only_on("torch"),
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux."),
]
ON_A_GPU = backend.device() == "gpu"
# The share of a result that its dtype may lose. The interpreter has no bfloat16.
ERRORS = {"float32": 1e-5, "float16": 2e-3} | {"bfloat16": 2e-2} if ON_A_GPU else {"float32": 1e-5}
FORMATS = "bf16 q8 q4 q4_1 q5_0 q2_k q3_k q4_k q5_k q6_k iq4_xs mxfp4 nvfp4 z4_128 z8_32 b8_32"


@contextlib.contextmanager
def calling(module, name):
    """Checks that this kernel is launched in here."""
    with contextlib.ExitStack() as stack:
        if not ON_A_GPU:
            stack.enter_context(pretending(H100))
            stack.enter_context(mock.patch.object(backend, "has_gpu_kernels", lambda: True))
        kernel = pytest.importorskip(f"keras_llm.backends.torch.gpu.{module}").__dict__[name]
        with mock.patch.object(kernel, "run", wraps=kernel.run) as run:
            yield
    assert run.called


def check(function, arrays, expected, **options):
    for dtype, error in ERRORS.items():

        def narrow(*tensors, dtype=dtype):
            return function(*(ops.cast(x, dtype) if x.is_floating_point() else x for x in tensors))

        actual = in_a_step(narrow, *arrays, **options)
        assert_close(actual / np.abs(expected).max(), expected / np.abs(expected).max(), error)


def check_product(matrix, rows, expert_ids=None):
    weights = matrix.to_numpy().astype("float64")
    x = normal(rows, matrix.inputs) * np.float32(4 / np.abs(weights).max()).clip(1e-2, 1)
    expected = (
        x @ weights.T if expert_ids is None else np.einsum("ni,noi->no", x, weights[expert_ids])
    )
    errors = ERRORS if np.abs(expected).max() < 6e4 else {"float32": ERRORS["float32"]}
    with mock.patch.dict(ERRORS, errors, clear=True):
        given = [x] if expert_ids is None else [x, expert_ids]
        check(matrix.multiply, given, expected, variables=matrix.weights)


@pytest.mark.parametrize("name", FORMATS.split())
def test_every_format(name):
    format = BY_NAME[name]
    parts = [Part(format, 21, reordered=name == "z4_128")]
    matrix = taken(parts, 3 * max(format.block, 96 // format.block * format.block))
    with calling("products", "row_product"):
        check_product(matrix, 1)
    with calling("products", "tile_product"):
        check_product(matrix, 9)
    ((_, arrays, _),) = matrix._each()
    expected = backend.to_numpy(dequantization.dequantized(format, arrays))
    with calling("products", "unpack"):
        unpacked = backend.to_numpy(backend.dequantize(format, arrays, ops.zeros(()).dtype))
    assert_close(unpacked, expected, 1e-6 * np.abs(expected).max())


@pytest.mark.parametrize(("rows", "inputs"), [(3, 64), (1, 4160), (40, 96)])
def test_a_matrix_of_two_formats(rows, inputs):
    matrix = taken([Part(BY_NAME["q4"], 70), Part(Q8, 7)], inputs)
    with calling("products", "row_product" if rows < 4 else "tile_product"):
        check_product(matrix, rows)


@pytest.mark.parametrize("counts", [[1, 0, 2, 0], [1, 2, 7, 25]])
def test_a_stack(counts):
    matrix = taken([Part(BY_NAME["q4_k"], 21)], 256, (4,))
    with calling("products", "row_product" if sum(counts) < 4 else "tile_product"):
        check_product(matrix, sum(counts), np.repeat(np.arange(4, dtype="int32"), counts))


@settings(max_examples=30 if ON_A_GPU else 6)
@given(paged_cases(widths=[8, 64, 80, 256], dtypes=["float32", "float16", "bfloat16"]))
def test_paged_attention(case):
    if not ON_A_GPU:  # the interpreter takes each program in turn
        case |= {"batch": min(case["batch"], 2), "length": min(case["length"], 32)}
    few = mock.patch("keras_llm.backends.torch.gpu.attention._MOST_SEGMENTS", 32 if ON_A_GPU else 4)
    with calling("attention", "attend_segment"), few:
        check_paged_attention(lambda *arguments: [in_a_step(*arguments)], **case)


@pytest.mark.parametrize("plus_one", [False, True])
def test_rms_norm_of_a_view(plus_one):
    x, weight = normal(2, 3, 5, 40), normal(40)
    own = x.swapaxes(1, 2)[:, 1:].astype("float64")
    expected = own / np.sqrt(np.mean(own**2, -1, keepdims=True) + 0.1) * (weight + plus_one)

    def norm(x, weight):
        return rms_norm(x.swapaxes(1, 2)[:, 1:], weight, 0.1, plus_one)

    with calling("rows", "normalize"):
        check(norm, [x, weight], expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(interleaved):
    x, (cos, sin) = normal(2, 3, 5, 40), normal(2, 2, 1, 5, 24)
    partners = np.arange(24) ^ 1 if interleaved else np.roll(np.arange(24), 12)
    expected = x[..., :24] * cos + x[..., partners] * sin
    with calling("rows", "turn"):
        check(lambda x, *rest: rotate(x[..., :24], *rest, interleaved), [x, cos, sin], expected)


@settings(max_examples=4)
@given(width=st.integers(4, 1200), activation=st.sampled_from(["silu", "gelu_tanh"]))
@pytest.mark.filterwarnings("ignore:overflow")
def test_gates(width, activation):
    x = normal(3, 2 * width)
    x[0, :3] = -100, -20, 0
    gate, up = np.split(x.astype("float64"), 2, axis=1)
    share = 1 / (1 + np.exp(-gate))
    if activation == "gelu_tanh":
        share = (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
    with calling("rows", "open_gate"):
        check(lambda x: gated(x, activation), [x], gate * share * up)


@pytest.mark.parametrize("dtype", ["float32", "int16", "int8"])
def test_writing_to_the_pool(dtype):
    pool, new = ((40 * normal(*shape)).astype(dtype) for shape in [(5, 3, 32, 12), (2, 3, 4, 12)])
    blocks, slots = np.int32([[4, 4, 1, 1], [2] * 4]), np.int32([[30, 31, 0, 1], [5, 6, 7, 8]])
    places = blocks[:, None], np.arange(3, dtype="int32")[None, :, None], slots[:, None]
    with calling("rows", "scatter"):
        actual = in_a_step(lambda p, x, *at: backend.put(p.clone(), at, x), pool, new, *places)
    pool[places] = new
    assert np.array_equal(actual, pool)


@pytest.mark.parametrize("name", [n if n == "gpt_oss" else thorough(n) for n in CONFIGS])
@pytest.mark.filterwarnings("ignore:overflow")
def test_steps_on_the_kernels_give_transformers_logits(name):
    """They run as written, are recorded, and are replayed."""
    recorded = verify.Reference.load(FIXTURES / "logits" / f"{name}.safetensors")
    segments = mock.patch("keras_llm.backends.torch.gpu.attention._MOST_SEGMENTS", 2)
    with calling("rows", "scatter"), segments:
        actual = stepped_logits(fresh_model(name, dtype="float32"), recorded.token_ids[:1, :13], 9)
    assert_close(actual[0], recorded.outputs["logits"][8:13])


def test_the_self_check_notices_a_wrong_result():
    from keras_llm.backends.torch.gpu import products, self_check

    self_check.check(device := ops.zeros(()).device)
    wrong = mock.patch.object(products, "multiply", lambda tiles, *_: tiles[..., :16])
    with wrong, pytest.raises(ArithmeticError):
        self_check.check(device)


COMPILE = """
import sys, torch, triton
from unittest import mock
from triton.backends.compiler import GPUTarget
from keras_llm.backends.cpu.panels import panel_arrays
from keras_llm.backends.torch.gpu import attention, products
from keras_llm.quantization import BY_NAME, Part

capability, shared = map(int, sys.argv[1:])
target, run = GPUTarget("cuda", capability, 32), triton.JITFunction.run
triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target))

def only_compile(*arguments, **options):
    assert run(*arguments, **options | {"warmup": True}).metadata.shared <= shared

triton.JITFunction.run = only_compile
table, bounds = torch.zeros(1, 64).int(), torch.zeros(1, 2, 256).int()
for dtype in torch.float32, torch.float16:
    for name in "q6_k", "bf16":
        shapes = panel_arrays(Part(BY_NAME[name], 64), 4096).values()
        arrays = [torch.zeros(shape, dtype=getattr(torch, own)) for shape, own in shapes]
        for rows in 1, 256:
            x = torch.zeros(1, rows, 4096, dtype=dtype)
            products.multiply(x, ((name, 64),), None, *arrays)
    for width in 64, 128, 256:
        query, pool = (torch.zeros(1, 4, n, width, dtype=dtype) for n in (256, 32))
        attention.attend(query, pool, pool, table, bounds, 1, 30, None)
"""


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("capability", "shared_kib"), [(75, 64), thorough(86, 99), thorough(90, 227)]
)
def test_they_compile_and_fit_in_shared_memory(capability, shared_kib):
    """For a T4, an RTX 3090 and an H100. It needs none of them."""
    result = run("-c", COMPILE, capability, 1024 * shared_kib, TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr
