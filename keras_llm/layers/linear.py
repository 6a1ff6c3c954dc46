"""Keras' Dense and Embedding, with our quick products, and able to hold their matrix quantized."""

from typing import Any

import keras
from keras import ops

from keras_llm import migrations
from keras_llm.backends import Tensor
from keras_llm.layers.storage.lora import LowRank, TokenRows
from keras_llm.layers.storage.lora_stacks import with_rows_adapters
from keras_llm.layers.storage.products import project
from keras_llm.layers.storage.quantized import OTHER_QUANTIZATION, QuantizedMatrix, quantize_weight


class _Quantizable(keras.layers.Layer):
    """Keeps Keras' own methods, which expect the floats, away from a quantized matrix."""

    def matrix(self) -> tuple[str, tuple[int, int]]:
        """Its name, and its outputs and inputs."""
        raise NotImplementedError

    def quantized(self) -> QuantizedMatrix | None:
        matrix = getattr(self, "packed_kernel" if isinstance(self, Linear) else "packed_embeddings")
        return matrix if matrix.parts else None

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{self.path} is quantized by its keras_llm model's `quantize`.")

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        if self.quantized():
            raise ValueError(f"{self.path} is quantized, so it cannot take Keras' LoRA.")
        super().enable_lora(*args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        if self.quantized():
            keras.layers.Layer.save_own_variables(self, store)
        else:
            super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        if migrations.is_keras_quantized(store):
            name, shape = self.matrix()
            stored, store = migrations.from_keras_quantized(
                store, name, shape, self.bias is not None
            )
            (self.quantized() or quantize_weight(self, name, [stored.part], shape)).adopt(stored)
        has_floats = "0" in store.keys() and store["0"].ndim > 1  # noqa: SIM118
        if has_floats == bool(self.quantized()):
            raise ValueError(OTHER_QUANTIZATION)
        if self.quantized():
            keras.layers.Layer.load_own_variables(self, store)
        else:
            super().load_own_variables(store)


class Linear(_Quantizable, keras.layers.Dense):
    """A Dense layer to whose output LoRA can add."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.packed_kernel = QuantizedMatrix("packed_kernel")
        self.adapter = LowRank()

    def matrix(self) -> tuple[str, tuple[int, int]]:
        return "kernel", (self.units, self.input_spec.axes[-1])

    @property
    def kernel(self) -> Tensor:
        if matrix := self.quantized():
            return ops.transpose(matrix.dequantized(self.variable_dtype))
        return super().kernel

    def call(self, inputs: Tensor) -> Tensor:
        if matrix := self.quantized():
            y = matrix.multiply(inputs)
        else:
            y = project(inputs, ops.convert_to_tensor(self.kernel))
        if self.bias is not None:
            y = y + ops.convert_to_tensor(self.bias)
        y = y + self.adapter.delta(inputs) if self.adapter.parts else y
        return with_rows_adapters(self, inputs, y)


class Table(_Quantizable, keras.layers.ReversibleEmbedding):
    """A vector for each token."""

    bias = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.packed_embeddings = QuantizedMatrix("packed_embeddings")
        self.token_rows = TokenRows()
        self.supports_masking = True  # as a tied head, it is given masked vectors

    def matrix(self) -> tuple[str, tuple[int, int]]:
        return "embeddings", (self.input_dim, self.output_dim)

    @property
    def embeddings(self) -> Tensor:
        matrix = self.quantized()
        return matrix.dequantized(self.variable_dtype) if matrix else super().embeddings

    def call(self, inputs: Tensor, reverse: bool = False) -> Tensor:
        """With `reverse`, the product of `inputs` with every token's vector."""
        y = self._frozen(inputs, reverse)
        if not self.token_rows.ids:
            return y
        return (
            self.token_rows.scores(inputs, y) if reverse else self.token_rows.looked_up(inputs, y)
        )

    def _frozen(self, inputs: Tensor, reverse: bool) -> Tensor:
        if matrix := self.quantized():
            return matrix.multiply(inputs) if reverse else matrix.rows(inputs, self.compute_dtype)
        if reverse:
            return project(inputs, ops.cast(self.embeddings, inputs.dtype), transposed=True)
        return super().call(inputs)
