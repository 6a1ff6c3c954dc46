"""Qwen3.5-MoE: Qwen3.5 with routed experts and one gated shared expert."""

from typing import Any

from keras_llm.architecture import Architecture, Experts
from keras_llm.families import common, qwen3_5
from keras_llm.families.family import Family
from keras_llm.utils.fields import Config

DEFAULTS = qwen3_5.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": None,  # no layer is dense
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


def experts(config: Config, **dials: Any) -> Experts:
    config.choice("mlp_only_layers", [[], None])
    shared = config.count("shared_expert_intermediate_size")
    dials |= {"shared_width": shared, "shared_gate": True}
    return common.experts(config, "num_experts", "moe_intermediate_size", **dials)


def read(config: Config) -> Architecture:
    return qwen3_5.hybrid(config, [experts(config)] * len(config.layers))


FAMILY = Family(
    "Qwen3_5",
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    DEFAULTS,
    read,
    qwen3_5.TENSORS,
    wrapper="qwen3_5_moe",
)
