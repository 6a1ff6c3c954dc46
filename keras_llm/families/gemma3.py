"""Gemma 3: Gemma 2 with QK-Norm for the attention cap, and five local layers to a global one."""

from keras_llm.architecture import Architecture
from keras_llm.families import common, gemma, gemma2
from keras_llm.families.family import Family, TensorNames
from keras_llm.families.rope import ropes_by_layer_type
from keras_llm.utils.fields import MAX_CONTEXT, Config

DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10_000.0,
    "sliding_window_pattern": 6,
    "attn_logit_softcapping": None,  # transformers stores it and never applies it
    "final_logit_softcapping": None,
}


def read(config: Config) -> Architecture:
    local, full = ropes_by_layer_type(config, config.number("rope_local_base_freq"))
    period = config.count("sliding_window_pattern")
    size = config.count("sliding_window", most=MAX_CONTEXT)
    norm, two_way = gemma.norm(config), config.get("use_bidirectional_attention") is True
    size = size // 2 + 1 if two_way else size  # EmbeddingGemma's lies half on each side
    blocks = [
        gemma2.block(
            config, window=window, rope=local if window else full, qk_norm=norm, two_way=two_way
        )
        for window in common.windows(config, size, [(i + 1) % period > 0 for i in config.layers])
    ]
    cap = config.optional_number("final_logit_softcapping")
    return gemma.decoder(config, blocks, two_way, logit_soft_cap=cap)


FAMILY = Family(
    "Gemma3",
    "gemma3_text",
    "Gemma3ForCausalLM",
    DEFAULTS,
    read,
    TensorNames({}),
    wrapper="gemma3",
    overflows_float16=True,
)
