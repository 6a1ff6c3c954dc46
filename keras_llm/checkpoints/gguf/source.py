"""A model in GGUF files, on the disk or on the Hub. Its config and tokenizer are in the header."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_llm.checkpoints import tags
from keras_llm.checkpoints.gguf import defaults, embedding, ollama, rope
from keras_llm.checkpoints.gguf.described import Described
from keras_llm.checkpoints.gguf.fields import config_of
from keras_llm.checkpoints.gguf.header import Header, Tensor, parse_header, read_header
from keras_llm.checkpoints.gguf.kinds import kind_named
from keras_llm.checkpoints.gguf.mmproj.fields import vision_of
from keras_llm.checkpoints.gguf.mmproj.reader import MmprojWeights, mmproj_among
from keras_llm.checkpoints.gguf.reader import GgufCheckpoint
from keras_llm.checkpoints.hub import Repository
from keras_llm.checkpoints.source import Source, warn_of_revision
from keras_llm.families import ModelConfig
from keras_llm.families.vision.config import VisionConfig

if TYPE_CHECKING:
    from keras_llm.checkpoints.gguf.vocabulary.reading import Vocabulary
    from keras_llm.text import Tokenizer

_MOST_DIVISORS = 2**12


class GgufSource(Source):
    """`place` is a file, or with a `tag` a folder or a repository."""

    def __init__(
        self,
        place: str | os.PathLike[str],
        tag: str | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
    ) -> None:
        self.place, self.revision, self.token = os.fspath(place), revision, token
        self.name = f"{self.place}:{tag}" if tag else self.place
        path = Path(place).expanduser()
        self.hub = Repository(self.place, revision, token) if tag and not path.exists() else None
        if not self.hub:
            warn_of_revision(self.name, revision)
        if tag:
            first = self._tagged(path, tag)
        elif not path.exists():
            raise FileNotFoundError(f"{self.name} does not exist.")
        else:
            path, first = path.parent, path.name
        self.folder, self.files = path, tags.shards_of(first)
        self.downloads = True  # sizing a model turns this off

    def _tagged(self, folder: Path, tag: str) -> str:
        inside = (file.relative_to(folder).as_posix() for file in folder.glob("**/*.gguf"))
        try:
            return tags.tagged(self.place, self.hub.files() if self.hub else inside, tag)
        except FileNotFoundError:
            if self.hub and self.hub.listing is None:
                raise self.hub.not_cached(self.name) from None
            raise

    def holds(self, name: str) -> bool:
        return False

    def weight_bytes(self) -> int:
        return sum(tensor.rows * tensor.row_bytes for tensor in self._header.tensors.values())

    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.files]

    @functools.cached_property
    def _header(self) -> Header:
        with self._named():
            return ollama.as_llama_cpp(self._as_written)

    @functools.cached_property
    def _as_written(self) -> Header:
        settings, tensors = dict[str, Any](), dict[str, Tensor]()
        for index, name in enumerate(self.files):
            header = self._header_of(name)
            settings = settings if index else header.settings
            count, place = (header.settings.get(f"split.{key}") for key in ("count", "no"))
            if (str(count or 1), str(place or 0)) != (str(len(self.files)), str(index)):
                raise ValueError(
                    f"{name} is not part {index + 1} of {len(self.files)}. The parts of a split "
                    "file need the names that they were written with: NAME-00001-of-00003.gguf."
                )
            tensors |= header.tensors
        return Header(settings, tensors)

    def _header_of(self, name: str, downloads: bool = True) -> Header:
        if not self.hub:
            if not (self.folder / name).is_file():
                raise FileNotFoundError(f"{self.folder / name} is missing. Download every part.")
            return read_header((self.folder / name).absolute())  # it may be read much later
        if not ((downloads and self.downloads) or self.hub.is_cached(name)):
            with self.hub.stream(name) as (chunks, size):
                return parse_header(chunks, Path(name), size)
        if not (path := self.hub.download(name)):
            raise FileNotFoundError(f"{self.name} has no {name}.")
        return read_header(path)

    @contextmanager
    def _named(self) -> Iterator[None]:
        self._as_written  # noqa: B018 (its errors name the file themselves)
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.name}: {str(error).removeprefix(f'{self.name}: ')}") from error

    @functools.cached_property
    def _described(self) -> Described:
        settings, tensors = self._header
        if str(settings.get("general.type")) == "adapter":
            raise ValueError("it is an adapter. Merge it into its model with llama-export-lora.")
        kind = kind_named(settings.get("general.architecture"))
        if rotated := next((key for key in settings if ".hadamard." in key), None):
            raise ValueError(f"{rotated} is not supported.")
        prefix = f"{kind.name}."
        own = {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}
        named = (tensors.get(name) for name in (rope.DIVISORS, rope.SHORT, rope.LONG))
        divisors = {one.name: _divisors(one) for one in named if one and self.downloads}
        return Described(kind, own, {name: one.shape for name, one in tensors.items()}, divisors)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        from keras_llm.checkpoints.gguf.vocabulary.reading import Vocabulary  # sizing does without

        return Vocabulary(self._header.settings)

    def config(self) -> ModelConfig:
        with self._named():
            vocabulary, file = self._vocabulary, self._described
            ids: dict[str, Any] = {"eos_token_id": vocabulary.end_ids() or None}
            ids |= {
                "bos_token_id": vocabulary.id_of("bos"),
                "pad_token_id": vocabulary.id_of("padding"),
            }
            config = config_of(file, ids)
            if unknown := file.settings.unread():
                raise ValueError(
                    f"the setting {file.kind.name}.{unknown[0]} is not known, and may change the "
                    "model's results. A newer keras_llm may know it."
                )
        return config

    def tokenizer(self) -> Tokenizer | None:
        with self._named():
            return self._vocabulary.tokenizer()

    @functools.cached_property
    def _mmproj(self) -> tuple[str, Header] | None:
        """On the Hub, only its header is fetched until an image comes."""
        names = self.hub.files() if self.hub else [file.name for file in self.folder.glob("*.gguf")]
        name = mmproj_among(names, self.files[0])
        return (name, self._header_of(name, downloads=False)) if name else None

    def vision(self, config: ModelConfig) -> VisionConfig | None:
        if not self._mmproj or not self._mmproj[1].settings.get("clip.has_vision_encoder"):
            return None
        name, (settings, tensors) = self._mmproj
        tokens = self._header.settings.get("tokenizer.ggml.tokens") or []
        shapes = {key: tensor.shape for key, tensor in tensors.items()}
        try:
            return vision_of(
                settings, shapes, config, lambda t: tokens.index(t) if t in tokens else None
            )
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error

    def tower(self, vision: VisionConfig) -> MmprojWeights:
        assert self._mmproj
        name, header = self._mmproj
        return MmprojWeights(
            name, vision, header, lambda: self._header_of(name) if self.hub else header
        )

    def generation_config(self) -> dict[str, Any]:
        return defaults.generation_config_of(self._header.settings)

    def embedding_recipe(self) -> dict[str, Any] | None:
        with self._named():
            return embedding.recipe_of(self._described.settings, self._header.settings)

    def checkpoint(self, config: ModelConfig) -> GgufCheckpoint:
        if any(name.startswith(ollama.OTHER_MODALITY) for name in self._as_written.tensors):
            message = "is multimodal. Only its text model is loaded: a tower needs an mmproj file."
            warnings.warn(f"{self.name} {message}", stacklevel=2)
        return GgufCheckpoint(self.name, self._described.kind, config, self._header.tensors)


def _divisors(tensor: Tensor) -> np.ndarray:
    fits = tensor.type == "F32" and len(tensor.shape) == 1 and tensor.shape[0] <= _MOST_DIVISORS
    if not fits or not ((values := tensor.read()) > 0).all() or not np.isfinite(values).all():
        raise ValueError(f"{tensor.name} is damaged.")
    return values
