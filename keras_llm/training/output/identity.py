"""What must be the same for a run to go on from a checkpoint. Checkpoints store these names."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_llm.backends import backend
from keras_llm.data.corpus import RowFormat
from keras_llm.families import read_config
from keras_llm.models import CausalLM
from keras_llm.models.changes.quantizing import mode_of
from keras_llm.models.decoder import decoder_of
from keras_llm.training.batches import Batches
from keras_llm.training.objectives import Objective
from keras_llm.training.settings import Settings

Identity = dict[str, Any]
START, HELD, WHOLE = "starting model", "validation data", "choice to keep conversations whole"


@dataclass(frozen=True)
class Lora:
    """`token_ids` are those whose vectors are trained beside the adapters."""

    rank: int
    alpha: float
    targets: Sequence[str] | None = None
    token_ids: Sequence[int] = ()


@dataclass(frozen=True)
class Method:
    """A way to train.

    Attributes:
        choices: Its own settings, which a resumed run has to share.
        copies: How many places of a batch one example fills.
    """

    objective: Objective = field(default_factory=Objective)
    batches: Callable[..., Batches] = Batches
    choices: Mapping[str, Any] = field(default_factory=dict)
    copies: int = 1


@dataclass(frozen=True)
class Run:
    """All but the data that decides a result.

    Attributes:
        settings_for: Gives the settings, for so many examples to train on.
        tunes: The weights that it starts from are a given model's.
        trains_vision: The vision tower is trained too.
    """

    model: CausalLM
    layout: RowFormat
    settings_for: Callable[[int], Settings]
    lora: Lora | None = None
    tunes: bool = False
    method: Method = field(default_factory=Method)
    trains_vision: bool = False

    def identity(self) -> Identity:
        model, decoder = self.model, decoder_of(self.model)
        identity = self.settings_for(0).deciding() | {"dtype": model.dtype_policy.name}
        for name in ("rank", "alpha", "targets", "token_ids"):
            value = getattr(self.lora, name, None)
            identity[f"lora_{name}"] = sorted(value) if isinstance(value, Sequence) else value
        identity |= {**self.method.choices, WHOLE: bool(self.layout.longest)}
        identity |= {"train_vision": self.trains_vision} if decoder.vision else {}
        identity["config"] = json.dumps(decoder.config.fields)
        frozen = [index for index, weight in enumerate(model.weights) if not weight.trainable]
        identity["choice of frozen weights"] = json.dumps(frozen)
        if self.lora:
            identity["quantization"] = mode_of(decoder)
            identity["base model"] = _digest(decoder.layers[-1].weights)
        else:
            identity["frozen part"] = _digest(model.weights[index] for index in frozen)
        if self.tunes:
            identity[START] = _digest(model.weights)
        return identity

    def difference(self, saved: Identity, now: Identity) -> str | None:
        """Describe the first setting that differs, or give None. `Corpus` compares the data."""
        now = now | {name: saved.get(name) for name in ("data", HELD)}
        decoder = decoder_of(self.model)
        if not self.lora and decoder.provenance.tuned_from == saved.get(START):
            now[START] = saved.get(START)  # it was trained in place
        if "config" in saved:
            architecture = read_config(json.loads(saved["config"])).architecture
            if architecture == decoder.architecture:
                now["config"] = saved["config"]
        for name, value in saved.items():
            if now.get(name) == value:
                continue
            if name == "config":
                return f"config differs in {_changed_fields(value, now[name])}"
            was = "differs" if isinstance(value, str) else f"was {value}, not {now.get(name)}"
            return f"{name} {was}"
        return None


def _changed_fields(saved: str, now: str) -> str:
    before, after = json.loads(saved), json.loads(now)
    return ", ".join(name for name in before | after if before.get(name) != after.get(name))


def _digest(variables: Iterable[keras.Variable]) -> str:
    digest = hashlib.sha256()
    for variable in variables:
        digest.update(backend.to_numpy(variable).tobytes())
    return digest.hexdigest()
