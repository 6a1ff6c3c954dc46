"""Where a quantized model's inputs are rounded: bfloat16 instructions, and plain calls."""

import ctypes
import platform
import shutil
import subprocess
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import ops

import keras_llm
from helpers import assert_close, engine_of, fresh_model, kernels_called, random_ids, run
from keras_llm.backends import backend
from keras_llm.backends.cpu import calls, panels
from keras_llm.backends.cpu.layout import BF16_AMX, BF16_DOT
from keras_llm.backends.cpu.target import target
from keras_llm.quantization import BF16, Part


def check_bfloat16_products(format):
    random, expert_ids = np.random.default_rng(0), np.repeat(np.int32([0, 1, 2, 3]), [1, 2, 7, 45])
    for outputs, inputs, rows in [(16, 32, 1), (48, 96, 16), (208, 160, 55)]:
        weights = random.normal(size=(4, outputs, inputs)).astype(ml_dtypes.bfloat16)
        x, own = random.normal(size=(rows, inputs)).astype("float32"), expert_ids[-rows:]
        x[rows // 2 : rows - 1, 3] = np.uint32(0x7FFFFFFF).view("float32")  # a NaN, not to carry
        call = calls.multiply((Part(format, outputs),), (rows,), inputs // 32, True)
        buffers = [x, *panels.to_panels([weights]), own, *(np.empty(*r) for r in call.results)]
        call.runner(len(buffers))(*(array.ctypes.data for array in buffers))
        rounded = x.astype(ml_dtypes.bfloat16).astype("float64")
        expected = np.einsum("noi,ni->no", weights[own].astype("float64"), rounded)
        np.testing.assert_allclose(buffers[3], expected, atol=1e-4)


@pytest.mark.once
def test_bfloat16_dot_products():
    if "+avx512bf16" not in target().features:
        pytest.skip("needs AVX512-BF16")
    check_bfloat16_products(BF16_DOT)


@pytest.mark.once
def test_amx_or_an_emulator_of_it(tmp_path):
    if target().has_amx:
        return check_bfloat16_products(BF16_AMX)
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("cc"):
        pytest.skip("needs AMX, or a C compiler on Linux")
    source, library = Path(__file__).with_name("amx.c"), tmp_path / "amx.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    features = target().features.replace("-amx-", "+amx-")
    paths = f"{Path(__file__).parents[1]}:{Path(__file__).parents[2]}"
    result = run(__file__, library, NUMBA_CPU_FEATURES=features, PYTHONPATH=paths)
    assert result.returncode == 0, result.stderr


def formats_used(called):
    return {name.rpartition(".")[2] for name in called if name.startswith("products.multiply")}


@pytest.mark.parametrize("cache", ["float32", None])
def test_only_a_prefill_with_a_narrow_cache_rounds_to_bfloat16(cache):
    model, ids = fresh_model("llama", quantize="bf16", kv_cache_dtype=cache), random_ids(1, 30)
    quick = BF16_AMX if target().has_amx else BF16_DOT if target().has_bfloat16_dot else BF16
    with kernels_called() as called:
        caches, logits = (engine := engine_of(model)).prefilled(ids.tolist())
    assert formats_used(called) == {"bf16", "bf16" if cache else quick.name}  # the head is exact
    with kernels_called() as called:
        engine.decode(caches, np.int32([5]))
    assert formats_used(called) == {"bf16"}
    with keras_llm.reference():
        exact = backend.to_numpy(model(ids))[:, -1]
    assert_close(backend.to_numpy(logits), exact, 1e-4 if cache else 2**-6 * np.abs(exact).max())


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.further)])
def test_plain_calls_use_the_kernels_and_training_does_not(name):
    model, ids = fresh_model(name, quantize="q8"), random_ids(3, 9)
    with kernels_called() as called, keras_llm.reference():
        exact = backend.to_numpy(model(ids))
    with kernels_called() as in_training:
        model(ids, training=True)
    assert not called and not in_training
    loss = keras.losses.sparse_categorical_crossentropy(ids, exact, from_logits=True)
    model.compile()
    for use, expected in [
        (lambda: backend.to_numpy(model(ids)), exact),
        (lambda: model.predict(ids, batch_size=2, verbose=0), exact),
        (lambda: model.evaluate(ids, ids, verbose=0), backend.to_numpy(ops.mean(loss))),
    ]:
        with kernels_called() as called:
            assert_close(use(), expected, 1e-3)  # the inputs have 16 bits
        assert formats_used(called) == {"q8"}


def test_a_plain_call_has_the_gradient_of_the_dequantized_model():
    model = fresh_model("llama", quantize="q8")
    x = ops.convert_to_tensor(
        np.random.default_rng(0).normal(size=(1, 5, model.config["hidden_size"])), "float32"
    )

    def gradient():
        found = backend.gradients(lambda at: ops.sum(model(inputs_embeds=at[0])[0, -1, :4]), [x])
        return backend.to_numpy(found[0])

    with keras_llm.reference():
        exact = gradient()
    assert_close(gradient(), exact, 1e-3 * np.abs(exact).max())


if __name__ == "__main__":
    import sys

    ctypes.CDLL(sys.argv[1]).install()
    check_bfloat16_products(BF16_AMX)
