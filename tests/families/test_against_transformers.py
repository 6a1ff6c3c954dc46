"""Comparisons that need transformers itself."""

import warnings

import numpy as np
import pytest
import torch
import transformers

import keras_llm
from helpers import (
    HELLO,
    assert_close,
    checkpoint,
    every_family,
    logits_of,
    on_torch,
    random_ids,
    run,
    shared_model,
)
from keras_llm import verify
from keras_llm.families.tiny import BASE, CONFIGS
from tiny import FIXTURES, MULTIMODAL, judge, judged_logits, write_checkpoint


@pytest.mark.only_on("torch")
@every_family
def test_transformers_loads_an_export_of_a_model_made_here(name, tmp_path):
    fields = {k: v for k, v in CONFIGS[name].items() if k not in ("model_type", "pad_token_id")}
    model = type(shared_model(name))(**fields, initializer_range=0.2)
    model.save_pretrained(tmp_path)
    ids = random_ids(1, 9)
    assert_close(logits_of(model, ids), judged_logits(tmp_path, ids))
    assert model.count_params() == judge(tmp_path).num_parameters()


@pytest.mark.once
def test_transformers_reads_the_exported_tokenizer_and_generation_config(tmp_path):
    model = shared_model("llama")
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = theirs.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    assert prompt.input_ids[0].tolist().count(1) == 1
    new = judge(tmp_path).generate(**prompt, max_new_tokens=12)[0, prompt.input_ids.shape[1] :]
    assert model.chat(HELLO, max_new_tokens=12) == theirs.decode(new, skip_special_tokens=True)


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_tokens(penalty):
    options = {"max_new_tokens": 30, "repetition_penalty": penalty}
    prompt = random_ids(1, 6)
    expected = judge(checkpoint("llama")).generate(torch.tensor(prompt).long(), **options)
    assert shared_model("llama").generate_ids(prompt, **options) == expected[:, 6:].tolist()


@pytest.mark.parametrize("name", ["gemma2", *map(on_torch, ["deepseek_v3", "qwen3_5_moe"])])
def test_activations(name):
    ids = random_ids(1, 9)
    asked = {"output_attentions": True, "output_hidden_states": True}
    with torch.no_grad():
        theirs = judge(checkpoint(name))(torch.tensor(ids).long(), **asked)
    ours = shared_model(name).activations(ids[0])
    assert list(ours.attention) == ([1] if name == "qwen3_5_moe" else [0, 1])
    assert_close(np.stack(list(ours.attention.values())), torch.cat(theirs.attentions))
    assert_close(ours.hidden_states[:-1], torch.cat(theirs.hidden_states[:-1]))
    assert_close(ours.logits, theirs.logits[0])
    sparse = {"gemma2": {}, "deepseek_v3": {1: (9, 3)}, "qwen3_5_moe": {0: (9, 2), 1: (9, 2)}}
    assert {block: chosen.shape for block, chosen in ours.experts.items()} == sparse[name]


@every_family
def test_bfloat16_is_within_twice_transformers_own_error(name):
    ids = random_ids(16, 24)
    exact = judged_logits(checkpoint(name), ids)
    theirs = judged_logits(checkpoint(name), ids, "bfloat16")
    ours = logits_of(keras_llm.from_pretrained(checkpoint(name), dtype="bfloat16"), ids)
    assert np.abs(ours - exact).mean() <= 2 * np.abs(theirs - exact).mean()


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint(name, tmp_path):
    folder = write_checkpoint(tmp_path / "whole", MULTIMODAL[name])
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = keras_llm.from_pretrained(folder, vision=False)
    with pytest.warns(UserWarning, match="tower is not checked"):  # it has no image processor
        recorded = verify.record(folder)
    assert all(stage.agrees for stage in verify.compare(model, recorded))
    assert_close(logits_of(model, recorded.token_ids)[0], recorded.outputs["logits"])
    model.save_pretrained(tmp_path / "text")
    assert_close(
        judged_logits(tmp_path / "text", recorded.token_ids)[0], recorded.outputs["logits"]
    )


@pytest.mark.only_on("torch")
@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3_moe", "lfm2_moe", "granitemoehybrid", "nemotron_h"]
)
def test_experts_stored_as_stacks(name, tmp_path):
    folder = write_checkpoint(tmp_path, CONFIGS[name], "float16", save_original_format=False)
    ids = random_ids(1, 9)
    assert_close(logits_of(keras_llm.from_pretrained(folder), ids), judged_logits(folder, ids))


@pytest.mark.once
def test_mistral_with_layer_types(tmp_path):
    types = ["full_attention", "sliding_attention"]
    config = BASE | {"model_type": "mistral", "sliding_window": 3, "layer_types": types}
    folder, ids = write_checkpoint(tmp_path, config), random_ids(1, 9)
    assert_close(logits_of(keras_llm.from_pretrained(folder), ids), judged_logits(folder, ids))


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.thorough
def test_recorded_fixtures_are_what_transformers_gives(tmp_path):
    result = run(FIXTURES.parent / "tiny.py", tmp_path)
    assert result.returncode == 0, result.stderr
    for name in CONFIGS:
        recorded, live = (
            verify.Reference.load(folder / f"{name}.safetensors").outputs["logits"]
            for folder in (FIXTURES / "logits", tmp_path)
        )
        assert_close(recorded, live, 1e-5)
