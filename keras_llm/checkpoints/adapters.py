"""LoRA and DoRA adapters in PEFT's format. No Keras is imported."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_llm.checkpoints.source import Source
from keras_llm.checkpoints.table import (
    AUDIO,
    HEAD,
    PREFIX,
    SCORE,
    VISION,
    Link,
    embedding_link,
    tower_table,
    weight_table,
)
from keras_llm.checkpoints.tensors import DTYPES, read_header
from keras_llm.checkpoints.writer import write_file
from keras_llm.families import ModelConfig
from keras_llm.families.vision import VISION_FAMILIES
from keras_llm.families.vision.config import VisionConfig
from keras_llm.utils.fields import Config
from keras_llm.utils.files import read_json, write_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LABELS = "classifier_config.json"  # ours: PEFT keeps a classifier's head, but not its labels
_UNSUPPORTED = "lora_bias target_parameters layer_replication alora_invocation_tokens use_qalora"
_ROWS = "token_adapter.trainable_tokens_delta"
# How a tensor's name ends, and what it is to the module before that.
_ROLES = {
    **{f"lora_{half}.weight": half for half in "AB"},
    **{f"lora_embedding_{half}": half for half in "AB"},
    **dict.fromkeys(("lora_magnitude_vector", "lora_magnitude_vector.weight"), "magnitude"),
    **dict.fromkeys(("base_layer.weight", "token_adapter.base_layer.weight"), "base"),
    _ROWS: "rows",
    "modules_to_save.weight": "whole",
}
_UNUSED = ".head."  # SigLIP's pooling, which no text model reads
_START = "base_model.model."


@dataclass(frozen=True)
class Change:
    """What an adapter does to one of a checkpoint's tensors, in this order.

    Attributes:
        base: Takes its place.
        rows: Take the place of those of `ids`.
        a: [rank, in], with `b` [out, rank]. It gains `scale * b @ a`.
        magnitude: DoRA's, the length that each output's weights are then given.
        by_input: The tensor is [in, out], as an embedding is.
    """

    a: np.ndarray | None = None
    b: np.ndarray | None = None
    scale: float = 1.0
    base: np.ndarray | None = None
    magnitude: np.ndarray | None = None
    ids: tuple[int, ...] = ()
    rows: np.ndarray | None = None
    by_input: bool = False

    @property
    def height(self) -> int:
        """The rows that an embedding or a head needs for it."""
        return max(0 if self.base is None else len(self.base), max(self.ids, default=-1) + 1)

    def apply(self, tensor: np.ndarray) -> None:
        if self.base is not None:
            (tensor := tensor[: len(self.base)])[...] = self.base
        if self.rows is not None:
            tensor[list(self.ids)] = self.rows
        matrix = tensor.T if self.by_input else tensor
        if self.a is not None and self.b is not None:
            matrix += self.b @ self.a * self.scale
        if self.magnitude is not None:
            matrix *= (self.magnitude / np.linalg.norm(matrix, axis=1))[:, None]


Adapter = dict[str, Change]  # by the name of the checkpoint's tensor


def merged(value: np.ndarray, links: Iterable[Link], adapter: Adapter) -> np.ndarray:
    """A weight with the adapter added, in float32; or the weight itself, if that is untouched."""
    if not (touched := [link for link in links if link.name in adapter]):
        return value
    value = value.astype("float32")
    for link in touched:
        adapter[link.name].apply(tensor := link.in_their_order(link.view(value), link.axis))
        if link.order is not None:
            link.view(value)[...] = link.in_our_order(tensor, link.axis)
    return value


def adapter_files(folder: Path) -> list[Path]:
    names = (CONFIG, WEIGHTS, LABELS, "generation_config.json")
    return [folder / name for name in names] if (folder / CONFIG).is_file() else []


def write_adapter(
    folder: Path,
    adapter: Adapter,
    config: ModelConfig,
    base: dict[str, Any],
    wrapper: str | None,
    score: np.ndarray | None = None,
) -> None:
    """`base` names the checkpoint that it is for. A multimodal `wrapper` has longer names."""
    names, tensors = config.family.tensors, dict[str, Any]()
    prefix, whole = names.module_prefix or names.prefix, VISION_FAMILIES.get(wrapper or "")
    if wrapper:
        prefix = whole.text_module if whole else "model.language_model."
    pairs, indices = {}, {}
    for name, change in adapter.items():
        module = names.head if name == HEAD else prefix + name
        if whole and VISION.match(name):
            module = whole.tensors.module_prefix + whole.tensors.module_of(name)
        module = module.removesuffix(".weight")
        if change.a is None or change.b is None:
            tensors[f"{_START}{module}.{_ROWS}"], indices[module] = change.rows, list(change.ids)
            continue
        tensors |= {
            f"{_START}{module}.lora_A.weight": change.a,
            f"{_START}{module}.lora_B.weight": change.b,
        }
        pairs[module], rank, scale = change, len(change.a), change.scale
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None,
        **base,
        "r": rank,
        "lora_alpha": scale * rank,
        "fan_in_fan_out": names.conv1d,
        # A pattern, because PEFT would take a listed gate_proj to mean the experts' too.
        "target_modules": "|".join(map(re.escape, pairs)),
    }
    if indices:
        settings["trainable_token_indices"] = indices
    if score is not None:
        tensors[_START + SCORE] = score
        settings |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    write_file(folder / WEIGHTS, tensors, {"format": "pt"})
    write_json(folder / CONFIG, settings)


def read_settings(source: Source) -> Config:
    source.fetch([WEIGHTS], required=True)
    if not (source.folder / WEIGHTS).is_file():
        source.refuse_other_formats(source.file_names())
        raise FileNotFoundError(f"{source.name} has no {WEIGHTS}.")
    settings = Config(read_json(source.folder / CONFIG), {"lora_alpha": 8}, f"{CONFIG}: ")
    settings.choice("peft_type", ["LORA"])
    settings.choice("bias", ["none", None])
    settings.choice("init_lora_weights", [True, False, None, "gaussian", "eva", "orthogonal"])
    for name in _UNSUPPORTED.split():
        settings.choice(name, [None, False, []])
    return settings


def read_adapter(
    source: Source, config: ModelConfig, vision: VisionConfig | None = None
) -> Adapter:
    """Every tensor is checked against the model before any is used."""
    settings, path = read_settings(source), source.folder / WEIGHTS
    a, names = config.architecture, config.family.tensors
    embedding = embedding_link(a, names)
    shapes, by_input = {HEAD: embedding.shape}, {embedding.name: True}
    tower = list(tower_table(vision)) if vision else []
    in_tower = {link.name: link.name for _, links in tower for link in links}
    if vision:
        in_tower |= {vision.family.tensors.module_of(name): name for name in in_tower}
    for weight, links in (*weight_table(a, names), *tower):
        shapes |= {link.name: link.shape for link in links}
        by_input |= {link.name: not link.transposed for link in links if weight.transposed}
    by_input[HEAD] = False
    adapter, shared = Adapter(), None
    for name, (module, found) in _modules(path, names.head, in_tower).items():
        if name == SCORE and not a.headless:
            settings.refuse("modules_to_save", "without a score, but for a keras_llm.Classifier")
        if name == SCORE:
            shapes[SCORE], by_input[SCORE] = (len(found.get("whole", ())), a.hidden_size), False
        if name not in (shapes if found.keys() == {"whole"} else by_input):
            raise ValueError(f"{path} holds {module}, which adapts no part of this model.")
        rank = len(found.get("A", ()))
        change = Change(
            found.get("A"),
            found.get("B"),
            _alpha(settings, module) / max(rank**0.5 if settings.flag("use_rslora") else rank, 1),
            found.get("whole", found.get("base")),
            found.get("magnitude"),
            _token_ids(settings, module) if "rows" in found else (),
            found.get("rows"),
            by_input.get(name, False),
        )
        shape = shapes[name]
        if name in (HEAD, embedding.name):  # it may have been resized
            shape = (max(shape[0] if change.base is None else 0, change.height), shape[1])
            shared = found.get("base", shared)
        given = {role: array.shape for role, array in found.items()}
        if given != _shapes(found, shape, change):
            raise ValueError(
                f"{path} has the shapes {given} for {module}, whose weight is {list(shape)}. It "
                "is another model's adapter."
            )
        adapter[name] = change
    if a.tied:
        adapter = _of_tied(adapter, embedding.name, shared)
    return {name: change for name, change in adapter.items() if name != HEAD or not a.headless}


def _shapes(found: dict[str, np.ndarray], shape: tuple[int, ...], change: Change) -> dict[str, Any]:
    """Those that a module's tensors have to have."""
    wanted: dict[str, Any] = dict.fromkeys(found.keys() & {"base", "whole"}, shape)
    if found.keys() & {"A", "B", "magnitude"}:
        (outputs, inputs), rank = shape[:: -1 if change.by_input else 1], len(found.get("A", ()))
        wanted |= {"A": (rank, inputs), "B": (outputs, rank)}
        wanted |= {"magnitude": (outputs,)} if "magnitude" in found else {}
    return wanted | {"rows": (len(change.ids), shape[-1])} if "rows" in found else wanted


def _of_tied(adapter: Adapter, embedding: str, base: np.ndarray | None) -> Adapter:
    """A tied embedding and head share `base` and trained rows, but not their LoRA matrices."""
    first, last = (adapter.get(name, Change()) for name in (embedding, HEAD))
    trained = first if first.ids else last
    first, last = (
        replace(
            one, base=base if one.base is None else one.base, ids=trained.ids, rows=trained.rows
        )
        for one in (first, last)
    )
    others = {name: change for name, change in adapter.items() if name not in (embedding, HEAD)}
    if first.a is None and last.a is None and np.array_equal(first.base, last.base):  # type: ignore[arg-type]
        return others | {embedding: first} if first.height else others
    return others | {embedding: first, HEAD: last}


def _token_ids(settings: Config, module: str) -> tuple[int, ...]:
    listed = settings.get(name := "trainable_token_indices")
    if isinstance(listed, dict):  # a tied head has the embedding's
        listed = next(
            (v for k, v in listed.items() if module.endswith(k)), [*listed.values(), None][0]
        )
    own = Config({name: listed}, {}, settings.prefix)
    return tuple(each.count(key, least=0, most=2**21) for key, each in own.entries(name))


def _modules(
    path: Path, head: str, in_tower: dict[str, str]
) -> dict[str, tuple[str, dict[str, np.ndarray]]]:
    """By the name of the tensor that it changes: each module, and its tensors by their roles.

    `in_tower` has that name for each spelling of a tower's, if the model has a tower.
    """
    modules: dict[str, tuple[str, dict[str, np.ndarray]]] = {}
    skipped = 0
    for tensor in read_header(path):
        stored = tensor.name.removeprefix(_START)
        if stored.endswith(".original_module.weight"):  # of a resized model, and since replaced
            continue
        ending = max((end for end in _ROLES if stored.endswith(f".{end}")), key=len, default=None)
        module = stored.removesuffix(f".{ending or 'weight'}")
        name = PREFIX.sub("", f"{module}.weight" if ending else stored).replace(head, HEAD)
        name = in_tower.get(name, name)
        if AUDIO.match(name) or (VISION.match(name) and (not in_tower or _UNUSED in name)):
            skipped += 1
            continue
        if stored == tensor.name or tensor.dtype not in DTYPES or not tensor.shape:
            raise ValueError(f"{path} holds {tensor.name}, which adapts no part of this model.")
        found = modules.setdefault(name, (module, {}))[1]
        found[_ROLES[ending] if ending else "whole"] = tensor.read().astype("float32")
    if not modules:
        raise ValueError(f"{path} holds nothing for the text model.")
    if skipped:
        warnings.warn(f"{path}: {skipped} vision and audio tensors are skipped.", stacklevel=2)
    return modules


def _alpha(settings: Config, module: str) -> float:
    exceptions = Config(settings.section("alpha_pattern"), {}, f"{CONFIG}: alpha_pattern.")
    matching = [key for key in exceptions.fields if re.match(rf"(.*\.)?({key})$", module)]
    return exceptions.number(matching[0]) if matching else settings.number("lora_alpha")
