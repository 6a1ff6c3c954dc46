"""Where a model goes, in which dtype, and whether it fits. No accelerator is needed."""

import dataclasses
from unittest import mock

import keras
import numpy as np
import pytest

import keras_llm
from helpers import H100, PROSE, T4, TPU, checkpoint, fresh_model, pretending, run, shared_model
from keras_llm import verify
from keras_llm.backends import backend
from keras_llm.families import presets, read_config
from keras_llm.models import placement
from tiny import FIXTURES

GIB = 2**30


@pytest.mark.once
@pytest.mark.parametrize(
    ("device", "preset", "stored", "auto", "training"),
    [
        (H100, "qwen3-8b", "bfloat16", "bfloat16", "mixed_bfloat16"),
        (H100, "llama-2-7b", "float16", "float16", "mixed_bfloat16"),
        (H100, "gemma-3-1b", "float16", "bfloat16", "mixed_bfloat16"),
        (H100, "gpt2", "float32", "float32", "mixed_bfloat16"),
        (T4, "qwen3-8b", "bfloat16", "float16", "mixed_float16"),
        (T4, "qwen3-8b", "mixed_bfloat16", "mixed_float16", "mixed_float16"),
        (T4, "gemma-2-9b", "bfloat16", "float32", "float32"),
        (T4, "gemma-3-1b", "float16", "float32", "float32"),
        (TPU, "llama-2-7b", "float16", "bfloat16", "mixed_bfloat16"),
    ],
)
def test_auto_is_what_the_device_computes_well(device, preset, stored, auto, training):
    config = read_config(presets.preset(preset))
    with pretending(device):
        assert placement.choose_dtype("auto", config, stored, {stored}) == auto
        assert placement.choose_dtype(placement.TO_TRAIN, config, stored, {stored}) == training


@pytest.mark.only_on("torch")
def test_a_t4_loads_and_adapts_in_float16(tmp_path):
    fresh_model("llama", dtype="bfloat16").save(tmp_path / "model.keras")
    with pretending(T4):
        for source in (checkpoint("llama"), tmp_path / "model.keras"):
            assert keras_llm.from_pretrained(source).compute_dtype == "float16"
        options = {"steps": 2, "lora_rank": 2, "verbose": False}
        tuned = keras_llm.finetune(tmp_path / "model.keras", [PROSE], tmp_path / "run", **options)
        assert tuned.compute_dtype == "float16" and np.isfinite(tuned.history.history["loss"]).all()
        with pytest.warns(UserWarning, match="T4 only emulates bfloat16"):
            fresh_model("llama", dtype="bfloat16")


@pytest.mark.once
@pytest.mark.parametrize(
    ("free", "dtype", "message"),
    [  # 8.19 billion weights take 30.5 GiB in four bytes, and 8.1 in 34 bytes for 32
        (20, "float32", r'30\.5 GiB in float32, and the T4 has 20\.0 GiB free.*dtype="float16"'),
        (14, "float16", r'15\.3 GiB in float16.*14\.0 GiB free. Try quantize="q8".* 8\.1 GiB'),
        (3, "float16", "smaller model"),
    ],
)
def test_a_model_that_would_not_fit_is_refused_before_it_is_built(free, dtype, message):
    device = dataclasses.replace(T4, free_bytes=free * GIB)
    with pretending(device), pytest.raises(ValueError, match=message):
        keras_llm.Qwen3(**presets.preset("qwen3-8b"), dtype=dtype)


ON_THE_SECOND_DEVICE = """
import sys, keras_llm, keras
if keras.config.backend() == "tensorflow":
    import tensorflow as tf
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices()[0], halves)
from keras_llm.generation.engine import Engine

with keras.device("cpu:1"):
    wanted = keras.Variable([0.0]).value.device
    models = [keras_llm.from_pretrained(sys.argv[1], quantize=mode) for mode in (None, None, "q8")]
models[1].quantize("q8")
places, decode = set(), Engine.decode
def noting(self, caches, *arguments):
    logits = decode(self, caches, *arguments)
    places.update([logits.device, caches[0].state[0]["keys"].device])
    return logits
Engine.decode = noting
print(models[0].generate("ab", max_new_tokens=5))
places |= {weight.value.device for model in models for weight in model.weights}
assert places == {wanted} != {keras.Variable([0.0]).value.device}, places
"""


@pytest.mark.slow
@pytest.mark.only_on("jax", "tensorflow")
@pytest.mark.further("jax")
def test_a_model_stays_and_generates_on_the_device_that_it_was_loaded_on():
    result = run("-c", ON_THE_SECOND_DEVICE, FIXTURES / "saved/v1/folder", JAX_NUM_CPU_DEVICES="2")
    assert result.returncode == 0, result.stderr
    assert result.stdout == shared_model("qwen3").generate("ab", max_new_tokens=5) + "\n"


@pytest.mark.only_on("torch")
def test_torch_follows_the_scope_and_then_the_weights():
    with keras.device("meta"):
        model = keras_llm.from_pretrained(checkpoint("llama"))
    assert {weight.value.device.type for weight in model.weights} == {"meta"}
    with backend.on_device_of(model.weights[0]):
        assert backend.device() == "meta"
    assert backend.device() == "cpu"


@pytest.mark.only_on("jax")
@pytest.mark.thorough
def test_verify_asks_for_true_float32():
    import jax

    primitive = jax.lax.dot_general_p
    reference = verify.Reference.load(FIXTURES / "logits" / "qwen3_5_moe.safetensors")
    model = shared_model("qwen3_5_moe")
    with mock.patch.object(primitive, "bind", wraps=primitive.bind) as bind:
        assert all(stage.agrees for stage in verify.compare(model, reference))
    asked = {call.kwargs["precision"] for call in bind.call_args_list}
    assert asked == {(jax.lax.Precision.HIGHEST,) * 2}
