"""The dials of the dense MLPs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from keras_llm.architecture.base import Activation, Body
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.weights import Weight, dense

_NAMES = {  # alone, and as a gate
    "silu": ("SiLU", "SwiGLU"),
    "gelu": ("GELU", "GeGLU"),
    "gelu_tanh": ("GELU", "GeGLU"),
    "relu": ("ReLU", "ReGLU"),
    "relu2": ("squared ReLU", "squared ReGLU"),
}


def activation_name(activation: Activation, gated: bool) -> str:
    return _NAMES[activation][gated]


@dataclass(frozen=True)
class FeedForward(Body):
    """A two-layer MLP.

    Attributes:
        width: The width between the two layers.
        activation: `"silu"`, `"gelu"` (exact), `"gelu_tanh"`, `"relu"` or `"relu2"`, its square.
        bias: Every projection has a bias.
    """

    width: int
    activation: Activation = "silu"
    bias: bool = False

    logical_axes: ClassVar = {
        **dict.fromkeys(("up_proj/kernel", "gate_up_proj/kernel"), ("embed", "mlp")),
        "down_proj/kernel": ("mlp", "embed"),
    }

    def weights(self, width: int) -> Iterator[Weight]:
        yield from dense("up_proj", width, self.width, self.bias)
        yield from dense("down_proj", self.width, width, self.bias)

    def activations(self, width: int) -> int:
        return 2 * self.width

    def describe(self, width: int) -> dict[str, str]:
        name = activation_name(self.activation, gated=False)
        return {"Activation": name, "MLP": f"dense, {self.width / width:.3g}x"}


@dataclass(frozen=True)
class GatedFeedForward(FeedForward):
    """An MLP whose activated gate multiplies a second projection: SwiGLU or GeGLU.

    Attributes:
        width: The width between the two layers.
        activation: As in `FeedForward`.
        bias: Every projection has a bias.
        sparsity: About this share of a token's gates is zeroed (Gemma 3n's Gaussian top-k).
    """

    sparsity: float = 0.0

    def weights(self, width: int) -> Iterator[Weight]:
        parts = {"gate_proj": self.width, "up_proj": self.width}
        yield from dense("gate_up_proj", width, parts, self.bias)
        yield from dense("down_proj", self.width, width, self.bias)

    def activations(self, width: int) -> int:
        return 4 * self.width

    def describe(self, width: int) -> dict[str, str]:
        name = activation_name(self.activation, gated=True)
        sparse = f", {self.sparsity:.0%} sparse" if self.sparsity else ""
        return super().describe(width) | {"Activation": name + sparse}


@dataclass(frozen=True)
class Bypass(Body):
    """Gemma 3n's LAuReL: `x + norm(right(left(x)))`, through `rank` channels."""

    rank: int
    norm: Norm = Norm()

    def weights(self, width: int) -> Iterator[Weight]:
        yield from dense("linear_left", width, self.rank, adapted=False)
        yield from dense("linear_right", self.rank, width, adapted=False)
        yield from self.norm.weights("norm", width)

    def activations(self, width: int) -> int:
        return self.rank + width

    def describe(self, width: int) -> dict[str, str]:
        return {"MLP": f"bypass of rank {self.rank}"}
