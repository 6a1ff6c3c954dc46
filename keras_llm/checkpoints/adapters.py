"""LoRA adapters in PEFT's format. No Keras is imported."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_llm.checkpoints.table import HEAD, PREFIX, Link, weight_table
from keras_llm.checkpoints.tensors import DTYPES, read_header
from keras_llm.checkpoints.writer import write_file
from keras_llm.families import ModelConfig
from keras_llm.families.config import Config
from keras_llm.files import read_json, staged, write_json
from keras_llm.source import Source

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Each would make the result something other than `W + scale * B A`.
_UNSUPPORTED = (
    "use_dora lora_bias modules_to_save target_parameters trainable_token_indices "
    "layer_replication alora_invocation_tokens use_qalora"
).split()


@dataclass(frozen=True)
class Pair:
    """`a` is [rank, in] and `b` [out, rank]."""

    a: np.ndarray
    b: np.ndarray
    scale: float


Adapter = dict[str, Pair]  # by the name of the checkpoint's tensor that each changes


def merged(value: np.ndarray, links: Iterable[Link], adapter: Adapter) -> np.ndarray:
    """A weight with the adapter added, in float32; or the weight itself, if that is untouched."""
    if not (touched := [link for link in links if link.name in adapter]):
        return value
    value = value.astype("float32")
    for link in touched:
        pair = adapter[link.name]
        value[link.region] += pair.a.T @ pair.b.T * pair.scale
    return value


def write_adapter(folder: Path, adapter: Adapter, config: ModelConfig, base: str | None) -> None:
    names, tensors = config.family.tensors, {}
    modules = [names.prefix + name.removesuffix(".weight") for name in adapter]
    for module, pair in zip(modules, adapter.values(), strict=True):
        tensors[f"base_model.model.{module}.lora_A.weight"] = np.ascontiguousarray(pair.a)
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.ascontiguousarray(pair.b)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": len(pair.a),
        "lora_alpha": pair.scale * len(pair.a),
        "fan_in_fan_out": names.conv1d,
        # A pattern, because PEFT would take a listed gate_proj to mean the experts' too.
        "target_modules": "|".join(map(re.escape, modules)),
    }
    with staged(folder) as new:
        write_file(new / WEIGHTS, tensors, {"format": "pt"})
        write_json(new / CONFIG, settings)


def read_adapter(source: Source, config: ModelConfig) -> Adapter:
    """Every tensor is checked against the model before any is used."""
    source.fetch([WEIGHTS], required=True)
    path = source.folder / WEIGHTS
    if not path.is_file():
        source.refuse_other_formats(source.file_names())
        raise FileNotFoundError(f"{source.name} has no {WEIGHTS}.")
    settings = Config(read_json(source.folder / CONFIG), {"lora_alpha": 8}, f"{CONFIG}: ")
    settings.choice("peft_type", ["LORA"])
    settings.choice("bias", ["none", None])
    settings.choice("init_lora_weights", [True, False, None, "gaussian", "eva", "orthogonal"])
    for name in _UNSUPPORTED:
        settings.choice(name, [None, False, []])

    sizes = {
        link.name: link.shape if link.transposed else link.shape[::-1]  # [out, in]
        for weight, links in weight_table(config.architecture, config.family.tensors)
        for link in links
        if weight.path.endswith(".kernel") or link.name == HEAD
    }
    halves: dict[str, dict[str, np.ndarray]] = {}
    for tensor in read_header(path):
        match = re.fullmatch(r"base_model\.model\.(.*)\.lora_([AB])\.weight", tensor.name)
        if (
            not match
            or f"{PREFIX.sub('', match[1])}.weight" not in sizes
            or tensor.dtype not in DTYPES
        ):
            raise ValueError(
                f"{path} holds {tensor.name}, which adapts no projection of this model."
            )
        halves.setdefault(match[1], {})[match[2]] = tensor.read().astype("float32")

    adapter = {}
    for module, found in halves.items():
        name, shapes = f"{PREFIX.sub('', module)}.weight", {k: v.shape for k, v in found.items()}
        (outputs, inputs), rank = sizes[name], len(found.get("A", ()))
        if not rank or shapes != {"A": (rank, inputs), "B": (outputs, rank)}:
            raise ValueError(
                f"{path} has the shapes {shapes} for {module}, which maps {inputs} channels to "
                f"{outputs}. It is another model's adapter."
            )
        divisor = rank**0.5 if settings.flag("use_rslora") else rank
        adapter[name] = Pair(found["A"], found["B"], _alpha(settings, module) / divisor)
    return adapter


def _alpha(settings: Config, module: str) -> float:
    exceptions = Config(settings.section("alpha_pattern"), {}, f"{CONFIG}: alpha_pattern.")
    matching = [key for key in exceptions.fields if re.match(rf"(.*\.)?({key})$", module)]
    return exceptions.number(matching[0]) if matching else settings.number("lora_alpha")
