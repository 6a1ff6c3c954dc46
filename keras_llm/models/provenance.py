"""Where a model came from, as far as saving and training need to know."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from keras_llm.backends import backend
from keras_llm.checkpoints.base import OpenMtp
from keras_llm.layers.storage.lora import SCOPE
from keras_llm.models.transformer import Transformer

_SAMPLED = 1021  # of each weight of the last block


@dataclass
class Provenance:
    """All is unknown for a model that was made here.

    Attributes:
        source: What it was loaded from.
        revision: Of that.
        sample: Of that checkpoint's weights. It shows whether they were changed since.
        wrapper: The `model_type` of the multimodal checkpoint that holds it.
        stored_dtypes: By weight, as the checkpoint had it.
        tuned_from: A digest of the weights that a stopped run began with.
        mtp: Opens the checkpoint's multi-token-prediction layer, if it has one.
        tower: Gives a decoder the checkpoint's vision tower.
    """

    source: str | None = None
    revision: str | None = None
    sample: bytes | None = None
    wrapper: str | None = None
    stored_dtypes: dict[str, str] = field(default_factory=dict)
    tuned_from: str | None = None
    mtp: OpenMtp | None = None
    tower: Callable[[Any], None] | None = None

    def base_of_adapter(self, model: Transformer) -> dict[str, str | None]:
        """For an adapter's config. Empty, if the adapter would not fit that checkpoint."""
        if self.sample != sample_of(model):
            return {}
        return {"base_model_name_or_path": self.source, "revision": self.revision}


def sample_of(model: Transformer) -> bytes:
    own = (v for v in model.layers[-1].weights if not v.path.startswith(f"{SCOPE}/"))
    values = map(backend.to_numpy, own)
    return b"".join(value.flat[:: value.size // _SAMPLED + 1].tobytes() for value in values)
