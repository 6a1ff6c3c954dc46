"""`VisionFamily` and `TowerNames`: what each file of this folder declares."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_llm.architecture.vision import TOWER, Tower
from keras_llm.utils.fields import Config
from keras_llm.vision.processor import ImageProcessor

Fields = dict[str, Any]


@dataclass(frozen=True)
class TowerNames:
    """How a family's checkpoints name the tower's tensors, after any `model.`.

    Attributes:
        renames: Regular expressions and their replacements, applied in order to our paths.
        prefixes: Of the tower's names, the text model's and its head's, as they are published.
        modules: Beginnings of names, and what transformers makes of them when it loads.
        module_prefix: What precedes the tower's modules in transformers, and so in an adapter.
        by_input: A word in the names of kernels that are stored [in, out].
        orders: As in `TensorNames`.
    """

    renames: Mapping[str, str]
    prefixes: tuple[str, str, str] = ("model.", "model.language_model.", "")
    modules: Mapping[str, str] = field(default_factory=dict)
    module_prefix: str = "model."
    by_input: str | None = None
    orders: Callable[[Tower], Mapping[str, np.ndarray]] = lambda tower: {}

    def name_of(self, path: str) -> str:
        name = path.removeprefix(f"{TOWER}.")
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def module_of(self, name: str) -> str:
        for published, module in self.modules.items():
            if name.startswith(published):
                return module + name.removeprefix(published)
        return name


@dataclass(frozen=True)
class VisionFamily:
    """One multimodal `model_type`.

    Attributes:
        transformers_class: The class that transformers loads the whole model with.
        defaults: The values of omitted fields, at the top of config.json.
        tower: Turns the top of config.json, and the text model's config, into dials.
        processor: Makes the preprocessing from those two, the image processor's settings and the
            tower.
        settings: The image processor's as published, for a checkpoint that has none.
        nested: Gives config.json a `text_config` that one of our text families reads.
        text_type: What transformers calls that text model, if we have another name for it.
        text_module: Its path in transformers, and so in an adapter.
        stacks_experts: transformers reads its text model's experts only as stacks.
    """

    model_type: str
    transformers_class: str
    defaults: Mapping[str, Any]
    tower: Callable[[Config, Config], Tower]
    processor: Callable[[Config, Config, Config, Tower], ImageProcessor]
    settings: Mapping[str, Any]
    tensors: TowerNames
    nested: Callable[[Fields], Fields] = dict
    text_type: str | None = None
    text_module: str = "model.language_model."
    stacks_experts: bool = False
