"""RoPE, from a file's settings and its tensors of divisors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_llm.architecture import Rope
from keras_llm.checkpoints.gguf.kinds import Kind
from keras_llm.utils.fields import MAX_CONTEXT, Config

DIVISORS = "rope_freqs.weight"
SHORT, LONG = "rope_factors_short.weight", "rope_factors_long.weight"
NEVER = 1e30  # the divisor of a pair that does not turn
_LLAMA3_CONTEXT, _LLAMA3_FAST_TURNS = 8192, (4.0, 1.0)  # as published models have them
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_YARN["yarn_attn_factor"] = "attention_factor"


def read_scaling(
    kind: str, settings: Config, divisors: Mapping[str, np.ndarray], theta: float, context: int
) -> dict[str, Any]:
    """As transformers' `rope_scaling`."""
    method = settings.choice("rope.scaling.type", [None, "none", "linear", "yarn", "longrope"])
    name = settings.spelling("rope.scale_linear", "rope.scaling.factor")
    factor = settings.optional_number(name, zero=True) or 1.0
    original = settings.optional_count("rope.scaling.original_context_length", most=MAX_CONTEXT)
    amplitude = settings.optional_number("rope.scaling.attn_factor") or 1.0
    given = {ours: settings.get(f"rope.scaling.{key}") for key, ours in _YARN.items()}
    strength = settings.optional_number("rope.scaling.yarn_log_multiplier", zero=True)
    if SHORT in divisors and LONG in divisors:
        return _longrope(divisors[SHORT], divisors[LONG], original or context, context, amplitude)
    if method == "none" or (factor == 1 and method != "yarn"):
        found = divisors.get(DIVISORS)
        return {"rope_type": "default"} if found is None else _divided(kind, found, theta, context)
    if DIVISORS in divisors or amplitude != 1:
        raise ValueError(f"RoPE is scaled twice, by {name} and by {DIVISORS} or attn_factor.")
    if method != "yarn":
        return {"rope_type": "linear", "factor": factor}
    scaling = {"rope_type": "yarn", "factor": factor, "truncate": kind != "gpt-oss"}
    scaling |= {"original_max_position_embeddings": original or context}
    if strength and kind in ("deepseek2", "mistral4"):
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * strength, 6))
    elif strength:
        scaling |= {"mscale": 1.0, "mscale_all_dim": strength}
    return scaling | {name: value for name, value in given.items() if value is not None}


def _longrope(
    short: np.ndarray, long: np.ndarray, original: int, context: int, amplitude: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "factor": max(context / original, 1.0),
        "attention_factor": amplitude,
        "original_max_position_embeddings": original,
    }


def _divided(kind: str, divisors: np.ndarray, theta: float, context: int) -> dict[str, Any]:
    """The settings that give these divisors. LongRoPE can hold any."""
    turning, factor = divisors[divisors < NEVER / 2], float(divisors.max())
    if kind == "gemma4" and len(set(turning)) == 1 and (divisors[: len(turning)] == turning).all():
        share = {"partial_rotary_factor": len(turning) / len(divisors)}
        return {"rope_type": "proportional", "factor": float(turning[0])} | share
    for fast in _LLAMA3_FAST_TURNS:
        rope = Rope(theta, "llama3", factor, original_context=_LLAMA3_CONTEXT, fast_turns=fast)
        if np.allclose(divisors_of(rope, 2 * len(divisors)), divisors, rtol=1e-5, atol=0):
            limits = {"low_freq_factor": 1.0, "high_freq_factor": fast}
            limits["original_max_position_embeddings"] = _LLAMA3_CONTEXT
            return {"rope_type": "llama3", "factor": factor} | limits
    return _longrope(divisors, divisors, context, context, 1.0)


def divisors_of(rope: Rope, channels: int) -> np.ndarray:
    plain, own = (each.frequencies(channels) for each in (Rope(rope.theta), rope))
    return np.divide(plain, own, out=np.full(len(own), NEVER), where=own > 0)


def divided_as(rope: Rope, kind: Kind) -> str | None:
    """The kind of RoPE whose tensors of divisors would hold this one, if `kind` reads those."""
    is_steady = rope.short_factors == rope.long_factors and rope.amplitude == 1
    if rope.kind == "longrope" and is_steady and "llama3" in kind.divided:
        return "llama3"
    return rope.kind if rope.kind in kind.divided else None
