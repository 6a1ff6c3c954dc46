"""The checkpoint that a model still is, and that an adapter trained on it may name."""

from __future__ import annotations

from dataclasses import dataclass

from keras_llm.backends import backend
from keras_llm.models.decoder import Decoder

_SAMPLED = 1021  # of each weight of the last block


@dataclass(frozen=True)
class Origin:
    """`sample` shows whether the weights were since trained or replaced."""

    name: str
    revision: str | None
    sample: bytes

    def fields(self, decoder: Decoder) -> dict[str, str | None]:
        """For an adapter's config. Empty, if the adapter would not fit that checkpoint."""
        if self.sample != sample_of(decoder):
            return {}
        return {"base_model_name_or_path": self.name, "revision": self.revision}


def sample_of(decoder: Decoder) -> bytes:
    values = map(backend.to_numpy, decoder.layers[-1].weights)
    return b"".join(value.flat[:: value.size // _SAMPLED + 1].tobytes() for value in values)
