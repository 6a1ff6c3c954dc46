"""Gemma 4: per-layer embeddings, shared caches, wider global heads, and experts beside the MLP."""

from collections.abc import Collection
from dataclasses import replace

from keras_llm import architecture as dials
from keras_llm.families import common, gemma
from keras_llm.families.common import FULL, SLIDING
from keras_llm.families.family import Family, TensorNames
from keras_llm.families.rope import KINDS, rope_of_layer_type
from keras_llm.utils.fields import MAX_CONTEXT, MAX_EXPERTS, Config

DEFAULTS = gemma.DEFAULTS | {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
    "expert_intermediate_size": None,
}

ROPES = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}

RENAMES = {
    r"(?<![^.])per_layer\.": "",
    r"mlp\.dense_mlp\.": "mlp.",
    r"mlp\.sparse\.gate\.weight": "router.proj.weight",
    r"mlp\.sparse\.gate\.": "router.",
    r"mlp\.sparse\.": "",
    r"mlp\.router_norm\.weight": "router.scale",
    r"mlp\.pre_dense_norm": "pre_feedforward_layernorm",
    r"mlp\.post_dense_norm": "post_feedforward_layernorm_1",
    r"mlp\.pre_sparse_norm": "pre_feedforward_layernorm_2",
    r"mlp\.post_sparse_norm": "post_feedforward_layernorm_2",
}


def _head_sizes(config: Config, index: int, kind: str) -> Config:
    """A layer's head_dim and key heads, from per_layer_config or the older global_* fields."""
    own = {}
    if "per_layer_config" in config:
        listed = config.section("per_layer_config")
        by_index = {str(key).lstrip("0") or "0": value for key, value in listed.items()}
        own = Config(by_index, {}, "per_layer_config.").section(str(index))
    elif kind == FULL:
        own["head_dim"] = config.count("global_head_dim")
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    usual = {name: config.count(name) for name in ("head_dim", "num_key_value_heads")}
    sizes = Config(own, usual, f"per_layer_config.{index}.")
    if sizes.unread():
        raise ValueError(f"{sizes.prefix}{sizes.unread()[0]} is not supported.")
    return sizes


def _attention(config: Config, index: int, kind: str) -> dials.Attention:
    ropes = Config(config.section("rope_parameters") or ROPES, {}, "rope_parameters.")
    if not ropes.section(kind):
        ropes.refuse(kind, "an object")
    name, kinds = f"rope_parameters.{kind}", (*KINDS, "proportional")
    sizes = _head_sizes(config, index, kind)
    return common.attention(
        config,
        head_dim=sizes.count("head_dim"),
        num_kv_heads=sizes.count("num_key_value_heads"),
        rope=rope_of_layer_type(config, ropes.section(kind), name, kinds),
        window=config.count("sliding_window", most=MAX_CONTEXT) if kind == SLIDING else None,
        scale=1.0,
        qk_norm=common.norm(config),
        value_norm=common.norm(config, scale="none"),
        values="keys" if config.flag("attention_k_eq_v") and kind == FULL else "projected",
        **common.attention_bias(config),
    )


def _mlp(config: Config, borrows: bool) -> dials.FeedForward | dials.DenseAndExperts:
    dense = common.mlp(config, activation=common.activation(config, "hidden_activation"))
    if config.flag("use_double_wide_mlp") and borrows:
        dense = replace(dense, width=2 * dense.width)
    if not config.flag("enable_moe_block"):
        return dense
    experts = dials.Experts(
        num_experts=config.count("num_experts", most=MAX_EXPERTS),
        top_k=config.count("top_k_experts", most=config.count("num_experts")),
        width=config.count("moe_intermediate_size"),
        activation=dense.activation,
        learned_scales=True,
    )
    return dials.DenseAndExperts(dense, experts, common.norm(config))


def per_layer_inputs(config: Config, least_rows: int = 1) -> dials.PerLayerInputs | None:
    if config.get("hidden_size_per_layer_input") in (0, None):
        return None
    return dials.PerLayerInputs(
        config.count("vocab_size_per_layer_input", least=least_rows),
        config.count("hidden_size_per_layer_input"),
        common.activation(config, "hidden_activation"),
        common.norm(config),
    )


def lenders(config: Config, kinds: list[str]) -> list[int | None]:
    """For each layer, the one whose keys and values it borrows."""
    own = len(kinds) - config.count("num_kv_shared_layers", least=0, most=len(kinds) - 1)
    last_of_kind = {kind: index for index, kind in enumerate(kinds[:own])}
    if set(last_of_kind) != set(kinds):
        config.refuse("num_kv_shared_layers", "small enough to leave a cache of each layer type")
    return [None if index < own else last_of_kind[kind] for index, kind in enumerate(kinds)]


def read(config: Config) -> dials.Architecture:
    pattern = [SLIDING if (index + 1) % 6 else FULL for index in config.layers]
    kinds = config.per_layer("layer_types", (FULL, SLIDING)) or pattern
    kinds[-1] = FULL  # as transformers forces it
    blocks = []
    for index, lender in enumerate(lenders(config, kinds)):
        attention, borrows = _attention(config, index, kinds[index]), lender is not None
        block = common.block(
            config,
            replace(attention, values="borrowed") if borrows else attention,
            _mlp(config, borrows),
            after=common.norm(config),
            output_scalar=True,
            borrows_from=lender,
        )
        blocks.append(block)
    return gemma.decoder(
        config,
        blocks,
        norm=common.norm(config),
        per_layer_inputs=per_layer_inputs(config, config.count("vocab_size")),
        logit_soft_cap=config.optional_number("final_logit_softcapping"),
    )


def _unread_projections(architecture: dials.Architecture, names: Collection[str]) -> list[str]:
    return [
        rf"layers\.{index}\.self_attn\.[kv]_(proj|norm)"
        for index, block in enumerate(architecture.blocks)
        if block.borrows_from is not None
    ]


TENSORS = TensorNames(RENAMES, stacked_experts=True, spare=_unread_projections)
FAMILY = Family(
    "Gemma4",
    "gemma4_text",
    "Gemma4ForCausalLM",
    DEFAULTS,
    read,
    TENSORS,
    wrapper="gemma4",
    overflows_float16=True,
)
