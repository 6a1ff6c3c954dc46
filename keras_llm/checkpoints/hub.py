"""A model's repository on the Hugging Face Hub, and the Hub's cache of it."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_LOGIN = "run `hf auth login` or set HF_TOKEN"


def could_be_hub_id(name: str) -> bool:
    from huggingface_hub import errors, utils  # slow to import, and not needed for a folder

    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


class Repository:
    """A Hub repository. The first download pins it to that file's commit."""

    def __init__(self, name: str, revision: str | None, token: str | bool | None) -> None:
        import huggingface_hub

        self.name, self._revision, self._token = name, revision, token
        self._hub: Any = huggingface_hub
        self._downloaded: str | None = None
        self._refusal: PermissionError | None = None

    def download(self, file: str) -> Path | None:
        """Its place in the cache, or None if the repository has no such file."""
        with self._errors():
            try:
                path = Path(self._hub.hf_hub_download(**self._file(file), token=self._token))
            except self._hub.errors.RemoteEntryNotFoundError:
                return None
        self._revision, self._downloaded = path.parents[file.count("/")].name, file
        return path

    @contextmanager
    def stream(self, file: str) -> Iterator[tuple[Iterator[bytes], int]]:
        """A file's bytes as they arrive, and their number."""
        address = self._hub.hf_hub_url(**self._file(file))
        options = {"headers": self._hub.utils.build_hf_headers(token=self._token)}
        with (
            self._errors(),
            self._hub.get_session().stream("GET", address, follow_redirects=True, **options) as got,
        ):
            self._hub.utils.hf_raise_for_status(got)
            yield got.iter_bytes(), int(got.headers.get("Content-Length", 2**62))

    def may_have(self, file: str) -> bool:
        """False if it has no such file, or cannot be asked."""
        return self.answers if self.listing is None else file in self.listing

    @functools.cached_property
    def listing(self) -> list[str] | None:
        """Its files, or None if the Hub does not give the list."""
        try:
            with self._errors():
                return self._hub.list_repo_files(
                    self.name, revision=self._revision, token=self._token
                )
        except (ConnectionError, PermissionError) as error:
            self._refusal = error if isinstance(error, PermissionError) else None
            return None

    @functools.cached_property
    def answers(self) -> bool:
        """Whether files download. They may do so while the list fails, as under a rate limit."""
        if self.listing is not None or not self._downloaded:
            return self.listing is not None
        address = self._hub.hf_hub_url(**self._file(self._downloaded))
        try:
            with self._errors():
                return bool(self._hub.get_hf_file_metadata(address, token=self._token))
        except OSError:
            return False

    def is_cached(self, file: str) -> bool:
        return isinstance(self._hub.try_to_load_from_cache(**self._file(file)), str)

    def files(self) -> list[str]:
        """All of them, or without the list those in the cache."""
        if self.listing is not None:
            return self.listing
        cache = Path(self._hub.constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        commits = cache.glob("snapshots/*")
        names = {file.relative_to(one).as_posix() for one in commits for file in one.rglob("*")}
        return sorted(filter(self.is_cached, names))

    def is_unreachable(self) -> bool:
        """It does not answer, and the user has not asked to make do with the cache."""
        return not (self._hub.constants.HF_HUB_OFFLINE or self.answers)

    def not_cached(self, what: str) -> OSError:
        return self._refusal or ConnectionError(
            f"{what} is not in the local cache, and the Hub cannot be reached. Check the "
            "connection and that HF_HUB_OFFLINE is unset, or give a folder."
        )

    def _file(self, file: str) -> dict[str, Any]:
        return {"repo_id": self.name, "filename": file, "revision": self._revision}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        errors = self._hub.errors
        try:
            yield
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                f"then {_LOGIN}."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub. Check the "
                f"spelling; if it is private, {_LOGIN}."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} has no revision {self._revision!r}. Give a branch, tag or commit."
            ) from error
        except (
            errors.LocalEntryNotFoundError,
            errors.HTTPError,
            errors.OfflineModeIsEnabled,
        ) as error:
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            if response is not None and response.status_code in (401, 403):
                raise PermissionError(
                    f"The Hub refused access to {self.name} (HTTP {response.status_code}). Check "
                    f"the spelling; if the model is gated or private, {_LOGIN}."
                ) from error
            raise self.not_cached(self.name) from error
