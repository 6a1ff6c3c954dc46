"""Reads a config for its sizes, which takes more kinds of config than loading does."""

import contextlib
import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_llm.architecture.vision import Tower
from keras_llm.checkpoints.opening import config_fields
from keras_llm.families import FAMILIES, ModelConfig, is_multimodal, presets, read_config
from keras_llm.families.rope import KINDS
from keras_llm.utils.fields import Config

# Text models that have a family's sizes, and differ in how they place image tokens.
_SAME_SIZES = {
    r"qwen2(_5)?_vl(_text)?": "qwen2",
    r"qwen3_vl(_text)?": "qwen3",
    r"qwen3_vl_moe(_text)?": "qwen3_moe",
    r"kimi_k2": "deepseek_v3",
}
_TEXT_ONLY = "The checkpoint is multimodal. Only its text model is counted."
_SIZES = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads max_position_embeddings n_embd n_layer n_head"
).split()


@dataclass(frozen=True)
class Reading:
    """`notes` say what the reader should know before trusting the figures."""

    name: str
    config: ModelConfig
    notes: tuple[str, ...]
    tower: Tower | None = None


def read_source(
    source: str | os.PathLike[str], family: str | None, revision: str | None
) -> Reading:
    fields, name = config_fields(source, revision), os.fspath(source)
    if presets.is_preset(source) and not Path(source).exists():
        fields = presets.with_tower(name)
    notes: list[str] = []
    try:
        config = _with_any_rope(_text_model(fields, family, notes), notes)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    defaults = config.family.defaults
    for field in config.unknown:
        close = difflib.get_close_matches(field, [*defaults, *_SIZES], n=1, cutoff=0.8)
        hint = f" Is it a misspelling of {close[0]}?" if close else ""
        notes.append(f"{config.family.name} has no field {field}, so it is ignored.{hint}")
    for field in _SIZES:
        if defaults.get(field) and field not in config.fields:
            notes.append(
                f"{field} is missing: {config.family.name}'s default is {defaults[field]}."
            )
    if quantized := fields.get("quantization_config") or fields.get("quantization"):
        method = quantized.get("quant_method", "MLX") if isinstance(quantized, dict) else quantized
        notes.append(
            f"The checkpoint is quantized ({method}). The figures are for the dtype shown."
        )
    path = Path(name)
    if path.is_file():
        name = path.resolve().parent.name if path.name == "config.json" else path.stem
    elif path.is_dir():
        name = path.resolve().name
    tower = _tower(config, notes)
    return Reading(name, config, tuple(notes), tower)


def _tower(config: ModelConfig, notes: list[str]) -> Tower | None:
    if config.outer.get("audio_config"):
        notes.append("Its audio tower is not loaded, and not counted.")
    try:
        if vision := config.vision():
            return vision.tower
        notes += [_TEXT_ONLY] if config.outer else []
    except ValueError as error:
        notes.append(f"{_TEXT_ONLY} {error}")
    return None


def _text_model(fields: dict[str, Any], family: str | None, notes: list[str]) -> dict[str, Any]:
    outer = Config(fields)
    inner = outer.section(outer.spelling("llm_config", "language_config", "text_config"))
    is_flat = fields.get("model_type") == "qwen2_5_vl"  # as it was published
    if (inner or is_flat) and is_multimodal(fields.get("model_type")):
        return fields
    if inner or "vision_config" in fields:
        notes.append(_TEXT_ONLY)
    if inner:
        shared = {k: v for k, v in fields.items() if k in ("tie_word_embeddings", "model_type")}
        fields = shared | inner
    model_type = fields.get("model_type")
    if model_type is None and family is None:
        raise ValueError(
            "model_type is missing, so the family is unknown. Name it with --family (family= in "
            f"Python): one of {', '.join(FAMILIES)}."
        )
    if family and model_type not in list(FAMILIES):
        return fields | {"model_type": _model_type(family)}
    if family and _model_type(family) != model_type:
        notes.append(f"The config has the model_type {model_type}, so family is ignored.")
    same = (v for k, v in _SAME_SIZES.items() if re.fullmatch(k, str(model_type)))
    return fields | {"model_type": next(same, model_type)}


def _model_type(family: str) -> str:
    def plain(name: str) -> str:
        return re.sub(r"[^a-z0-9]|_text$", "", name.lower())

    for model_type in FAMILIES:
        if plain(family) == plain(model_type):
            return model_type
    raise ValueError(f"family is {family!r}, but must be one of {', '.join(FAMILIES)}.")


def _with_any_rope(fields: dict[str, Any], notes: list[str]) -> ModelConfig:
    """`read_config`, even of a RoPE that cannot be loaded: no size depends on that."""
    with contextlib.suppress(ValueError):
        return read_config(fields)
    for name in ("rope_scaling", "rope_parameters"):
        rope = Config(fields).section(name)
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind not in KINDS:
            notes.append(f"{name} is of the type {kind}, which cannot be loaded. No size changes.")
            fields = fields | {name: {k: v for k, v in rope.items() if k == "rope_theta"}}
    return read_config(fields)
