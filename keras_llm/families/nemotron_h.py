"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from keras_llm import architecture as dials
from keras_llm.architecture.block import ATTENTION, MLP
from keras_llm.families import common, deepseek_v3, mamba
from keras_llm.families.family import Family, TensorNames
from keras_llm.utils.fields import MAX_LAYERS, Config

DEFAULTS = {
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "intermediate_size": 21_504,
    "hybrid_override_pattern": "ME*-",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "initializer_range": 0.02,
    "eos_token_id": 2,
    **dict.fromkeys(("use_bias", "mlp_bias", "moe_latent_size", "time_step_limit")),
    "attention_dropout": 0.0,
    **dict.fromkeys(  # transformers' numbers depend on none of these
        "num_hidden_layers attention_bias mamba_proj_bias sliding_window expand chunk_size "
        "time_step_min time_step_max time_step_floor use_mamba_kernels mamba_ssm_cache_dtype "
        "n_shared_experts moe_shared_expert_overlap residual_in_fp32 rescale_prenorm_residual "
        "hidden_dropout norm_eps rms_norm_eps rope_theta partial_rotary_factor".split()
    ),
}
KINDS = {"M": common.LINEAR, "*": common.FULL, "-": "mlp", "E": "moe"}

RENAMES = mamba.CONV_NAMES | {
    "embed_tokens": "embeddings",
    r"^norm\.": "norm_f.",
    r"\w+_layernorm": "norm",
    r"\.(self_attn|mlp)\.": ".mixer.",
    "to_latent": "fc1_latent_proj",
    "from_latent": "fc2_latent_proj",
}


def _kinds(config: Config) -> list[str]:
    name = config.spelling("layer_types", "layers_block_type")
    if config.get(name) is None:
        name = "hybrid_override_pattern"
        if not isinstance(letters := config.get(name), str) or set(letters) - set(KINDS):
            config.refuse(name, f"a string of the letters {' '.join(KINDS)}")
        listed = [KINDS[letter] for letter in letters]
    else:
        listed = [each.get(key) for key, each in config.entries(name)]
    if not 0 < len(listed) <= MAX_LAYERS:
        config.refuse(name, f"of 1 to {MAX_LAYERS:,} layers")
    layers = Config({name: listed, "num_hidden_layers": len(listed)})
    return common.layer_types(layers, name, *KINDS.values()) or []


def _body(config: Config, kind: str, norm: dials.Norm) -> dials.Body:
    activation, bias = common.activation(config, "mlp_hidden_act"), config.flag("mlp_bias")
    if kind == common.FULL:
        return common.attention(config, rope=None)
    if kind == "mlp":
        return dials.FeedForward(config.count("intermediate_size"), activation, bias)
    if kind == "moe":
        return deepseek_v3.experts(
            config,
            activation=activation,
            gated=False,
            shared_width=config.count("moe_shared_expert_intermediate_size"),
            latent=config.optional_count("moe_latent_size"),
            dense_bias=bias,
        )
    return dials.StateSpace(
        num_heads=config.count("mamba_num_heads"),
        head_dim=config.count("mamba_head_dim"),
        state_dim=config.count("ssm_state_size"),
        num_groups=config.count(config.spelling("mamba_n_groups", "n_groups")),
        conv_width=config.count(config.spelling("mamba_d_conv", "conv_kernel"), least=2, most=64),
        activation=common.activation(config, "mamba_hidden_act"),
        norm=norm,
        bias=config.flag("use_bias"),
        conv_bias=config.flag(config.spelling("mamba_conv_bias", "use_conv_bias")),
        **mamba.step_limits(config, config.spelling("mamba_dt_limit", "time_step_limit")),
    )


def read(config: Config) -> dials.Architecture:
    norm, blocks = dials.Norm(config.number("layer_norm_epsilon", zero=True)), []
    for body in (_body(config, kind, norm) for kind in _kinds(config)):
        branch = dials.Branch(ATTENTION if body.mixes_tokens else MLP, body, norm)
        blocks.append(dials.Block(((branch,),)))
    return replace(common.decoder(config, blocks, norm=norm), tied=False)  # as transformers has it


TENSORS = TensorNames(
    RENAMES, "backbone.", module_prefix="model.", spare=lambda architecture, names: [r"mtp\."]
)
FAMILY = Family("NemotronH", "nemotron_h", "NemotronHForCausalLM", DEFAULTS, read, TENSORS)
