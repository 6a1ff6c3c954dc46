"""Data, fully sharded, tensor and expert parallelism, on `keras.distribution`."""

import math
import random
import re
from collections.abc import Sequence

import keras
from keras.distribution import DeviceMesh, LayoutMap, ModelParallel, TensorLayout

from keras_llm.architecture.sharding import (
    BATCH_AXES,
    MESH_AXES,
    Mesh,
    Split,
    devices_in,
    logical_axes,
    split_of,
)
from keras_llm.backends import Tensor, backend
from keras_llm.layers.storage import lora
from keras_llm.utils.fields import Config

# Adapters are small. Sharding them or quantized codes makes QLoRA compile for minutes.
_KEPT_WHOLE = re.compile(rf"(^|/)({lora.SCOPE}|packed_\w+)/")


def distribute(
    tensor_parallel: int = 1, *, data: int | None = None, fsdp: int = 1, experts: int = 1
) -> None:
    """Use every device, in every process of a launch. Call it before making or loading a model.

    The sizes multiply to the number of devices. Torch needs a process for each, from `torchrun`.

    Args:
        tensor_parallel: The devices that split each matrix product.
        data: The copies of the model. By default, as many as the other sizes leave.
        fsdp: The devices that each hold a part of the weights, gradients and optimizer state.
        experts: The devices that each hold some of the experts.

    Example:
        >>> if keras.backend.backend() == "jax":  # Torch needs `torchrun` too
        ...     keras_llm.distribute()
    """
    given = {"fsdp": fsdp, "experts": experts, "tensor_parallel": tensor_parallel}
    sizes = [Config(given).count(name) for name in given]
    copies, shards = Config({"data": data}).optional_count("data"), math.prod(sizes)
    backend.join_processes()
    devices = keras.distribution.list_devices()
    if (copies or len(devices) // shards) * shards != len(devices):
        named = {name: size for name, size in given.items() if size > 1}
        named |= {"data": copies} if copies else {}
        raise ValueError(
            f"{' times '.join(named)} is {math.prod(named.values())}, but must "
            f"{'equal' if copies else 'divide'} the {len(devices)} devices."
        )
    if shards > 1:
        mesh = dict(zip([*BATCH_AXES, "tensor"], [len(devices) // shards, *sizes], strict=True))
        keras.distribution.set_distribution(Sharded(mesh, devices))
        backend.begin_sharding(mesh)
    elif len(devices) > 1:
        keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
    if backend.computes_jointly():  # Keras seeds its initializers from here, and copies must agree
        version, state, spare = backend.from_each_process(random.getstate())[0]
        random.setstate((version, tuple(state), spare))


def layout_map(mesh: DeviceMesh, axis: str = "model") -> LayoutMap:
    """Tensor parallelism for any family, for a `ModelParallel` of your own on JAX.

    Args:
        mesh: The devices.
        axis: The one of its axes along which weights are split.

    Returns:
        The `LayoutMap`.

    Example:
        >>> mesh = keras.distribution.DeviceMesh((1, 1), ["batch", "model"], ["cpu:0"])
        >>> layouts = keras_llm.layout_map(mesh)
    """
    layouts = LayoutMap(mesh)
    for pattern, names in logical_axes().items():
        layouts[pattern] = tuple(axis if MESH_AXES[name] == "tensor" else None for name in names)
    return layouts


def parts_of_batch() -> int:
    """How many devices have rows of their own."""
    if not (distribution := keras.distribution.distribution()):
        return 1
    mesh = distribution.device_mesh
    if isinstance(distribution, ModelParallel):
        return mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]
    return math.prod(mesh.shape)


def by_rows(x: Tensor) -> Tensor:
    """Split as a batch is. XLA would otherwise give activations the splits of the weights."""
    distribution = keras.distribution.distribution()
    layout = isinstance(distribution, Sharded) and distribution.get_data_layout(x.shape)
    return keras.distribution.distribute_tensor(x, layout) if layout else x


class Sharded(ModelParallel):
    """Lays out each variable by its logical axes. Keras gives an optimizer's state the same."""

    def __init__(self, sizes: Mesh, devices: Sequence[str]) -> None:
        # Keras knows of one batch axis, by which it divides the data and averages the metrics.
        shape = devices_in(BATCH_AXES, sizes), sizes["tensor"]
        super().__init__(layout_map=LayoutMap(DeviceMesh(shape, ["batch", "tensor"], devices)))
        self.sizes = {axis: size for axis, size in sizes.items() if size > 1}
        self.mesh = DeviceMesh((*self.sizes.values(),), [*self.sizes], devices)

    def get_data_layout(self, data_shape: Sequence[int]) -> TensorLayout | None:
        if backend.averages_processes:
            return None
        rows = [axis for axis in BATCH_AXES if axis in self.sizes]
        return _Layout([rows, *([] for _ in data_shape[1:])], self.mesh)

    def get_variable_layout(self, variable: keras.Variable) -> TensorLayout:
        if any((inherited := super().get_variable_layout(variable)).axes):
            return inherited
        sizes = {} if _KEPT_WHOLE.search(variable.path) else self.sizes
        return _Layout(split_of(variable.path, variable.shape, sizes), self.mesh)


class _Layout(TensorLayout):
    """One axis of a tensor may be split along several of the mesh's, which Keras' own refuses."""

    def __init__(self, split: Split, mesh: DeviceMesh) -> None:
        super().__init__([None] * len(split), mesh)
        self.split = split

    @property
    def axes(self) -> tuple[tuple[str, ...] | None, ...]:
        return tuple(tuple(own) or None for own in self.split)
