"""Gemma 3n: four residual streams, a low-rank bypass, sparse gates and per-layer embeddings."""

from dataclasses import replace

from keras_llm import architecture as dials
from keras_llm.architecture.block import sequential_stages
from keras_llm.families import common, gemma, gemma4
from keras_llm.families.common import FULL, SLIDING
from keras_llm.families.family import Family
from keras_llm.families.rope import ropes_by_layer_type
from keras_llm.utils.fields import MAX_CONTEXT, Config

DEFAULTS = gemma.DEFAULTS | {
    "vocab_size": 262_400,
    "hidden_size": 2048,
    "intermediate_size": 16_384,
    "num_hidden_layers": 35,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32_768,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10_000.0,
    "sliding_window": 512,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 15,
    "laurel_rank": 64,
    "altup_num_inputs": 4,
    "altup_active_idx": 0,
    "altup_correct_scale": True,
    "altup_coef_clip": 120.0,
    **dict.fromkeys(("altup_lr_multiplier", "query_pre_attn_scalar")),  # neither is applied
}

RENAMES = {
    r"(?<![^.])per_layer\.": "",
    r"spread\.projection_": "altup_projections.",
    r"merge\.projection_": "altup_unembed_projections.",
    r"laurel\.norm": "laurel.post_laurel_norm",
}


def _each(config: Config, name: str) -> list[tuple[str, Config]]:
    """A field that has one value, or one for each layer."""
    if not isinstance(config.get(name), list | tuple):
        return [(name, config) for _ in config.layers]
    if len(config.get(name)) != len(config.layers):
        config.refuse(name, "a list with an entry for each of num_hidden_layers")
    return config.entries(name)


def _mlps(config: Config) -> list[dials.GatedFeedForward]:
    name, activation = "activation_sparsity_pattern", common.activation(config, "hidden_activation")
    shares = [0.95 if index < 10 < len(config.layers) else 0.0 for index in config.layers]
    if config.get(name) is not None:
        shares = [each.number(key, zero=True, most=0.9999) for key, each in _each(config, name)]
    widths = [each.count(key) for key, each in _each(config, "intermediate_size")]
    pairs = zip(widths, shares, strict=True)
    return [dials.GatedFeedForward(width, activation, sparsity=share) for width, share in pairs]


def read(config: Config) -> dials.Architecture:
    pattern = [SLIDING if (index + 1) % 5 else FULL for index in config.layers]
    kinds = config.per_layer("layer_types", (FULL, SLIDING)) or pattern
    local, full = ropes_by_layer_type(config, config.number("rope_local_base_freq"))
    norm, size = common.norm(config), config.count("sliding_window", most=MAX_CONTEXT)
    bypass = dials.Bypass(config.count("laurel_rank"), norm)
    laurel, blocks = dials.Branch("laurel", bypass, "self_attn", stream_scale=0.5**0.5), []
    for kind, lender, mlp in zip(kinds, gemma4.lenders(config, kinds), _mlps(config), strict=True):
        attention = common.attention(
            config,
            rope=local if kind == SLIDING else full,
            window=size if kind == SLIDING else None,
            scale=1.0,
            qk_norm=norm,
            value_norm=common.norm(config, scale="none"),
            values="projected" if lender is None else "borrowed",
            **common.attention_bias(config),
        )
        first, second = sequential_stages(attention, mlp, norm, norm)
        blocks.append(dials.Block(((*first, laurel), second), borrows_from=lender))
    count = config.count("altup_num_inputs", least=2, most=16)
    streams = dials.Streams(
        count,
        config.count("altup_active_idx", least=0, most=count - 1),
        norm,
        config.flag("altup_correct_scale"),
        config.optional_number("altup_coef_clip"),
    )
    return gemma.decoder(
        config,
        blocks,
        norm=norm,
        streams=streams,
        per_layer_inputs=gemma4.per_layer_inputs(config),
        logit_soft_cap=config.optional_number("final_logit_softcapping"),
    )


FAMILY = Family(
    "Gemma3n",
    "gemma3n_text",
    "Gemma3nForCausalLM",
    DEFAULTS,
    read,
    replace(gemma4.TENSORS, renames=RENAMES),
    wrapper="gemma3n",
    overflows_float16=True,
)
