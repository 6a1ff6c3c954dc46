"""What was stored while `quantize="q4"` meant Q4_0. That release wrote these files."""

import shutil

import numpy as np
import pytest

import keras_llm
from helpers import PROSE, assert_close, checkpoint, fresh_model, logits_of, random_ids, tensors_of
from keras_llm.families.tiny import CONFIGS
from tiny import FIXTURES

FOLDER = FIXTURES / "saved" / "v5"
RUN = {"lora_rank": 2, "quantize": "q4", "steps": 4, "checkpoint_every": 2, "context": 16}
RUN |= {"batch_size": 2, "verbose": False}


@pytest.mark.further
def test_its_weights_file_loads_into_todays_q4():
    model = fresh_model("llama", quantize="q4")
    model.load_weights(FOLDER / "llama-q4.weights.h5")
    for each in (model, fresh_model("llama", quantize="q4_0")):
        assert_close(logits_of(each, random_ids(1, 4)), np.load(FOLDER / "llama-q4.npy"))


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("width", [64, 256])
def test_whatever_format_each_matrix_has_today(width, tmp_path):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 3}
    older, newer = (keras_llm.Llama(**CONFIGS["llama"] | sizes) for _ in range(2))
    older.quantize("q4_0"), newer.quantize("q4")
    older.save_weights(tmp_path / "m.weights.h5")
    newer.load_weights(tmp_path / "m.weights.h5")
    assert np.array_equal(*(logits_of(model, random_ids(1, 4)) for model in (older, newer)))


@pytest.mark.only_on("torch")
def test_its_keras_file_passes_for_q4():
    keras_llm.from_pretrained(file := FIXTURES / "saved/v2/gemma4-q4.keras", quantize="q4")
    with pytest.raises(ValueError, match="q4_0 already"):
        keras_llm.from_pretrained(file, quantize="q8")


def source_in(folder):
    shutil.copytree(checkpoint("llama"), folder)
    return shutil.copytree(FIXTURES / "tokenizer", folder, dirs_exist_ok=True)


@pytest.mark.only_on("torch")
def test_its_stopped_run_goes_on_with_the_same_base(tmp_path):
    source, run = source_in(tmp_path / "source"), shutil.copytree(FOLDER / "qlora", tmp_path / "a")
    keras_llm.finetune(source, [PROSE], run, resume=True, **RUN)
    keras_llm.finetune(source, [PROSE], tmp_path / "b", **RUN | {"quantize": "q4_0"})
    resumed, whole = (tensors_of(tmp_path / name / "adapter") for name in "ab")
    for name, tensor in whole.items():
        assert_close(resumed[name], tensor, 1e-5)
