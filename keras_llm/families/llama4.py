"""Llama 4: attention in chunks, global layers without RoPE, and experts whose input is weighed."""

from dataclasses import replace

from keras_llm.architecture import Architecture, Attention, GatedFeedForward, Norm
from keras_llm.families import common
from keras_llm.families.family import PRE_NORM_NAMES, Family, TensorNames
from keras_llm.utils.fields import MAX_CONTEXT, Config

CHUNKED = "chunked_attention"

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 202_048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16_384,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "no_rope_layer_interval": 4,
    "attention_chunk_size": 8192,
    "use_qk_norm": True,
    "attn_temperature_tuning": True,
    "attn_scale": 0.1,
    "floor_scale": 8192,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 1,
    "eos_token_id": 2,
    **dict.fromkeys(("router_jitter_noise", "for_llm_compressor")),  # neither is applied
}

TENSORS = TensorNames(
    PRE_NORM_NAMES
    | {r"\.mlp\.": ".feed_forward.", r"\.gate\.": ".router.", "shared_experts": "shared_expert"},
    stacked_experts=True,
    experts_by_input=True,
)


def _attention(config: Config, has_rope: bool, chunk: int | None) -> Attention:
    rope, biases = common.rope(config, interleaved=True), common.attention_bias(config)
    plain = common.attention(config, rope=rope, window=chunk, chunked=True, **biases)
    if not has_rope:
        tuned = config.get("attn_temperature_tuning")  # the first configs have a number here
        growth = config.number("attn_scale", zero=True) if tuned else 0.0
        period = config.count("floor_scale", most=MAX_CONTEXT)
        return replace(plain, rope=None, query_growth=growth, growth_period=period)
    if not config.flag("use_qk_norm"):
        return plain
    # The norm follows RoPE. Having no weights it can come first, and take in RoPE's amplitude.
    epsilon = common.norm(config).epsilon / rope.amplitude**2
    return replace(plain, rope=replace(rope, amplitude=1.0), qk_norm=Norm(epsilon, "none"))


def read(config: Config) -> Architecture:
    # Despite its name, no_rope_layers has a 1 for each layer that does use RoPE.
    has_rope = [(i + 1) % config.count("no_rope_layer_interval") > 0 for i in config.layers]
    if config.get("no_rope_layers"):
        has_rope = config.per_layer("no_rope_layers", (0, 1)) or []
    size = config.optional_count("attention_chunk_size", most=MAX_CONTEXT)
    kinds = config.per_layer("layer_types", (common.FULL, CHUNKED) if size else (common.FULL,))
    chunked = [kind == CHUNKED for kind in kinds] if kinds else has_rope
    step = config.count("interleave_moe_layer_step")
    listed = config.get("moe_layers") is not None
    sparse = config.indices("moe_layers") if listed else config.layers[step - 1 :: step]
    experts = common.experts(
        config,
        "num_local_experts",
        "intermediate_size",
        scoring="sigmoid",
        normalize=False,
        weighs="input",
        shared_width=config.count("intermediate_size"),
    )
    dense, blocks = GatedFeedForward(config.count("intermediate_size_mlp"), experts.activation), []
    for index in config.layers:
        attention = _attention(config, has_rope[index], size if chunked[index] else None)
        blocks.append(common.block(config, attention, experts if index in sparse else dense))
    return common.decoder(config, blocks)


FAMILY = Family(
    "Llama4", "llama4_text", "Llama4ForCausalLM", DEFAULTS, read, TENSORS, wrapper="llama4"
)
