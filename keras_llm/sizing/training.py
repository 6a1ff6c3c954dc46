"""The memory that one training step needs."""

from dataclasses import dataclass

from keras_llm.architecture import Architecture, Block, Norm
from keras_llm.architecture.parameters import count_parameters, weights
from keras_llm.architecture.quantization import SCALED
from keras_llm.architecture.sharding import BATCH_AXES, Mesh, devices_in, held_by_device
from keras_llm.checkpoints.table import weight_table
from keras_llm.families import ModelConfig
from keras_llm.sizing.counts import stored_bytes
from keras_llm.utils.units import size_of

LORA_RANK = 16
LOGITS_AT_ONCE = 2**25  # the loss takes as many tokens at a time as have this many logits


@dataclass(frozen=True)
class TrainingMemory:
    """Bytes. `attention` is the part that a fused attention kernel does not need."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    attention: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def lora_parameters(config: ModelConfig, rank: int) -> int:
    """There is an adapter for each of a checkpoint's tensors."""
    table = weight_table(config.architecture, config.family.tensors)
    return sum(
        rank * sum(link.shape) for weight, links in table if weight.adapted for link in links
    )


def training_memory(
    config: ModelConfig,
    length: int,
    batch_size: int,
    dtype: str,
    remat: bool,
    lora_rank: int | None = None,
    quantized_bytes: int = 0,
    mesh: Mesh | None = None,
) -> TrainingMemory:
    """With AdamW. What is trained is float32; activations and frozen weights are `dtype`.

    If the model is in `quantized_bytes`, about as much as its head is dequantized at any time.
    With a `mesh`, it is the memory of one device.
    """
    architecture, mesh = config.architecture, mesh or {}
    table = [weight for weight in weights(architecture) if weight.learned]
    parameters = count_parameters(architecture)
    held = held_by_device(table, mesh) if mesh else parameters
    compute = "float32" if dtype == "float32" else "bfloat16"
    trained = lora_parameters(config, lora_rank) if lora_rank else held
    if not lora_rank:
        frozen = 0
    elif quantized_bytes:
        head = architecture.vocab_size * architecture.hidden_size
        frozen = quantized_bytes + size_of(head, compute)
    else:  # quantized matrices stay whole on each device
        own = parameters if dtype in SCALED else held
        frozen = stored_bytes(architecture, dtype) * own // parameters
    gathered = 0  # the largest matrix, while it is used
    if mesh.get("fsdp", 1) > 1:
        shapes = {weight.shape: weight for weight in table}.values()
        gathered = size_of(max(held_by_device([w], {**mesh, "fsdp": 1}) for w in shapes), compute)
    rows, tensor = batch_size // devices_in(BATCH_AXES, mesh), mesh.get("tensor", 1)
    kept = _kept_for_gradients(architecture, rows, length, tensor, compute, remat)
    return TrainingMemory(4 * trained + frozen + gathered, 4 * trained, 8 * trained, *kept)


def _kept_for_gradients(
    architecture: Architecture, rows: int, length: int, tensor: int, dtype: str, remat: bool
) -> tuple[int, int]:
    """The bytes of the activations, and of attention's scores."""
    tokens, width, blocks = rows * length, architecture.hidden_size, architecture.blocks
    streams = 2 * (architecture.stream_width - width)  # as they are predicted, and corrected
    kept = [size_of(tokens * (_kept_per_token(b, width, tensor) + streams), dtype) for b in blocks]
    per_score = 4 + size_of(1, dtype)  # before the softmax, and after it
    scores = [sum(body.scores(length) for body in block.bodies) for block in blocks]
    scores = [per_score * tokens * count // tensor for count in scores]
    loss = 2 * 4 * min(tokens * architecture.vocab_size, LOGITS_AT_ONCE)  # logits, and gradients
    if not remat:
        return sum(kept) + loss, sum(scores)
    # Each block's input, and the inside of the loss or of one block at a time.
    inputs = size_of(tokens * len(blocks) * architecture.stream_width, dtype)
    return inputs + max(*kept, loss), max(scores)


def _kept_per_token(block: Block, width: int, tensor: int) -> int:
    """Each branch keeps its input, before and after a norm, and the input of a norm after it."""
    norms = sum(
        1 + bool(branch.after) + isinstance(branch.before, Norm) for branch in block.branches
    )
    return norms * width + sum(body.activations(width) for body in block.bodies) // tensor
