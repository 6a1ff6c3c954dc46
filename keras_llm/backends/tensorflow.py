"""TensorFlow: XLA, with the cache in variables so that it is updated where it lies."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_llm.backends.base import Backend, Step, Tensor, Tree


class TensorFlow(Backend):
    def device(self) -> str:
        kinds = {device.device_type.lower() for device in tf.config.list_logical_devices()}
        return next((kind for kind in ("tpu", "gpu") if kind in kinds), "cpu")

    def compile(self, step: Step, variables: Sequence[keras.Variable]) -> Step:
        @tf.function(jit_compile=True, autograph=False)
        def in_place(state: Tree, *inputs: Tensor) -> Tensor:
            new_state, output = step(tf.nest.map_structure(tf.convert_to_tensor, state), *inputs)
            tf.nest.map_structure(lambda buffer, new: buffer.assign(new), state, new_state)
            return output

        return lambda state, *inputs: (state, in_place(state, *inputs))

    def buffer(self, tensor: Tensor) -> Tensor:
        return tf.Variable(tensor, trainable=False)

    def write(self, cache: Tensor, slots: Tensor, new: Tensor) -> Tensor:
        batch, heads, length, _ = new.shape
        rows, head_ids, offsets = tf.meshgrid(*map(tf.range, (batch, heads, length)), indexing="ij")
        indices = tf.stack([rows, head_ids, slots[:, None, None] + offsets], axis=-1)
        return tf.tensor_scatter_nd_update(cache, indices, new)


BACKEND = TensorFlow()
