"""Gemma: GeGLU, norms that scale by 1 + w, and embeddings multiplied by the root of their width."""

from collections.abc import Iterable
from typing import Any

from keras_llm.architecture import Architecture, Block, Norm
from keras_llm.families import common
from keras_llm.families.family import Family
from keras_llm.utils.fields import Config

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 256_000,
    "hidden_size": 3072,
    "intermediate_size": 24_576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}


def norm(config: Config) -> Norm:
    return common.norm(config, scale="one_plus_weight")


def decoder(
    config: Config, blocks: Iterable[Block], two_way: bool = False, **dials: Any
) -> Architecture:
    # "vision" lets image tokens see each other, which leaves text causal.
    config.choice("use_bidirectional_attention", [None, False, "vision", *[True] * two_way])
    dials["headless"] = two_way
    dials.setdefault("norm", norm(config))
    scale = config.count("hidden_size") ** 0.5
    return common.decoder(config, blocks, embedding_scale=scale, **dials)


def read(config: Config) -> Architecture:
    # The first releases say "gelu" and were trained with the tanh approximation.
    activation = "gelu_tanh" if config.get("hidden_act") == "gelu" else common.activation(config)
    block = common.block(
        config,
        common.attention(config, **common.attention_bias(config)),
        common.mlp(config, activation=activation),
        norm(config),
    )
    return decoder(config, [block for _ in config.layers])


FAMILY = Family("Gemma", "gemma", "GemmaForCausalLM", DEFAULTS, read)
