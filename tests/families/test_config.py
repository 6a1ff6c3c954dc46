import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_llm
from keras_llm.architecture.parameters import count_parameters
from keras_llm.families import FAMILIES, read_config
from keras_llm.families.tiny import CONFIGS, LLAMA3, YARN

pytestmark = pytest.mark.once


def architecture(name, **changes):
    return read_config(CONFIGS[name] | changes).architecture


@pytest.mark.parametrize("model_type", FAMILIES)
def test_omitted_fields_take_transformers_defaults(model_type):
    import transformers

    given = {"head_dim": 128} if model_type == "glm4_moe" else {}  # its heads do not divide
    theirs = transformers.AutoConfig.for_model(model_type, **given)
    spelt_out = read_config(json.loads(theirs.to_json_string()))
    omitted = read_config({"model_type": model_type} | given)
    assert omitted.architecture == spelt_out.architecture
    assert omitted.get("eos_token_id") == spelt_out.get("eos_token_id")
    assert spelt_out.unknown == ()


def test_both_spellings_give_one_model():
    old = architecture("llama", rope_theta=500.0, rope_scaling=LLAMA3)
    new = architecture(
        "llama", rope_scaling=None, rope_theta=7, rope_parameters=LLAMA3 | {"rope_theta": 500}
    )
    assert old == new


def test_null_is_not_omitted():
    fields = {"model_type": "mistral"}
    assert read_config(fields).architecture.bodies[0].window == 4096
    assert read_config(fields | {"sliding_window": None}).architecture.bodies[0].window is None


def test_a_qwen_window_can_be_named_and_off():
    for used, windows in [(True, [None, 4]), (False, [None, None])]:
        blocks = architecture("qwen2", use_sliding_window=used).blocks
        assert [block.bodies[0].window for block in blocks] == windows


@pytest.mark.parametrize(("window", "windows"), [(5, [5, 5, None, 5]), (None, [None] * 4)])
def test_exaones_pattern_may_be_letters(window, windows):
    fields = {"sliding_window": window, "sliding_window_pattern": "LLG", "num_hidden_layers": 4}
    attentions = architecture("exaone4", **fields).bodies[::2]
    assert [each.window for each in attentions] == windows
    assert [bool(each.rope) for each in attentions] == [size == window for size in windows]


def test_yarn_extends_the_context():
    assert architecture("qwen3", max_position_embeddings=20, rope_scaling=YARN).context == 64


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "bloom"}, "'bloom' is not supported"),
        ("llama", {"model_type": None}, "model_type is missing"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "short_factor is missing"),
        ("llama", {"rope_scaling": {"type": "axial"}}, 'rope_scaling.type is "axial"'),
        ("phi3", {"head_dim": 8}, "each of RoPE's 4 pairs"),
        ("granitemoehybrid", {"mamba_d_head": 5}, "mamba_d_head is 5"),
        ("granitemoehybrid", {"time_step_limit": [2, 1]}, "time_step_limit[0] is 2"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        ("nemotron_h", {"n_groups": 3}, "n_groups (3)"),
        ("gemma3n", {"intermediate_size": [8]}, "intermediate_size"),
        ("gemma4_unified", {"enable_moe_block": True}, "enable_moe_block"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"rope_scaling": YARN | {"novel": 1}}, "rope_scaling.novel"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads (3)"),
        ("llama", {"head_dim": None, "hidden_size": 18}, "multiple of num_attention_heads"),
        ("llama", {"head_dim": 7}, "head_dim (7)"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ("llama", {"vocab_size": "96"}, 'vocab_size is "96"'),
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        ("llama", {"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ("llama", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["full_attention", "chunked"]}, 'layer_types[1] is "chunked"'),
        ("gemma3", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        (
            "gemma4",
            {"per_layer_config": {"1": {"hidden_size": 4}}},
            "per_layer_config.1.hidden_size",
        ),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok (5)"),
        ("deepseek_v3", {"n_group": 2}, "n_group (2)"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads (3)"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "n_head (5)"),
    ],
)
def test_refused_by_name(name, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        architecture(name, **changes)


JUNK = st.sampled_from(
    [None, True, -1, 0, 1.5, 10**30, "x", [], [1], [[]], {}, {"a": []}, float("nan")]
)


@settings(max_examples=1500)
@given(name=st.sampled_from(list(CONFIGS)), value=JUNK, data=st.data())
def test_any_value_in_any_field_is_read_or_refused_in_words(name, value, data):
    fields = sorted({*CONFIGS[name], *FAMILIES[CONFIGS[name]["model_type"]].defaults})
    field = data.draw(st.sampled_from(fields))
    try:
        assert count_parameters(architecture(name, **{field: value})) > 0
    except ValueError as error:
        # Or another field, with which this one has to agree.
        related = {"num_attention_heads", "num_key_value_heads", "num_hidden_layers", "head_dim"}
        assert field in str(error) or any(name in str(error) for name in related), error


def test_constructor_mistakes():
    fields = {k: v for k, v in CONFIGS["llama"].items() if k != "model_type"}
    with pytest.raises(TypeError, match="hiden_size"):
        keras_llm.Llama(**fields, hiden_size=8)
    with pytest.raises(ValueError, match="parameters of this config need"):
        keras_llm.Llama(hidden_size=2**20, num_hidden_layers=1000)
