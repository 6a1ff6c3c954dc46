"""The dials of latent attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from keras_llm.architecture.base import Body, Kept
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.rope import Rope
from keras_llm.architecture.weights import Weight, dense


@dataclass(frozen=True)
class Latent(Body):
    """Causal attention whose keys and values all come from one small latent per token.

    Attributes:
        num_heads: Query heads.
        kv_rank: The width of the latent.
        content_dim: Channels of a query or key head that RoPE leaves alone.
        rope_dim: Channels that it turns. All heads share this part of the key.
        value_dim: Channels of a value head.
        query_rank: The width of the queries' own bottleneck, or None for none.
        rope: The position encoding.
        scale: Multiplies the scores. None means `(content_dim + rope_dim) ** -0.5`.
        bias: The two down-projections and the output projection have a bias.
        dropout: The rate on the attention weights, in training.
        query_growth: Queries grow by `1 + query_growth * ln(1 + position // original_context)`.
        growth_period: Takes the place of `original_context`.
    """

    num_heads: int
    kv_rank: int
    content_dim: int
    rope_dim: int
    value_dim: int
    query_rank: int | None = None
    rope: Rope = Rope(interleaved=True)
    scale: float | None = None
    bias: bool = False
    dropout: float = 0.0
    query_growth: float = 0.0
    growth_period: int | None = None

    mixes_tokens: ClassVar = True
    logical_axes: ClassVar = {
        **dict.fromkeys(
            ("q_proj/kernel", "q_b_proj/kernel", "kv_b_proj/kernel"), ("embed", "heads")
        ),
        "o_proj/kernel": ("heads", "embed"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_dim % 2:
            raise ValueError(f"qk_rope_head_dim ({self.rope_dim}) must be even.")
        self.rope.check(self.rope_dim)

    def weights(self, width: int) -> Iterator[Weight]:
        queries = self.num_heads * (self.content_dim + self.rope_dim)
        if self.query_rank:
            yield from dense("q_a_proj", width, self.query_rank, self.bias)
            yield from Norm().weights("q_a_layernorm", self.query_rank)
            yield from dense("q_b_proj", self.query_rank, queries)
        else:
            yield from dense("q_proj", width, queries)
        yield from dense("kv_a_proj_with_mqa", width, self.kv_rank + self.rope_dim, self.bias)
        yield from Norm().weights("kv_a_layernorm", self.kv_rank)
        # Decoding folds this one into the queries, so it stays in floats.
        keys_and_values = self.num_heads * (self.content_dim + self.value_dim)
        yield Weight("kv_b_proj.kernel", (self.kv_rank, keys_and_values))
        yield from dense("o_proj", self.num_heads * self.value_dim, width, self.bias)

    def cache(self) -> dict[str, Kept]:
        return {"latents": Kept((1, None, self.kv_rank + self.rope_dim), "latent")}

    def cache_products(self, context: int) -> int:
        return self.num_heads * (2 * self.kv_rank + self.rope_dim) * context

    def plain_cache_width(self) -> int:
        return self.num_heads * (self.content_dim + self.rope_dim + self.value_dim)

    def cache_savers(self, context: int) -> list[str]:
        return ["MLA"]

    def scores(self, length: int) -> int:
        return self.num_heads * length

    def describe(self, width: int) -> dict[str, str]:
        kind = f"MLA ({self.num_heads} heads, latent of {self.kv_rank} + {self.rope_dim})"
        return {"Positions": self.rope.describe(), "Attention": kind}
