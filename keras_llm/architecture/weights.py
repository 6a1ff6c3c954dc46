"""A weight as the dials declare it, without building or allocating it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Weight:
    """One Keras variable.

    Attributes:
        path: The attributes that lead to it from the decoder: `layers.0.mlp.down_proj.kernel`.
        shape: Its shape. Kernels are `[in, out]`.
        parts: For a fused projection, the name and width of each part along the last axis.
        float32: It stays in float32 whatever the model's dtype.
        learned: Gradients train it. The few others do not count as parameters.
        role: What a large matrix does. Only those are quantized. A tied embedding is a head.
        component: The heading under which `inspect` counts it.
        adapted: LoRA adds to it.
        chosen: How many matrices of a stack a token uses, or rows of a table of n-grams.
        shards: Checkpoints cut its rows into so many tensors.
        input_shape: Checkpoints hold a convolution's kernel, with its inputs in this shape.
    """

    path: str
    shape: tuple[int, ...]
    parts: dict[str, int] = field(default_factory=dict)
    float32: bool = False
    learned: bool = True
    role: Literal["embedding", "head", "projection", "experts"] | None = None
    component: str = ""
    adapted: bool = False
    chosen: int | None = None
    shards: int | None = None
    input_shape: tuple[int, ...] = ()

    @property
    def transposed(self) -> bool:
        """Whether it is a kernel, whose rows are inputs."""
        return self.path.endswith(".kernel")

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """[..., outputs, inputs]"""
        return self.shape[::-1] if self.transposed else self.shape


def dense(
    name: str, inputs: int, outputs: int | dict[str, int], bias: bool = False, adapted: bool = True
) -> Iterator[Weight]:
    """The weights of `Layer.dense`. `outputs` may name the parts of a fused projection."""
    parts, width = ({}, outputs) if isinstance(outputs, int) else (outputs, sum(outputs.values()))
    yield Weight(f"{name}.kernel", (inputs, width), parts, role="projection", adapted=adapted)
    if bias:
        yield Weight(f"{name}.bias", (width,), parts)


def under(prefix: str, inner: Iterable[Weight], component: str = "") -> Iterator[Weight]:
    """The weights of the attribute `prefix`. `component` is for those that name none."""
    for weight in inner:
        yield replace(
            weight, path=f"{prefix}.{weight.path}", component=weight.component or component
        )
