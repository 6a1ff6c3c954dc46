"""What Qwen4 has beyond the tests of every family."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

import keras_llm
from helpers import (
    assert_close,
    checkpoint,
    copy_of,
    logits_of,
    random_ids,
    shared_model,
    stepped_logits,
    tensors_of,
)
from keras_llm.families import read_config
from keras_llm.families.tiny import CONFIGS
from keras_llm.layers.context import ForwardContext
from keras_llm.layers.sparse_attention import _is_in_top_k
from keras_llm.layers.variants import ngrams
from tiny import MULTIMODAL, judge, judged_logits


class Rows(torch.nn.Module):
    """Stands for a table of 100 GB, and gives the rows that are asked for."""

    weight = torch.zeros(())

    def forward(self, rows):
        return rows[..., None]


@pytest.mark.parametrize("layer", [0, 1])
def test_a_table_of_the_default_size_is_hashed_as_in_transformers(layer, monkeypatch):
    fields = {"model_type": "qwen4_moe_text", "ple_layer_ids": [1, 2], "eos_token_id": 248_044}
    ids = np.random.default_rng(layer).integers(248_320, size=(2, 40))
    ids[0, [0, 7, 8, 20]], ids[1, :3] = 248_044, 248_319
    module = pytest.importorskip("transformers.models.qwen4_moe.modeling_qwen4_moe")
    config = transformers.AutoConfig.for_model(**fields)
    monkeypatch.setattr(torch.nn, "Embedding", lambda *_: Rows())
    theirs = module.Qwen4MoeTextNGramEmbedding(config, 2048, layer, layer)

    dials = read_config(fields).architecture.blocks[layer].bodies[0]
    positions, tensor = ops.arange(40, dtype="int32")[None], ops.convert_to_tensor(ids, "int32")
    tokens = ngrams.last_tokens(dials, ForwardContext(positions, per_layer_input=tensor))
    ours = ops.convert_to_numpy(ngrams.hashed(dials, tokens))
    assert ours.tolist() == theirs(torch.tensor(ids), None).tolist()


@pytest.mark.further
def test_n_grams_start_afresh_after_an_end_token():
    ids = random_ids(1, 12)
    ids[0, [3, 7, 8]] = CONFIGS["qwen4_moe"]["eos_token_id"]
    model, expected = shared_model("qwen4_moe"), judged_logits(checkpoint("qwen4_moe"), ids)
    assert_close(logits_of(model, ids), expected)
    assert_close(stepped_logits(model, ids, 1), expected)


@pytest.mark.once
def test_the_hash_keeps_the_text_models_end_token():
    """A trainer writes the chat's end token into the outer config."""
    config = read_config(MULTIMODAL["qwen4_moe"] | {"eos_token_id": 7})
    assert config.architecture.blocks[0].bodies[0].boundary == 2
    assert config.get("eos_token_id") == [2, 7]


@pytest.mark.once
def test_a_token_uses_one_row_of_the_table_for_each_head():
    sizes = keras_llm.inspect(checkpoint("qwen4_moe"))
    idle_experts, idle_rows = 2 * (6 - 2) * 3 * 16 * 8, (23 + 29 + 31 + 37 - 4) * 4
    assert sizes.parameters - sizes.active_parameters == idle_experts + idle_rows


@pytest.mark.only_on("torch")
def test_a_config_with_another_hash_than_its_weights_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"layer_multipliers .* config\.json"):
        keras_llm.from_pretrained(copy_of("qwen4_moe", tmp_path, seed=1))


@pytest.mark.only_on("torch")
def test_a_table_that_is_not_cut_into_shards_loads(tmp_path):
    folder, ids = copy_of("qwen4_moe", tmp_path / "copy"), random_ids(1, 9)
    judge(folder).save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("ngram_embedding.weight") for name in tensors_of(tmp_path))
    assert_close(logits_of(keras_llm.from_pretrained(tmp_path), ids), judged_logits(folder, ids))


@pytest.mark.only_on("torch")
@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(1, 14))
def test_top_k_takes_the_earliest_of_equal_scores(scores, k):
    chosen = _is_in_top_k(ops.convert_to_tensor([[scores]], "float32"), k)
    expected = sorted(np.argsort(np.negative(scores), kind="stable")[:k])
    assert np.flatnonzero(ops.convert_to_numpy(chosen)).tolist() == expected
