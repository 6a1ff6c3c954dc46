"""A checkpoint's files, in a folder or on the Hub. Nothing here imports Keras."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_llm.checkpoints.hub import Repository, could_be_hub_id
from keras_llm.checkpoints.tags import tags_among
from keras_llm.families import ModelConfig, read_config
from keras_llm.families.presets import HUB_IDS, is_preset
from keras_llm.families.vision.config import PROCESSOR_FILES, VisionConfig
from keras_llm.utils.files import read_json, read_optional_json
from keras_llm.utils.outputs import recover

if TYPE_CHECKING:
    from keras_llm.text import Tokenizer

_PICKLE = (
    "pickle weights, which can run code when they are read. Load it once with transformers and "
    "call save_pretrained, which writes safetensors."
)
OTHER_FORMATS = {
    ".npz": "weights in MLX's first format. Load a checkpoint in safetensors or GGUF.",
    **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt", ".pkl"), _PICKLE),
}


def _refuse_preset(name: str) -> None:
    if is_preset(name) and name != "gpt2":  # which is an old Hub id too
        weights = HUB_IDS.get(name.lower())
        advice = f"Load {weights}" if weights else "Train it with `pretrain`"
        raise FileNotFoundError(f"{name} is a preset, which has sizes and no weights. {advice}.")


class Source:
    """A folder, or one commit of a Hub repository whose files are downloaded on demand."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        token: str | bool | None = None,
        marker: str = "config.json",
    ) -> None:
        """`marker` is a file that the folder must have."""
        self.name, self.revision, self.token = os.fspath(name), revision, token
        path = Path(name).expanduser()
        self.hub: Repository | None = None
        if isinstance(name, str) and not path.exists() and could_be_hub_id(name):
            _refuse_preset(name)
            self.hub = Repository(name, revision, token)
            if not (file := self.hub.download(marker)):
                self._refuse_untagged(self.hub.files() if marker == "config.json" else [])
                raise FileNotFoundError(f"{self.name} has no {marker}.")
            path = file.parent
        elif not path.exists():
            raise FileNotFoundError(
                f"{self.name} does not exist. Give a checkpoint's folder, a GGUF file or a Hub id "
                "such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        elif path.is_file():
            self.refuse_other_formats([path.name])
            raise ValueError(f"{path} is a file. Give the folder that holds {marker}.")
        else:
            warn_of_revision(name, revision)
            recover(path)
        self.folder = path
        if not (path / marker).is_file():
            self.refuse_other_formats(self.file_names())
            raise FileNotFoundError(f"{path} has no {marker}.")

    def config(self) -> ModelConfig:
        return read_config_file(self.folder / "config.json")

    def vision(self, config: ModelConfig) -> VisionConfig | None:
        """With the image processor's settings."""
        if not (vision := config.vision()):
            return None
        files = {
            name: read_json(self.folder / name) for name in PROCESSOR_FILES if self.holds(name)
        }
        if not files and self.hub and self.hub.is_unreachable():
            raise ValueError(str(self.hub.not_cached("Its image processor")))
        return replace(vision, files=files)

    def tokenizer(self) -> Tokenizer | None:
        from keras_llm.text import declared, tokenizer  # sizing a config does without this import

        named = [n for n in self.file_names() if n.startswith(f"{declared.TEMPLATES}/")]
        self.fetch([*tokenizer.FILES, f"{declared.TEMPLATES}/tool_use.jinja", *named])
        if not tokenizer.has_tokenizer(self.folder):
            self.fetch(tokenizer.FALLBACK_FILES)
        if tokenizer.has_tokenizer(self.folder):
            return tokenizer.Tokenizer.from_folder(self.folder)
        if self.hub and self.hub.is_unreachable():
            raise self.hub.not_cached(f"The tokenizer of {self.name}")
        return None

    def generation_config(self) -> dict[str, Any]:
        self.fetch(["generation_config.json"])
        return read_optional_json(self.folder / "generation_config.json")

    def embedding_recipe(self) -> dict[str, Any] | None:
        """The arguments of an `Embedder`, if the weights' own file has them."""
        return None

    def holds(self, name: str) -> bool:
        self.fetch([name])
        return (self.folder / name).is_file()

    def fetch(self, names: Sequence[str], required: bool = False) -> None:
        """Make sure that `folder` has those of the files that the repository has."""
        for name in names:
            if not self.hub or (self.folder / name).is_file():
                continue
            if self.hub.may_have(name):
                self.hub.download(name)
            elif required and not self.hub.answers:
                raise self.hub.not_cached(f"{name} of {self.name}")

    def file_names(self) -> list[str]:
        return self.hub.files() if self.hub else [path.name for path in self.folder.iterdir()]

    def _refuse_untagged(self, names: Sequence[str]) -> None:
        if tags := tags_among(names):
            usual = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
            raise ValueError(
                f"{self.name} holds GGUF files. Choose one, as in {self.name}:{usual}. It has "
                f"{', '.join(tags)}."
            )

    def refuse_other_formats(self, names: Sequence[str]) -> None:
        self._refuse_untagged(names)
        for name in sorted(names):
            if (problem := OTHER_FORMATS.get(Path(name).suffix)) and name != "training_args.bin":
                raise ValueError(f"{self.name} has no safetensors: {name} holds {problem}")


def warn_of_revision(name: str | os.PathLike[str], revision: str | None) -> None:
    if revision not in (None, "main"):
        warnings.warn(f"{name} is not on the Hub, so revision has no effect.", stacklevel=3)


def read_config_file(path: Path) -> ModelConfig:
    fields = read_json(path)
    try:
        config = read_config(fields)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if config.unknown:
        warnings.warn(
            f"{path}: {config.family.name} has no field {', '.join(config.unknown)}. "
            "It is ignored, as transformers ignores it.",
            stacklevel=2,
        )
    return config
