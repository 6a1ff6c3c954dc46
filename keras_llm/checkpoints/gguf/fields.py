"""A file's settings, as the fields of a config. Where they are silent, its tensors tell."""

from keras_llm.checkpoints.gguf.described import Described, Fields
from keras_llm.checkpoints.gguf.particulars import PARTICULARS
from keras_llm.checkpoints.gguf.rope import read_scaling
from keras_llm.families import FAMILIES, ModelConfig, read_config
from keras_llm.families.rope import FULL, SLIDING
from keras_llm.utils.fields import MAX_CONTEXT, MAX_LAYERS

# A key gives each of these fields, and a family takes the one that it has.
_SAME = {
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size "
    "shared_intermediate_size moe_shared_expert_intermediate_size",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv conv_kernel",
    "ssm.state_size": "linear_key_head_dim mamba_d_state ssm_state_size",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads mamba_num_heads",
    "shortconv.l_cache": "conv_L_cache",
    "use_parallel_residual": "use_parallel_residual",
    "moe_latent_size": "moe_latent_size",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "altup.active_idx": "altup_active_idx",
    "altup.num_inputs": "altup_num_inputs",
}
# Unless a family reads one of these, it may have only this value.
_ASSUMED = {
    **dict.fromkeys(("attention.temperature_scale", "attention.max_alibi_bias"), 0),
    **dict.fromkeys(("attention.clamp_kqv", "rope.scaling.alpha"), 0),
    **dict.fromkeys(("rope.scaling.yarn_ext_factor", "altup.correct_scale"), 1),
}
_CAPPED = ("gemma2", "gemma3n")  # at 30, unless the file says otherwise
_NAMED_BY_FAMILY = {name for names in _SAME.values() for name in names.split()}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def config_of(file: Described, token_ids: Fields) -> ModelConfig:
    kind, settings = file.kind, file.settings
    settings.choice("attention.causal", [True, None])
    fields = _usual(file) | _of_experts(file)
    fields |= {"model_type": kind.model_types[0], **kind.fields}
    for start, particular in PARTICULARS.items():
        if kind.name.startswith(start):
            fields |= particular(file, fields)
    for key in _ASSUMED.keys() & settings.unread():
        settings.choice(key, [_ASSUMED[key]])
    known = FAMILIES[fields["model_type"]].defaults
    if count := next((name for name in _EXPERT_COUNTS if name in known), None):
        fields[count] = settings.get("expert_count") or fields.get(count, 0)
    fields = {k: v for k, v in fields.items() if k in known or k not in _NAMED_BY_FAMILY}
    unknown = read_config(fields).unknown
    return read_config({k: v for k, v in fields.items() if k not in unknown} | token_ids)


def _usual(file: Described) -> Fields:
    settings = file.settings
    hidden, heads = settings.count("embedding_length"), max(file.each("attention.head_count"))
    head_dim = settings.optional_count("attention.key_length") or hidden // max(heads, 1)
    context = settings.count("context_length", most=MAX_CONTEXT)
    theta = settings.optional_number("rope.freq_base") or 10_000.0
    rope_dim = settings.optional_count("rope.dimension_count") or head_dim
    fields = {
        name: value
        for key, names in _SAME.items()
        if (value := settings.get(key)) is not None
        for name in names.split()
    }
    if (shared := fields.get("num_kv_shared_layers")) in range(MAX_LAYERS):
        fields["num_kv_shared_layers"] = int(shared or 0)  # the first files have a float
    window = settings.get("attention.sliding_window") or None
    if file.kind.period and (window or file.kind.name == "gemma2"):
        slides = file.pattern("attention.sliding_window_pattern", file.kind.period)
        fields["layer_types"] = [SLIDING if one else FULL for one in slides]
    elif file.kind.period:
        fields["layer_types"] = [FULL for _ in file.layers]
    if window or not file.kind.name.startswith("gemma"):
        fields["sliding_window"] = window
    cap = 30.0 if file.kind.name in _CAPPED else 0.0
    cap = settings.get("final_logit_softcapping") if "final_logit_softcapping" in settings else cap
    if rope_dim != head_dim:
        fields["partial_rotary_factor"] = rope_dim / max(head_dim, 1)
    return fields | {
        "vocab_size": file.rows("token_embd.weight"),
        "hidden_size": hidden,
        "num_hidden_layers": len(file.layers),
        "max_position_embeddings": context,
        "intermediate_size": max(file.each("feed_forward_length")) or 1,
        "num_attention_heads": heads,
        "num_key_value_heads": max(file.each("attention.head_count_kv", heads)),
        "head_dim": head_dim,
        "rope_theta": theta,
        "rope_scaling": read_scaling(file.kind.name, settings, file.divisors, theta, context),
        "attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "mlp_bias": file.has("ffn_up.bias"),
        "final_logit_softcapping": cap or None,
        "tie_word_embeddings": "output.weight" not in file.shapes,
    }


def _of_experts(file: Described) -> Fields:
    settings = file.settings
    found = {
        "n_group": settings.get("expert_group_count") or 1,
        "topk_group": settings.get("expert_group_used_count") or 1,
        "routed_scaling_factor": settings.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": settings.flag("expert_weights_norm"),
    }
    if not settings.get("expert_count") or not file.has("ffn_down_exps.weight"):
        return {}
    found["moe_intermediate_size"] = file.matrix("ffn_down_exps.weight")[1]
    if file.has("ffn_up_shexp.weight"):
        found["shared_expert_intermediate_size"] = file.rows("ffn_up_shexp.weight")
    return found
