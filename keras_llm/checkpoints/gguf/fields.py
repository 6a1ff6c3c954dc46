"""What llama.cpp makes of a file's settings, as the fields of a config."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from keras_llm.checkpoints.gguf.kinds import Kind
from keras_llm.families.rope import FULL, SLIDING

_SAME = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_DEPTH_OF_27B = {"gemma2": 46, "gemma3": 62}  # by which alone llama.cpp knows its scale


def fields_of(kind: Kind, settings: Mapping[str, Any], tensors: Collection[str]) -> dict[str, Any]:
    fields = {name: settings[key] for key, name in _SAME.items() if key in settings}
    fields |= {"model_type": kind.model_types[0], "rope_scaling": _scaling(kind, settings)}
    fields |= {"tie_word_embeddings": "output.weight" not in tensors, **kind.fields}
    fields["partial_rotary_factor"] = settings["rope.dimension_count"] / fields["head_dim"]
    if kind.name == "llama":
        fields["attention_bias"] = "blk.0.attn_q.bias" in tensors
        fields["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
        fields["model_type"] = "mixtral" if "num_experts" in fields else "llama"
    if "linear_key_head_dim" in fields:
        fields["linear_value_head_dim"] = fields["linear_key_head_dim"]
    if kind.period:
        pattern = settings.get("attention.sliding_window_pattern", kind.period)
        if isinstance(pattern, int):
            period = pattern if "sliding_window" in fields or kind.name != "gemma3" else 1
            pattern = [(index + 1) % period for index in range(settings["block_count"])]
        fields["layer_types"] = [SLIDING if slides else FULL for slides in pattern]
    if kind.name in _DEPTH_OF_27B:
        is_27b = fields["num_hidden_layers"] == _DEPTH_OF_27B[kind.name]
        share = fields["hidden_size"] // fields["num_attention_heads"]
        fields["query_pre_attn_scalar"] = share if is_27b else fields["head_dim"]
    return fields | _of_gemma4(fields, settings, tensors) if kind.name == "gemma4" else fields


def _scaling(kind: Kind, settings: Mapping[str, Any]) -> dict[str, Any]:
    scaling = {"rope_type": settings.get("rope.scaling.type", "default")}
    if scaling["rope_type"] != "default":
        scaling["factor"] = settings["rope.scaling.factor"]
    if scaling["rope_type"] == "yarn":
        original = settings["rope.scaling.original_context_length"]
        scaling["original_max_position_embeddings"] = original
        scaling["truncate"] = kind.name != "gpt-oss"
    return scaling


def _of_gemma4(
    fields: dict[str, Any], settings: Mapping[str, Any], tensors: Collection[str]
) -> dict[str, Any]:
    kinds = fields["layer_types"]
    heads, widths = (
        each if isinstance(each := fields[name], list) else [each] * len(kinds)
        for name in ("num_key_value_heads", "intermediate_size")
    )
    full, ropes = kinds.index(FULL), {SLIDING: "rope_local_base_freq", FULL: "rope_theta"}
    return {
        "head_dim": settings.get("attention.key_length_swa", fields["head_dim"]),
        "final_logit_softcapping": fields.get("final_logit_softcapping", 30.0) or None,
        "global_head_dim": fields["head_dim"],
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "vocab_size_per_layer_input": fields["vocab_size"],
        "enable_moe_block": "num_experts" in fields,
        "top_k_experts": fields.get("num_experts_per_tok"),
        "rope_scaling": None,
        "rope_parameters": {k: {"rope_theta": fields.get(name, 1e4)} for k, name in ropes.items()},
    }
