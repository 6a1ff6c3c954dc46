"""A checkpoint's files, in a folder or on the Hub. Nothing here imports Keras."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_llm.checkpoints.tags import tags_among
from keras_llm.families import ModelConfig, read_config
from keras_llm.support.files import read_json, read_optional_json
from keras_llm.support.outputs import recover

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
        self.name, self.revision, self.token, self.marker = os.fspath(name), revision, token, marker
        path, self.repository = Path(name).expanduser(), self.name
        self.on_hub = isinstance(name, str) and not path.exists() and could_be_hub_id(name)
        if self.on_hub:
            import huggingface_hub  # slow to import, and not needed for a folder

            with self.hub_errors():
                config = huggingface_hub.hf_hub_download(
                    self.name, marker, revision=revision, token=token
                )
            path = Path(config).parent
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

    def tokenizer(self) -> Tokenizer | None:
        from keras_llm.text import declared, tokenizer  # sizing a config does without this import

        named = [n for n in self.file_names() if n.startswith(f"{declared.TEMPLATES}/")]
        self.fetch([*tokenizer.FILES, *named])
        if not tokenizer.has_tokenizer(self.folder):
            self.fetch(tokenizer.FALLBACK_FILES)
        found = tokenizer.has_tokenizer(self.folder)
        return tokenizer.Tokenizer.from_folder(self.folder) if found else None

    def generation_config(self) -> dict[str, Any]:
        self.fetch(["generation_config.json"])
        return read_optional_json(self.folder / "generation_config.json")

    def pooling(self) -> str | None:
        """What makes a text's vector, if the weights' own file says."""
        return None

    def holds(self, name: str) -> bool:
        self.fetch([name])
        return (self.folder / name).is_file()

    def fetch(self, names: Sequence[str], required: bool = False) -> None:
        """Make sure that `folder` has those of the files that the repository has."""
        absent = [name for name in names if not (self.folder / name).is_file()]
        if not self.on_hub or not absent:
            return
        import huggingface_hub

        listed = self._files_of_commit
        for name in absent:
            if required if listed is None else name in listed:
                with self.hub_errors():
                    huggingface_hub.hf_hub_download(
                        self.name, name, revision=self.folder.name, token=self.token
                    )

    def file_names(self) -> list[str]:
        return (self.on_hub and self._files_of_commit) or [
            path.name for path in self.folder.iterdir()
        ]

    @functools.cached_property
    def _files_of_commit(self) -> list[str] | None:
        """The repository's files, or None without a connection: then the cache is all there is."""
        from huggingface_hub import errors, list_repo_files

        try:
            return list_repo_files(self.name, revision=self.folder.name, token=self.token)
        except (errors.OfflineModeIsEnabled, errors.HTTPError):
            return None

    def files_of_revision(self) -> list[str]:
        """The files of that revision. Without a connection, those in the cache."""
        import huggingface_hub as hub

        given: dict[str, Any] = {"revision": self.revision, "token": self.token}
        try:
            with self.hub_errors():
                return hub.list_repo_files(self.repository, **given)
        except ConnectionError:
            with self.hub_errors():
                folder = Path(
                    hub.snapshot_download(self.repository, **given, local_files_only=True)
                )
            return [file.relative_to(folder).as_posix() for file in folder.rglob("*")]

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

    @contextmanager
    def hub_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        login = "run `hf auth login` or set HF_TOKEN"
        try:
            yield
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.repository}"
                f", then {login}."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub. Check the "
                f"spelling; if it is private, {login}."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} has no revision {self.revision!r}. Give a branch, tag or commit."
            ) from error
        except errors.RemoteEntryNotFoundError as error:
            if self.marker == "config.json":
                self._refuse_untagged(self.files_of_revision())
            raise FileNotFoundError(f"{self.name} has no {self.marker}.") from error
        except (
            errors.LocalEntryNotFoundError,
            errors.HTTPError,
            errors.OfflineModeIsEnabled,
        ) as error:
            response = getattr(error, "response", None) or getattr(
                error.__cause__, "response", None
            )
            if response is not None and response.status_code in (401, 403):
                raise PermissionError(
                    f"The Hub refused access to {self.name} (HTTP {response.status_code}). Check "
                    f"the spelling; if the model is gated or private, {login}."
                ) from error
            raise ConnectionError(
                f"{self.name} is not in the local cache, and the Hub cannot be reached. Check the "
                "connection and that HF_HUB_OFFLINE is unset, or give a folder."
            ) from error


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


def could_be_hub_id(name: str) -> bool:
    from huggingface_hub import errors, utils

    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True
