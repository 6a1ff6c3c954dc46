"""Gradient checkpointing: a block's activations are computed again in the backward pass."""

from dataclasses import replace
from typing import Any

import keras
from keras import ops, tree

from keras_llm.backends import Tensor, backend
from keras_llm.layers.context import ForwardContext


def checkpointed(run: Any, context: ForwardContext, block: keras.Layer, x: Tensor) -> Any:
    """`run(context, block, x)`, as a pure function of its tensors."""
    variables = block.variables
    trained = [variable for variable in variables if variable.trainable]
    fixed = [(v, ops.convert_to_tensor(v)) for v in variables if v.trainable is False]
    fixed = [
        (v, ops.copy(value) if v.name == "seed_generator_state" else value) for v, value in fixed
    ]
    given = (x, context.tensors(), [ops.convert_to_tensor(variable) for variable in trained])
    leaves = tree.flatten(given)
    moving = [index for index, leaf in enumerate(leaves) if ops.is_tensor(leaf)]
    structure: list[Any] = []

    def pure(*tensors: Tensor) -> list[Tensor]:
        now = dict(enumerate(leaves)) | dict(zip(moving, tensors, strict=True))
        x, inputs, values = tree.pack_sequence_as(given, list(now.values()))
        scope = keras.StatelessScope([*fixed, *zip(trained, values, strict=True)])
        with scope:
            output = run(own := replace(context, **inputs), block, x)
            results = output, own.shared_kv if own.lends_kv else ()
        structure[:] = [tree.map_structure(lambda _: 0, results)]
        return tree.flatten(results)

    flat = backend.remat(pure)(*(leaves[i] for i in moving))
    output, context.shared_kv = tree.pack_sequence_as(structure[0], tree.flatten(flat))
    return output
