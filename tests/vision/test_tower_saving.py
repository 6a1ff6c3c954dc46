"""Folders, Keras' files and adapters hold the whole model."""

import json
import shutil

import keras
import numpy as np
import peft
import pytest
import torch
import transformers

import keras_llm
from helpers import (
    assert_close,
    edit_json,
    edit_tensors,
    fresh_vision,
    on_torch,
    shared_vision,
    tensors_of,
)
from keras_llm import verify
from keras_llm.backends import backend
from tiny import FIXTURES
from tiny_vision import CASES, FOLDER, NEED_TORCHVISION, PICTURES, expected, judged

pytest.importorskip("PIL", "13", reason="the recordings round as Pillow does from 13 on")
pytestmark = pytest.mark.further


def logits_for(model, name):
    return backend.to_numpy(model(expected(name)["inputs"]["input_ids"], images=PICTURES))[0]


def assert_as_recorded(model, name, tolerance=1e-4):
    recorded = expected(name)
    assert_close(logits_for(model, name)[recorded["places"]], recorded["logits"], tolerance)


def nudge(model):
    """With more noise, the weights' last bit alone moves Gemma 4's logits by nearly 1e-4."""
    for number, weight in enumerate(model.vision_tower.weights[:6]):
        noise = np.random.default_rng(number).normal(0, 0.02, weight.shape)
        weight.assign(backend.to_numpy(weight) + noise)
    return model


@pytest.mark.parametrize("name", CASES)
def test_transformers_loads_a_saved_folder_whole(name, tmp_path):
    (model := nudge(fresh_vision(name))).save_pretrained(tmp_path)
    ours, recorded = logits_for(model, name), expected(name)
    assert np.abs(ours[recorded["places"]] - recorded["logits"]).max() > 0.01
    assert_close(judged(tmp_path, recorded["inputs"])[1], ours)
    again = keras_llm.from_pretrained(tmp_path)
    assert_close(logits_for(again, name), ours, 0)
    assert again.image_processor == model.image_processor


def test_without_its_tower_a_model_saves_as_a_text_model(tmp_path):
    fresh_vision("gemma3", vision=False).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "gemma3_text"
    assert not [name for name in tensors_of(tmp_path) if "vision" in name]


def test_qwen2_5_vl_as_it_was_published(tmp_path):
    """With a flat config, and the image processor in a file of its own."""
    folder = shutil.copytree(FOLDER / "qwen2_5_vl", tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": 50.0, "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}}
    assert rope["mrope_section"] == [1, 1, 2]
    (folder / "config.json").write_text(json.dumps(text | config))
    (folder / "processor_config.json").unlink()
    settings = {"min_pixels": 256, "max_pixels": 1600, "patch_size": 4, "merge_size": 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    assert_as_recorded(keras_llm.from_pretrained(folder), "qwen2_5_vl")


def test_gemma3_as_it_was_published(tmp_path):
    folder = shutil.copytree(FOLDER / "gemma3", tmp_path / "m")
    tower = {k: v for k, v in tensors_of(folder).items() if "vision_tower." in k}
    assert tower and not any("vision_model" in name for name in tower)
    renamed = {k.replace("tower.", "tower.vision_model."): v for k, v in tower.items()}
    edit_tensors(folder, dict.fromkeys(tower) | renamed)
    assert_as_recorded(keras_llm.from_pretrained(folder), "gemma3")


@pytest.mark.further("jax", "tensorflow")
@pytest.mark.parametrize(
    ("name", "quantize"),
    [("qwen3_vl", None), on_torch("gemma4", "q8"), on_torch("gemma4_unified", "bf16")],
)
def test_keras_files(name, quantize, tmp_path):
    model = nudge(fresh_vision(name))
    if quantize:
        model.quantize(quantize)
    ours = logits_for(model, name)
    model.save(file := tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    (other := fresh_vision(name, quantize=quantize)).load_weights(tmp_path / "m.weights.h5")
    for again in (keras.saving.load_model(file), keras_llm.from_pretrained(file), other):
        assert_close(logits_for(again, name), ours, 0)
    assert keras_llm.from_pretrained(file, vision=False).vision_tower is None


def test_converting_there_and_back_changes_no_tensor(command, tmp_path):
    assert command("convert", FOLDER / "mistral3", tmp_path / "m.keras")[0] == 0
    assert command("convert", tmp_path / "m.keras", tmp_path / "back")[0] == 0
    before, after = tensors_of(FOLDER / "mistral3"), tensors_of(tmp_path / "back")
    assert before.keys() == after.keys()
    assert all(before[k].tobytes() == after[k].tobytes() for k in before)


@pytest.mark.further("jax", "tensorflow")
def test_version_7_files_still_open():
    """Never rewrite these fixtures: users have ones like them."""
    model = keras.saving.load_model(FIXTURES / "saved/v7/qwen3_vl.keras")
    assert model.get_config()["format_version"] == 7
    assert_as_recorded(model, "qwen3_vl")
    other = fresh_vision("gemma4", load_weights=False)
    other.load_weights(FIXTURES / "saved/v7/gemma4.weights.h5")
    assert_as_recorded(other, "gemma4")


@pytest.mark.parametrize(("mode", "error"), [("bf16", 1e-4), ("q8", 0.5)])
def test_a_quantized_model_has_a_quantized_tower(mode, error):
    model = fresh_vision("idefics3", quantize=mode)
    with keras_llm.reference():
        assert_as_recorded(model, "idefics3", error)
    matrices = (
        model._decoder.quantized(w) for w in model._decoder.vision.tower.weights() if w.role
    )
    assert {part.format.name for matrix in matrices for part in matrix.parts} == {mode}


def judged_with(adapted, name):
    with torch.no_grad():
        inputs = {k: torch.as_tensor(v) for k, v in expected(name)["inputs"].items()}
        return adapted.eval()(**inputs).logits[0].numpy()


@pytest.mark.parametrize(
    "name", ["idefics3", "gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen2_5_vl", "qwen3_vl"]
)
def test_we_load_pefts_adapter_on_the_tower(name, tmp_path):
    torch.manual_seed(0)
    base, before = judged(FOLDER / name, expected(name)["inputs"])
    config = peft.LoraConfig(
        r=2, lora_alpha=1, init_lora_weights=False, target_modules="all-linear"
    )
    (adapted := peft.get_peft_model(base, config)).save_pretrained(tmp_path)
    (model := fresh_vision(name)).load_adapter(tmp_path)
    theirs = judged_with(adapted, name)
    assert np.abs(theirs - before).max() > 0.05
    assert_close(logits_for(model, name), theirs)


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "gemma4", "mistral3", "llama4", "qwen3_vl"])
def test_peft_loads_our_adapter_on_the_tower(name, tmp_path):
    model, random = fresh_vision(name), np.random.default_rng(0)
    model.vision_tower.trainable = True
    model.enable_lora(2)
    assert model.vision_tower.trainable_weights
    for weight in [*model.vision_tower.trainable_weights, *model.trainable_weights]:
        weight.assign(random.normal(0, 0.1, weight.shape))
    model.save_adapter(tmp_path / "adapter")
    model.save_pretrained(tmp_path / "merged")
    base, _ = judged(FOLDER / name, expected(name)["inputs"])
    theirs = judged_with(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), name)
    assert_close(logits_for(model, name), theirs)
    assert_close(judged(tmp_path / "merged", expected(name)["inputs"])[1], theirs)
    assert_close(logits_for(keras_llm.from_pretrained(tmp_path / "adapter"), name), theirs)


@pytest.mark.parametrize("name", CASES)
def test_sizes_count_the_tower(name):
    config = transformers.AutoConfig.from_pretrained(FOLDER / name)
    with torch.device("meta"):
        count = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    assert keras_llm.inspect(FOLDER / name).parameters == count
    assert shared_vision(name).count_params() == count


@pytest.mark.parametrize("name", [name for name in CASES if name not in NEED_TORCHVISION])
def test_verify_checks_the_tower(name, tmp_path):
    verify.record(FOLDER / name).save(tmp_path / "recorded.safetensors")
    reference = verify.Reference.load(tmp_path / "recorded.safetensors")
    stages = verify.compare(shared_vision(name), reference)
    assert stages[-1].name == "vision tower" and all(stage.agrees for stage in stages)
    if name == "gemma3":
        stages = verify.compare(nudge(fresh_vision(name)), reference)
        assert [stage.name for stage in stages if not stage.agrees] == ["vision tower"]


def test_a_setting_that_we_lack_is_named(tmp_path):
    folder = shutil.copytree(FOLDER / "gemma3", tmp_path / "m")
    edit_json(folder / "processor_config.json", image_processor={"do_pan_and_scan": True})
    with pytest.warns(UserWarning, match="only its text model .*do_pan_and_scan"):
        keras_llm.from_pretrained(folder)
