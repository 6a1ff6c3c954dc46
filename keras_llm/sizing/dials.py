"""An architecture's dials in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from keras_llm.architecture import (
    Architecture,
    Attention,
    Block,
    DeltaNet,
    DenseAndExperts,
    FeedForward,
    GatedFeedForward,
    Latent,
)
from keras_llm.sizing.counts import experts_of

GPT2 = {
    "Norm": "LayerNorm",
    "Positions": "learned",
    "Attention": "MHA",
    "Window": "none",
    "Activation": "GELU",
    "MLP": "dense, 4x",
    "Output head": "tied",
}
_PLAIN = {"silu": "SiLU", "gelu": "GELU", "gelu_tanh": "GELU", "relu": "ReLU"}
_GATED = {"silu": "SwiGLU", "gelu": "GeGLU", "gelu_tanh": "GeGLU", "relu": "ReGLU"}


def describe(a: Architecture) -> dict[str, str]:
    """The keys are those of `GPT2`."""

    def per_layer(words: Callable[[Block], str]) -> str:
        counts = Counter(map(words, a.blocks))
        if len(counts) == 1:
            return next(iter(counts))
        return "\n".join(f"{text} in {n} layer{'s' * (n > 1)}" for text, n in counts.items())

    norm = "LayerNorm" if a.norm.kind == "layer" else "RMSNorm"
    if a.blocks[0].output_norms:
        norm += ", before and after"
    if any(getattr(block.attention, "qk_norm", None) for block in a.blocks):
        norm += ", QK-Norm"
    cap = f", soft cap {a.logit_soft_cap:g}" if a.logit_soft_cap else ""
    return {
        "Norm": norm,
        "Positions": "learned" if a.learned_positions else per_layer(_positions),
        "Attention": per_layer(_attention),
        "Window": per_layer(_window),
        "Activation": per_layer(_activation),
        "MLP": per_layer(lambda block: _mlp(block, a.hidden_size)),
        "Output head": ("tied" if a.tied else "untied") + cap,
    }


def attention_kind(block: Block) -> str:
    d = block.attention
    if not isinstance(d, Attention):
        return "MLA" if isinstance(d, Latent) else "linear attention"
    return "MHA" if d.num_kv_heads == d.num_heads else "MQA" if d.num_kv_heads == 1 else "GQA"


def cache_savers(a: Architecture, context: int) -> list[str]:
    """The dials that make the cache smaller than that of plain MHA."""
    savers = [kind for kind in map(attention_kind, a.blocks) if kind != "MHA"]
    for block in a.blocks:
        if (getattr(block.attention, "window", None) or context) < context:
            savers.append("window")
        if block.borrows_from is not None:
            savers.append("shared caches")
    return list(dict.fromkeys(savers))


def _positions(block: Block) -> str:
    rope = getattr(block.attention, "rope", None)
    if rope is None:
        return "none"
    kind = {"yarn": "YaRN", "llama3": "Llama 3"}.get(rope.kind, rope.kind)
    stretch = f", {kind} scaling {rope.factor:g}x" if rope.factor != 1 else ""
    part = f", on {rope.fraction:.0%} of a head" if rope.fraction < 1 else ""
    return f"RoPE (base {rope.theta:,.0f}{stretch}{part})"


def _attention(block: Block) -> str:
    match d := block.attention:
        case Latent():
            return f"MLA ({d.num_heads} heads, latent of {d.kv_rank} + {d.rope_dim})"
        case DeltaNet():
            return f"Gated DeltaNet ({d.num_value_heads} states of {d.key_dim} x {d.value_dim})"
    shared = f" over {d.num_kv_heads} KV" if d.num_kv_heads < d.num_heads else ""
    details = [f"{d.num_heads} heads of {d.head_dim}{shared}"]
    details += ["gated"] * d.output_gate + [f"soft cap {d.soft_cap or 0:g}"] * bool(d.soft_cap)
    details += {"projected": [], "keys": ["K = V"], "borrowed": ["shared cache"]}[d.values]
    return f"{attention_kind(block)} ({', '.join(details)})"


def _window(block: Block) -> str:
    window = getattr(block.attention, "window", None)
    return f"{window:,} tokens" if window else "none"


def _activation(block: Block) -> str:
    mlp = block.mlp.dense if isinstance(block.mlp, DenseAndExperts) else block.mlp
    plain = isinstance(mlp, FeedForward) and not isinstance(mlp, GatedFeedForward)
    return (_PLAIN if plain else _GATED)[mlp.activation]


def _mlp(block: Block, width: int) -> str:
    dense = block.mlp.dense if isinstance(block.mlp, DenseAndExperts) else block.mlp
    parts = [f"dense, {dense.width / width:.3g}x"] if isinstance(dense, FeedForward) else []
    if experts := experts_of(block):
        parts.append(
            f"{experts.top_k} of {experts.num_experts} experts, {experts.width / width:.3g}x each"
        )
        if experts.shared_width:
            parts.append(f"shared {experts.shared_width / width:.3g}x")
    return " + ".join(parts)
