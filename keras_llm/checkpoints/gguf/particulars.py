"""The fields that an architecture needs beyond the usual ones, which each function is given."""

import math
import statistics
from collections.abc import Callable

import numpy as np

from keras_llm.checkpoints.gguf.described import Described, Fields
from keras_llm.families.common import LINEAR
from keras_llm.families.rope import FULL, SLIDING
from keras_llm.utils.fields import Config

SOFTMAX, SIGMOID = 1, 2  # as expert_gating_func
_DEPTH_OF_27B = {"gemma2": 46, "gemma3": 62}  # by which alone llama.cpp knows its scale


def _of_llama(file: Described, fields: Fields) -> Fields:
    if file.kind.name == "llama4":
        return _of_llama4(file, fields)
    if file.settings.get("expert_count"):
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if fields["sliding_window"] else {}


def _of_llama4(file: Described, fields: Fields) -> Fields:
    """Its chunks and its queries' growth are llama.cpp's, which are the published models'."""
    is_plain = file.settings.get("attention.sliding_window") == 0
    turns = file.pattern("attention.rope_pattern", len(file.layers) + 1 if is_plain else 4)
    return {
        "no_rope_layers": [int(one) for one in turns],
        "attention_chunk_size": file.settings.get("attention.chunk_size") or 8192,
        "layer_types": ["chunked_attention" if one and not is_plain else FULL for one in turns],
        "use_qk_norm": file.settings.flag("use_qk_norm")
        if "use_qk_norm" in file.settings
        else file.settings.get("expert_count") != 128,
        "moe_layers": [i for i in file.layers if file.has("ffn_gate_inp.weight", i)],
        "intermediate_size_mlp": fields["intermediate_size"],
        "intermediate_size": fields.get("moe_intermediate_size") or 1,
        "num_experts_per_tok": fields.get("num_experts_per_tok") or 1,
        "num_local_experts": 1,
    }


def _of_smollm3(file: Described, fields: Fields) -> Fields:
    return {"no_rope_layers": [int(one) for one in file.pattern("attention.rope_pattern", 4)]}


def _of_mistral3(file: Described, fields: Fields) -> Fields:
    if not (growth := file.settings.get("attention.temperature_scale")):
        return {"model_type": "mistral"}
    own = {"llama_4_scaling_beta": growth, "rope_theta": fields["rope_theta"]}
    return {"rope_scaling": fields["rope_scaling"] | own}


def _of_qwen(file: Described, fields: Fields) -> Fields:
    file.settings.get("n_deepstack_layers")  # the tower's own file says that too
    rope = {}
    if file.settings.get("rope.dimension_sections") is not None:
        counts = np.ravel(file.settings.get("rope.dimension_sections")).tolist()[:3]
        axes = {"mrope_section": counts, "mrope_interleaved": file.kind.name != "qwen2vl"}
        rope = {"rope_scaling": fields["rope_scaling"] | axes}
    file.settings.choice("norm_top_k_prob", [None, True])
    file.settings.choice("ssm.v_head_reordered", [None, file.kind.name.startswith("qwen35")])
    if "linear_key_head_dim" not in fields:
        return rope
    heads = file.settings.count("ssm.time_step_rank")
    return rope | {
        "layer_types": [LINEAR if file.has("ssm_a", i) else FULL for i in file.layers],
        "linear_value_head_dim": file.settings.count("ssm.inner_size") // heads,
        "partial_rotary_factor": fields.get("partial_rotary_factor", 1.0),
    }


def _of_gemma(file: Described, fields: Fields) -> Fields:
    if file.kind.name not in _DEPTH_OF_27B:
        return {}
    is_27b = len(file.layers) == _DEPTH_OF_27B[file.kind.name]
    share = fields["hidden_size"] // max(fields["num_attention_heads"], 1)
    return {"query_pre_attn_scalar": share if is_27b else fields["head_dim"]}


def _of_gemma3n(file: Described, fields: Fields) -> Fields:
    found = {
        "intermediate_size": file.each("feed_forward_length"),
        "vocab_size_per_layer_input": file.rows("per_layer_token_embd.weight"),
        "laurel_rank": file.rows("laurel_l.weight"),
    }
    if file.settings.get(key := "activation_sparsity_scale") is not None:  # in deviations
        cuts = ((name, each) for name, each in file.settings.entries(key))
        shares = [
            0.0
            if each.get(name) == -math.inf
            else statistics.NormalDist().cdf(each.signed_number(name))
            for name, each in cuts
        ]
        found["activation_sparsity_pattern"] = [round(share, 6) for share in shares]
    return found


def _of_gemma4(file: Described, fields: Fields) -> Fields:
    heads = file.each("attention.head_count_kv", fields["num_attention_heads"])
    widths, last = file.each("feed_forward_length"), file.layers[-1]
    full = next((i for i, kind in enumerate(fields["layer_types"][:last]) if kind == FULL), last)
    is_small = bool(fields.get("hidden_size_per_layer_input"))
    ropes = {
        SLIDING: {"rope_type": "default", "rope_theta": fields.get("rope_local_base_freq", 1e4)},
        FULL: fields["rope_scaling"] | {"rope_theta": fields["rope_theta"]},
    }
    return {
        "head_dim": file.settings.get("attention.key_length_swa") or fields["head_dim"],
        "global_head_dim": fields["head_dim"],
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[full],
        "attention_k_eq_v": not any(file.has(f"attn_{n}.weight", full) for n in ("v", "qkv")),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "vocab_size_per_layer_input": fields["vocab_size"],
        "enable_moe_block": bool(file.settings.get("expert_count")),
        "rope_scaling": None,
        "rope_parameters": ropes,
        "use_bidirectional_attention": None if is_small else "vision",  # which no file says
    }


def _of_deepseek(file: Described, fields: Fields) -> Fields:
    if not file.has("exp_probs_b.bias") or file.settings.get("expert_gating_func") == SOFTMAX:
        raise ValueError("this is a DeepSeek V2, which is not supported. V3 and its relatives are.")
    return _of_latent(file, fields)


def _of_mistral4(file: Described, fields: Fields) -> Fields:
    settings, rope = file.settings, fields["rope_scaling"] | {"rope_theta": fields["rope_theta"]}
    settings.choice("expert_gating_func", [None, SOFTMAX])
    if rope["rope_type"] == "yarn" and rope.get("mscale_all_dim") != 1:
        raise ValueError("llama.cpp has Mistral 4's YaRN only with an mscale_all_dim of 1.")
    # llama.cpp's converter leaves it out, and the queries then do not grow.
    if growth := settings.optional_number("attention.temperature_scale", zero=True):
        original = rope.get("original_max_position_embeddings", fields["max_position_embeddings"])
        settings.choice("attention.temperature_length", [original])
    rope["llama_4_scaling_beta"] = growth or 0.0
    return _of_latent(file, fields) | {"rope_scaling": rope, "partial_rotary_factor": None}


def _of_latent(file: Described, fields: Fields) -> Fields:
    settings = file.settings
    latent = "_mla" if "attention.key_length_mla" in settings else ""
    rope_dim = settings.count("rope.dimension_count")
    return {
        "q_lora_rank": settings.get("attention.q_lora_rank") or None,
        "qk_nope_head_dim": settings.count(f"attention.key_length{latent}") - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": settings.count(f"attention.value_length{latent}"),
        "num_key_value_heads": fields["num_attention_heads"],
        "first_k_dense_replace": fields.get("first_k_dense_replace", 0),
        "attention_bias": file.has("attn_kv_a_mqa.bias"),
        "head_dim": rope_dim,
        "partial_rotary_factor": 1.0,
    }


def _of_glm(file: Described, fields: Fields) -> Fields:
    file.settings.choice("rope.dimension_sections", [None])  # its queries and keys are reordered
    file.settings.choice("expert_gating_func", [None, SIGMOID])
    share = fields.get("partial_rotary_factor", 1.0)
    return {"use_qk_norm": file.has("attn_q_norm.weight"), "partial_rotary_factor": share}


def _of_olmo(file: Described, fields: Fields) -> Fields:
    if not fields["sliding_window"]:
        return {}
    theta = fields["rope_theta"]
    local = {"rope_type": "default", "rope_theta": fields.get("rope_local_base_freq", theta)}
    ropes = {SLIDING: local, FULL: fields["rope_scaling"] | {"rope_theta": theta}}
    return {"model_type": "olmo3", "rope_scaling": None, "rope_parameters": ropes}


def _of_granite(file: Described, fields: Fields) -> Fields:
    settings = file.settings
    usual = Config(fields).count("head_dim") ** -0.5
    found = {
        "attention_multiplier": settings.get("attention.scale") or usual,
        "embedding_multiplier": settings.get("embedding_scale") or 1.0,
        "residual_multiplier": settings.get("residual_scale") or 1.0,
        "logits_scaling": settings.get("logit_scale") or 1.0,
    }
    turns = settings.get("rope.scaling.finetuned") is not False
    inner = settings.get("ssm.inner_size")
    if settings.get("expert_count") and not file.has("ffn_up_shexp.weight"):
        raise ValueError("Granite 3's experts, which have no shared one, are not supported.")
    if not settings.get("expert_count"):
        width = file.rows("ffn_gate.weight")
        found |= {"intermediate_size": width, "shared_intermediate_size": width}
    if file.kind.name == "granite" and turns:
        return found
    if not any(kinds := [file.has("ssm_a", index) for index in file.layers]):
        found |= {"mamba_n_heads": 1}
    elif inner:
        found["mamba_expand"] = settings.count("ssm.inner_size") // fields["hidden_size"]
    return found | {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba" if is_mamba else "attention" for is_mamba in kinds],
        "position_embedding_type": "rope" if turns else "nope",
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
    }


def _of_lfm2(file: Described, fields: Fields) -> Fields:
    file.settings.choice("attention.sliding_window", [None, 0])
    file.settings.choice("expert_gating_func", [None, SIGMOID])
    heads = file.each("attention.head_count_kv")
    kinds = [FULL if count else "conv" for count in heads]
    return {"layer_types": kinds, "use_expert_bias": file.has("exp_probs_b.bias")}


def _of_nemotron(file: Described, fields: Fields) -> Fields:
    marks = {"M": "ssm_a", "*": "attn_output.weight", "E": "ffn_gate_inp.weight"}
    letters = (next((k for k, v in marks.items() if file.has(v, i)), "-") for i in file.layers)
    inner, heads = map(file.settings.count, ("ssm.inner_size", "ssm.time_step_rank"))
    return {
        "hybrid_override_pattern": "".join(letters),
        "mamba_head_dim": inner // heads,
        "use_conv_bias": file.has("ssm_conv1d.bias"),
        "partial_rotary_factor": 1.0,
    }


def _of_phi3(file: Described, fields: Fields) -> Fields:
    original = file.settings.get("rope.scaling.original_context_length")
    return {"original_max_position_embeddings": original or fields["max_position_embeddings"]}


def _of_gpt2(file: Described, fields: Fields) -> Fields:
    return {"n_inner": fields["intermediate_size"]}


def _of_neox(file: Described, fields: Fields) -> Fields:
    older = {"rotary_emb_base": fields["rope_theta"]}
    older["rotary_pct"] = fields.get("partial_rotary_factor", 1.0)
    return older | {"head_dim": None, "num_key_value_heads": None}


# By how the architecture's name begins.
PARTICULARS: dict[str, Callable[[Described, Fields], Fields]] = {
    "gpt2": _of_gpt2,
    "gptneox": _of_neox,
    "llama": _of_llama,
    "smollm3": _of_smollm3,
    "mistral3": _of_mistral3,
    "mistral4": _of_mistral4,
    "qwen": _of_qwen,
    "gemma": _of_gemma,
    "gemma3n": _of_gemma3n,
    "gemma4": _of_gemma4,
    "phi3": _of_phi3,
    "deepseek2": _of_deepseek,
    "glm4": _of_glm,
    "olmo2": _of_olmo,
    "granite": _of_granite,
    "lfm2": _of_lfm2,
    "nemotron_h": _of_nemotron,
}
