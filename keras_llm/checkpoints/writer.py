"""Writes weights as sharded safetensors, holding one shard at a time. No Keras is imported."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors
from safetensors.numpy import save_file

from keras_llm.architecture import Weight
from keras_llm.checkpoints.quantized import mxfp4
from keras_llm.checkpoints.table import HEAD, SCORE, Link, tower_table, weight_table
from keras_llm.checkpoints.tensors import INDEX, SINGLE, shard_names
from keras_llm.families import ModelConfig
from keras_llm.families.vision.config import VisionConfig
from keras_llm.quantization import QuantizedRows
from keras_llm.utils.files import peek_json, write_json
from keras_llm.utils.progress import if_slow


def checkpoint_files(folder: Path) -> list[Path]:
    """The files of a checkpoint in `folder`, without its tokenizer's. Empty if it has none."""
    weights = [name for name in (SINGLE, INDEX) if (folder / name).is_file()]
    if not weights or "model_type" not in peek_json(folder / "config.json"):
        return []
    with contextlib.suppress(OSError, ValueError):
        weights += [name for name in shard_names(folder / INDEX) if name.endswith(".safetensors")]
    return [folder / name for name in ("config.json", "generation_config.json", *weights)]


def write_file(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    path.touch()
    usual = path.stat().st_mode  # safetensors would let nobody else read the file
    try:
        # safetensors writes an array's memory as it lies, whatever its strides.
        save_file({name: np.asarray(t, order="C") for name, t in tensors.items()}, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"The weights could not be written: {error}") from error
    path.chmod(usual)


def _tensors_of(
    value: np.ndarray | QuantizedRows, links: list[Link]
) -> Iterator[tuple[str, np.ndarray]]:
    for link in links:
        if isinstance(value, list):
            yield from mxfp4.as_tensors(link, value).items()
        else:
            yield link.name, np.asarray(link.in_their_order(link.view(value), link.axis), order="C")


def write_tensors(
    folder: Path,
    config: ModelConfig,
    read: Callable[[Weight], np.ndarray | QuantizedRows],
    shard_bytes: int,
    score: np.ndarray | None = None,
    vision: VisionConfig | None = None,
) -> None:
    names, of_tower = config.family.tensors, ""
    if vision:
        of_tower, prefix, of_head = vision.family.tensors.prefixes
        stacked = names.stacked_experts or vision.family.stacks_experts
        names = replace(names, prefix=prefix, head=of_head + names.head, stacked_experts=stacked)
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {} if score is None else {SCORE: score}
    held |= {names.prefix + k: v for k, v in names.constants(config.architecture).items()}
    size = total = sum(tensor.nbytes for tensor in held.values())

    def flush() -> None:
        write_file(folder / str(len(shards)), held, {"format": "pt"})
        shards.append(list(held))
        held.clear()

    table = [*weight_table(config.architecture, names), *(tower_table(vision) if vision else ())]
    for weight, links in if_slow(table, "Writing", "weight"):
        for name, tensor in _tensors_of(read(weight), links):
            if held and size + tensor.nbytes > shard_bytes:
                flush()
                size = 0
            prefix = of_tower if weight.component == "vision" else names.prefix
            held[names.head if name == HEAD else prefix + name] = tensor
            size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()

    if len(shards) == 1:
        (folder / "0").rename(folder / SINGLE)
        return
    weight_map: dict[str, str] = {}
    for index, shard in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        weight_map |= dict.fromkeys(shard, file)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
