"""The dials of attention over the few tokens that an indexer picks."""

from collections.abc import Iterator
from dataclasses import dataclass

from keras_llm.architecture.attention import Attention
from keras_llm.architecture.base import Dials, Kept
from keras_llm.architecture.convolution import recent_tokens
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.weights import Weight, dense, under


@dataclass(frozen=True)
class Indexer(Dials):
    """A light attention that scores groups of consecutive tokens, each by its mean key.

    Attributes:
        num_heads: Query heads. They share one key head.
        head_dim: Channels in a head.
        group: Tokens in a group.
        top_k: The groups that a query attends to, besides its own unfinished one.
        norm: Of the queries, and of each group's key.
    """

    num_heads: int = 4
    head_dim: int = 256
    group: int = 4
    top_k: int = 512
    norm: Norm = Norm()

    def weights(self, width: int) -> Iterator[Weight]:
        outputs = (self.num_heads + 1) * self.head_dim
        yield from dense("index_qk_proj", width, outputs, adapted=False)
        for name in ("q_layernorm", "k_layernorm"):
            yield from self.norm.weights(name, self.head_dim)


@dataclass(frozen=True)
class IndexedAttention(Attention):
    """`Attention`, over the tokens that its `indexer` picks for each query."""

    indexer: Indexer = Indexer()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window or self.values == "borrowed":
            raise ValueError("An indexer needs all the keys, and keys of its own layer.")
        if self.rope and (rope_dim := self.rope.channels(self.head_dim)) > self.indexer.head_dim:
            raise ValueError(
                f"indexer_head_dim ({self.indexer.head_dim}) is less than the {rope_dim} channels "
                "that RoPE turns."
            )

    def weights(self, width: int) -> Iterator[Weight]:
        yield from super().weights(width)
        yield from under("indexer", self.indexer.weights(width))

    def cache(self) -> dict[str, Kept]:
        d = self.indexer
        own = {"index_keys": Kept((1, None, d.head_dim), "index_key")}
        if d.group > 1:
            own["recent"] = recent_tokens(d.head_dim, d.group)
            own["recent_shifts"] = Kept((d.group - 1, 3), "shift_state", float32=True)  # M-RoPE's
        return super().cache() | own

    def cache_products(self, context: int) -> int:
        return (
            super().cache_products(context)
            + self.indexer.num_heads * self.indexer.head_dim * context
        )

    def describe(self, width: int) -> dict[str, str]:
        d = self.indexer
        return super().describe(width) | {"Window": f"the best {d.top_k:,} groups of {d.group}"}
