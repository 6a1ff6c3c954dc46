"""The dials of Gated DeltaNet."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from keras_llm.architecture.base import Activation, Body, Kept
from keras_llm.architecture.convolution import CHUNK, recent_tokens, taps
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.weights import Weight, dense


@dataclass(frozen=True)
class DeltaNet(Body):
    """Linear attention: each head keeps a matrix that maps keys to values, and edits it.

    Attributes:
        num_key_heads: Query and key heads. It divides `num_value_heads`.
        num_value_heads: Value heads, each with a state of its own.
        key_dim: Channels of a query or key head.
        value_dim: Channels of a value head.
        conv_width: Tokens seen by the causal convolution over queries, keys and values.
        activation: Follows the convolution.
        norm: Normalises each head's output.
        gate_activation: That of the gate on it.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4
    activation: Activation = "silu"
    norm: Norm = Norm()
    gate_activation: Literal["silu", "sigmoid"] = "silu"

    mixes_tokens: ClassVar = True
    logical_axes: ClassVar = {
        "in_proj/kernel": ("embed", "heads"),
        "out_proj/kernel": ("heads", "embed"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"linear_num_value_heads ({self.num_value_heads}) must be a multiple of "
                f"linear_num_key_heads ({self.num_key_heads})."
            )

    @property
    def conv_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def projections(self) -> dict[str, int]:
        """The widths of the projections that lie side by side in one kernel."""
        return {
            "in_proj_qkv": self.conv_channels,
            "in_proj_z": self.num_value_heads * self.value_dim,
            "in_proj_b": self.num_value_heads,
            "in_proj_a": self.num_value_heads,
        }

    def weights(self, width: int) -> Iterator[Weight]:
        yield from dense("in_proj", width, self.projections)
        yield from taps(self.conv_channels, self.conv_width)
        yield Weight("dt_bias", (self.num_value_heads,))
        yield Weight("A_log", (self.num_value_heads,))
        yield from self.norm.weights("norm", self.value_dim)
        yield from dense("out_proj", self.num_value_heads * self.value_dim, width)

    def cache(self) -> dict[str, Kept]:
        state = (self.num_value_heads, self.key_dim, self.value_dim)
        return {
            "recent": recent_tokens(self.conv_channels, self.conv_width),
            "state": Kept(state, "recurrent_state", float32=True),
        }

    def cache_products(self, context: int) -> int:
        return 3 * self.num_value_heads * self.key_dim * self.value_dim  # look up, correct, read

    def plain_cache_width(self) -> int:
        return self.num_value_heads * (self.key_dim + self.value_dim)

    def cache_savers(self, context: int) -> list[str]:
        return ["linear attention"]

    def scores(self, length: int) -> int:
        return self.num_value_heads * CHUNK

    def describe(self, width: int) -> dict[str, str]:
        states = f"{self.num_value_heads} states of {self.key_dim} x {self.value_dim}"
        return {"Attention": f"Gated DeltaNet ({states})"}
