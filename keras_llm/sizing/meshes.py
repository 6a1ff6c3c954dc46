"""Which mesh to train on: the least sharding with which a step fits each device."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from keras_llm.architecture.sharding import BATCH_AXES, Mesh, devices_in
from keras_llm.families import ModelConfig
from keras_llm.sizing.training import TrainingMemory, training_memory

USABLE = 0.9  # of a device's memory. The rest is for the framework and for fragmentation
_WIDEST_TENSOR = 8  # it needs the fast links within one host
_FLAGS = {"fsdp": "--fsdp", "experts": "--expert-parallel", "tensor": "--tensor-parallel"}


@dataclass(frozen=True)
class TrainingPlan:
    """How to train on some devices.

    Attributes:
        mesh: The sizes of `data`, `fsdp`, `experts` and `tensor`.
        remat: Whether it needs gradient checkpointing.
        memory: What one device then holds.
        fits: If False, no mesh does, and this one comes nearest.
    """

    mesh: Mesh
    remat: bool
    memory: TrainingMemory
    fits: bool

    @property
    def flags(self) -> str:
        """For `pretrain`, `finetune` and `dpo`."""
        own = [f"{flag} {self.mesh[axis]}" for axis, flag in _FLAGS.items() if self.mesh[axis] > 1]
        if not own and self.mesh["data"] > 1:
            own = ["--distribute"]
        return " ".join([*own, "--remat"] if self.remat else own)


def plan_training(
    config: ModelConfig,
    devices: int,
    room: int,
    length: int,
    batch_size: int,
    dtype: str,
    lora_rank: int | None = None,
) -> TrainingPlan:
    """`room` is the bytes of one device, and `batch_size` counts the rows on all."""
    plans = []
    choices = product(_meshes(devices, batch_size, config), (False, True))
    for mesh, remat in sorted(choices, key=_cost):
        try:
            memory = training_memory(config, length, batch_size, dtype, remat, lora_rank, mesh=mesh)
        except ValueError:  # the mesh does not divide some weight
            continue
        plans.append(TrainingPlan(mesh, remat, memory, memory.total <= USABLE * room))
        if plans[-1].fits:
            return plans[-1]
    if not plans:
        raise ValueError(
            f"No mesh of {devices} devices divides both this model and {batch_size} rows. Make "
            f"batch_size a multiple of {devices}."
        )
    return min(plans, key=lambda plan: plan.memory.total)


def _meshes(devices: int, batch_size: int, config: ModelConfig) -> Iterator[Mesh]:
    divisors = [size for size in range(1, devices + 1) if devices % size == 0]
    is_sparse = any(hasattr(body, "num_experts") for body in config.architecture.bodies)
    narrow = [size for size in divisors if size <= _WIDEST_TENSOR]
    for fsdp, experts, tensor in product(divisors, divisors if is_sparse else [1], narrow):
        data, rest = divmod(devices, fsdp * experts * tensor)
        mesh = {"data": data, "fsdp": fsdp, "experts": experts, "tensor": tensor}
        if not rest and batch_size % devices_in(BATCH_AXES, mesh) == 0:
            yield mesh


def _cost(choice: tuple[Mesh, bool]) -> tuple[int, ...]:
    """Tensor parallelism waits in every block, remat adds a third, and FSDP moves the weights."""
    mesh, remat = choice
    return mesh["tensor"], remat, -mesh["data"], mesh["fsdp"]
