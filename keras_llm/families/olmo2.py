"""OLMo 2: norms after the branches and none before, and QK-Norm across all the heads."""

from typing import Any

from keras_llm.architecture import Architecture, Block
from keras_llm.architecture.block import sequential_stages
from keras_llm.families import common
from keras_llm.families.family import Family, TensorNames
from keras_llm.utils.fields import Config

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 50_304,
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 50_279,
}


def block(config: Config, **dials: Any) -> Block:
    norm, dials = common.norm(config), dials | common.attention_bias(config)
    attention = common.attention(config, qk_norm=norm, norm_across_heads=True, **dials)
    return Block(sequential_stages(attention, common.mlp(config), before=None, after=norm))


def read(config: Config) -> Architecture:
    return common.decoder(config, [block(config) for _ in config.layers])


FAMILY = Family("Olmo2", "olmo2", "Olmo2ForCausalLM", DEFAULTS, read, TensorNames({}))
