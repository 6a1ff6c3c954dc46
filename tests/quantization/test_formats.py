"""The formats, against the `gguf` package, which is llama.cpp's own reference."""

import hashlib

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_llm.backends.cpu import panels
from keras_llm.backends.cpu.panels import quantize
from keras_llm.checkpoints.gguf import blocks
from keras_llm.quantization import BF16, Q4, Q8, ROUNDED, dequantize
from keras_llm.quantization.formats import Q4_1, Q5_0, Q5_1

pytestmark = pytest.mark.once
GGUF = {format: gguf.GGMLQuantizationType[blocks.TYPE_OF[format]] for format in ROUNDED[:-1]}
scaled = pytest.mark.parametrize("format", GGUF, ids=lambda format: format.name)


def matrix(outputs, inputs, seed=0):
    """With heavy tails."""
    return (0.05 * np.random.default_rng(seed).standard_t(5, (outputs, inputs))).astype("float32")


@scaled
def test_gguf_reads_our_codes_and_scales_to_the_same_weights(format):
    quantized = quantize(matrix(7, 512), format)
    rows = blocks.to_blocks(quantized, format).reshape(7, -1)
    expected = gguf.dequantize(rows, GGUF[format])
    assert np.array_equal(dequantize(quantized, format, 512), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "format"), blocks.KEPT.items(), ids=blocks.KEPT)
def test_any_bytes_are_the_weights_that_gguf_says_and_come_back(name, format):
    kind = gguf.GGMLQuantizationType[name]
    shape = gguf.quant_shape_to_byte_shape((2, 9, 512), kind)
    rows = np.random.default_rng(0).integers(256, size=shape, dtype="uint8")
    quantized = blocks.from_blocks(rows, format)
    np.testing.assert_array_equal(dequantize(quantized, format, 512), gguf.dequantize(rows, kind))
    assert blocks.to_blocks(quantized, format).tobytes() == rows.tobytes()


def errors(weights, format):
    """Ours, and those of GGUF's own rounding."""
    theirs = gguf.dequantize(gguf.quantize(weights, GGUF[format]), GGUF[format])
    return np.stack([dequantize(quantize(weights, format), format, 1024), theirs]) - weights


NORMAL, HEAVY = np.random.default_rng(0).standard_normal((64, 1024), "f4"), matrix(64, 1024)


@pytest.mark.parametrize("format", [Q4_1, Q5_0, Q5_1], ids=lambda format: format.name)
def test_our_scales_lose_less_than_ggufs(format):
    for ours, theirs in (errors(NORMAL, format), errors(HEAVY, format)):
        assert np.mean(ours**2) < np.mean(theirs**2)


@pytest.mark.parametrize("format", [Q8, Q4], ids=lambda format: format.name)
def test_q8_and_q4_0_lose_less_of_the_large_weights(format):
    """Their search counts an error by its weight. With heavy tails, Q4_0's plain error ties."""
    plain = errors(NORMAL, format)
    for ours, theirs in (plain, plain * NORMAL, errors(HEAVY, format) * HEAVY):
        assert np.mean(ours**2) < np.mean(theirs**2)


@scaled
@given(
    blocks=st.integers(1, 3),
    seed=st.integers(0, 99),
    size=st.sampled_from([0, 1e-9, 1e-3, 1, 1e3]),
    shift=st.sampled_from([0, 0, 1, -1]),
    dtype=st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16]),
)
def test_no_weight_moves_by_more_than_a_step(format, blocks, seed, size, shift, dtype):
    weights = (size * (matrix(3, inputs := 256 * blocks, seed) + shift)).astype(dtype)
    step = np.abs(weights.astype("float32")).max(-1, keepdims=True) / (2 ** (format.bits - 1) - 1)
    error = np.abs(dequantize(quantize(weights, format), format, inputs) - weights)
    assert (error <= 1.5 * step + 2.0**-24 * format.level_range[1]).all()  # float16's least scale


@scaled
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_a_damaged_weight_shows_in_a_field(format, damage):
    (weights := matrix(2, 256))[1, 77] = damage
    fields = np.hstack(quantize(weights, format)[1:])
    assert np.isfinite(fields).all(-1).tolist() == [True, False]


@scaled
def test_important_inputs_are_rounded_more_closely(format):
    weights, importance = matrix(64, 512), np.tile(np.float32([1] * 15 + [1e6]), 32)
    plain, weighted = (
        (dequantize(quantize(weights, format, own), format, 512) - weights) ** 2
        for own in (None, importance)
    )
    assert (weighted @ importance).sum() < 0.7 * (plain @ importance).sum()
    assert weighted.sum() < 4 * plain.sum()


@pytest.mark.parametrize(("format", "digest"), [(Q4, "1464a2a5917c84ac"), (Q8, "0de6109bbfa816e3")])
def test_the_codes_that_stopped_qlora_runs_depend_on(format, digest):
    """The digests are of the released code, which rounded in NumPy."""
    whole = b"".join(array.tobytes() for array in quantize(matrix(64, 1000), format))
    assert hashlib.sha256(whole).hexdigest().startswith(digest)


@given(inputs=st.integers(1, 100))
def test_bf16_keeps_bfloat16_weights(inputs):
    weights = matrix(3, inputs).astype(ml_dtypes.bfloat16).astype("float32")
    assert np.array_equal(dequantize(quantize(weights, BF16), BF16, inputs), weights)


@given(
    format=st.sampled_from([BF16, Q8, Q4]),
    outputs=st.integers(1, 40),
    inputs=st.integers(1, 100),
)
def test_rows_come_back_from_their_panels(format, outputs, inputs):
    quantized = [a.reshape(2, outputs, -1) for a in quantize(matrix(2 * outputs, inputs), format)]
    returned = panels.from_panels(panels.to_panels(quantized), outputs)
    assert [a.tobytes() for a in returned] == [a.tobytes() for a in quantized]
