"""LoRA: a projection gains a trained `x A B`, and `W + A B` is never formed."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend

SCOPE = "lora"  # every adapter's path starts with it, as training checkpoints have them


class LowRank(keras.layers.Layer):
    """One pair for each part of a fused projection, as in PEFT. It has no `parts` until allocated.

    Like `QuantizedMatrix` it is never called or built, so that it can gain weights later.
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
        """The pairs of all parts go side by side, so that `x` and the result are passed once."""
        downs, ups = [], []
        for index, _, a, b in self.pairs():
            downs.append(ops.cast(a, x.dtype))
            others = sum(self.parts[:index]), sum(self.parts[index + 1 :])
            ups.append(ops.pad(ops.cast(b, x.dtype), [(0, 0), others]))
        return (x @ ops.concatenate(downs, axis=1) * self.scale) @ ops.concatenate(ups)

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()) != len(self.weights):
            raise ValueError(
                "The file and this model differ in their LoRA adapters. Call enable_lora as the "
                "saved model did, or only after loading."
            )
        super().load_own_variables(store)


class TokenRows(keras.layers.Layer):
    """Trained vectors for a few `ids`, in the place of a frozen embedding's or head's."""

    def __init__(self) -> None:
        super().__init__(name=SCOPE, dtype="float32")
        self.ids: tuple[int, ...] = ()
        self.built = True

    def allocate(self, ids: Sequence[int], width: int, label: str) -> None:
        self.ids, self.label = tuple(ids), label
        self.rows = self.add_weight((len(ids), width), "zeros", autocast=False, name=label)

    def settings(self) -> dict[str, Any]:
        return {"ids": [*self.ids], "width": self.rows.shape[1], "label": self.label}

    def clear(self) -> None:
        del self.rows
        self.ids = ()

    def _chosen(self, ids: Tensor, dtype: Any) -> Tensor:
        return ops.cast(ids[..., None] == backend.constant(np.array(self.ids, "int32")), dtype)

    def looked_up(self, ids: Tensor, usual: Tensor) -> Tensor:
        """`usual` [..., width] are the frozen vectors of `ids` [...]."""
        chosen = self._chosen(ops.cast(ids, "int32"), usual.dtype)
        kept = 1 - ops.sum(chosen, axis=-1, keepdims=True)
        return usual * kept + ops.matmul(chosen, ops.cast(self.rows, usual.dtype))

    def scores(self, x: Tensor, usual: Tensor) -> Tensor:
        """`usual` [..., vocabulary] are the products of `x` with the frozen vectors."""
        chosen = self._chosen(ops.arange(usual.shape[-1], dtype="int32"), usual.dtype)
        own = ops.matmul(x, ops.transpose(ops.cast(self.rows, usual.dtype)))
        return usual * (1 - ops.sum(chosen, axis=-1)) + ops.matmul(own, ops.transpose(chosen))
