"""Qwen3.5: Gated DeltaNet in three layers of four, gated attention in the fourth."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from keras_llm.architecture import Architecture, Attention, Body, DeltaNet, Norm
from keras_llm.families import common
from keras_llm.families.common import LINEAR
from keras_llm.families.family import PRE_NORM_NAMES, Family, TensorNames
from keras_llm.utils.fields import Config

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 248_320,
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "attn_output_gate": True,
}

TENSORS = TensorNames(
    PRE_NORM_NAMES
    | {
        r"self_attn\.(?=in_proj|out_proj|conv1d|norm|dt_bias|A_log)": "linear_attn.",
        r"conv1d$": "conv1d.weight",
        "shared_experts": "shared_expert",
    },
    spare=lambda architecture, names: [r"mtp\."],  # the multi-token prediction head
)


def norm(config: Config) -> Norm:
    return common.norm(config, scale="one_plus_weight")


def attention(config: Config) -> Attention:
    config.choice("attn_output_gate", [True])
    rope, bias = common.rope(config, partial=True), common.attention_bias(config)
    rope = replace(rope, sections=rope.sections or (11, 11, 10), sections_interleaved=True)
    return common.attention(config, rope=rope, qk_norm=norm(config), output_gate=True, **bias)


def mixers(config: Config, full: Attention, *its_names: str, **of_linear: Any) -> list[Body]:
    """Each layer's DeltaNet or attention. `its_names` are more `layer_types` for `full`."""
    config.choice("mamba_ssm_dtype", ["float32", None])
    linear = DeltaNet(
        num_key_heads=config.count("linear_num_key_heads"),
        num_value_heads=config.count("linear_num_value_heads"),
        key_dim=config.count("linear_key_head_dim"),
        value_dim=config.count("linear_value_head_dim"),
        conv_width=config.count("linear_conv_kernel_dim", least=2, most=64),
        activation=common.activation(config),
        norm=common.norm(config),
        **of_linear,
    )
    types = config.per_layer("layer_types", (common.FULL, LINEAR, *its_names)) or [
        LINEAR if (index + 1) % config.count("full_attention_interval") else common.FULL
        for index in config.layers
    ]
    return [linear if kind == LINEAR else full for kind in types]


def hybrid(config: Config, mlps: Iterable[Body]) -> Architecture:
    each = zip(mixers(config, attention(config)), mlps, strict=True)
    blocks = [common.block(config, mixer, mlp, norm(config)) for mixer, mlp in each]
    return common.decoder(config, blocks, norm=norm(config))


def read(config: Config) -> Architecture:
    config.choice("mlp_only_layers", [[], None])
    return hybrid(config, [common.mlp(config) for _ in config.layers])


FAMILY = Family(
    "Qwen3_5", "qwen3_5_text", "Qwen3_5ForCausalLM", DEFAULTS, read, TENSORS, wrapper="qwen3_5"
)
