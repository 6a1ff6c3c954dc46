"""Keras' Dense and Embedding, with our quick products, and able to hold their matrix packed."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.layers.lora import LowRank, TokenRows
from keras_llm.layers.packed import OTHER_PACKING, PackedMatrix


class _Packable(keras.layers.Layer):
    """Keeps Keras' own methods, which expect the floats, away from a packed matrix."""

    def packed(self) -> PackedMatrix | None:
        raise NotImplementedError

    def quantize(self, mode: Any = None, type_check: bool = True, config: Any = None) -> None:
        self._refuse_if_packed("be quantised again")
        super().quantize(mode, type_check=False, config=config)  # the check refuses subclasses

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_if_packed("take Keras' LoRA")
        super().enable_lora(*args, **kwargs)

    def _refuse_if_packed(self, action: str) -> None:
        if self.packed():
            raise ValueError(f"{self.path} is packed, so it cannot {action}.")

    def save_own_variables(self, store: Any) -> None:
        if self.packed():
            keras.layers.Layer.save_own_variables(self, store)
        else:
            super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        has_floats = "0" in store.keys() and store["0"].ndim > 1  # noqa: SIM118
        if has_floats == bool(self.packed()):
            raise ValueError(OTHER_PACKING)
        if self.packed():
            keras.layers.Layer.load_own_variables(self, store)
        else:
            super().load_own_variables(store)


class Linear(_Packable, keras.layers.Dense):
    """A Dense layer to whose output LoRA can add."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.packed_kernel = PackedMatrix("packed_kernel")
        self.adapter = LowRank()

    def packed(self) -> PackedMatrix | None:
        return self.packed_kernel if self.packed_kernel.parts else None

    @property
    def kernel(self) -> Tensor:
        if matrix := self.packed():
            return ops.transpose(matrix.unpacked(self.variable_dtype))
        return super().kernel

    def call(self, inputs: Tensor) -> Tensor:
        if matrix := self.packed():
            y = matrix.multiply(inputs)
        else:
            y = backend.project(inputs, ops.convert_to_tensor(self.kernel))
        if self.bias is not None:
            y = y + ops.convert_to_tensor(self.bias)
        return y + self.adapter.delta(inputs) if self.adapter.parts else y


class Table(_Packable, keras.layers.ReversibleEmbedding):
    """A vector for each token."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.packed_embeddings = PackedMatrix("packed_embeddings")
        self.token_rows = TokenRows()
        self.supports_masking = True  # as a tied head, it is given masked vectors

    def packed(self) -> PackedMatrix | None:
        return self.packed_embeddings if self.packed_embeddings.parts else None

    @property
    def embeddings(self) -> Tensor:
        matrix = self.packed()
        return matrix.unpacked(self.variable_dtype) if matrix else super().embeddings

    def call(self, inputs: Tensor, reverse: bool = False) -> Tensor:
        """With `reverse`, the product of `inputs` with every token's vector."""
        y = self._frozen(inputs, reverse)
        if not self.token_rows.ids:
            return y
        return (
            self.token_rows.scores(inputs, y) if reverse else self.token_rows.looked_up(inputs, y)
        )

    def _frozen(self, inputs: Tensor, reverse: bool) -> Tensor:
        if matrix := self.packed():
            return matrix.multiply(inputs) if reverse else matrix.rows(inputs, self.compute_dtype)
        if reverse:
            return backend.project(inputs, ops.cast(self.embeddings, inputs.dtype), transposed=True)
        return super().call(inputs)
