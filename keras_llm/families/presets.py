"""The dimensions of published models, and two small ones to train. They hold no weights."""

import copy
import json
from typing import Any

_COLUMNS = (
    "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim max_position_embeddings tie_word_embeddings rope_theta"
).split()
_TABLE = """
hamster-1m          llama              4096   128   352   4   4   4   -    128 true   1e4
hamster-88m         llama              4096   768  2048  12  12  12   -    128 true   1e4
smollm2-135m        llama             49152   576  1536  30   9   3   -   8192 true   1e5
smolvlm-256m        llama             49280   576  1536  30   9   3   -   8192 false  1e5
smollm3-3b          smollm3          128256  2048 11008  36  16   4   -  65536 true   5e6
llama-2-7b          llama             32000  4096 11008  32  32  32   -   4096 false  1e4
llama-3-8b          llama            128256  4096 14336  32  32   8   -   8192 false  5e5
llama-3.1-8b        llama            128256  4096 14336  32  32   8   - 131072 false  5e5
llama-3.1-70b       llama            128256  8192 28672  80  64   8   - 131072 false  5e5
llama-3.1-405b      llama            128256 16384 53248 126 128   8   - 131072 false  5e5
llama-3.2-1b        llama            128256  2048  8192  16  32   8   - 131072 true   5e5
llama-3.2-3b        llama            128256  3072  8192  28  24   8   - 131072 true   5e5
mistral-7b-v0.1     mistral           32000  4096 14336  32  32   8   -  32768 false  1e4
mistral-7b-v0.3     mistral           32768  4096 14336  32  32   8   -  32768 false  1e6
mixtral-8x7b        mixtral           32000  4096 14336  32  32   8   -  32768 false  1e6
ministral-3-8b      ministral3       131072  4096 14336  34  32   8 128 262144 false    -
qwen2.5-0.5b        qwen2            151936   896  4864  24  14   2   -  32768 true   1e6
qwen2.5-72b         qwen2            152064  8192 29568  80  64   8   - 131072 false  1e6
qwen3-0.6b          qwen3            151936  1024  3072  28  16   8 128  40960 true   1e6
qwen3-1.7b          qwen3            151936  2048  6144  28  16   8 128  40960 true   1e6
qwen3-4b            qwen3            151936  2560  9728  36  32   8 128  40960 true   1e6
qwen3-8b            qwen3            151936  4096 12288  36  32   8 128  40960 false  1e6
qwen3-14b           qwen3            151936  5120 17408  40  40   8 128  40960 false  1e6
qwen3-32b           qwen3            151936  5120 25600  64  64   8 128  40960 false  1e6
qwen3-30b-a3b       qwen3_moe        151936  2048  6144  48  32   4 128  40960 false  1e6
qwen3-235b-a22b     qwen3_moe        151936  4096 12288  94  64   4 128  40960 false  1e6
qwen3.5-9b          qwen3_5_text     248320  4096 12288  32  16   4 256 262144 false  1e7
qwen3.5-35b-a3b     qwen3_5_moe_text 248320  2048     -  40  16   2 256 262144 false  1e7
gemma-2b            gemma            256000  2048 16384  18   8   1 256   8192 true   1e4
gemma-2-9b          gemma2           256000  3584 14336  42  16   8 256   8192 true   1e4
gemma-3-1b          gemma3_text      262144  1152  6912  26   4   1 256  32768 true   1e6
gemma-3-27b         gemma3_text      262208  5376 21504  62  32  16 128 131072 true   1e6
gemma-4-e2b         gemma4_text      262144  1536  6144  35   8   1 256 131072 true     -
deepseek-v3         deepseek_v3      129280  7168 18432  61 128 128   - 163840 false  1e4
gpt-oss-20b         gpt_oss          201088  2880  2880  24  64   8  64 131072 false  1.5e5
gpt-oss-120b        gpt_oss          201088  2880  2880  36  64   8  64 131072 false  1.5e5
lfm2-350m           lfm2              65536  1024  6656  16  16   8   - 128000 true   1e6
granite-4.0-h-350m  granitemoehybrid 100352   768  2048  32  12   4   -  32768 true     -
granite-4.0-h-tiny  granitemoehybrid 100352  1536   512  40  12   4   - 131072 true     -
gpt2                gpt2              50257     -     -   -   -   -   -      - true     -
"""
# Where the weights are, of the variant that chats if it has these dimensions.
_HUB = """
smollm2-135m        HuggingFaceTB/SmolLM2-135M-Instruct
smolvlm-256m        HuggingFaceTB/SmolVLM-256M-Instruct
smollm3-3b          HuggingFaceTB/SmolLM3-3B
llama-2-7b          meta-llama/Llama-2-7b-chat-hf
llama-3-8b          meta-llama/Meta-Llama-3-8B-Instruct
llama-3.1-8b        meta-llama/Llama-3.1-8B-Instruct
llama-3.1-70b       meta-llama/Llama-3.1-70B-Instruct
llama-3.1-405b      meta-llama/Llama-3.1-405B-Instruct
llama-3.2-1b        meta-llama/Llama-3.2-1B-Instruct
llama-3.2-3b        meta-llama/Llama-3.2-3B-Instruct
mistral-7b-v0.1     mistralai/Mistral-7B-Instruct-v0.1
mistral-7b-v0.3     mistralai/Mistral-7B-Instruct-v0.3
mixtral-8x7b        mistralai/Mixtral-8x7B-Instruct-v0.1
ministral-3-8b      mistralai/Ministral-3-8B-Instruct-2512
qwen2.5-0.5b        Qwen/Qwen2.5-0.5B-Instruct
qwen2.5-72b         Qwen/Qwen2.5-72B
qwen3-0.6b          Qwen/Qwen3-0.6B
qwen3-1.7b          Qwen/Qwen3-1.7B
qwen3-4b            Qwen/Qwen3-4B
qwen3-8b            Qwen/Qwen3-8B
qwen3-14b           Qwen/Qwen3-14B
qwen3-32b           Qwen/Qwen3-32B
qwen3-30b-a3b       Qwen/Qwen3-30B-A3B
qwen3-235b-a22b     Qwen/Qwen3-235B-A22B
qwen3.5-9b          Qwen/Qwen3.5-9B
qwen3.5-35b-a3b     Qwen/Qwen3.5-35B-A3B
gemma-2b            google/gemma-2b-it
gemma-2-9b          google/gemma-2-9b-it
gemma-3-1b          google/gemma-3-1b-it
gemma-3-27b         google/gemma-3-27b-it
gemma-4-e2b         google/gemma-4-E2B-it
deepseek-v3         deepseek-ai/DeepSeek-V3
gpt-oss-20b         openai/gpt-oss-20b
gpt-oss-120b        openai/gpt-oss-120b
lfm2-350m           LiquidAI/LFM2-350M
granite-4.0-h-350m  ibm-granite/granite-4.0-h-350m
granite-4.0-h-tiny  ibm-granite/granite-4.0-h-tiny
gpt2                openai-community/gpt2
"""
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
# Further fields, for every preset whose name starts with the key.
_MORE: dict[str, dict[str, Any]] = {
    "hamster-88m": {"attention_dropout": 0.2, "residual_dropout": 0.2},
    "smollm2": {"rms_norm_eps": 1e-5},
    "smolvlm": {"rms_norm_eps": 1e-5},
    "llama": {"rms_norm_eps": 1e-5},
    "llama-3.1": {"rope_scaling": _LLAMA3},
    "llama-3.2": {"rope_scaling": _LLAMA3 | {"factor": 32.0}},
    "mistral": {"rms_norm_eps": 1e-5},
    "mistral-7b-v0.3": {"sliding_window": None},
    "qwen2.5-72b": {"rms_norm_eps": 1e-5},
    "qwen3-30b": {"moe_intermediate_size": 768, "norm_topk_prob": True},
    "qwen3-235b": {"moe_intermediate_size": 1536, "norm_topk_prob": True},
    "gemma-3-1b": {"sliding_window": 512},
    "gemma-3-27b": {
        "sliding_window": 1024,
        "query_pre_attn_scalar": 168,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma-4-e2b": {
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    "gpt-oss-20b": {"num_local_experts": 32},
    "lfm2-350m": {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "granite-4.0-h": {
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "embedding_multiplier": 12,
        "rms_norm_eps": 1e-5,
    },
    "granite-4.0-h-350m": {
        "layer_types": ["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
        "num_local_experts": 0,
        "shared_intermediate_size": 2048,
        "attention_multiplier": 1 / 64,
        "residual_multiplier": 0.246,
        "logits_scaling": 3,
    },
    "granite-4.0-h-tiny": {
        "layer_types": ["attention" if i % 10 == 5 else "mamba" for i in range(40)],
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "attention_multiplier": 1 / 128,
        "residual_multiplier": 0.22,
        "logits_scaling": 6,
    },
    "gpt2": {"n_embd": 768, "n_layer": 12, "n_head": 12},
    "deepseek": {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
}

_ROWS = {name: cells for name, *cells in map(str.split, _TABLE.strip().splitlines())}
NAMES = tuple(_ROWS)
HUB_IDS: dict[str, str] = dict(map(str.split, _HUB.strip().splitlines()))

_LARGE_TOWER = {"hidden_size": 1152, "intermediate_size": 4304}
_TOWERS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("qwen3.5-9b", "qwen3.5-35b-a3b"), _LARGE_TOWER | {"depth": 27}),
    "gemma-3-27b": _LARGE_TOWER
    | {"num_hidden_layers": 27, "num_attention_heads": 16, "image_size": 896, "patch_size": 14},
    "gemma-4-e2b": {"hidden_size": 768, "num_hidden_layers": 16, "use_clipped_linears": True},
    "ministral-3-8b": {"hidden_size": 1024, "num_hidden_layers": 24, "patch_size": 14},
    "smolvlm-256m": {
        "hidden_size": 768,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
    },
}
# The outer fields, unless those are only the text model's type without its "_text".
_WHOLES: dict[str, dict[str, Any]] = {
    "ministral-3-8b": {"model_type": "mistral3", "tie_word_embeddings": False},
    "smolvlm-256m": {"model_type": "idefics3", "scale_factor": 4},
}


def is_preset(name: object) -> bool:
    return isinstance(name, str) and name.lower() in _ROWS


def preset(name: str) -> dict[str, Any]:
    """The fields of a config.json."""
    if not is_preset(name):
        raise ValueError(f"{name} is not a preset. The presets are {', '.join(NAMES)}.")
    model_type, *cells = _ROWS[name.lower()]
    fields = {"model_type": model_type}
    fields |= {k: json.loads(v) for k, v in zip(_COLUMNS[1:], cells, strict=True) if v != "-"}
    for prefix, more in _MORE.items():
        if name.lower().startswith(prefix):
            fields |= copy.deepcopy(more)
    return fields


def with_tower(name: str) -> dict[str, Any]:
    """The whole config, of a preset that was published with a vision tower."""
    fields = preset(name)
    if (tower := _TOWERS.get(name.lower())) is None:
        return fields
    outer = {"model_type": fields["model_type"].removesuffix("_text"), "vision_config": tower}
    return outer | _WHOLES.get(name.lower(), {}) | {"text_config": fields}
