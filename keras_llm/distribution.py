"""Data and tensor parallelism, on `keras.distribution`."""

from __future__ import annotations

import keras

from keras_llm.backends import backend
from keras_llm.families.config import Config

# A block's first projections are split by output and its last by input, so that the devices
# exchange results once in each half of the block. Experts are split by their inner width.
_SHARDED_AXES = {
    r".*/(qkv_proj|gate_up_proj|up_proj|in_proj|q_proj|q_b_proj|kv_b_proj)/kernel": (0, 1),
    r".*/(o_proj|down_proj|out_proj)/kernel": (1, 0),
    r".*/experts/gate_up_proj": (0, 1, 0),
    r".*/experts/down_proj": (0, 0, 1),
    # By width: a vocabulary's size need not divide evenly.
    r".*table/embeddings": (0, 1),
    r"lm_head/project/kernel": (1, 0),
}


def layout_map(
    mesh: keras.distribution.DeviceMesh, axis: str = "model"
) -> keras.distribution.LayoutMap:
    """Splits the large weights of any family along `axis` of `mesh`, for `ModelParallel`."""
    layouts = keras.distribution.LayoutMap(mesh)
    for pattern, sharded in _SHARDED_AXES.items():
        layouts[pattern] = tuple(axis if flag else None for flag in sharded)
    return layouts


def distribute(tensor_parallel: int = 1) -> None:
    """Use every device, in every process of a launch. Call it before making or loading a model.

    Args:
        tensor_parallel: The devices that share one copy of the model, on JAX. The copies divide
            each batch among them.
    """
    size = Config({"tensor_parallel": tensor_parallel}, {}).count("tensor_parallel")
    backend.join_processes(shards_weights=size > 1)
    devices = keras.distribution.list_devices()
    if len(devices) % size:
        raise ValueError(f"tensor_parallel is {size}, but must divide the {len(devices)} devices.")
    if size > 1:
        mesh = keras.distribution.DeviceMesh(
            (len(devices) // size, size), ["batch", "model"], devices
        )
        keras.distribution.set_distribution(
            keras.distribution.ModelParallel(layout_map=layout_map(mesh))
        )
    elif len(devices) > 1:
        keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
