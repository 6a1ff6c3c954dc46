"""Reads RoPE settings, as transformers 4 and 5 spell them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from keras_llm.architecture import Rope
from keras_llm.support.fields import MAX_CONTEXT, Config

KINDS = ("default", "linear", "llama3", "yarn")
# Keys that change nothing for text. Left-overs of another RoPE type are harmless too.
_INERT = dict.fromkeys(
    "type factor original_max_position_embeddings max_position_embeddings finetuned "
    "low_freq_factor high_freq_factor beta_fast beta_slow mscale mscale_all_dim attention_factor "
    "mrope_section mrope_interleaved".split()
)


def rope_settings(
    config: Config,
    fields: Mapping[str, Any] | None = None,
    *,
    theta: str = "rope_theta",
    name: str | None = None,
) -> Config:
    """The RoPE object of a config, or `fields` in its place, over what the top level says."""
    name = name or ("rope_scaling" if config.section("rope_scaling") else "rope_parameters")
    fields = dict(config.section(name) if fields is None else fields)
    original = "original_max_position_embeddings"
    if config.get(original) is not None:
        fields[original] = config.get(original)
    fraction = config.get("partial_rotary_factor")
    defaults = {
        "rope_type": "default",
        "rope_theta": config.optional_number(theta),
        "partial_rotary_factor": 1.0 if fraction is None else fraction,
        "truncate": True,
        original: config.count("max_position_embeddings", most=MAX_CONTEXT),
    }
    return Config(fields, _INERT | defaults, prefix=f"{name}.")


def read_rope(settings: Config, *, partial: bool = False, kinds: Collection[str] = KINDS) -> Rope:
    """`partial` says whether the family can turn only a part of each head."""
    kind = settings.choice(
        settings.spelling("rope_type", "type") if "type" in settings else "rope_type", kinds
    )
    if not partial and kind != "proportional":
        settings.choice("partial_rotary_factor", [1.0])
    if settings.number("rope_theta") <= 1:
        settings.refuse("rope_theta", "above 1")
    rope = Rope(
        theta=settings.number("rope_theta"),
        kind=kind,
        fraction=settings.number("partial_rotary_factor", most=1),
        original_context=settings.count("original_max_position_embeddings", most=MAX_CONTEXT),
    )
    if unknown := settings.unread():
        raise ValueError(f"{settings.prefix}{unknown[0]} is not supported.")
    match kind:
        case "linear":
            return replace(rope, factor=settings.number("factor"))
        case "proportional":
            return replace(rope, factor=settings.optional_number("factor") or 1.0)
        case "llama3":
            slow, fast = settings.number("low_freq_factor"), settings.number("high_freq_factor")
            if fast <= slow:
                settings.refuse("high_freq_factor", f"above low_freq_factor ({slow})")
            return replace(rope, factor=settings.number("factor"), slow_turns=slow, fast_turns=fast)
        case "yarn":
            return _yarn(rope, settings)
    return rope


def yarn_magnitude(factor: float, strength: float) -> float:
    """How much YaRN sharpens attention to make up for a context `factor` times as long."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _yarn(rope: Rope, settings: Config) -> Rope:
    implied = settings.defaults["original_max_position_embeddings"] / rope.original_context
    factor = settings.optional_number("factor") or implied
    above = settings.optional_number("mscale", zero=True)
    below = settings.optional_number("mscale_all_dim", zero=True)
    amplitude = yarn_magnitude(factor, 1)
    if above and below:
        amplitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
    return replace(
        rope,
        factor=factor,
        slow_turns=settings.optional_number("beta_slow", zero=True) or 1.0,
        fast_turns=settings.optional_number("beta_fast", zero=True) or 32.0,
        truncate=settings.flag("truncate"),
        amplitude=settings.optional_number("attention_factor") or amplitude,
    )
