"""The one vision transformer that serves every family."""

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import keras
from keras import ops

from keras_llm.architecture import Attention, Block, FeedForward, GatedFeedForward
from keras_llm.architecture.vision import Tower
from keras_llm.backends import Tensor
from keras_llm.layers.base import DialledLayer, built
from keras_llm.layers.block import DecoderBlock
from keras_llm.layers.mlp import MLP, GatedMLP
from keras_llm.layers.vision.attention import PatchAttention
from keras_llm.layers.vision.clipped import ClippedAttention, ClippedMLP
from keras_llm.layers.vision.ends import PatchEmbedding, Projector

Run = Callable[[keras.Layer, Tensor, dict[str, Tensor]], Tensor]
Result = TypeVar("Result")
_PLAIN = {Attention: PatchAttention, FeedForward: MLP, GatedFeedForward: GatedMLP}
_CLIPPED = {Attention: ClippedAttention, GatedFeedForward: ClippedMLP}


class VisionTower(DialledLayer[Tower]):
    """From a batch of tiles, as `vision/patches.py` cuts them, to [B, tokens, features]."""

    dials_class = Tower

    def build(self, input_shape: Any = None) -> None:
        d = self.dials

        def projector(dials: Any, name: str) -> keras.Layer:
            return built(Projector(**vars(dials), **self.options(name)), d.width)

        embeddings = PatchEmbedding(d.width, **vars(d.patches), **self.options("embeddings"))
        self.embeddings = built(embeddings, math.prod(d.patches.pixel_shape))
        self.layers = [self._block(block, f"block_{i}") for i, block in enumerate(d.blocks)]
        self.projector = projector(d.projector, "projector")
        self.deepstack = [projector(d.deepstack_projector, f"deepstack_{i}") for i in d.deepstack]

    def _block(self, block: Block, name: str) -> keras.Layer:
        kinds = _CLIPPED if self.dials.clipped else _PLAIN
        stages = [
            [replace(b, body=kinds[type(b.body)](**vars(b.body), **self.options(b.name)))]
            for b in block.branches
        ]
        return built(DecoderBlock(stages=stages, **self.options(name)), self.dials.width)

    def call(self, tiles: Mapping[str, Tensor]) -> Tensor:
        return finish(self.steps(tiles, lambda layer, x, tensors: layer(x, **tensors)))

    def steps(self, tiles: Mapping[str, Tensor], run: Run) -> Generator[None, None, Tensor]:
        """The forward pass. It pauses after each block, so that other requests can go on."""
        d, deeper = self.dials, []
        table = {name: x for name, x in tiles.items() if name.startswith("table_")}
        x = run(self.embeddings, tiles["pixels"], table)
        for index, block in enumerate(self.layers):
            view = "window_" if index in d.windowed else ""
            context = {name: tiles[view + name] for name in ("positions", "lookahead")}
            x = run(block, x, context | {"rope_positions": tiles["rope_positions"]})
            if index in d.deepstack:
                deeper.append(run(self.deepstack[d.deepstack.index(index)], x, {}))
            yield
        return ops.concatenate([run(self.projector, x, {}), *deeper], axis=-1)

    def top_layers(self) -> dict[str, keras.Layer]:
        """By path."""
        found = {"embeddings": self.embeddings, "projector": self.projector}
        for name in ("layers", "deepstack"):
            found |= {f"{name}.{index}": one for index, one in enumerate(getattr(self, name))}
        return found


def finish(steps: Generator[None, None, Result]) -> Result:
    """Run them without a pause."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
