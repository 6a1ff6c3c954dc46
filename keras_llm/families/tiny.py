"""A tiny config of every family, with its unusual fields on. `doctor` and the tests run them."""

from typing import Any

BASE: dict[str, Any] = {
    "vocab_size": 96,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-3,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN: dict[str, Any] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.2, "high_freq_factor": 2.0}
EXPERTS: dict[str, Any] = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
QWEN_WINDOW: dict[str, Any] = {
    "use_sliding_window": True,
    "sliding_window": 4,
    "max_window_layers": 1,
}
DELTA: dict[str, Any] = {
    "layer_types": [LINEAR, FULL],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN4: dict[str, Any] = DELTA | {
    "partial_rotary_factor": 0.5,
    "hc_count": 3,
    "hc_lowrank": 6,
    "indexer_n_heads": 16,  # with few, scores often tie at 0, and top-k has no order for those
    "indexer_head_dim": 10,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
}
GEMMA4: dict[str, Any] = {
    "model_type": "gemma4_text",
    "sliding_window": 4,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 96,
    "final_logit_softcapping": 4.0,
}
LATENT: dict[str, Any] = {
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 5,
}
GROUPED_EXPERTS: dict[str, Any] = {
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 8,
}
MULTIPLIERS: dict[str, Any] = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.6,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.6,
}

_CHANGES: dict[str, dict[str, Any]] = {
    "llama": {
        "rope_theta": 500.0,
        "rope_scaling": LLAMA3,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4},
    "mistral": {"sliding_window": 4, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 8},
    "ministral3": {"rope_parameters": YARN | {"rope_theta": 1e3, "llama_4_scaling_beta": 0.5}},
    "mistral4": LATENT
    | GROUPED_EXPERTS
    | {
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.5,
        "rope_parameters": YARN | {"mscale_all_dim": 1.3, "llama_4_scaling_beta": 0.5},
    },
    "qwen2": QWEN_WINDOW | {"tie_word_embeddings": True},
    "qwen3": {"rope_scaling": YARN, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_5": DELTA | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": DELTA
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 12},
    "qwen4": QWEN4 | {"model_type": "qwen4_text", "output_gate_type": "sigmoid"},
    "qwen4_moe": QWEN4
    | EXPERTS
    | {
        "model_type": "qwen4_moe_text",
        "shared_expert_intermediate_size": 12,
        "ple_layer_ids": [1],
        "ple_conv_kernel_size": 3,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 20,
        "make_ngram_vocab_size_divisible_by": 8,
        "split_ngram_parts": 3,
    },
    "gemma": {"hidden_act": "gelu", "num_key_value_heads": 1},
    "gemma2": {
        "sliding_window": 4,
        "query_pre_attn_scalar": 3,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window": 4,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 12,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "attn_logit_softcapping": 0.5,
    },
    "gemma4": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 4,
    },
    "gemma4_moe": GEMMA4
    | {
        "layer_types": [SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 8,
    },
    "deepseek_v3": LATENT
    | GROUPED_EXPERTS
    | {
        "first_k_dense_replace": 1,
        "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "phi3": {
        "head_dim": 4,
        "sliding_window": 4,
        "original_max_position_embeddings": 64,
        "rope_scaling": {"type": "longrope", "short_factor": [1.5, 2], "long_factor": [4, 9]},
    },
    "olmo2": {"attention_bias": True, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "olmo3": {"layer_types": [SLIDING, FULL], "sliding_window": 4, "rope_scaling": YARN},
    "granite": MULTIPLIERS | {"tie_word_embeddings": True, "mlp_bias": True},
    "granitemoehybrid": MULTIPLIERS
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "intermediate_size": 8,
        "shared_intermediate_size": 12,
        "mamba_n_heads": 4,
        "mamba_d_state": 6,
        "mamba_proj_bias": True,
    },
    "hyperclovax": MULTIPLIERS,
    "exaone4": {"sliding_window": 4, "sliding_window_pattern": 2},
    "glm4": {},
    "glm4_moe": GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": LATENT | GROUPED_EXPERTS | {"n_group": 1, "topk_group": 1},
    "gpt_oss": {
        "sliding_window": 4,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 8,
        "swiglu_limit": 1.3,
    },
    "qwen2_moe": QWEN_WINDOW | EXPERTS | {"shared_expert_intermediate_size": 12},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 12, "mlp_only_layers": [1]},
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 12, "conv_bias": True, "norm_eps": 1e-3},
    "lfm2_moe": EXPERTS | {"layer_types": [FULL, "conv"], "num_dense_layers": 1, "norm_eps": 1e-3},
    "nemotron_h": GROUPED_EXPERTS
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M-*E",
        "mamba_num_heads": 4,
        "mamba_head_dim": 6,
        "ssm_state_size": 5,
        "n_groups": 2,
        "moe_latent_size": 12,
        "moe_shared_expert_intermediate_size": 20,
        "mlp_bias": True,
    },
    "gemma3n": {
        "model_type": "gemma3n_text",
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, FULL, SLIDING],
        "sliding_window": 4,
        "num_kv_shared_layers": 1,
        "intermediate_size": [24, 16, 20],
        "activation_sparsity_pattern": [0.7, 0.0, 0.0],
        "vocab_size_per_layer_input": 80,
        "hidden_size_per_layer_input": 4,
        "laurel_rank": 6,
    },
    "gemma4_unified": {
        "model_type": "gemma4_unified_text",
        "layer_types": [SLIDING, FULL],
        "sliding_window": 4,
        "global_head_dim": 16,
    },
    "llama4": {
        "model_type": "llama4_text",
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 4,
        "floor_scale": 6,
        "attn_scale": 0.5,
        "interleave_moe_layer_step": 2,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 8,
        "intermediate_size_mlp": 24,
        "rope_scaling": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 1.0},
    },
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 100},
}
_NOT_A_FIELD = {
    "mistral4": ("head_dim",),
    "gpt_neox": ("head_dim", "num_key_value_heads", "rms_norm_eps"),
    **dict.fromkeys(("lfm2", "lfm2_moe", "nemotron_h"), ("rms_norm_eps",)),
}
CONFIGS: dict[str, dict[str, Any]] = {
    name: {"model_type": name}
    | {field: value for field, value in BASE.items() if field not in _NOT_A_FIELD.get(name, ())}
    | changes
    for name, changes in _CHANGES.items()
}
CONFIGS["gpt2"] = {
    "model_type": "gpt2",
    "vocab_size": 96,
    "n_embd": 16,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 384,
    "scale_attn_by_inverse_layer_idx": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

# The least sizes at which attention, norms, gates and RoPE run in the native kernels.
WIDE: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 64}


def wide(name: str) -> dict[str, Any]:
    own: dict[str, Any] = {
        "gpt2": {"n_embd": 64},
        "gpt_neox": {"hidden_size": 64},
        "mistral4": {"hidden_size": 64, "intermediate_size": 96},
        **{qwen4: WIDE | {"indexer_head_dim": 32} for qwen4 in ("qwen4", "qwen4_moe")},
        "phi3": WIDE | {"head_dim": 16, "rope_scaling": None},
        **{latent: WIDE | {"head_dim": 8} for latent in ("deepseek_v3", "glm4_moe_lite")},
    }
    return CONFIGS[name] | own.get(name, WIDE)
