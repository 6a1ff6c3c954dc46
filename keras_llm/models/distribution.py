"""Data, fully sharded, tensor and expert parallelism, on `keras.distribution`."""

import math
import re
from collections.abc import Sequence

import keras
from keras.distribution import DeviceMesh, LayoutMap, ModelParallel, TensorLayout

from keras_llm.architecture.base import KINDS
from keras_llm.backends import backend
from keras_llm.utils.fields import Config

# The mesh's axis that splits each logical axis of a weight. So a branch's first projections are
# split by output and its last by input, and the devices exchange results once in each.
MESH_AXES = {
    "heads": "tensor",
    "mlp": "tensor",
    "channels": "tensor",
    "experts": "experts",
    "embed": "fsdp",
    "vocab": "fsdp",
}
BATCH_AXES = ("data", "fsdp", "experts")  # only tensor-parallel devices see the same rows


def distribute(
    tensor_parallel: int = 1, *, data: int | None = None, fsdp: int = 1, experts: int = 1
) -> None:
    """Use every device, in every process of a launch. Call it before making or loading a model.

    The sizes multiply to the number of devices. All but `data` need JAX.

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
    sizes = [Config(given, {}).count(name) for name in given]
    copies, shards = Config({"data": data}, {}).optional_count("data"), math.prod(sizes)
    backend.join_processes(shards_weights=shards > 1)
    devices = keras.distribution.list_devices()
    if (copies or len(devices) // shards) * shards != len(devices):
        named = {name: size for name, size in given.items() if size > 1}
        named |= {"data": copies} if copies else {}
        raise ValueError(
            f"{' times '.join(named)} is {math.prod(named.values())}, but must "
            f"{'equal' if copies else 'divide'} the {len(devices)} devices."
        )
    if shards > 1:
        mesh = DeviceMesh((len(devices) // shards, *sizes), [*BATCH_AXES, "tensor"], devices)
        keras.distribution.set_distribution(Sharded(layout_map=LayoutMap(mesh)))
    elif len(devices) > 1:
        keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))


def layout_map(mesh: DeviceMesh, axis: str = "model") -> LayoutMap:
    """Tensor parallelism for any family, for a `ModelParallel` of your own.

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
    for pattern, names in _logical_axes().items():
        layouts[pattern] = tuple(axis if MESH_AXES[name] == "tensor" else None for name in names)
    return layouts


def _logical_axes() -> dict[str, tuple[str, ...]]:
    """By a pattern of variables' paths."""
    return {
        f"(^|.*/){end}": names
        for kind in KINDS.values()
        for end, names in kind.logical_axes.items()
    }


def _is_worth_sharding(variable: keras.Variable) -> bool:
    """Adapters are small. Sharding them or quantized codes makes QLoRA compile for minutes."""
    return len(variable.shape) > 1 and variable.trainable and "lora" not in variable.path.split("/")


class Sharded(ModelParallel):
    """Lays out each variable by its logical axes. Keras gives an optimizer's state the same."""

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.device_mesh.axis_names, self.device_mesh.shape, strict=True))

    @property
    def num_model_replicas(self) -> int:
        """Keras' name for the number of parts of a batch."""
        return math.prod(self.sizes[axis] for axis in BATCH_AXES)

    def get_data_layout(self, data_shape: Sequence[int]) -> TensorLayout:
        return _Layout([BATCH_AXES, *[()] * (len(data_shape) - 1)], self.device_mesh)

    def get_variable_layout(self, variable: keras.Variable) -> TensorLayout:
        if any((inherited := super().get_variable_layout(variable)).axes):
            return inherited
        shape, sizes = variable.shape, self.sizes
        matches = (v for k, v in _logical_axes().items() if re.fullmatch(k, variable.path))
        names = next((names for names in matches if len(names) == len(shape)), ())
        wanted = [MESH_AXES[name] for name in names] or [""] * len(shape)
        split = [[axis] if axis in ("tensor", "experts") else [] for axis in wanted]

        def divides(index: int, *more: str) -> bool:
            return shape[index] % math.prod(sizes[axis] for axis in (*split[index], *more)) == 0

        for index, name in enumerate(names):
            if not divides(index):
                raise ValueError(
                    f"{sizes[wanted[index]]} devices cannot divide the {name} axis of "
                    f"{variable.path}, whose size is {shape[index]}."
                )
        # FSDP gathers a weight before using it, so any axis will do if its own does not divide.
        fitting = [index for index in range(len(shape)) if divides(index, "fsdp")]
        if fitting and _is_worth_sharding(variable):
            split[max(fitting, key=lambda i: (wanted[i] == "fsdp", shape[i]))].append("fsdp")
        return _Layout(split, self.device_mesh)


class _Layout(TensorLayout):
    """One axis of a tensor may be split along several of the mesh's, which Keras' own refuses."""

    def __init__(self, split: Sequence[Sequence[str]], mesh: DeviceMesh) -> None:
        super().__init__([None] * len(split), mesh)
        self.split = split

    @property
    def axes(self) -> tuple[tuple[str, ...] | None, ...]:
        return tuple(tuple(own) or None for own in self.split)
