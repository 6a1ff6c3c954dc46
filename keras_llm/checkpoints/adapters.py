"""LoRA adapters in PEFT's format. No Keras is imported."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_llm.checkpoints.source import Source
from keras_llm.checkpoints.table import (
    HEAD,
    OTHER_MODALITY,
    PREFIX,
    SCORE,
    Link,
    embedding_link,
    weight_table,
)
from keras_llm.checkpoints.tensors import DTYPES, read_header
from keras_llm.checkpoints.writer import write_file
from keras_llm.families import ModelConfig
from keras_llm.support.fields import Config
from keras_llm.support.files import peek_json, read_json, write_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LABELS = "classifier_config.json"  # ours: PEFT keeps a classifier's head, but not its labels
# Each would make the result something other than `W + scale * B A`.
_UNSUPPORTED = (
    "use_dora lora_bias target_parameters trainable_token_indices "
    "layer_replication alora_invocation_tokens use_qalora"
).split()
_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>.*?)(\.lora_(?P<half>[AB])|\.base_layer)?\.weight"
)
_NOTHING = np.zeros((0, 0), "float32")


@dataclass(frozen=True)
class Pair:
    """`a` is [rank, in] and `b` [out, rank]. They add to `base`, or else to the model's tensor."""

    a: np.ndarray
    b: np.ndarray
    scale: float
    base: np.ndarray | None = None


Adapter = dict[str, Pair]  # by the name of the checkpoint's tensor that each changes


def merged(value: np.ndarray, links: Iterable[Link], adapter: Adapter) -> np.ndarray:
    """A weight with the adapter added, in float32; or the weight itself, if that is untouched."""
    if not (touched := [link for link in links if link.name in adapter]):
        return value
    value = value.astype("float32")
    for link in touched:
        pair = adapter[link.name]
        if pair.base is not None:
            link.view(value)[...] = pair.base
        if len(pair.a):
            value[link.region] += pair.a.T @ link.in_our_order(pair.b, 0).T * pair.scale
    return value


def adapter_files(folder: Path) -> list[Path]:
    names = (CONFIG, WEIGHTS, LABELS, "generation_config.json")
    return [folder / name for name in names] if (folder / CONFIG).is_file() else []


def paths_read(source: object) -> list[Path]:
    """What loading `source` reads on this disk: itself, and the base that an adapter names."""
    if (
        not isinstance(source, str | os.PathLike)
        or not (path := Path(source).expanduser()).exists()
    ):
        return []
    base = peek_json(path / CONFIG).get("base_model_name_or_path")
    return [path, Path(base).expanduser()] if base and isinstance(base, str) else [path]


def write_adapter(
    folder: Path,
    adapter: Adapter,
    config: ModelConfig,
    base: dict[str, Any],
    multimodal: bool,
    score: np.ndarray | None = None,
) -> None:
    """`base` names the checkpoint that it is for. If that is `multimodal`, the names are longer."""
    names, tensors = config.family.tensors, {}
    prefix = names.wrapped_prefix if multimodal else names.module_prefix or names.prefix
    modules = [prefix + name.removesuffix(".weight") for name in adapter]
    for module, pair in zip(modules, adapter.values(), strict=True):
        tensors[f"base_model.model.{module}.lora_A.weight"] = np.ascontiguousarray(pair.a)
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.ascontiguousarray(pair.b)
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None,
        **base,
        "r": len(pair.a),
        "lora_alpha": pair.scale * len(pair.a),
        "fan_in_fan_out": names.conv1d,
        # A pattern, because PEFT would take a listed gate_proj to mean the experts' too.
        "target_modules": "|".join(map(re.escape, modules)),
    }
    if score is not None:
        tensors[f"base_model.model.{SCORE}"] = score
        settings |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    write_file(folder / WEIGHTS, tensors, {"format": "pt"})
    write_json(folder / CONFIG, settings)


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
    architecture, names = config.architecture, config.family.tensors
    whole = set(settings.get("modules_to_save") or ())
    if whole - ({"score", "classifier"} if architecture.headless else set()):
        settings.refuse("modules_to_save", "empty, but for the head of a keras_llm.Classifier")

    embedding = embedding_link(architecture, names)
    sizes = {HEAD: embedding.shape, embedding.name: embedding.shape} | {
        link.name: link.shape if link.transposed else link.shape[::-1]  # [out, in]
        for weight, links in weight_table(architecture, names)
        for link in links
        if weight.path.endswith(".kernel")
    }
    adapter = {}
    for module, found in _modules(path, [*sizes, *[SCORE] * bool(whole)], embedding.name).items():
        name, shapes = f"{PREFIX.sub('', module)}.weight", {k: v.shape for k, v in found.items()}
        sizes[SCORE] = (len(found.get("base", ())), architecture.hidden_size)
        (outputs, inputs), rank = sizes[name], len(found.get("A", ()))
        wanted = {"A": (rank, inputs), "B": (outputs, rank)} if rank else {}
        if shapes != wanted | ({"base": (outputs, inputs)} if "base" in found else {}):
            raise ValueError(
                f"{path} has the shapes {shapes} for {module}, which maps {inputs} channels to "
                f"{outputs}. It is another model's adapter."
            )
        divisor = max(rank**0.5 if settings.flag("use_rslora") else rank, 1)
        a, b = found.get("A", _NOTHING), found.get("B", _NOTHING)
        adapter[name] = Pair(a, b, _alpha(settings, module) / divisor, found.get("base"))
    if architecture.headless:
        adapter.pop(HEAD, None)
    if architecture.tied and HEAD in adapter:  # its base is the embedding, and its pair is not
        if adapter[HEAD].base is not None:
            adapter[embedding.name] = Pair(_NOTHING, _NOTHING, 1, adapter[HEAD].base)
        if not len(adapter[HEAD].a):
            del adapter[HEAD]
    return adapter


def _modules(path: Path, known: Collection[str], embedding: str) -> dict[str, dict[str, Any]]:
    """Each module's "A" and "B". PEFT also saves a head or an embedding whole, as its "base"."""
    modules: dict[str, dict[str, np.ndarray]] = {}
    skipped = 0
    for tensor in read_header(path):
        match = _TENSOR.fullmatch(tensor.name)
        name = PREFIX.sub("", match["module"]) + ".weight" if match else ""
        if OTHER_MODALITY.match(name):
            skipped += 1
            continue
        fits = match and (name != embedding if match["half"] else name in (HEAD, SCORE, embedding))
        if not (match and fits and name in known and tensor.dtype in DTYPES):
            raise ValueError(
                f"{path} holds {tensor.name}, which adapts no projection of this model."
            )
        found = modules.setdefault(match["module"], {})
        found[match["half"] or "base"] = tensor.read().astype("float32")
    if not modules:
        raise ValueError(f"{path} holds nothing for the text model.")
    if skipped:
        warnings.warn(f"{path}: {skipped} vision and audio tensors are skipped.", stacklevel=2)
    return modules


def _alpha(settings: Config, module: str) -> float:
    exceptions = Config(settings.section("alpha_pattern"), {}, f"{CONFIG}: alpha_pattern.")
    matching = [key for key in exceptions.fields if re.match(rf"(.*\.)?({key})$", module)]
    return exceptions.number(matching[0]) if matching else settings.number("lora_alpha")
