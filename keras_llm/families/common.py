"""The fields that most families spell alike. Keyword arguments set or override dials."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from keras_llm.architecture import (
    Activation,
    Architecture,
    Attention,
    Block,
    Body,
    Experts,
    GatedFeedForward,
    Norm,
    Rope,
)
from keras_llm.architecture.block import sequential_stages
from keras_llm.families.rope import FULL, SLIDING, read_rope, rope_settings
from keras_llm.utils.fields import MAX_CONTEXT, MAX_EXPERTS, Config

LINEAR = "linear_attention"
_OLDER_TYPES = {"mamba": LINEAR, "attention": FULL}

DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "rope_parameters": None,
    "tie_word_embeddings": False,
    "initializer_range": 0.02,
}

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def activation(config: Config, name: str = "hidden_act") -> Activation:
    return _ACTIVATIONS[config.choice(name, _ACTIVATIONS)]


def norm(config: Config, **dials: Any) -> Norm:
    return Norm(config.number("rms_norm_eps", zero=True), **dials)


def head_dim(config: Config) -> int:
    if explicit := config.optional_count("head_dim"):
        return explicit
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if hidden % heads:
        config.refuse("hidden_size", f"a multiple of num_attention_heads ({heads})")
    return hidden // heads


def attention(config: Config, **dials: Any) -> Attention:
    heads = config.count("num_attention_heads")
    read: dict[str, Any] = {
        "num_heads": heads,
        "num_kv_heads": config.optional_count("num_key_value_heads") or heads,
        "head_dim": head_dim(config),
        "dropout": config.rate("attention_dropout"),
    }
    if "rope" not in dials:
        dials["rope"] = rope(config)
    return Attention(**read | dials)


def rope(config: Config, partial: bool = False, **dials: Any) -> Rope:
    """`partial` says whether the family can turn only a part of each head."""
    return replace(read_rope(rope_settings(config), partial=partial), **dials)


def attention_bias(config: Config) -> dict[str, bool]:
    return dict.fromkeys(("qkv_bias", "output_bias"), config.flag("attention_bias"))


def window(config: Config) -> int | None:
    return config.optional_count("sliding_window", most=MAX_CONTEXT)


def windows(config: Config, size: int | None, sliding: Iterable[bool]) -> list[int | None]:
    """Each layer's window. `layer_types`, where given, overrules the family's `sliding` pattern."""
    if types := config.per_layer("layer_types", (FULL, SLIDING)):
        sliding = [kind == SLIDING for kind in types]
        if any(sliding) and size is None:
            raise ValueError("layer_types has sliding layers, but sliding_window is null or off.")
    return [size if slides else None for slides in sliding]


def layer_types(config: Config, name: str, *kinds: str) -> list[str] | None:
    """Of a hybrid, whose config may have the older names."""
    listed = config.per_layer(name, (*kinds, *(k for k, v in _OLDER_TYPES.items() if v in kinds)))
    return listed and [_OLDER_TYPES.get(kind, kind) for kind in listed]


def mlp(config: Config, **dials: Any) -> GatedFeedForward:
    if "activation" not in dials:
        dials["activation"] = activation(config)
    return GatedFeedForward(config.count("intermediate_size"), **dials)


def experts(config: Config, count: str, width: str, **dials: Any) -> Experts:
    if "activation" not in dials:
        dials["activation"] = activation(config)
    return Experts(
        num_experts=config.count(count, most=MAX_EXPERTS),
        top_k=config.count("num_experts_per_tok"),
        width=config.count(width),
        **dials,
    )


def block(
    config: Config,
    attention: Body,
    mlp: Body,
    before: Norm | None = None,
    after: Norm | None = None,
    scale: float = 1.0,
    **dials: Any,
) -> Block:
    """Attention and then an MLP. The norm `before` each is the config's, unless one is given."""
    return Block(sequential_stages(attention, mlp, before or norm(config), after, scale), **dials)


def decoder(
    config: Config, blocks: Iterable[Block], dropout: float = 0.0, **dials: Any
) -> Architecture:
    """`dropout` is the rate on the branches' outputs, where a family has a field for it."""
    own = config.rate("residual_dropout")  # our field, for training from scratch
    dropout, dials = dropout or own, {"embedding_dropout": own} | dials
    blocks = tuple(replace(block, dropout=dropout) for block in blocks)
    context = config.count("max_position_embeddings", most=MAX_CONTEXT)
    for body in (body for block in blocks for body in block.bodies):
        # Qwen's instructions turn YaRN on without raising max_position_embeddings.
        turns = getattr(body, "rope", None)
        if turns and turns.kind in ("yarn", "longrope", "dynamic"):
            context = min(max(context, int(turns.original_context * turns.factor)), MAX_CONTEXT)
    if "norm" not in dials:
        dials["norm"] = norm(config)
    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        context=context,
        blocks=blocks,
        tied=config.flag("tie_word_embeddings"),
        initializer_range=config.number("initializer_range", zero=True),
        **dials,
    )
