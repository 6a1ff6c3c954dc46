"""A block is stages of branches, each of which adds to the residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from keras_llm.architecture.base import Body, Dials, Kept
from keras_llm.architecture.norm import Norm, norm_weights
from keras_llm.architecture.weights import Weight, under

ATTENTION, MLP = "self_attn", "mlp"  # the usual two branches
_NORM_NAMES = {
    ATTENTION: ("input_layernorm", "post_attention_layernorm"),
    MLP: ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
}


@dataclass(frozen=True)
class Branch(Dials):
    """Adds `scale * after(body(before(x)))` to the residual stream `x`.

    Attributes:
        name: The attribute of the block that holds its layer.
        body: The dials of that layer. For `DecoderBlock`, the layer itself.
        before: The norm of its input; or the name of an earlier branch of its stage, whose
            normalised input it shares.
        after: The norm of its output.
        scale: Multiplies that.
        stream_scale: Multiplies the residual stream, once this branch is added.
    """

    name: str
    body: Any
    before: Norm | str | None = None
    after: Norm | None = None
    scale: float = 1.0
    stream_scale: float = 1.0

    @property
    def norms(self) -> dict[str, Norm | None]:
        """Its own `before` and `after`, by the attributes of the block that hold them."""
        names = _NORM_NAMES.get(self.name, (f"pre_{self.name}_norm", f"post_{self.name}_norm"))
        own = self.before if isinstance(self.before, Norm) else None
        return dict(zip(names, (own, self.after), strict=True))

    @property
    def cache_prefix(self) -> str:
        """The prefix of this branch's array names in the block's cache."""
        return "" if self.name == ATTENTION else f"{self.name}."

    def weights(self, width: int) -> Iterator[Weight]:
        before, after = self.norms.items()
        yield from norm_weights(*before, width)
        component = "attention" if self.body.mixes_tokens else "MLP"
        yield from under(self.name, self.body.weights(width), component)
        yield from norm_weights(*after, width)


Stages = tuple[tuple[Branch, ...], ...]


def check_stages(stages: Stages) -> None:
    names = [branch.name for stage in stages for branch in stage]
    if not names or len(set(names)) < len(names) or not all(map(str.isidentifier, names)):
        raise ValueError(f"A block needs branches, each with a name of its own. It has {names}.")
    for stage in stages:
        for index, branch in enumerate(stage):
            earlier = [other.name for other in stage[:index]]
            if isinstance(branch.before, str) and branch.before not in earlier:
                raise ValueError(
                    f"before is {branch.before!r}, which is no earlier branch of its stage."
                )


@dataclass(frozen=True)
class Block(Dials):
    """Stages that run one after another. The branches of a stage all read the same input.

    Attributes:
        stages: Llama has two of one branch each, and a parallel block one of two.
        output_scalar: A stored number multiplies the block's output.
        borrows_from: The index of the block whose keys and values `self_attn` reads.
        dropout: The rate on each branch's output, in training.
    """

    stages: Stages
    output_scalar: bool = False
    borrows_from: int | None = None
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "stages", tuple(map(tuple, self.stages)))
        check_stages(self.stages)

    @property
    def branches(self) -> list[Branch]:
        return [branch for stage in self.stages for branch in stage]

    @property
    def bodies(self) -> list[Body]:
        return [branch.body for branch in self.branches]

    def weights(self, width: int) -> Iterator[Weight]:
        for branch in self.branches:
            yield from branch.weights(width)
        if self.output_scalar:
            yield Weight("layer_scalar", (1,), learned=False)

    def cache(self) -> dict[str, Kept]:
        return {
            branch.cache_prefix + name: replace(kept, exported=branch.cache_prefix + kept.exported)
            for branch in self.branches
            for name, kept in branch.body.cache().items()
        }


def sequential_stages(
    attention: Any, mlp: Any, before: Norm | None, after: Norm | None = None, scale: float = 1.0
) -> Stages:
    """The stages of a sequential block: attention, then an MLP, with the same norms on each."""
    before_mlp = None if getattr(mlp, "normalizes_input", False) else before
    first = Branch(ATTENTION, attention, before, after, scale)
    return (first,), (Branch(MLP, mlp, before_mlp, after, scale),)
