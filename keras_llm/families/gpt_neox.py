"""GPT-NeoX and Pythia: GPT-2's norms and MLP beside attention, with RoPE on part of a head."""

from keras_llm.architecture import Architecture, Attention, Block, FeedForward, Norm
from keras_llm.architecture.block import sequential_stages
from keras_llm.families import common
from keras_llm.families.family import PRE_NORM_NAMES, Family, TensorNames, interleaving
from keras_llm.families.rope import given_rope, read_rope, rope_settings
from keras_llm.utils.fields import Config

DEFAULTS = {
    **{"vocab_size": 50_432, "hidden_size": 6144, "intermediate_size": 24_576},
    **{"num_hidden_layers": 44, "num_attention_heads": 64, "max_position_embeddings": 2048},
    **{"hidden_act": "gelu", "layer_norm_eps": 1e-5, "initializer_range": 0.02, "eos_token_id": 2},
    **{"rotary_emb_base": 10_000.0, "rotary_pct": 0.25},
    **{"use_parallel_residual": True, "attention_bias": True},
}

RENAMES = PRE_NORM_NAMES | {
    "embed_tokens": "embed_in",
    r"^norm\.": "final_layer_norm.",
    r"self_attn\.[qkv]_proj": "attention.query_key_value",
    r"self_attn\.o_proj": "attention.dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}
TENSORS = TensorNames(
    RENAMES,
    prefix="gpt_neox.",
    head="embed_out.weight",
    orders=lambda a: {"query_key": interleaving([a.hidden_size] * 3, a.first(Attention).num_heads)},
    spare=lambda architecture, names: [r"layers\.\d+\.attention\.(masked_)?bias"],
)


def read(config: Config) -> Architecture:
    for name in ("head_dim", "num_key_value_heads"):
        config.choice(name, [None])
    older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    given = {name: config.number(field) for name, field in older.items()} | given_rope(config)
    rope = read_rope(rope_settings(config, given), partial=True)
    attention = common.attention(config, rope=rope, **common.attention_bias(config))
    mlp = FeedForward(config.count("intermediate_size"), common.activation(config), bias=True)
    norm = Norm(config.number("layer_norm_eps", zero=True), kind="layer")
    first, second = sequential_stages(attention, mlp, norm)
    block = Block((first + second,) if config.flag("use_parallel_residual") else (first, second))
    rate, blocks = config.rate("hidden_dropout"), [block for _ in config.layers]
    return common.decoder(config, blocks, rate, norm=norm, embedding_dropout=rate)


DROPOUT = ("attention_dropout", "hidden_dropout")
FAMILY = Family(
    "GPTNeoX", "gpt_neox", "GPTNeoXForCausalLM", DEFAULTS, read, TENSORS, dropout_fields=DROPOUT
)
