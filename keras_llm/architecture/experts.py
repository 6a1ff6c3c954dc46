"""The dials of the mixtures of experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from keras_llm.architecture.base import Activation, Body
from keras_llm.architecture.mlp import FeedForward, GatedFeedForward, activation_name
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.weights import Weight, dense, under


@dataclass(frozen=True)
class Experts(Body):
    """Many MLPs, of which a router picks a few for each token.

    Attributes:
        num_experts: How many there are.
        top_k: How many a token uses.
        width: The inner width of each.
        activation: That of each expert's gate.
        scoring: How the router's logits become scores.
        normalize: The chosen scores are divided by their sum.
        scale: Then they are multiplied by this.
        learned_scales: And by a learned number for each expert.
        groups: `(kept, total)`: the experts form `total` groups, and a token chooses within its
            best `kept`. None chooses among all.
        shared_width: The width of an MLP that every token also passes through, or 0.
        shared_gate: A sigmoid of the input scales that MLP's output.
        gated: Without a gate, an expert is `down(activation(up(x)))`, and so is the shared MLP.
        clamp: `(limit, slope)`: an expert has `(up + 1) * gate * sigmoid(slope * gate)` in place
            of its activation, with the gate at most `limit`, and `up` within that of 0.
        bias: The router and the experts have biases.
        weighs: Whether a score multiplies an expert's output or its input.
        epsilon: Added to the sum that `normalize` divides by.
        latent: The experts work in so many channels, between two projections. None is all.
        dense_bias: Those projections and the shared MLP have biases.
        selection_bias: With `groups`, an untrained bias steers the choice.
    """

    num_experts: int
    top_k: int
    width: int
    activation: Activation = "silu"
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    learned_scales: bool = False
    groups: tuple[int, int] | None = None
    shared_width: int = 0
    shared_gate: bool = False
    gated: bool = True
    clamp: tuple[float, float] | None = None
    bias: bool = False
    weighs: Literal["output", "input"] = "output"
    epsilon: float = 1e-20
    latent: int | None = None
    dense_bias: bool = False
    selection_bias: bool = True

    logical_axes: ClassVar = {
        "experts/(gate_)?up_proj": ("experts", "mlp", "embed"),
        "experts/down_proj": ("experts", "embed", "mlp"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        kept, total = self.groups or (1, 1)
        if self.groups and (self.num_experts % total or self.num_experts < 2 * total):
            raise ValueError(
                f"n_group ({total}) must split the {self.num_experts} experts into equal groups "
                "of at least 2."
            )
        if kept > total:
            raise ValueError(f"topk_group ({kept}) exceeds n_group ({total}).")
        if self.top_k > (available := self.num_experts // total * kept):
            raise ValueError(
                f"num_experts_per_tok ({self.top_k}) exceeds the {available} experts on offer."
            )
        if self.clamp and not self.gated:
            raise ValueError("clamp is for a gate, but gated is false.")

    @property
    def shared(self) -> FeedForward:
        kind = GatedFeedForward if self.gated else FeedForward
        return kind(self.shared_width, self.activation, self.dense_bias)

    def stacks(self, width: int) -> dict[str, tuple[int, int, int]]:
        """The stacked (gate-)up and down projections: name -> [experts, outputs, inputs]."""
        first, inner = ("gate_up_proj", 2 * self.width) if self.gated else ("up_proj", self.width)
        count = self.num_experts
        return {first: (count, inner, width), "down_proj": (count, width, self.width)}

    def weights(self, width: int) -> Iterator[Weight]:
        each = (self.num_experts,)
        router = [Weight("kernel", (width, *each))]
        if self.groups and self.selection_bias:
            router.append(Weight("e_score_correction_bias", each, float32=True, learned=False))
        if self.learned_scales:
            router.append(Weight("per_expert_scale", each))
        if self.bias:
            router.append(Weight("bias", each))
        yield from under("gate", router, "routers")
        shapes, k = self.stacks(self.latent or width).items(), self.top_k
        stacks = [Weight(name, shape, role="experts", chosen=k) for name, shape in shapes]
        if self.bias:
            stacks += [Weight(f"{name}_bias", shape[:2], chosen=k) for name, shape in shapes]
        yield from under("experts", stacks, "routed experts")
        if self.latent:
            yield from dense("to_latent", width, self.latent, self.dense_bias)
            yield from dense("from_latent", self.latent, width, self.dense_bias)
        if self.shared_width:
            yield from under("shared_experts", self.shared.weights(width), "shared experts")
        if self.shared_gate:
            yield Weight("shared_expert_gate.kernel", (width, 1), component="shared experts")

    def activations(self, width: int) -> int:
        each = (4 if self.gated else 2) * self.width + 2 * (self.latent or width)
        return self.top_k * each + self.shared.activations(width)

    def describe(self, width: int) -> dict[str, str]:
        words = f"{self.top_k} of {self.num_experts} experts, {self.width / width:.3g}x each"
        words += f", in a latent of {self.latent}" if self.latent else ""
        shared = f" + shared {self.shared_width / width:.3g}x" if self.shared_width else ""
        name = "clamped SwiGLU" if self.clamp else activation_name(self.activation, self.gated)
        return {"Activation": name, "MLP": words + shared}


@dataclass(frozen=True)
class DenseAndExperts(Body):
    """A dense MLP and routed experts side by side, each between norms of its own."""

    dense: GatedFeedForward
    experts: Experts
    norm: Norm = Norm()

    normalizes_input: ClassVar = True

    def weights(self, width: int) -> Iterator[Weight]:
        yield from under("dense_mlp", self.dense.weights(width))
        yield from under("sparse", self.experts.weights(width))
        for name in ("pre_dense", "post_dense", "pre_sparse", "post_sparse", "router"):
            yield from self.norm.weights(f"{name}_norm", width)

    def activations(self, width: int) -> int:
        return width + self.dense.activations(width) + self.experts.activations(width)

    def describe(self, width: int) -> dict[str, str]:
        own, sparse = self.dense.describe(width), self.experts.describe(width)
        return own | {"MLP": f"{own['MLP']} + {sparse['MLP']}"}
