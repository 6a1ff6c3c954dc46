"""Gemma 4 Unified: Gemma 4 without per-layer embeddings or experts."""

from keras_llm.architecture import Architecture
from keras_llm.families import gemma4
from keras_llm.families.family import Family
from keras_llm.utils.fields import Config

DEFAULTS = gemma4.DEFAULTS | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}


def read(config: Config) -> Architecture:
    config.choice("hidden_size_per_layer_input", [0, None])
    config.choice("enable_moe_block", [False, None])
    return gemma4.read(config)


FAMILY = Family(
    "Gemma4Unified",
    "gemma4_unified_text",
    "Gemma4UnifiedForCausalLM",
    DEFAULTS,
    read,
    gemma4.TENSORS,
    wrapper="gemma4_unified",
    overflows_float16=True,
)
