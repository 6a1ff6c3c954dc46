"""The dials of Mamba-2."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from keras_llm.architecture.base import Activation, Body, Kept
from keras_llm.architecture.convolution import CHUNK, recent_tokens, taps
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.weights import Weight, dense


@dataclass(frozen=True)
class StateSpace(Body):
    """Mamba-2: each channel has a state vector, which every token decays, adds to and reads.

    Attributes:
        num_heads: Heads. The channels of a head share one decay.
        head_dim: Channels in a head.
        state_dim: The length of each channel's vector.
        num_groups: Groups of heads that share B and C. It divides `num_heads`.
        conv_width: Tokens seen by the causal convolution that comes first.
        activation: Follows the convolution.
        norm: Normalises each group's gated output.
        bias: Both projections have a bias.
        conv_bias: The convolution has one.
        least_step: The lower limit of a token's time step.
        most_step: The upper limit, or None for none.
    """

    num_heads: int
    head_dim: int
    state_dim: int = 128
    num_groups: int = 1
    conv_width: int = 4
    activation: Activation = "silu"
    norm: Norm = Norm()
    bias: bool = False
    conv_bias: bool = True
    least_step: float = 0.0
    most_step: float | None = None

    mixes_tokens: ClassVar = True
    logical_axes: ClassVar = {
        "in_proj/kernel": ("embed", "heads"),
        "out_proj/kernel": ("heads", "embed"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_heads % self.num_groups:
            raise ValueError(
                f"n_groups ({self.num_groups}) must divide Mamba's {self.num_heads} heads."
            )

    @property
    def channels(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def conv_channels(self) -> int:
        return self.channels + 2 * self.num_groups * self.state_dim

    @property
    def projections(self) -> list[int]:
        """The widths of the gate, the convolution's input and the time steps."""
        return [self.channels, self.conv_channels, self.num_heads]

    @property
    def grouped_norm(self) -> Norm:
        return replace(self.norm, groups=self.num_groups)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.num_groups, self.state_dim, self.channels // self.num_groups

    def weights(self, width: int) -> Iterator[Weight]:
        yield from dense("in_proj", width, sum(self.projections), self.bias)
        yield from taps(self.conv_channels, self.conv_width, self.conv_bias)
        yield from (Weight(name, (self.num_heads,)) for name in ("dt_bias", "A_log", "D"))
        yield from self.norm.weights("norm", self.channels)
        # Mamba's own GPU kernels read this matrix directly, and would pass over an adapter.
        yield from dense("out_proj", self.channels, width, self.bias, adapted=False)

    def cache(self) -> dict[str, Kept]:
        return {
            "recent": recent_tokens(self.conv_channels, self.conv_width),
            "state": Kept(self.state_shape, "recurrent_state", float32=True),
        }

    def cache_products(self, context: int) -> int:
        return 2 * self.channels * self.state_dim  # write and read

    def plain_cache_width(self) -> int:
        return 2 * self.channels

    def cache_savers(self, context: int) -> list[str]:
        return ["state spaces"]

    def activations(self, width: int) -> int:
        return super().activations(width) + self.channels * self.state_dim // CHUNK

    def scores(self, length: int) -> int:
        return self.num_heads * CHUNK

    def describe(self, width: int) -> dict[str, str]:
        states = f"{self.num_heads} states of {self.head_dim} x {self.state_dim}"
        return {"Attention": f"Mamba-2 ({states})"}
