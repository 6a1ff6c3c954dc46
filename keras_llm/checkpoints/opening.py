"""From the name that a user gives to the files that it stands for."""

import contextlib
import os
from pathlib import Path
from typing import Any

from keras_llm.checkpoints import adapters
from keras_llm.checkpoints.base import Checkpoint, Weights
from keras_llm.checkpoints.gguf.header import is_gguf
from keras_llm.checkpoints.gguf.source import GgufSource
from keras_llm.checkpoints.hub import could_be_hub_id
from keras_llm.checkpoints.reader import SafetensorsCheckpoint
from keras_llm.checkpoints.source import OTHER_FORMATS, Source
from keras_llm.families import ModelConfig, presets
from keras_llm.families.vision.config import VisionConfig
from keras_llm.utils.files import peek_json, read_json

Name = str | os.PathLike[str]


def gguf_place(name: Name) -> tuple[Name, str | None] | None:
    """The file, or the folder or repository and the tag, if the name is a GGUF model's."""
    place, _, tag = os.fspath(name).rpartition(":")
    path = Path(name).expanduser()
    if tag and len(place) > 1 and not path.exists():  # one letter is a drive
        if Path(place).expanduser().is_dir():
            return place, tag
        if "/" in place and could_be_hub_id(place := place.removeprefix("hf.co/")):
            return place, tag
    return (name, None) if is_gguf(path) else None


def open_source(name: Name, revision: str | None = None, token: str | bool | None = None) -> Source:
    found = gguf_place(name)
    return GgufSource(*found, revision, token) if found else Source(name, revision, token)


def is_keras_or_adapter(
    name: Name, revision: str | None = None, token: str | bool | None = None
) -> bool:
    """Then only loading it whole gives its model."""
    try:
        is_keras = os.fspath(name).endswith(".keras")
        return is_keras or open_source(name, revision, token).holds(adapters.CONFIG)
    except FileNotFoundError:  # an adapter alone. Of anything else, loading says what is wrong
        return True


def open_checkpoint(source: Source, config: ModelConfig) -> Checkpoint:
    if isinstance(source, GgufSource):
        return source.checkpoint(config)
    return SafetensorsCheckpoint(source, config)


def open_tower(source: Source, checkpoint: Checkpoint, vision: VisionConfig) -> Weights:
    if isinstance(source, GgufSource):
        return source.tower(vision)
    assert isinstance(checkpoint, SafetensorsCheckpoint)
    return checkpoint.tower(vision)


def config_fields(name: Name, revision: str | None = None) -> dict[str, Any]:
    """Of a config file, a preset, a folder, a Hub id or a GGUF model. No weights are downloaded."""
    path = Path(name).expanduser()
    if found := gguf_place(name):
        source = GgufSource(*found, revision)
        source.downloads = not source.hub
        config = source.config()
        with contextlib.suppress(ValueError):
            if vision := source.vision(config):
                return vision.around(config.fields)
        return config.fields
    if path.is_file() and path.suffix not in (*OTHER_FORMATS, ".safetensors", ".keras"):
        return read_json(path)
    if presets.is_preset(name) and not path.exists():
        return presets.preset(str(name))
    if not path.exists() and path.suffix == ".json":
        raise FileNotFoundError(f"{path} does not exist.")
    if not path.exists() and len(path.parts) == 1:
        raise FileNotFoundError(
            f"{name} is not a file, a folder or a preset, and a Hub id has the form owner/name. "
            f"The presets are {', '.join(presets.NAMES)}."
        )
    return read_json(Source(name, revision).folder / "config.json")


def paths_read(source: object) -> list[Path]:
    """What loading `source` reads on this disk: itself, and the base that an adapter names."""
    if not isinstance(source, str | os.PathLike):
        return []
    if (found := gguf_place(source)) and Path(found[0]).expanduser().exists():
        return GgufSource(*found).paths()
    if not (path := Path(source).expanduser()).exists():
        return []
    base = peek_json(path / adapters.CONFIG).get("base_model_name_or_path")
    return [path, Path(base).expanduser()] if base and isinstance(base, str) else [path]
