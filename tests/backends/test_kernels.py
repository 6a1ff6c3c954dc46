"""Each native kernel, in a compiled step, against the formula that the same call runs outside."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras import ops

from helpers import assert_close, in_a_step, kernels_called
from keras_llm import layers, quantization
from keras_llm.backends import backend
from keras_llm.backends.cpu import calls, panels
from keras_llm.generation.cache.settings import DTYPES
from keras_llm.generation.sampling import distribution
from keras_llm.layers.attention import causal_attention
from keras_llm.layers.context import ForwardContext
from keras_llm.layers.mlp import gated
from keras_llm.layers.storage.quantized import QuantizedMatrix
from keras_llm.quantization import BF16, BY_NAME, GROUP, MXFP4, Q4, Q8, Part
from keras_llm.quantization.formats import IQ4_NL, Q4_K, Q5_0
from keras_llm.quantization.stored import StoredPart
from kernel_cases import check_paged_attention, drawn, normal, paged_cases, taken

# The kernels are the same for all, and Torch compiles nothing for a new shape.
many = settings(max_examples=60 if keras.config.backend() == "torch" else 6)
formats = st.sampled_from([BF16, Q8, Q4, Q5_0, IQ4_NL])
parts = st.lists(
    st.builds(Part, formats, st.integers(1, 150), st.just(False)), min_size=1, max_size=3
)


def both_ways(kernel, function, *arrays, variables=()):
    with kernels_called() as called:
        formula = backend.to_numpy(function(*map(ops.convert_to_tensor, arrays)))
        assert not called
        native = in_a_step(function, *arrays, variables=variables)
    assert any(name.startswith(kernel) for name in called)
    return native, formula


def quantized(parts, inputs, stack=()):
    weights = normal(*stack, sum(part.outputs for part in parts), inputs).reshape(-1, inputs)
    matrix = QuantizedMatrix("matrix")
    matrix.allocate(parts, inputs, stack)
    matrix.fill(lambda start, stop: weights[start:stop])
    return matrix


def check_product(matrix, x, *expert_ids):
    """Each input may move by half a step of 16 bits for codes of 8, and else of 8 bits."""
    native, formula = both_ways(
        "products.multiply", matrix.multiply, x, *expert_ids, variables=matrix.weights
    )
    weights = matrix.to_numpy().astype("float64")
    weights = weights[expert_ids[0]] if expert_ids else weights[None].repeat(len(x), 0)
    groups = np.pad(np.abs(x), [(0, 0), (0, -x.shape[1] % GROUP)]).reshape(len(x), -1, GROUP)
    peaks = groups.max(-1).repeat(GROUP, -1)[:, : x.shape[1]]
    if any(part.reordered for part in matrix.parts):  # its groups are other inputs
        peaks = peaks.max(-1, keepdims=True).repeat(x.shape[1], -1)
    steps = {16: 0, 32: 0, 8: 0.5 / 32767}
    each = [steps.get(f.bits, 0.5 / 127) * (f != MXFP4) for f, *_ in matrix.parts]
    moved = np.repeat(each, [part.outputs for part in matrix.parts])
    sizes = np.einsum("noi,ni->no", np.abs(weights), peaks)
    exact = np.einsum("noi,ni->no", weights, x)
    assert (np.abs(formula - exact) <= 1e-6 * sizes).all()
    assert (np.abs(native - exact) <= (1e-6 + moved) * sizes).all()


@many
@given(parts=parts, inputs=st.integers(1, 200), rows=st.integers(1, 21))
@example(parts=[Part(Q4, 700), Part(Q8, 130), Part(BF16, 520)], inputs=1100, rows=33)
def test_quantized_products(parts, inputs, rows):
    check_product(quantized(parts, inputs), normal(rows, inputs, seed=1))


@many
@given(
    parts=parts,
    inputs=st.integers(1, 100),
    expert_ids=st.lists(st.integers(0, 3), min_size=1, max_size=30).map(sorted),
)
def test_products_with_a_stack(parts, inputs, expert_ids):
    x = normal(len(expert_ids), inputs, seed=1)
    check_product(quantized(parts, inputs, (4,)), x, np.array(expert_ids, "int32"))


# Each way to hold codes and fields. The formats that are left out differ from these in a span.
BROUGHT = "f32 mxfp4 q4_1 q5_0 q5_1 q4_k q5_k q6_k z4_128 z8_32 b4_64 b8_32".split()
BROUGHT += "q2_k q3_k iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_xs nvfp4".split()
if keras.config.backend() != "torch":
    BROUGHT = ["q6_k", "z4_128", "iq2_xs"]


@pytest.mark.parametrize("name", BROUGHT)
@pytest.mark.parametrize("stack", [(), (4,)], ids=["matrix", "stack"])
def test_products_in_the_formats_that_checkpoints_bring(name, stack):
    parts = [Part(BY_NAME[name], 70, reordered=name == "z4_128"), Part(Q4_K, 19)]
    matrix, expert_ids = (
        taken(parts, 512, stack),
        np.repeat(np.arange(4, dtype="int32"), [1, 2, 7, 25]),
    )
    for rows in (1, 35):
        check_product(matrix, normal(rows, 512), *[expert_ids[-rows:]] * len(stack))
    assert np.array_equal(backend.to_numpy(matrix.dequantized("float32")), matrix.to_numpy())


@pytest.mark.only_on("jax")  # it alone fuses the sum
@pytest.mark.parametrize("name", ["q3_k", "q5_k", "iq2_xs", "iq3_s", "nvfp4", "z8_32", "f32"])
def test_the_formula_for_a_few_rows_without_kernels(name, monkeypatch):
    monkeypatch.setattr(type(backend), "device", lambda _: "tpu")
    matrix, x = taken([Part(BY_NAME[name], 40)], 256), normal(2, 256)
    expected = x.astype("float64") @ matrix.to_numpy().T
    actual = in_a_step(matrix.multiply, x, variables=matrix.weights)
    assert_close(actual, expected, 1e-5 * np.abs(expected).max())


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("name", ["q5_k", "q6_k", "iq4_xs"])
def test_the_largest_sums_do_not_overflow(name):
    format, matrix = BY_NAME[name], QuantizedMatrix("matrix")
    arrays = drawn(format, (16, 256), np.random.default_rng(0))
    arrays[0][:] = 255
    matrix.allocate([Part(format, 16)], 256, ())
    matrix.take([StoredPart(format, 16, lambda *_: arrays)])
    check_product(matrix, np.float32([[1], [-1]]).repeat(256, 1))


@pytest.mark.parametrize(("format", "largest"), [(Q8, 32767), (Q4, 127)], ids=["q8", "q4"])
def test_inputs_that_need_no_rounding_are_multiplied_exactly(format, largest):
    """The first rows are the largest sums that there can be, which must not overflow."""
    x = np.random.default_rng(0).integers(-largest, largest, (9, 96)).astype("float32")
    x[:, ::GROUP], x[0], x[1], x[2] = largest, largest, -largest, 0
    weights = np.concatenate([np.ones((1, 96)), [[-8, *[7] * 31] * 3], normal(38, 96)])
    matrix = QuantizedMatrix("matrix")
    matrix.allocate([Part(format, 40)], 96, ())
    matrix.fill(lambda start, stop: weights[start:stop])
    actual = in_a_step(matrix.multiply, x, variables=matrix.weights)
    assert_close(actual / largest, x.astype("float64") @ matrix.to_numpy().T / largest, 1e-4)


@pytest.mark.parametrize("format", [BF16, Q8, Q4_K], ids=lambda format: format.name)
def test_a_row_depends_on_no_other_and_keeps_its_nan(format):
    matrix, x = quantized([Part(format, 200)], 2048), normal(35, 2048)
    x[3, 40], x[4, 5] = np.nan, np.inf
    together = in_a_step(matrix.multiply, x, variables=matrix.weights)
    assert not np.isfinite(together[3:5]).any()
    for row in (0, 34):
        alone = in_a_step(matrix.multiply, x[row, None], variables=matrix.weights)
        assert np.array_equal(together[row], alone[0])


@many
@given(format=formats, inputs=st.integers(1, 100), outputs=st.integers(1, 50))
def test_looking_up_rows(format, inputs, outputs):
    matrix, ids = (
        quantized([Part(format, outputs)], inputs),
        np.arange(outputs, dtype="int32")[::-1],
    )
    expected = quantization.dequantize(
        panels.quantize(normal(outputs, inputs), format), format, inputs
    )
    rows = in_a_step(lambda ids: matrix.rows(ids, "float32"), ids.copy(), variables=matrix.weights)
    assert np.array_equal(rows, expected[ids])


@many
@given(
    rows=st.integers(1, 8) | st.integers(9, 64),
    inputs=st.integers(16, 70).map(lambda n: 16 * n),
    outputs=st.integers(16, 40).map(lambda n: 16 * n),
    transposed=st.booleans(),
)
def test_float_products(rows, inputs, outputs, transposed):
    transposed = transposed and rows <= backend.most_transposed_rows()
    x, kernel = normal(rows, 1, inputs), normal(inputs, outputs) / inputs
    stored = np.ascontiguousarray(kernel.T) if transposed else kernel
    actual = in_a_step(lambda x, k: backend.multiply_floats(x, k, transposed), x, stored)
    assert_close(actual, x.astype("float64") @ kernel, 1e-6)


@many
@given(
    expert_ids=st.lists(st.integers(0, 4), min_size=1, max_size=40).map(sorted),
    inputs=st.integers(16, 40).map(lambda n: 16 * n),
    outputs=st.integers(16, 40).map(lambda n: 16 * n),
)
def test_float_experts(expert_ids, inputs, outputs):
    x, stack = normal(len(expert_ids), inputs), normal(5, outputs, inputs) / inputs
    with kernels_called() as names:
        actual = in_a_step(backend.grouped_matmul, x, stack, np.array(expert_ids, "int32"))
    assert names == {"floats.by_expert"}
    assert_close(actual, np.einsum("ni,noi->no", x.astype("float64"), stack[expert_ids]), 1e-6)


@many
@given(paged_cases(widths=[16, 48, 64, 80, 256], dtypes=DTYPES))
def test_paged_attention(case):
    check_paged_attention(functools.partial(both_ways, ("segments", "flash")), **case)


@pytest.mark.parametrize("window", [None, 20])
def test_attention_within_packed_sequences(window):
    lengths = [[40, 1, 55], [3, 90, 3]]
    positions = np.array([np.concatenate([*map(np.arange, row)]) for row in lengths], "int32")
    segments = np.array([np.repeat([0, 1, 2], row) for row in lengths], "int32")

    def attention(query, keys, values, positions, segments):
        context = ForwardContext(positions, segment_ids=segments)
        return causal_attention(query, (keys, values, positions), context, 0.25, window)

    inputs = normal(2, 4, 96, 16), *normal(2, 2, 2, 96, 16), positions, segments
    assert_close(*both_ways("flash", attention, *inputs), 1e-5)


rows = st.integers(1, 300)
widths = st.integers(2, 12).map(lambda n: 32 * n)


@many
@given(rows=rows, width=widths, scale=st.sampled_from(["weight", "one_plus_weight"]))
def test_rms_norm(rows, width, scale):
    norm = layers.RMSNorm(epsilon=1e-3, scale=scale)
    norm.build((width,))
    norm.weight.assign(normal(width))
    x = normal(1, rows, width) * np.logspace(-3, 3, rows, dtype="float32")[:, None]
    assert_close(*both_ways("rows.rms_norm", norm, x, variables=norm.weights), 1e-5)


@many
@given(rows=rows, width=widths, activation=st.sampled_from(["silu", "gelu_tanh"]))
def test_gates(rows, width, activation):
    x = normal(rows, 2 * width)
    x[0, :6] = -1e4, -100, -20, 0, 20, 1e4
    native, formula = both_ways("rows.gate", lambda x: gated(x, activation), x)
    np.testing.assert_allclose(native, formula, rtol=1e-5, atol=1e-5)


@many
@given(batch=st.integers(1, 3), heads=st.integers(1, 5), length=st.integers(1, 70), width=widths)
def test_rope(batch, heads, length, width):
    rope, x = layers.RotaryEmbedding(), normal(batch, heads, length, width)
    positions = np.arange(batch * length, dtype="int32").reshape(batch, length)
    rope.build(x.shape)
    assert_close(*both_ways("rows.rotate", lambda x, at: rope(x, positions=at), x, positions), 1e-5)


@many
@given(vocab=st.integers(1024, 3000), count=st.sampled_from([64, 256, 1024]), ties=st.booleans())
def test_the_likeliest_logits(vocab, count, ties):
    """The rows: plain, changed, rising, with five tokens left, with none, and three spoilt."""
    logits, bias, lowered = (normal(9, vocab, seed=seed) for seed in range(3))
    logits, seen = logits.round() if ties else logits, normal(9, vocab, seed=3) > 0
    bias[[0, 2]] = lowered[[0, 2]] = seen[[0, 2]] = 0
    logits[2].sort()
    bias[3, 5:] = bias[4] = -np.inf
    logits[[5, 6, 7], -1] = np.nan, np.inf, -np.inf
    penalty = np.linspace(0.5, 2, 9, dtype="float32")[:, None]

    def joined(*tensors):
        best, ids, first = distribution.likeliest(*tensors, count)
        return ops.concatenate([ops.cast(x, "float32") for x in (best, ids, first[:, None])], 1)

    changed, sound = logits + bias, [0, 1, 2, 3, 8]
    changed = np.where(seen, np.where(changed > 0, changed / penalty, changed * penalty), changed)
    changed = (changed - lowered)[sound]
    kernel = "logits.likeliest" if count <= 256 else "logits.ranked"
    for found in both_ways(kernel, joined, logits, penalty, bias, seen, lowered):
        assert not np.isfinite(found[4:8, :count].max(axis=1)).any()
        best, ids, first = np.split(found[sound], [count, 2 * count], axis=1)
        assert_close(best, -np.sort(-changed)[:, :count], 1e-6)
        left = np.isfinite(best)
        assert_close(np.take_along_axis(changed, ids.astype(int), 1)[left], best[left], 1e-6)
        assert all(len(set(own[kept])) == kept.sum() for own, kept in zip(ids, left, strict=True))
        assert np.array_equal(first[:, 0], changed.argmax(axis=1))


@pytest.mark.once
def test_no_tile_multiplies_a_panel_twice():
    from keras_llm.backends.cpu.kernels import products

    for format in BY_NAME.values():
        share = calls._panels_per_task(1000, 2**16, rows=512)
        assert not any(share % width for width in products._tiles(format).values())
