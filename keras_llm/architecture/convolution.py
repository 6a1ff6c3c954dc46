"""The dials of the short convolution, and what the recurrent layers share with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from keras_llm.architecture.base import Body, Kept
from keras_llm.architecture.weights import Weight, dense

CHUNK = 32  # tokens that a prompt's scan takes at a time


def taps(channels: int, conv_width: int, bias: bool = False) -> Iterator[Weight]:
    yield Weight("conv1d", (channels, 1, conv_width))
    if bias:
        yield Weight("conv1d_bias", (channels,))


def recent_tokens(channels: int, conv_width: int) -> Kept:
    return Kept((conv_width - 1, channels), "conv_state")


@dataclass(frozen=True)
class ShortConv(Body):
    """A causal convolution over a few tokens, between two gates.

    Attributes:
        channels: Those of the convolution and of each gate.
        conv_width: The tokens that it sees.
        bias: It and both projections have a bias.
    """

    channels: int
    conv_width: int = 3
    bias: bool = False

    mixes_tokens: ClassVar = True
    logical_axes: ClassVar = {
        "in_proj/kernel": ("embed", "channels"),
        "out_proj/kernel": ("channels", "embed"),
    }

    def weights(self, width: int) -> Iterator[Weight]:
        yield from dense("in_proj", width, 3 * self.channels, self.bias)
        yield from taps(self.channels, self.conv_width, self.bias)
        yield from dense("out_proj", self.channels, width, self.bias)

    def cache(self) -> dict[str, Kept]:
        return {"recent": recent_tokens(self.channels, self.conv_width)}

    def plain_cache_width(self) -> int:
        return 2 * self.channels

    def cache_savers(self, context: int) -> list[str]:
        return ["convolutions"]

    def describe(self, width: int) -> dict[str, str]:
        return {"Attention": f"gated convolution ({self.conv_width} tokens)"}
