"""The dials of a vision tower: a transformer over an image's patches, and its projector."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from keras_llm.architecture.base import Activation, Dials
from keras_llm.architecture.block import Block
from keras_llm.architecture.norm import Norm, norm_weights
from keras_llm.architecture.weights import Weight, dense, under

TOWER = "vision_tower"  # how the paths of its weights begin
BOUNDS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class Patches(Dials):
    """From the pixels of each square patch to a vector.

    Attributes:
        size: The pixels along a patch's side.
        layout: Of a checkpoint's kernel. That of a `"convolution"` is [width, 3, size, size]. The
            others are flat, with the colours first or last.
        frames: A kernel for video spans so many. An image is repeated for each.
        bias: The projection has one.
        centred: Pixels go from 0..1 to -1..1 first.
        pixel_norm: Before the projection.
        projected_norm: After it.
        positions: The learned vectors that are added: those of a square `"grid"`, which may be
            `"interpolated"` to the image's shape; or a column's and a row's, from a table that
            has the two `"axes_first"` or `"axes_last"`.
        side: The patches along a side of that table.
        class_token: A learned token follows the patches.
        norm: Of the result.
    """

    size: int
    layout: Literal["convolution", "channels_first", "channels_last"] = "convolution"
    frames: int | None = None
    bias: bool = False
    centred: bool = False
    pixel_norm: Norm | None = None
    projected_norm: Norm | None = None
    positions: Literal["none", "grid", "interpolated", "axes_first", "axes_last"] = "none"
    side: int = 0
    class_token: bool = False
    norm: Norm | None = None

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        return (3, self.frames, self.size, self.size) if self.frames else (3, self.size, self.size)

    @property
    def table_shape(self) -> tuple[int, ...]:
        """The shape of the position embeddings, without their last axis."""
        by_axis = {"axes_first": (2, self.side), "axes_last": (self.side, 2)}
        return by_axis.get(self.positions, (self.side**2 + self.class_token,))

    def weights(self, width: int) -> Iterator[Weight]:
        pixels = math.prod(self.pixel_shape)
        yield from norm_weights("pixel_norm", self.pixel_norm, pixels)
        kernel, *bias = dense("projection", pixels, width, self.bias)
        if self.layout == "convolution":
            kernel = Weight(kernel.path, kernel.shape, input_shape=self.pixel_shape)
        yield from (kernel, *bias)
        yield from norm_weights("projected_norm", self.projected_norm, width)
        if self.positions != "none":
            yield Weight("position_table", (*self.table_shape, width))
        if self.class_token:
            yield Weight("class_embedding", (width,))
        yield from norm_weights("norm", self.norm, width)


@dataclass(frozen=True)
class MergerLayer(Dials):
    """One projection of a `Merger`."""

    width: int
    bias: bool = False
    activation: Activation | None = None


@dataclass(frozen=True)
class Merger(Dials):
    """From each square of patches to one token of the text model.

    Attributes:
        size: The patches along a square's side.
        layers: The projections that follow the merge.
        norm: Of each patch, before it.
        merge: A square's vectors are laid end to end, dealt channel by channel, or averaged.
        scale: Multiplies the merged vector.
        standardize: Then a stored bias is subtracted, and a stored scale applied.
        merged_norm: Comes last before the projections.
    """

    size: int
    layers: tuple[MergerLayer, ...]
    norm: Norm | None = None
    merge: Literal["concatenate", "interleave", "average"] = "concatenate"
    scale: float = 1.0
    standardize: bool = False
    merged_norm: Norm | None = None

    def merged_width(self, width: int) -> int:
        return width if self.merge == "average" else width * self.size**2

    def weights(self, width: int) -> Iterator[Weight]:
        yield from norm_weights("norm", self.norm, width)
        width = self.merged_width(width)
        for name in ("std_bias", "std_scale") if self.standardize else ():
            yield Weight(name, (width,), learned=False)
        yield from norm_weights("merged_norm", self.merged_norm, width)
        for number, layer in enumerate(self.layers, 1):
            yield from dense(f"linear_{number}", width, layer.width, layer.bias)
            width = layer.width


@dataclass(frozen=True)
class Tower(Dials):
    """A vision transformer. Its blocks are a decoder's, but each patch attends to all the others.

    Attributes:
        width: Of its residual stream.
        columns_first: RoPE's first axis is a patch's column, and not its row.
        window: The side, in tokens, of the squares within which the `windowed` blocks attend.
        deepstack: The blocks whose outputs also reach the text model, each through a
            `deepstack_projector` of its own. They are added after its first blocks.
        clipped: Each projection of a block has stored bounds for its inputs and outputs.
    """

    width: int
    patches: Patches
    blocks: tuple[Block, ...]
    projector: Merger
    columns_first: bool = False
    window: int | None = None
    windowed: tuple[int, ...] = ()
    deepstack: tuple[int, ...] = ()
    deepstack_projector: Merger | None = None
    clipped: bool = False

    @property
    def token_size(self) -> int:
        """The pixels along the side of a token."""
        return self.patches.size * self.projector.size

    @property
    def feature_width(self) -> int:
        """Of what it gives for a token: the embedding, and then any deepstack features."""
        deeper = sum(index in self.deepstack for index in range(len(self.blocks)))
        return self.projector.layers[-1].width * (1 + deeper)

    def weights(self) -> Iterator[Weight]:
        parts = {"embeddings": self.patches.weights(self.width)}
        for index, block in enumerate(self.blocks):
            own = block.weights(self.width)
            parts[f"layers.{index}"] = _clipped(own) if self.clipped else own
        parts["projector"] = self.projector.weights(self.width)
        for index in range(len(self.deepstack)):
            assert self.deepstack_projector
            parts[f"deepstack.{index}"] = self.deepstack_projector.weights(self.width)
        for path, own in parts.items():
            for weight in under(f"{TOWER}.{path}", own):  # only blocks take LoRA, as in text
                adapted = weight.adapted and path.startswith("layers")
                yield replace(weight, component="vision", adapted=adapted)

    def count_parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights() if weight.learned)


def parts_of(kernel: Weight) -> dict[str, int]:
    """The widths of a projection's parts. One that is not fused is its own only part."""
    return kernel.parts or {kernel.path.split(".")[-2]: kernel.shape[1]}


def _clipped(weights: Iterable[Weight]) -> Iterator[Weight]:
    """Each part of a fused projection has its own bounds, and so needs its own kernel."""
    for weight in weights:
        if not weight.transposed:
            yield weight
            continue
        for name, width in parts_of(weight).items():
            bounds = (Weight(bound, (), learned=False) for bound in BOUNDS)
            own = [*dense("linear", weight.shape[0], width), *bounds]
            yield from under(f"{weight.path.removesuffix('.kernel')}.{name}", own)
