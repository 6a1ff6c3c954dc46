"""Draws a tiny config of any family, with every field varied that changes transformers' numbers."""

import functools
import random
import re

from keras_llm.families.tiny import CONFIGS, FULL, LINEAR, LLAMA3, SLIDING, YARN

ACTIVATIONS = ["silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "relu2"]
# A pattern for the names of fields, and the values that they take whatever the others are.
CHOICES = {
    "vocab_size": [96, 101],
    "hidden_size|n_embd": [16, 24, 32],
    "intermediate_size(_mlp)?|(moe_|shared_)\\w*intermediate_size": [8, 12, 20],
    "n_inner|moe_latent_size|q_lora_rank": [None, 6, 20],
    "num_hidden_layers|n_layer": [1, 2, 3, 4],
    "num_attention_heads|n_head": [2, 4],
    "head_dim": [8, 12, 16],
    "max_position_embeddings|n_positions": [128, 1024],
    # At 1e-6, one ulp in the weights can move transformers' own gradients by 1e-3.
    "rms_norm_eps|layer_norm_eps(ilon)?|norm_eps": [1e-3, 3e-2],
    "hidden_act(ivation)?|activation_function|(mlp|mamba)_hidden_act": ACTIVATIONS,
    "tie_word_embeddings|\\w+_bias|use_(sliding_window|qk_norm|post_norm|parallel_residual)"
    "|use_double_wide_mlp|attention_k_eq_v|enable_moe_block|norm_topk_prob|rope_interleave"
    "|scale_attn_\\w+|altup_correct_scale|attn_temperature_tuning|block_auto_adjust_ff_dim": [
        False,
        True,
    ],
    "sliding_window|floor_scale": [2, 3, 7, 40],
    "attention_chunk_size": [None, 3, 7, 40],
    "max_window_layers|first_k_dense_replace|num_dense_layers": [0, 1, 3],
    "no_rope_layer_interval|decoder_sparse_step|interleave_moe_layer_step": [1, 2, 3],
    "_?sliding_window_pattern|full_attention_interval": [2, 3],
    "query_pre_attn_scalar": [3, 12],
    "(attn|final)_logit_softcapping": [None, 1.5, 20.0],
    "(embedding|attention|residual)_multiplier|logits_scaling|routed_scaling_factor": [0.4, 1.3],
    "attn_scale": [0.0, 0.5],
    "swiglu_(limit|alpha)": [0.6, 1.702, 7.0],
    "num_(local_)?experts|n_routed_experts": [4, 6, 12],
    "num_experts_per_tok|top_k_experts|n_shared_experts": [1, 2],
    "n_group|linear_num_key_heads|(mamba_)?n_groups": [1, 2],
    "kv_lora_rank|qk_nope_head_dim|v_head_dim|linear_(key|value)_head_dim|laurel_rank": [5, 8],
    "qk_rope_head_dim": [4, 8],
    "linear_num_value_heads|mamba_(n|num)_heads": [2, 4],
    "mamba_head_dim|mamba_d_state|ssm_state_size": [3, 8],
    "linear_conv_kernel_dim|conv_L_cache|mamba_d_conv|conv_kernel|altup_num_inputs": [2, 3, 4],
    "mamba_expand": [1, 2],
    "(mamba_)?chunk_size": [8, 32],
    "time_step_limit": [[0.0, float("inf")], [0.0, float("inf")], [0.8, 1.4]],
    "position_embedding_type": [None, "nope", "rope"],
    "block_multiple_of": [1, 8],
    "block_ffn_dim_multiplier": [0.8, 1.0, 1.7],
    "hc_count|ngram_size|ple_conv_kernel_size": [2, 3, 4],
    "hc_lowrank|ngram_vocab_size_base": [5, 12],
    "indexer_n_heads": [24],  # so that no scores tie at 0
    "indexer_kv_heads": [1],
    "indexer_head_dim": [16, 20],
    "indexer_budget": [12, 24, 48],
    "indexer_compress_ratio": [1, 2, 3, 4],
    "output_gate_type": ["silu", "sigmoid"],
    "ple_embed_dim": [12, 36],
    "heads_per_ngram|split_ngram_parts": [1, 2],
    "make_ngram_vocab_size_divisible_by": [1, 16],
    "seed": [0, 1234],
    "altup_active_idx": [0, 1],
    "hidden_size_per_layer_input": [4, 6],
    "vocab_size_per_layer_input": [101],
}
# Those that `draw` sets to fit the others.
FITTED = (
    "num_key_value_heads|topk_group|rope_parameters|original_max_position_embeddings|layer_types"
    "|layers_block_type|mlp_layer_types|mlp_only_layers|moe_layers|full_attn_idxs|no_rope_layers"
    "|num_kv_shared_layers|activation_sparsity_pattern|per_layer_config|mamba_d_head|ple_layer_ids"
)
PARTIAL_ROPE = ("phi3", "glm4", "glm4_moe", "gpt_neox", "qwen3_5", "qwen3_5_moe", "qwen3_next")
PARTIAL_ROPE += ("qwen4", "qwen4_moe")
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    LLAMA3,
    YARN,
    YARN | {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.1},
    YARN | {"attention_factor": 1.5},
    YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "longrope", "original_max_position_embeddings": 16},
    {"rope_type": "longrope", "original_max_position_embeddings": 40, "factor": 3.0},
]


@functools.cache
def fields_of(name):
    import transformers

    return transformers.AutoConfig.for_model(CONFIGS[name]["model_type"]).to_dict()


def choices_for(field):
    return next((v for pattern, v in CHOICES.items() if re.fullmatch(pattern, field)), None)


def draw(name, seed):
    rng, known = random.Random(f"{name} {seed}"), fields_of(name)
    config = {"model_type": CONFIGS[name]["model_type"], "pad_token_id": None, "eos_token_id": 2}
    config |= {field: rng.choice(choices_for(field)) for field in known if choices_for(field)}
    config |= {"bos_token_id": 1}
    if name == "gpt2":
        return config
    if name == "gemma3n":
        config["final_logit_softcapping"] = config["final_logit_softcapping"] or 30.0
    if "kv_lora_rank" in config:
        config.pop("head_dim", None)
        config["num_key_value_heads"] = config["num_attention_heads"]
    elif "num_key_value_heads" in known:
        config["num_key_value_heads"] = rng.choice([1, 2, config["num_attention_heads"]])
    if "n_group" in config:
        config["topk_group"] = rng.randint(1, config["n_group"])
    if name == "granitemoehybrid" and rng.random() < 0.4:
        config["num_local_experts"] = config["num_experts_per_tok"] = 0
    _draw_layers(name, config, known, rng)
    if "rope_parameters" in known:
        _draw_rope(name, config, known, rng)
    return config


def _draw_layers(name, config, known, rng):
    def each(*options):
        return [rng.choice(options) for _ in range(config.setdefault("num_hidden_layers", 3))]

    def some():
        return [index for index, chosen in enumerate(each(False, True)) if chosen]

    usual = set(known.get("layer_types") or ())
    lists = {"mlp_only_layers": some, "moe_layers": some, "full_attn_idxs": some}
    lists |= {
        "no_rope_layers": lambda: each(0, 1),
        "mlp_layer_types": lambda: each("dense", "sparse"),
    }
    lists["activation_sparsity_pattern"] = lambda: each(0.0, 0.3, 0.8)
    config |= {
        field: make() for field, make in lists.items() if field in known and rng.random() < 0.6
    }
    if name == "nemotron_h":
        config["hybrid_override_pattern"] = "".join(each(*"MM*E-")) + rng.choice("M*")
        config["num_hidden_layers"] += 1
    elif name == "granitemoehybrid":
        config["layer_types"] = each("mamba", "attention")
    elif name == "lfm2_moe" or (name == "lfm2" and rng.random() < 0.5):
        config["layer_types"] = each("conv", FULL)
    elif name.startswith(("gemma4", "gemma3n")):
        kinds = config["layer_types"] = [*each(SLIDING, FULL)[1:], FULL]
        shareable = [n for n in range(1, len(kinds)) if set(kinds[:-n]) == set(kinds)]
        config["num_kv_shared_layers"] = rng.choice([0, *shareable])
    elif LINEAR in usual and rng.random() < 0.5:
        config["layer_types"] = each(LINEAR, FULL)
    elif LINEAR in usual:
        config["full_attention_interval"] = rng.choice([2, 3])
    elif SLIDING in usual and rng.random() < 0.5:
        config["layer_types"] = each(SLIDING, FULL)
    if name == "qwen4_moe":
        kinds = config["layer_types"] = each(LINEAR, LINEAR, FULL)
        config["ple_layer_ids"] = [index + 1 for index in some() if kinds[index] == LINEAR]
    if name == "gemma3":
        config["sliding_window_pattern"] = config.pop("_sliding_window_pattern", 2)
    if name == "gemma3n":
        config |= {
            "intermediate_size": each(8, 20),
            "vocab_size_per_layer_input": rng.choice([70, 101]),
        }
    elif name.startswith("gemma4"):
        config |= {
            "global_head_dim": rng.choice([8, 16]),
            "num_global_key_value_heads": rng.choice([None, 1]),
        }
        config["hidden_size_per_layer_input"] = rng.choice(
            [0, config.get("hidden_size_per_layer_input", 0)]
        )
    if name in ("mistral", "mixtral", "phi3", "ministral3") and rng.random() < 0.3:
        config["sliding_window"] = None


def _draw_rope(name, config, known, rng):
    """In either of transformers' spellings."""
    rope, theta = dict(rng.choice(ROPES)), rng.choice([50.0, 1e6])
    if name == "phi3" and rope["rope_type"] != "longrope":
        rope = {"rope_type": "default"}
    if name == "phi3":
        config["original_max_position_embeddings"] = rope.pop(
            "original_max_position_embeddings", 16
        )
    if name == "mistral4" and rope["rope_type"] == "default":  # on which transformers fails
        rope = dict(YARN)
    if name in ("ministral3", "mistral4"):
        rope = {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.4} | rope
    width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    width = config.get("global_head_dim") or config.get("qk_rope_head_dim") or width
    if name in PARTIAL_ROPE:
        rope["partial_rotary_factor"] = 0.5 if width % 8 == 0 and rng.random() < 0.7 else 1.0
    if rope["rope_type"] == "longrope":
        if "global_head_dim" in config:  # transformers checks the factors against one head size
            config["head_dim"] = width
        pairs = range(int(width * rope.get("partial_rotary_factor", 1)) // 2)
        rope |= {f"{k}_factor": [rng.uniform(1, 6) for _ in pairs] for k in ("short", "long")}
    if rope["rope_type"] == "dynamic":
        config["max_position_embeddings"] = rng.choice([12, 36])
    by_type = FULL in (known["rope_parameters"] or {})
    if name.startswith("gemma4") and rng.random() < 0.5:
        rope = {"rope_type": "proportional", "partial_rotary_factor": 0.5}
    if name.startswith(("gemma4", "ministral3", "mistral4")) or rng.random() < 0.5:
        rope["rope_theta"] = theta
        local = {"rope_type": "default", "rope_theta": 300.0}
        config["rope_parameters"] = {FULL: rope, SLIDING: local} if by_type else rope
    elif name == "gpt_neox":
        config |= {"rotary_emb_base": theta, "rotary_pct": rope.pop("partial_rotary_factor")}
        config["rope_scaling"] = rope
    else:
        if name in PARTIAL_ROPE:
            config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        config |= {"rope_theta": theta, "rope_scaling": rope}
