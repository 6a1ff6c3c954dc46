"""The dials of hashed n-gram embeddings."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import ClassVar

from keras_llm.architecture.base import Body, Kept
from keras_llm.architecture.convolution import recent_tokens, taps
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.weights import Weight, dense, under


@dataclass(frozen=True)
class NGrams(Body):
    """Looks up the last two tokens, the last three and so on, and adds that to each stream.

    An n-gram's hash is the XOR of each token times its multiplier. Each head takes that modulo its
    own prime, and has so many rows of one large table.

    Attributes:
        multipliers: For the token itself, the one before it, and so on.
        primes: Of the heads: first those of the bigrams, and then as many for each longer n-gram.
        rows: Of the table, with its padding.
        head_dim: Channels in a row.
        boundary: The token that ends a text. It stands in for all that came before.
        width: Of a residual stream.
        streams: How many of those there are.
        conv_width: The taps of a convolution over the result, a longest n-gram apart.
        norm: Of each stream's query, key and result.
        shards: The tensors into which checkpoints cut the table.
    """

    multipliers: tuple[int, ...]
    primes: tuple[int, ...]
    rows: int
    head_dim: int
    boundary: int
    width: int
    streams: int = 1
    conv_width: int = 4
    norm: Norm = Norm()
    shards: int = 1

    mixes_tokens: ClassVar = True

    @property
    def longest(self) -> int:
        return len(self.multipliers)

    @property
    def offsets(self) -> list[int]:
        """Each head's first row."""
        return [0, *accumulate(self.primes[:-1])]

    def weights(self, width: int) -> Iterator[Weight]:
        shape, total = (self.rows, self.head_dim), self.streams * self.width
        table = Weight("table.embeddings", shape, role="embedding", chosen=len(self.primes))
        yield from under("ngram_embedding", [replace(table, shards=self.shards)], "n-grams")
        looked_up = len(self.primes) * self.head_dim
        parts = {"key_proj": total, "value_proj": self.width}
        yield from dense("kv_proj", looked_up, parts, adapted=False)
        for name in ("norm_key", "norm_query", "norm_conv"):
            yield from self.norm.weights(name, total)
        yield from taps(total, self.conv_width)

    def cache(self) -> dict[str, Kept]:
        reach = (self.conv_width - 1) * self.longest + 1
        return {
            "token_ids": Kept((self.longest - 1, 1), "token_ids", float32=True),
            "recent": recent_tokens(self.streams * self.width, reach),
        }

    def activations(self, width: int) -> int:
        return 6 * self.streams * width

    def describe(self, width: int) -> dict[str, str]:
        return {"Attention": f"n-grams of up to {self.longest}, in {self.rows:,} rows"}
