"""Mistral 4: DeepSeek-V3's blocks, with a softmax router and queries that grow with position."""

from keras_llm.architecture import Architecture
from keras_llm.families import deepseek_v3, ministral3
from keras_llm.families.family import Family, TensorNames
from keras_llm.families.rope import given_rope, rope_settings
from keras_llm.utils.fields import Config

DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "max_position_embeddings": 1_048_576,
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "first_k_dense_replace": 0,
    "n_routed_experts": 128,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "eos_token_id": 2,
}

ROPE = {
    "rope_type": "yarn",
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def read(config: Config) -> Architecture:
    config.choice("mlp_bias", [False, None])
    config.choice("sliding_window", [None])
    # Its configs count RoPE's channels twice: also as a share of the whole head.
    rope, rope_dim = given_rope(config) or ROPE, config.count("qk_rope_head_dim")
    settings, head = rope_settings(config, rope), rope_dim + config.count("qk_nope_head_dim")
    share = "partial_rotary_factor"
    if share in settings and int(head * settings.number(share)) != rope_dim:
        settings.refuse(share, f"qk_rope_head_dim over the whole head, {rope_dim / head:g}")
    settings = rope_settings(config, rope | {share: 1.0})
    attention = deepseek_v3.attention(config, settings, **ministral3.query_growth(settings))
    return deepseek_v3.decoder(config, attention, scoring="softmax", selection_bias=False)


FAMILY = Family(
    "Mistral4", "mistral4", "Mistral4ForCausalLM", DEFAULTS, read, TensorNames(stacked_experts=True)
)
