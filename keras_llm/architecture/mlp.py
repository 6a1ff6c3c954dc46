"""The dials of the dense MLPs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from keras_llm.architecture.base import BY_INPUT, BY_OUTPUT, Activation, Body
from keras_llm.architecture.weights import Weight, dense

_PLAIN = {"silu": "SiLU", "gelu": "GELU", "gelu_tanh": "GELU", "relu": "ReLU"}
GATED_NAMES = {"silu": "SwiGLU", "gelu": "GeGLU", "gelu_tanh": "GeGLU", "relu": "ReGLU"}


@dataclass(frozen=True)
class FeedForward(Body):
    """A two-layer MLP.

    Attributes:
        width: The width between the two layers.
        activation: `"silu"`, `"gelu"` (exact), `"gelu_tanh"` or `"relu"`.
        bias: Every projection has a bias.
    """

    width: int
    activation: Activation = "silu"
    bias: bool = False

    splits: ClassVar = {
        **dict.fromkeys(("up_proj/kernel", "gate_up_proj/kernel"), BY_OUTPUT),
        "down_proj/kernel": BY_INPUT,
    }

    def weights(self, width: int) -> Iterator[Weight]:
        yield from dense("up_proj", width, self.width, self.bias)
        yield from dense("down_proj", self.width, width, self.bias)

    def activations(self, width: int) -> int:
        return 2 * self.width

    def describe(self, width: int) -> dict[str, str]:
        return {"Activation": _PLAIN[self.activation], "MLP": f"dense, {self.width / width:.3g}x"}


@dataclass(frozen=True)
class GatedFeedForward(FeedForward):
    """An MLP whose activated gate multiplies a second projection: SwiGLU or GeGLU."""

    def weights(self, width: int) -> Iterator[Weight]:
        parts = {"gate_proj": self.width, "up_proj": self.width}
        yield from dense("gate_up_proj", width, parts, self.bias)
        yield from dense("down_proj", self.width, width, self.bias)

    def activations(self, width: int) -> int:
        return 4 * self.width

    def describe(self, width: int) -> dict[str, str]:
        return super().describe(width) | {"Activation": GATED_NAMES[self.activation]}
