"""Tiny configs of every family, and checkpoints of them with random weights from transformers."""

import json
import os
import sys
from pathlib import Path

from hypothesis import strategies as st

FIXTURES = Path(__file__).parent / "fixtures"

BASE = {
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
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.2, "high_freq_factor": 2.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
DELTA = {
    "layer_types": [LINEAR, FULL],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "sliding_window": 4,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 96,
    "final_logit_softcapping": 4.0,
}

_CHANGES = {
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
    "qwen2": QWEN_WINDOW | {"tie_word_embeddings": True},
    "qwen3": {"rope_scaling": YARN, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_5": DELTA | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": DELTA
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 12},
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
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 8,
        "v_head_dim": 5,
        "first_k_dense_replace": 1,
        "n_routed_experts": 9,
        "n_group": 3,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "moe_intermediate_size": 8,
        "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    },
}
CONFIGS = {name: {"model_type": name} | BASE | changes for name, changes in _CHANGES.items()}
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
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 64}


def wide(name):
    own = {"gpt2": {"n_embd": 64}, "deepseek_v3": WIDE | {"head_dim": 8}}
    return CONFIGS[name] | own.get(name, WIDE)


ROPES = st.sampled_from(
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        LLAMA3,
        YARN,
        YARN | {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.1},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ]
)

_VISION = {"hidden_size": 16, "intermediate_size": 8}
_TOWER = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 16}
MULTIMODAL = {
    name: {
        "model_type": wrapper,
        "text_config": CONFIGS[name] | {"pad_token_id": 0},
        "vision_config": vision,
    }
    for wrapper, name, vision in [
        ("gemma3", "gemma3", _TOWER | {"image_size": 28, "patch_size": 14}),
        ("mistral3", "ministral3", _TOWER | {"model_type": "pixtral"}),
        ("mistral3", "mistral", _TOWER | {"model_type": "pixtral"}),
        ("qwen3_5", "qwen3_5", _QWEN_TOWER),
        ("qwen3_5_moe", "qwen3_5_moe", _QWEN_TOWER),
        ("gemma4", "gemma4", _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    ]
}


@st.composite
def variations(draw, name):
    config = dict(CONFIGS[name], tie_word_embeddings=draw(st.booleans()))
    if name == "gpt2":
        return config | {
            "n_inner": draw(st.sampled_from([None, 20])),
            "scale_attn_weights": draw(st.booleans()),
            "activation_function": draw(st.sampled_from(["gelu", "gelu_new", "relu"])),
        }
    config["hidden_size"] = draw(st.sampled_from([8, 24]))
    config["rms_norm_eps"] = draw(st.sampled_from([1e-6, 1e-2]))
    config["num_key_value_heads"] = draw(st.sampled_from([1, 2, 4]))
    if "sliding_window" in config:
        config["sliding_window"] = draw(st.integers(2, 12))
    if name not in ("mistral", "mixtral", "ministral3", "qwen2"):
        config["attention_bias"] = draw(st.booleans())
    if not name.startswith(("gemma3", "gemma4", "ministral3")):
        config.pop("rope_scaling", None)
        theta = draw(st.sampled_from([50.0, 1e6]))
        config["rope_parameters"] = draw(ROPES) | {"rope_theta": theta}
    if name in ("qwen3_moe", "deepseek_v3"):
        config["norm_topk_prob"] = draw(st.booleans())
        config["num_experts_per_tok"] = draw(st.integers(1, 6))
    if name == "deepseek_v3":
        config["num_key_value_heads"] = 4
        config["q_lora_rank"] = draw(st.sampled_from([None, 6]))
        config["rope_interleave"] = draw(st.booleans())
    return config


def write_checkpoint(folder, config, dtype="float32", seed=0, std=0.25, **save_options):
    """Norms and biases are random too: their usual ones and zeros would hide mistakes."""
    import torch
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    parsed = transformers.AutoConfig.from_pretrained(folder)
    auto = "AutoModelForImageTextToText" if "text_config" in config else "AutoModelForCausalLM"
    torch.manual_seed(seed)
    model = getattr(transformers, auto).from_config(parsed)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor.add_(0.25 * torch.randn_like(tensor))
            else:
                tensor.normal_(std=std)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **save_options)
    return folder


def judge(folder, dtype="float32"):
    import transformers

    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).eval()


def judged_logits(folder, token_ids, dtype="float32"):
    import torch

    with torch.no_grad():
        return judge(folder, dtype)(torch.tensor(token_ids).long()).logits.float().numpy()


# Torch's kernels differ by processor, and its logits with them by up to 2e-5. These do not.
PORTABLE_KERNELS = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "OMP_NUM_THREADS": "1",
}


def record_logits(folder):
    """Record each tiny checkpoint's reference logits, after writing any that is missing."""
    os.environ.update(PORTABLE_KERNELS)  # before Torch is imported
    from keras_llm.verify import record

    for name, config in CONFIGS.items():
        if not (source := FIXTURES / "checkpoints" / name).exists():
            write_checkpoint(source, config, "bfloat16")
        record(source, length=40).save(folder / f"{name}.safetensors")


if __name__ == "__main__":
    record_logits(Path(sys.argv[1]) if sys.argv[1:] else FIXTURES / "logits")
