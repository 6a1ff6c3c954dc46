"""What a file says of its model: its settings, checked as they are read, and its tensors."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_llm.checkpoints.gguf.kinds import Kind
from keras_llm.utils.fields import MAX_LAYERS, Config

Fields = dict[str, Any]
# These repeat what other keys or the tensors say, or are not about the logits.
_INERT = dict.fromkeys(
    "vocab_size attention.value_length attention.value_length_swa rope.dimension_count_swa "
    "rope.scaling.finetuned attention.recurrent_layers full_attention_interval pooling_type "
    "attention.sliding_window_pattern expert_gating_func attention.rope_pattern "
    "tensor_data_layout deepstack_mapping".split()
)


class Described:
    """A GGUF model's metadata and tensor shapes. Keys lack the `<architecture>.` prefix."""

    def __init__(
        self,
        kind: Kind,
        settings: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
        divisors: Mapping[str, np.ndarray],
    ) -> None:
        self.kind, self.shapes, self.divisors = kind, shapes, divisors
        self.settings = Config(settings, _INERT, f"{kind.name}.")
        blocks = self.settings.count("block_count", most=MAX_LAYERS)
        later = self.settings.get("nextn_predict_layers")  # multi-token prediction
        later = self.settings.count("nextn_predict_layers", most=blocks - 1) if later else 0
        self.layers = range(blocks - later)
        self._in_blocks = {re.sub(r"^blk\.\d+\.", "", name): s for name, s in shapes.items()}

    def has(self, tensor: str, layer: int | None = None) -> bool:
        return (
            tensor in self._in_blocks if layer is None else f"blk.{layer}.{tensor}" in self.shapes
        )

    def matrix(self, tensor: str) -> tuple[int, ...]:
        """Its outputs and inputs, in any layer that has it."""
        if len(shape := self._in_blocks.get(tensor, ())) < 2:
            raise ValueError(f"the matrix {tensor} is missing.")
        return shape[-2:]

    def rows(self, tensor: str) -> int:
        return self.matrix(tensor)[0]

    def each(self, key: str, default: int = 0) -> list[int]:
        """A count for each layer, which the file may give once."""
        if not isinstance(value := self.settings.get(key), list):
            one = default if value is None else self.settings.count(key, least=0)
            return [one for _ in self.layers]
        if len(value) < len(self.layers):
            self.settings.refuse(key, "a list with an entry for each layer")
        entries = self.settings.entries(key)[: len(self.layers)]
        return [each.count(name, least=0) for name, each in entries]

    def pattern(self, key: str, period: int) -> list[bool]:
        """A flag per layer, false in every `period`-th. The file's `key` overrides that."""
        if isinstance(self.settings.get(key), list):
            return [bool(one) for one in self.settings.get(key)[: len(self.layers)]]
        period = self.settings.optional_count(key) or period
        return [(index + 1) % period > 0 for index in self.layers]
