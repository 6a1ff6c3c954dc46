"""gpt-oss' experts stay in MXFP4. transformers' own dequantizing is the judge."""

import json
import shutil

import keras
import numpy as np
import pytest
import torch

import keras_llm
from helpers import (
    assert_close,
    assert_greedy,
    draw_experts_in_mxfp4,
    edit_json,
    edit_tensors,
    kernels_called,
    logits_of,
    random_ids,
    stepped_logits,
    tensors_of,
)
from keras_llm import verify
from keras_llm.families.tiny import CONFIGS
from tiny import FIXTURES, judge, judged_logits, write_checkpoint

torch_only = pytest.mark.only_on("torch")

CONFIG = CONFIGS["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
UP, IDS = "model.layers.0.mlp.experts.gate_up_proj", random_ids(2, 40)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A checkpoint as OpenAI publishes it, and the same in floats."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    root = tmp_path_factory.mktemp("mxfp4")
    plain = write_checkpoint(root / "plain", CONFIG, "bfloat16", std=0.08)
    keras_llm.Tokenizer.from_folder(FIXTURES / "tokenizer").save(plain)
    quantized = shutil.copytree(plain, root / "packed")
    for name, pair in draw_experts_in_mxfp4(quantized).items():
        values = convert_moe_packed_tensors(*map(torch.from_numpy, pair)).float().numpy()
        edit_tensors(plain, {name: (values + 0.0).astype("bfloat16")})  # without negative zeros
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    edit_json(quantized / "config.json", quantization_config=settings)
    return quantized, plain


def bits(folder):
    return {k: (v.dtype, v.shape, v.tobytes()) for k, v in tensors_of(folder).items()}


def expert_bytes(model):
    return sum(np.array(v).nbytes for v in model.weights if "/experts/packed" in v.path)


def test_they_stay_quantized_and_give_transformers_logits(folders):
    model, expected = keras_llm.from_pretrained(folders[0]), judged_logits(folders[1], IDS)
    assert expert_bytes(model) == sum(
        t.nbytes for t in tensors_of(folders[0]).values() if t.ndim > 2
    )
    assert model.count_params() == judge(folders[1]).num_parameters()
    assert_close(logits_of(model, IDS), expected)
    with kernels_called() as called:
        assert_close(stepped_logits(model, IDS, 36), expected[:, 35:])
    assert {"products.multiply.mxfp4", "flash.attend.float32"} <= called


@torch_only
def test_they_are_written_back_as_they_came_or_in_floats(folders, tmp_path):
    keras_llm.from_pretrained(folders[0]).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    for folder, dtype in zip(folders, (None, "bfloat16"), strict=True):
        model.save_pretrained(tmp_path / "out", dtype=dtype)
        assert bits(tmp_path / "out") == bits(folder)
        configs = (json.loads((f / "config.json").read_text()) for f in (tmp_path / "out", folder))
        assert next(configs).get("quantization_config") == next(configs).get("quantization_config")


@torch_only
@pytest.mark.parametrize("when", ["loading", "afterwards"])
def test_quantizing_rounds_only_the_rest(folders, when, tmp_path):
    model = keras_llm.from_pretrained(folders[0], quantize="q8" if when == "loading" else None)
    if when == "afterwards":
        model.quantize("q8")
    assert "lm_head/project/packed_kernel/q8_codes_0" in [v.path for v in model.weights]
    model.save_pretrained(tmp_path)
    assert bits(tmp_path)[f"{UP}_blocks"] == bits(folders[0])[f"{UP}_blocks"]
    assert_greedy(model, [[5, 6]], model.generate_ids([[5, 6]], max_new_tokens=3))


@torch_only
def test_lora_trains_beside_them(folders, tmp_path):
    run = {"steps": 2, "batch_size": 1, "learning_rate": 0.05, "verbose": False}
    data = [{"prompt": "a b", "completion": "c d"}]
    for folder in folders:
        keras_llm.finetune(folder, data, tmp_path / folder.name, lora_rank=2, **run)
    assert f"{UP}_blocks" in tensors_of(tmp_path / "packed")
    tuned = logits_of(keras_llm.from_pretrained(tmp_path / "packed" / "adapter"), IDS)
    assert_close(tuned, judged_logits(tmp_path / "plain", IDS), 1e-3)
    with pytest.warns(UserWarning, match="MXFP4"):
        keras_llm.finetune(folders[0], data, tmp_path / "whole", **run)


@torch_only
def test_they_are_verified_and_exported(folders, tmp_path, traced_here):
    model = keras_llm.from_pretrained(folders[0])
    assert all(stage.agrees for stage in verify.compare(model, verify.record(folders[0])))
    assert keras_llm.export_onnx(model, tmp_path).error < 1e-4


@torch_only
@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", lambda t: None, "_scales beside it"),
        ("scales", lambda t: t * 0 + 255, "has NaN"),
        ("blocks", lambda t: t[:, :, :1].copy(), "its scales call for"),
    ],
)
def test_damage_is_named(folders, tmp_path, part, change, message):
    shutil.copytree(folders[0], tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, {f"{UP}_{part}": change(tensors_of(tmp_path)[f"{UP}_{part}"])})
    with pytest.raises(ValueError, match=message):
        keras_llm.from_pretrained(tmp_path)
