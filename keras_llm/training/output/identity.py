"""What must be the same for a run to go on from a checkpoint. Checkpoints store these names."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_llm.backends import backend
from keras_llm.families import read_config
from keras_llm.models.changes.quantizing import mode_of
from keras_llm.models.decoder import decoder_of
from keras_llm.training.plan import Run

Identity = dict[str, Any]
START, HELD, WHOLE = "starting model", "validation data", "choice to keep conversations whole"


def identity_of(run: Run) -> Identity:
    model, decoder = run.model, decoder_of(run.model)
    identity = run.settings_for(0).deciding() | {"dtype": model.dtype_policy.name}
    for name in ("rank", "alpha", "targets", "token_ids"):
        value = getattr(run.lora, name, None)
        identity[f"lora_{name}"] = sorted(value) if isinstance(value, Sequence) else value
    identity |= {**run.method.choices, WHOLE: bool(run.layout.longest)}
    identity |= {"train_vision": run.trains_vision} if decoder.vision else {}
    identity["config"] = json.dumps(decoder.config.fields)
    frozen = [index for index, weight in enumerate(model.weights) if not weight.trainable]
    identity["choice of frozen weights"] = json.dumps(frozen)
    if run.lora:
        identity["quantization"] = mode_of(decoder)
        identity["base model"] = _digest(decoder.layers[-1].weights)
    else:
        identity["frozen part"] = _digest(model.weights[index] for index in frozen)
    if run.tunes:
        identity[START] = _digest(model.weights)
    return identity


def difference(run: Run, saved: Identity, now: Identity) -> str | None:
    """Describe the first setting that differs, or give None. `Corpus` compares the data."""
    now = now | {name: saved.get(name) for name in ("data", HELD)}
    decoder = decoder_of(run.model)
    if not run.lora and decoder.provenance.tuned_from == saved.get(START):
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
