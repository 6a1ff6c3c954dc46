"""The dials of the mixtures of experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from keras_llm.architecture.base import Activation, Body
from keras_llm.architecture.mlp import GATED_NAMES, GatedFeedForward
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.weights import Weight, under


@dataclass(frozen=True)
class Experts(Body):
    """Many gated MLPs, of which a router picks a few for each token.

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
            best `kept`. An untrained bias steers that choice. None chooses among all.
        shared_width: The width of an MLP that every token also passes through, or 0.
        shared_gate: A sigmoid of the input scales that MLP's output.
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

    splits: ClassVar = {  # by their inner width
        "experts/gate_up_proj": (False, True, False),
        "experts/down_proj": (False, False, True),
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

    def weights(self, width: int) -> Iterator[Weight]:
        each = (self.num_experts,)
        router = [Weight("kernel", (width, *each))]
        if self.groups:
            router.append(Weight("e_score_correction_bias", each, float32=True, learned=False))
        if self.learned_scales:
            router.append(Weight("per_expert_scale", each))
        yield from under("gate", router, "routers")
        shapes = {"gate_up_proj": (2 * self.width, width), "down_proj": (width, self.width)}
        stacks = [
            Weight(name, (*each, *shape), role="experts", chosen=self.top_k)
            for name, shape in shapes.items()
        ]
        yield from under("experts", stacks, "routed experts")
        if self.shared_width:
            shared = GatedFeedForward(self.shared_width).weights(width)
            yield from under("shared_experts", shared, "shared experts")
        if self.shared_gate:
            yield Weight("shared_expert_gate.kernel", (width, 1), component="shared experts")

    def activations(self, width: int) -> int:
        return self.top_k * (4 * self.width + 2 * width) + 4 * self.shared_width

    def describe(self, width: int) -> dict[str, str]:
        words = f"{self.top_k} of {self.num_experts} experts, {self.width / width:.3g}x each"
        shared = f" + shared {self.shared_width / width:.3g}x" if self.shared_width else ""
        return {"Activation": GATED_NAMES[self.activation], "MLP": words + shared}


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
