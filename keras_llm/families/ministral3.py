"""Ministral 3: Mistral with YaRN, and queries that grow with their position."""

from typing import Any

from keras_llm.architecture import Architecture
from keras_llm.families import common, mistral
from keras_llm.families.family import Family
from keras_llm.families.rope import given_rope, read_rope, rope_settings
from keras_llm.utils.fields import MAX_CONTEXT, Config

DEFAULTS = mistral.DEFAULTS | {
    "vocab_size": 131_072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}

ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def query_growth(settings: Config) -> dict[str, Any]:
    """Llama 4's query scaling, as dials. The period is set only if it is not RoPE's own."""
    growth, rope = settings.number("llama_4_scaling_beta", zero=True), read_rope(settings)
    period = settings.count("original_max_position_embeddings", most=MAX_CONTEXT)
    own = None if period == rope.original_context else period
    return {"query_growth": growth, "growth_period": own}


def read(config: Config) -> Architecture:
    settings = rope_settings(config, given_rope(config) or ROPE)
    dials = query_growth(settings) | {"window": common.window(config)}
    attention = common.attention(config, rope=read_rope(settings), **dials)
    return common.decoder(
        config, [common.block(config, attention, common.mlp(config)) for _ in config.layers]
    )


FAMILY = Family(
    "Ministral3",
    "ministral3",
    "Ministral3ForCausalLM",
    DEFAULTS,
    read,
    wrapper="mistral3",
    wrapper_defaults={"tie_word_embeddings": True},
)
