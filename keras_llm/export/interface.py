"""The inputs and outputs of an exported graph, named as Optimum names them."""

from __future__ import annotations

from dataclasses import dataclass

from keras_llm.architecture import Architecture

Shape = tuple[int | str, ...]

TOKEN_INPUTS: dict[str, Shape] = {
    "input_ids": ("batch_size", "sequence_length"),
    "attention_mask": ("batch_size", "total_sequence_length"),
    "position_ids": ("batch_size", "sequence_length"),
}
_SUFFIXES = {
    "keys": "key",
    "values": "value",
    "latents": "latent",
    "recent": "conv_state",
    "state": "recurrent_state",
}


@dataclass(frozen=True)
class CacheArray:
    """One array of a layer's cache. `sizes` has no batch axis, and None where it grows."""

    layer: int
    name: str
    sizes: tuple[int | None, ...]

    @property
    def input(self) -> str:
        return f"past_key_values.{self.layer}.{_SUFFIXES[self.name]}"

    @property
    def output(self) -> str:
        return f"present.{self.layer}.{_SUFFIXES[self.name]}"

    def shape(self, batch: int | str, length: int | str) -> Shape:
        return (batch, *(length if size is None else size for size in self.sizes))


def cache_arrays(architecture: Architecture) -> list[CacheArray]:
    arrays = []
    for layer, block in enumerate(architecture.blocks):
        empty, holding_one = (block.attention.cache_shapes(tokens) for tokens in (0, 1))
        for name, shape in empty.items():
            sizes = zip(shape, holding_one[name], strict=True)
            arrays.append(CacheArray(layer, name, tuple(a if a == b else None for a, b in sizes)))
    return arrays
