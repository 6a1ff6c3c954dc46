"""LoRA: a projection gains a trained `x A B`, and `W + A B` is never formed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_llm.backends import Tensor

SCOPE = "lora"  # every adapter's path starts with it, as training checkpoints have them


class LowRank(keras.layers.Layer):
    """One pair for each part of a fused projection, as in PEFT. It has no `parts` until allocated.

    Like `PackedMatrix` it is never called or built, so that it can gain weights later.
    """

    def __init__(self) -> None:
        super().__init__(name=SCOPE, dtype="float32")
        self.parts: tuple[int, ...] = ()
        self.built = True

    def allocate(
        self,
        inputs: int,
        rank: int,
        scale: float,
        parts: Sequence[int],
        names: Sequence[str | None],
    ) -> None:
        """`parts` are widths. `names` are their tensors' in a checkpoint, or None to skip one."""
        self.inputs, self.rank, self.scale, self.parts = inputs, rank, scale, tuple(parts)
        self._names = tuple(names)
        for index, (name, outputs) in enumerate(zip(names, parts, strict=True)):
            for half, shape in {"a": (inputs, rank), "b": (rank, outputs)}.items() if name else ():
                label = str(name).removesuffix("weight").replace(".", "_") + half
                weight = self.add_weight(shape, "zeros", autocast=False, name=label)
                setattr(self, f"{half}_{index}", weight)

    def settings(self) -> dict[str, Any]:
        sizes = {"inputs": self.inputs, "rank": self.rank, "scale": self.scale}
        return sizes | {"parts": [*self.parts], "names": [*self._names]}

    def clear(self) -> None:
        for index, *_ in list(self.pairs()):
            delattr(self, f"a_{index}")
            delattr(self, f"b_{index}")
        self.parts = ()

    def pairs(self) -> Iterator[tuple[int, str, keras.Variable, keras.Variable]]:
        for index in range(len(self.parts)):
            if name := self._names[index]:
                yield index, name, getattr(self, f"a_{index}"), getattr(self, f"b_{index}")

    def delta(self, x: Tensor) -> Tensor:
        own = {
            index: (x @ ops.cast(a, x.dtype) * self.scale) @ ops.cast(b, x.dtype)
            for index, _, a, b in self.pairs()
        }
        parts = [
            own[index] if index in own else ops.zeros((*ops.shape(x)[:-1], width), x.dtype)
            for index, width in enumerate(self.parts)
        ]
        return ops.concatenate(parts, axis=-1) if parts[1:] else parts[0]

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()) != len(self.weights):
            raise ValueError(
                "The file and this model differ in their LoRA adapters. Call enable_lora as the "
                "saved model did, or only after loading."
            )
        super().load_own_variables(store)
