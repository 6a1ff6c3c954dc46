"""The dials, or config, of `layers.GroupedQueryAttention`. Nothing is computed here."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from keras_llm.architecture.base import Body, Kept
from keras_llm.architecture.norm import Norm, norm_weights
from keras_llm.architecture.rope import Rope
from keras_llm.architecture.weights import Weight, dense


@dataclass(frozen=True)
class Attention(Body):
    """Causal attention in which groups of query heads share one key and value head.

    Attributes:
        num_heads: Query heads.
        num_kv_heads: Key and value heads. It divides `num_heads`.
        head_dim: Channels in a head.
        rope: The position encoding, or None for none.
        window: A token sees this many tokens, itself included. None sees them all.
        scale: Multiplies the scores. None means `head_dim ** -0.5`.
        soft_cap: Scores become `soft_cap * tanh(scores / soft_cap)`.
        qkv_bias: The query, key and value projections have a bias.
        output_bias: The output projection has one.
        qk_norm: Normalises each query and key head before RoPE.
        value_norm: Normalises each value head.
        output_gate: The query projection also yields a sigmoid gate for each head's output.
        values: `"projected"` from the input; `"keys"` reuses the key projection; `"borrowed"`
            takes keys and values from an earlier layer.
        query_growth: Queries grow by `1 + query_growth * ln(1 + position // original_context)`.
        dropout: The rate on the attention weights, in training.
        growth_period: Takes the place of `original_context`. Without RoPE, positions count from 1.
        norm_across_heads: `qk_norm` takes all the heads together.
        sinks: Each head has a learned score that joins the softmax, and has no value.
        chunked: The window does not slide: a token sees its own chunk of that size.
        two_way: A token sees as far ahead as back. Such a model embeds, and cannot generate.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None = Rope()
    window: int | None = None
    scale: float | None = None
    soft_cap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Norm | None = None
    value_norm: Norm | None = None
    output_gate: bool = False
    values: Literal["projected", "keys", "borrowed"] = "projected"
    query_growth: float = 0.0
    dropout: float = 0.0
    growth_period: int | None = None
    norm_across_heads: bool = False
    sinks: bool = False
    chunked: bool = False
    two_way: bool = False

    mixes_tokens: ClassVar = True
    logical_axes: ClassVar = {
        "qkv_proj/kernel": ("embed", "heads"),
        "o_proj/kernel": ("heads", "embed"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_kv_heads})."
            )
        if self.rope:
            self.rope.check(self.head_dim)

    @property
    def projections(self) -> dict[str, int]:
        """The widths of the projections that lie side by side in one kernel."""
        query = self.num_heads * self.head_dim * (2 if self.output_gate else 1)
        key = self.num_kv_heads * self.head_dim
        return {
            "projected": {"q_proj": query, "k_proj": key, "v_proj": key},
            "keys": {"q_proj": query, "k_proj": key},
            "borrowed": {"q_proj": query},
        }[self.values]

    @property
    def sharing(self) -> str:
        return {1: "MQA", self.num_heads: "MHA"}.get(self.num_kv_heads, "GQA")

    def normalized_width(self, heads: int) -> int:
        return self.head_dim * (heads if self.norm_across_heads else 1)

    @property
    def norms(self) -> dict[str, tuple[Norm | None, int]]:
        """The query, key and value norms: attribute name -> (dials, width)."""
        own = self.values != "borrowed"
        return {
            "q_norm": (self.qk_norm, self.normalized_width(self.num_heads)),
            "k_norm": (self.qk_norm if own else None, self.normalized_width(self.num_kv_heads)),
            "v_norm": (self.value_norm if own else None, self.head_dim),
        }

    def weights(self, width: int) -> Iterator[Weight]:
        yield from dense("qkv_proj", width, self.projections, self.qkv_bias)
        yield from dense("o_proj", self.num_heads * self.head_dim, width, self.output_bias)
        for name, (norm, norm_width) in self.norms.items():
            yield from norm_weights(name, norm, norm_width)
        if self.sinks:
            yield Weight("sinks", (self.num_heads,))

    def cache(self) -> dict[str, Kept]:
        sizes = (self.num_kv_heads, None, self.head_dim)
        own = {"keys": Kept(sizes, "key", self.window), "values": Kept(sizes, "value", self.window)}
        return {} if self.values == "borrowed" else own

    def cache_products(self, context: int) -> int:
        return self.plain_cache_width() * min(context, self.window or context)

    def plain_cache_width(self) -> int:
        return 2 * self.num_heads * self.head_dim

    def cache_savers(self, context: int) -> list[str]:
        savers = {self.sharing: self.sharing != "MHA", "window": (self.window or context) < context}
        savers["shared caches"] = self.values == "borrowed"
        return [name for name, saves in savers.items() if saves]

    def scores(self, length: int) -> int:
        return self.num_heads * length

    def describe(self, width: int) -> dict[str, str]:
        shared = f" over {self.num_kv_heads} KV" if self.num_kv_heads < self.num_heads else ""
        details = [f"{self.num_heads} heads of {self.head_dim}{shared}"]
        details += ["gated"] if self.output_gate else []
        details += ["sinks"] if self.sinks else []
        details += [f"soft cap {self.soft_cap:g}"] if self.soft_cap else []
        details += {"projected": [], "keys": ["K = V"], "borrowed": ["shared cache"]}[self.values]
        return {
            "Norm": "QK-Norm" if self.qk_norm else "",
            "Positions": self.rope.describe() if self.rope else "",
            "Attention": f"{self.sharing} ({', '.join(details)})",
            "Window": f"{'chunks of ' if self.chunked else ''}{self.window:,} tokens"
            if self.window
            else "",
        }
