"""Whole models in bf16, q8 and q4."""

import functools
import itertools
import json
import zipfile

import h5py
import keras
import numpy as np
import psutil
import pytest

import keras_llm
from helpers import (
    assert_close,
    assert_greedy,
    checkpoint,
    copy_of,
    edit_tensors,
    every_kind,
    fresh_model,
    kernels_called,
    logits_of,
    on_torch,
    random_ids,
    shared_model,
    stepped_logits,
    tensors_of,
    thorough,
)
from keras_llm import verify
from keras_llm.architecture.quantization import MODES
from keras_llm.backends import backend
from keras_llm.families.tiny import CONFIGS, wide
from tiny import FIXTURES, judged_logits, write_checkpoint

a_format = pytest.mark.parametrize("mode", [m if m == "q4" else on_torch(m) for m in MODES])
TYPICAL = {"gpt2": "q8", "qwen3_5_moe": "q4"}
IN_TURN = list(zip(CONFIGS, itertools.cycle(MODES)))
SAVED = FIXTURES / "saved" / "v2"


@functools.cache
def quantized(name, mode):
    return fresh_model(name, quantize=mode)


def stored(model):
    """The panels' padding is left out."""
    decoder, found = model._decoder, {}
    for weight in decoder.table():
        matrix = decoder.quantized(weight)
        arrays = (
            [a for rows, _ in matrix.plain() for a in rows] if matrix else [decoder.value(weight)]
        )
        found[weight.path] = [array.tobytes() for array in arrays]
    return found


def weight_bytes(model):
    return sum(backend.to_numpy(variable).nbytes for variable in model.weights)


@every_kind(*TYPICAL)
def test_bf16_gives_transformers_logits_on_the_kernels(name, tmp_path):
    folder, ids = write_checkpoint(tmp_path, wide(name), "bfloat16", std=0.08), random_ids(2, 44)
    model, expected = (
        keras_llm.from_pretrained(folder, quantize="bf16", kv_cache_dtype="float32"),
        judged_logits(folder, ids),
    )
    with kernels_called() as called:
        assert_close(stepped_logits(model, ids, 40), expected[:, 39:])
    assert "products.multiply.bf16" in called
    assert_close(logits_of(model, ids), expected)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        (name, mode) if TYPICAL.get(name) == mode else kind(name, mode)
        for index, name in enumerate(CONFIGS)
        for mode, kind in zip(("q8", "q4")[:: (-1) ** index], (on_torch, thorough), strict=True)
    ],
)
def test_a_quantized_model_is_transformers_on_its_dequantized_weights(name, mode, tmp_path):
    """The kernels round their inputs, which must cost far less than the weights' own rounding."""
    folder, ids = checkpoint(name), random_ids(4, 16)
    if name == "gemma4":  # one ulp in the tiny one's weights moves transformers' logits by 2e-4
        folder = write_checkpoint(tmp_path / "wide", wide(name), "bfloat16", std=0.08)
    model = keras_llm.from_pretrained(folder, quantize=mode)
    model.save_pretrained(tmp_path)
    expected = judged_logits(tmp_path, ids)
    assert_close(logits_of(model, ids), expected)
    of_weights = np.abs(expected - judged_logits(folder, ids))[:, 7:]
    of_inputs = np.abs(expected[:, 7:] - stepped_logits(model, ids, 8))
    assert np.median(of_inputs) < np.median(of_weights) / 4
    dequantized = tensors_of(tmp_path)
    for key, original in tensors_of(folder).items():
        step = float(np.abs(original).max()) / {"q8": 127, "q4": 7}[mode]
        assert_close(dequantized[key], original.astype("float32"), step)


@pytest.mark.only_on("torch")
@pytest.mark.parametrize(("name", "mode"), IN_TURN)
def test_quantizing_while_loading_is_quantizing_afterwards(name, mode):
    model = fresh_model(name)
    model.quantize(mode)
    assert stored(model) == stored(quantized(name, mode))
    assert model.count_params() == shared_model(name).count_params()
    floats = {v.path for v in model.weights if v.ndim > 1 and "/packed_" not in v.path}
    small = (
        "/gate/",
        "shared_expert_gate",
        "kv_b_proj",
        "conv",
        "embed_positions",
        "altup",
        "inject",
        "_bias",
    )
    assert [path for path in floats if not any(part in path for part in small)] == []
    assert {id(v.value) for v in model.variables} == set(map(id, model.parameters()))


@pytest.mark.only_on("torch")
@pytest.mark.parametrize(("name", "mode"), [(n, m.replace("bf16", "q4")) for n, m in IN_TURN])
def test_inspect_counts_the_bytes_that_a_file_holds(name, mode, tmp_path):
    quantized(name, mode).save_weights(tmp_path / "m.weights.h5")
    with h5py.File(tmp_path / "m.weights.h5") as file:
        file.visit((paths := []).append)
        size = sum(getattr(file[path], "nbytes", 0) for path in paths)
    assert keras_llm.inspect(checkpoint(name), dtype=mode).weight_bytes == size


@pytest.mark.once
@pytest.mark.parametrize(("value_heads", "wide_blocks"), [(4, 2), (1, 6)])
def test_q4_0_keeps_the_head_and_early_or_shared_values_wide(value_heads, wide_blocks, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 4, "num_key_value_heads": value_heads}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | heads))
    values = 128 * 32 * value_heads
    matrices, wide = 6 * (5 * 128**2 + 2 * values) + 2 * 64 * 128, wide_blocks * values + 64 * 128
    expected = ((matrices - wide) * 4.5 + wide * 8.5) / 8 + 13 * 128 * 4
    assert keras_llm.inspect(tmp_path, dtype="q4_0").weight_bytes == expected


@a_format
@pytest.mark.further("jax")
def test_quantize_takes_effect_on_a_model_that_has_run(mode):
    model, ids = fresh_model("qwen3"), random_ids(1, 9)
    model.generate_ids(ids, max_new_tokens=3), model.predict(ids, verbose=0)
    model.quantize(mode)
    expected = fresh_model("qwen3", quantize=mode).predict(ids, verbose=0)
    assert_close(model.predict(ids, verbose=0), expected, 1e-6)
    assert np.array_equal(
        stepped_logits(model, ids, 6), stepped_logits(quantized("qwen3", mode), ids, 6)
    )


def test_bf16_gives_a_checkpoint_back_and_has_a_summary(tmp_path, capsys):
    model, ids = quantized("mixtral", "bf16"), random_ids(2, 7)
    assert_greedy(shared_model("mixtral"), ids.tolist(), model.generate_ids(ids, max_new_tokens=9))
    model.save_pretrained(tmp_path)
    original = tensors_of(checkpoint("mixtral"))
    assert {k: (v.dtype, v.tobytes()) for k, v in tensors_of(tmp_path).items()} == {
        k: (v.dtype, v.tobytes()) for k, v in original.items()
    }
    model.summary()
    assert "block_1" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:On a CPU")
def test_quantized_weights_under_bfloat16_arithmetic(tmp_path):
    model, ids = fresh_model("llama", quantize="q8", dtype="bfloat16"), random_ids(4, 12)
    model.save_pretrained(tmp_path, dtype="float32")  # so that only the arithmetic differs
    exact = judged_logits(tmp_path, ids)[:, 7:]
    theirs = judged_logits(tmp_path, ids, "bfloat16")[:, 7:]
    ours = stepped_logits(model, ids, 8).astype("float32")
    assert np.abs(ours - exact).mean() <= 2 * np.abs(theirs - exact).mean()


def test_gradients_pass_through_quantized_weights(tmp_path):
    models = [fresh_model("mixtral", quantize="q4")]
    models[0].save_pretrained(tmp_path)
    models.append(keras_llm.from_pretrained(tmp_path))
    ids, norms = random_ids(2, 8), []
    for model in models:
        model.compile(
            keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        )
        (first,) = model.get_layer("block_0").input_layernorm.weights
        before = backend.to_numpy(first).copy()
        model.fit(ids, ids[::-1], verbose=0, shuffle=False)
        norms.append(backend.to_numpy(first) - before)
    assert np.abs(norms[1]).max() > 1e-3
    assert_close(*norms, 1e-5)


@a_format
@pytest.mark.parametrize("name", [on_torch("qwen3"), "deepseek_v3"])
def test_a_quantized_model_saves_and_reloads(name, mode, tmp_path):
    model = quantized(name, mode)
    model.save(tmp_path / "m.keras")
    assert stored(keras.saving.load_model(tmp_path / "m.keras")) == stored(model)
    model.save_weights(tmp_path / "m.weights.json", max_shard_size=1.3e-5)
    other = keras_llm.from_pretrained(checkpoint(name), load_weights=False, quantize=mode)
    other.load_weights(tmp_path / "m.weights.json")
    assert stored(other) == stored(model)


@pytest.mark.parametrize("file", sorted(path.name for path in SAVED.glob("*.*")))
def test_a_file_of_format_2_opens(file):
    """Never rewrite these files. They come from each backend in turn."""
    name, mode = file.split(".")[0].split("-")
    if file.endswith(".keras"):
        model = keras_llm.from_pretrained(SAVED / file)
    else:
        model = keras_llm.from_pretrained(checkpoint(name), load_weights=False, quantize=mode)
        model.load_weights(SAVED / file)
    recorded = verify.Reference.load(SAVED / "logits" / f"{name}-{mode}.safetensors")
    assert_close(logits_of(model, recorded.token_ids)[0], recorded.outputs["logits"])


@pytest.mark.once
def test_only_quantized_files_need_format_2(tmp_path):
    for model, version in ((shared_model("qwen3"), 1), (quantized("qwen3", "q8"), 2)):
        model.save(tmp_path / "m.keras")
        config = json.loads(zipfile.ZipFile(tmp_path / "m.keras").read("config.json"))
        assert config["config"]["format_version"] == version


@pytest.mark.once
@pytest.mark.parametrize(("saved", "loading"), [("q4", None), (None, "q4"), ("q8", "q4")])
def test_weights_of_another_quantizing_are_refused(saved, loading, tmp_path):
    quantized("llama", saved).save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="not quantized as this model's are"):
        fresh_model("llama", quantize=loading).load_weights(tmp_path / "m.weights.h5")


@pytest.mark.once
@pytest.mark.parametrize(
    ("first", "second"), [("q8", "q4"), ("q4", "int8"), ("q8", "q8"), ("q4", "q4")]
)
def test_nothing_is_rounded_twice(first, second):
    model = fresh_model("llama", quantize=first)
    before = stored(model)
    with pytest.raises(ValueError, match=f"quantized as {first} already"):
        model.quantize(second)
    assert stored(model) == before


@pytest.mark.once
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e8])
def test_damaged_weights_are_refused_and_leave_the_model_whole(value, tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    tensor = tensors_of(copy_of("llama", tmp_path))[name]
    tensor[3, 5] = value
    edit_tensors(tmp_path, {name: tensor})
    with pytest.raises(ValueError, match=r"down_proj.* NaN, infinite or too large for q5_0"):
        keras_llm.from_pretrained(tmp_path, quantize="q4")
    model = keras_llm.from_pretrained(tmp_path)
    before = stored(model)
    with pytest.raises(ValueError, match=r"down_proj.* NaN, infinite or too large for q4"):
        model.quantize("q4")
    assert stored(model) == before


@pytest.mark.once
def test_a_model_that_fits_only_when_quantized_loads_so(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path, wide("llama"), "bfloat16")
    total = keras_llm.inspect(folder, dtype="q8").weight_bytes
    monkeypatch.setattr(psutil, "virtual_memory", lambda: type("Memory", (), {"total": total}))
    monkeypatch.setattr(psutil, "swap_memory", lambda: type("Memory", (), {"total": 0}))
    with pytest.raises(ValueError, match='Try quantize="q8"'):
        keras_llm.from_pretrained(folder)
    assert weight_bytes(keras_llm.from_pretrained(folder, quantize="q8")) == total


@pytest.mark.once
def test_an_unknown_mode_is_refused_before_any_file_is_read():
    with pytest.raises(ValueError, match="one of bf16, q8, q4, q4_0, int8, int4"):
        keras_llm.from_pretrained("/no/such/folder", quantize="Q4_K_M")
