"""DeepSeek-V3 and R1: latent attention, and sigmoid-routed experts in groups beside shared ones."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from keras_llm.architecture import Architecture, Body, Experts, Latent
from keras_llm.families import common
from keras_llm.families.family import Family, TensorNames
from keras_llm.families.rope import read_rope, rope_settings, yarn_magnitude
from keras_llm.utils.fields import Config

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "eos_token_id": 1,
    **dict.fromkeys(("head_dim", "qk_head_dim", "ep_size")),  # derived, or about serving
}


def attention(config: Config, settings: Config | None = None, **dials: Any) -> Latent:
    """`settings` are RoPE's."""
    heads = config.count("num_attention_heads")
    config.choice("num_key_value_heads", [heads, None])
    settings = settings or rope_settings(config)
    rope = replace(read_rope(settings), interleaved=config.flag("rope_interleave"))
    content, rope_dim = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    strength = settings.optional_number("mscale_all_dim", zero=True) or 0.0
    return Latent(
        num_heads=heads,
        kv_rank=config.count("kv_lora_rank"),
        content_dim=content,
        rope_dim=rope_dim,
        value_dim=config.count("v_head_dim"),
        query_rank=config.optional_count("q_lora_rank"),
        rope=rope,
        scale=(content + rope_dim) ** -0.5 * yarn_magnitude(rope.factor, strength) ** 2,
        bias=config.flag("attention_bias"),
        dropout=config.rate("attention_dropout"),
        **dials,
    )


def experts(config: Config, **dials: Any) -> Experts:
    config.choice("scoring_func", [dials.setdefault("scoring", "sigmoid"), None])
    config.choice("topk_method", ["noaux_tc", None])
    config.choice("moe_layer_freq", [1, None])
    if "shared_width" not in dials:
        shared = config.count("n_shared_experts")
        dials["shared_width"] = shared * config.count("moe_intermediate_size")
    return common.experts(
        config,
        config.spelling("num_local_experts", "n_routed_experts"),
        "moe_intermediate_size",
        normalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor"),
        groups=(config.count("topk_group"), config.count("n_group")),
        **dials,
    )


def decoder(
    config: Config, attention: Body, sparse: Iterable[bool] | None = None, **of_experts: Any
) -> Architecture:
    if sparse is None:
        sparse = [i >= config.count("first_k_dense_replace", least=0) for i in config.layers]
    routed = experts(config, **of_experts)
    mlps = [routed if is_sparse else common.mlp(config) for is_sparse in sparse]
    return common.decoder(config, [common.block(config, attention, mlp) for mlp in mlps])


def read(config: Config) -> Architecture:
    return decoder(config, attention(config))


def _prediction_layers(architecture: Architecture, names: Collection[str]) -> list[str]:
    """Multi-token prediction is stored as further layers, each marked by an eh_proj."""
    marked = [name.split(".")[1] for name in names if name.endswith(".eh_proj.weight")]
    return [rf"layers\.{index}\." for index in marked if index.isdigit()]


TENSORS = TensorNames(spare=_prediction_layers)
FAMILY = Family("DeepSeekV3", "deepseek_v3", "DeepseekV3ForCausalLM", DEFAULTS, read, TENSORS)
