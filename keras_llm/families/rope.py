"""Reads RoPE settings, as transformers 4 and 5 spell them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from keras_llm.architecture import Rope
from keras_llm.utils.fields import MAX_CONTEXT, Config

FULL, SLIDING = "full_attention", "sliding_attention"
KINDS = ("default", "linear", "llama3", "yarn", "longrope", "dynamic")
# Keys that a RoPE may lack. Left-overs of another type are harmless.
_INERT = dict.fromkeys(
    "type factor original_max_position_embeddings max_position_embeddings finetuned "
    "low_freq_factor high_freq_factor beta_fast beta_slow mscale mscale_all_dim attention_factor "
    "short_factor long_factor mrope_section mrope_interleaved".split()
)


def rope_settings(
    config: Config,
    fields: Mapping[str, Any] | None = None,
    *,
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
        "rope_theta": config.optional_number("rope_theta"),
        "partial_rotary_factor": 1.0 if fraction is None else fraction,
        "truncate": True,
        original: config.count("max_position_embeddings", most=MAX_CONTEXT),
    }
    return Config(fields, _INERT | defaults, prefix=f"{name}.")


def given_rope(config: Config) -> dict[str, Any]:
    return config.section("rope_scaling") or config.section("rope_parameters")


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
    if settings.get("mrope_section"):
        sections = tuple(own.count(key, least=0) for key, own in settings.entries("mrope_section"))
        interleaved = settings.flag("mrope_interleaved")
        rope = replace(rope, sections=sections, sections_interleaved=interleaved)
    if unknown := settings.unread():
        raise ValueError(f"{settings.prefix}{unknown[0]} is not supported.")
    match kind:
        case "linear":
            return replace(rope, factor=settings.number("factor"))
        case "proportional":
            return replace(rope, factor=settings.optional_number("factor") or 1.0)
        case "llama3":
            slow, fast = settings.number("low_freq_factor"), settings.number("high_freq_factor")
            if fast < slow:
                settings.refuse("high_freq_factor", f"at least low_freq_factor ({slow})")
            return replace(rope, factor=settings.number("factor"), slow_turns=slow, fast_turns=fast)
        case "yarn":
            return _yarn(rope, settings)
        case "longrope":
            return _longrope(rope, settings)
        case "dynamic":
            usual = settings.defaults["original_max_position_embeddings"]
            return replace(rope, factor=settings.number("factor"), original_context=usual)
    return rope


def yarn_magnitude(factor: float, strength: float) -> float:
    """How much YaRN sharpens attention to make up for a context `factor` times as long."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def ropes_by_layer_type(config: Config, local_theta: float) -> tuple[Rope, Rope]:
    """The RoPE of the sliding layers, and that of the full ones, which alone is scaled."""
    by_type = Config(config.section("rope_parameters"), {}, "rope_parameters.")
    local, full = by_type.section(SLIDING), by_type.section(FULL)
    if by_type.unread():
        config.refuse("rope_parameters", f"keyed by {SLIDING} and {FULL}")
    local, full = {"rope_theta": local_theta} | local, full | config.section("rope_scaling")
    return rope_of_layer_type(config, local), rope_of_layer_type(config, full)


def rope_of_layer_type(
    config: Config, fields: dict[str, Any], name: str | None = None, kinds: Collection[str] = KINDS
) -> Rope:
    # transformers looks for `truncate` above the layer types, and so never finds it.
    return read_rope(rope_settings(config, fields | {"truncate": True}, name=name), kinds=kinds)


def _factor(rope: Rope, settings: Config) -> float:
    implied = settings.defaults["original_max_position_embeddings"] / rope.original_context
    return settings.optional_number("factor") or implied


def _longrope(rope: Rope, settings: Config) -> Rope:
    factor, original = _factor(rope, settings), max(rope.original_context, 2)
    amplitude = math.sqrt(1 + math.log(max(factor, 1), original))
    return replace(
        rope,
        factor=factor,
        short_factors=settings.numbers("short_factor"),
        long_factors=settings.numbers("long_factor"),
        amplitude=settings.optional_number("attention_factor") or amplitude,
    )


def _yarn(rope: Rope, settings: Config) -> Rope:
    factor = _factor(rope, settings)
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
