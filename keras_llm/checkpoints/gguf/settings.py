"""From dials to a file's settings, whose keys here lack the architecture's name."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from keras_llm.architecture import (
    Architecture,
    Attention,
    DeltaNet,
    DenseAndExperts,
    Experts,
    Rope,
)
from keras_llm.checkpoints.gguf.fields import fields_of
from keras_llm.checkpoints.gguf.kinds import Kind
from keras_llm.families import read_config

Settings = dict[str, Any]
_OF_TRAINING = ("dropout", "embedding_dropout", "initializer_range")


def settings_of(a: Architecture, kind: Kind, tensors: list[str]) -> Settings:
    """`tensors` are the file's. A model that llama.cpp would run otherwise is refused."""
    mixers, mlps = zip(*(block.bodies for block in a.blocks), strict=True)
    found = {
        "block_count": len(a.blocks),
        "context_length": a.context,
        "embedding_length": a.hidden_size,
        "vocab_size": a.vocab_size,
        "attention.layer_norm_rms_epsilon": float(a.norm.epsilon),
        "final_logit_softcapping": a.logit_soft_cap and float(a.logit_soft_cap),
        **_of_attention([each for each in mixers if isinstance(each, Attention)], kind),
        **_of_mlps(mlps),
    }
    if linear := next((each for each in mixers if isinstance(each, DeltaNet)), None):
        pairs = found["rope.dimension_count"] // 2
        found |= {
            "ssm.conv_kernel": linear.conv_width,
            "ssm.state_size": linear.key_dim,
            "ssm.group_count": linear.num_key_heads,
            "ssm.time_step_rank": linear.num_value_heads,
            "ssm.inner_size": linear.num_value_heads * linear.value_dim,
            "full_attention_interval": _period([isinstance(each, DeltaNet) for each in mixers]),
            # An image's three axes take the pairs in turn. For text they are all the same.
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        }
    if kind.name == "gemma4":
        found["attention.shared_kv_layers"] = sum(b.borrows_from is not None for b in a.blocks)
        found["final_logit_softcapping"] = float(a.logit_soft_cap or 0)  # else it is 30
        per_layer = a.per_layer_inputs
        found["embedding_length_per_layer_input"] = per_layer.width if per_layer else 0
    settings = {key: value for key, value in found.items() if value is not None}
    _check(a, read_config(fields_of(kind, settings, tensors)).architecture, kind)
    return settings


def _period(is_usual: list[bool]) -> int:
    return [*is_usual, False].index(False) + 1


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def _of_attention(layers: list[Attention], kind: Kind) -> Settings:
    if not layers:
        raise ValueError("A GGUF file needs a layer of attention.")
    full = next((each for each in layers if not each.window), layers[0])
    local = next((each for each in layers if each.window), None)
    assert full.rope
    settings = {
        "attention.head_count": full.num_heads,
        "attention.head_count_kv": _one_or_each([each.num_kv_heads for each in layers]),
        "attn_logit_softcapping": full.soft_cap and float(full.soft_cap),
        **_of_head(full, ""),
        **_of_scaling(full.rope),
    }
    if not local:
        return settings
    if not kind.period:
        warnings.warn(
            f"llama.cpp gives this family no window, so it agrees only on texts of up to "
            f"{local.window} tokens.",
            stacklevel=2,
        )
        return settings
    slides = [bool(each.window) for each in layers]
    pattern = slides if kind.name == "gemma4" else _period(slides)
    settings["attention.sliding_window"] = local.window
    if pattern != kind.period:
        settings["attention.sliding_window_pattern"] = pattern
    own = _of_head(local, "_swa")
    return settings | {k: v for k, v in own.items() if kind.name == "gemma4" or "freq" in k}


def _of_head(attention: Attention, suffix: str) -> Settings:
    rope, width = attention.rope, attention.head_dim
    assert rope
    return {
        f"attention.key_length{suffix}": width,
        f"attention.value_length{suffix}": width,
        f"rope.dimension_count{suffix}": rope.channels(width),
        f"rope.freq_base{suffix}": float(rope.theta),
    }


def _of_scaling(rope: Rope) -> Settings:
    """Other kinds are a tensor of divisors."""
    original = {"rope.scaling.original_context_length": rope.original_context}
    if rope.kind == "longrope":
        return original | {"rope.scaling.attn_factor": float(rope.amplitude)}
    if rope.kind not in ("linear", "yarn"):
        return {}
    settings = {"rope.scaling.type": rope.kind, "rope.scaling.factor": float(rope.factor)}
    return settings | original if rope.kind == "yarn" else settings


def _of_mlps(mlps: tuple[Any, ...]) -> Settings:
    widths = [(each.dense if isinstance(each, DenseAndExperts) else each).width for each in mlps]
    settings = {"feed_forward_length": _one_or_each(widths)}
    experts = mlps[0].experts if isinstance(mlps[0], DenseAndExperts) else mlps[0]
    if not isinstance(experts, Experts):
        return settings
    return settings | {
        "expert_count": experts.num_experts,
        "expert_used_count": experts.top_k,
        "expert_feed_forward_length": experts.width,
        "expert_shared_feed_forward_length": experts.shared_width or None,
    }


def _check(ours: Architecture, theirs: Architecture, kind: Kind) -> None:
    for path, own, other in _differences(ours, theirs, "model", kind):
        if kind.period or not path.endswith(".window"):
            raise ValueError(
                f"This model cannot be written as GGUF: its {path} is {own}, and in llama.cpp's "
                f"{kind.name} it would be {other}."
            )


def _differences(ours: Any, theirs: Any, path: str, kind: Kind) -> Iterator[tuple[str, Any, Any]]:
    if type(ours) is type(theirs) and is_dataclass(ours):
        names = [field.name for field in fields(ours) if field.name not in _OF_TRAINING]
        if isinstance(ours, Rope):
            names = _of_effect(ours, names, kind)
        for name in names:
            yield from _differences(
                getattr(ours, name), getattr(theirs, name), f"{path}.{name}", kind
            )
    elif isinstance(ours, tuple) and isinstance(theirs, tuple):
        for index, (own, other) in enumerate(itertools.zip_longest(ours, theirs)):
            yield from _differences(own, other, f"{path}[{index}]", kind)
    elif isinstance(ours, float) and isinstance(theirs, float):
        if not math.isclose(ours, theirs, rel_tol=1e-6):
            yield path, ours, theirs
    elif ours != theirs:
        own, other = (type(x).__name__ if is_dataclass(x) else x for x in (ours, theirs))
        yield path, own, other


def _of_effect(rope: Rope, names: list[str], kind: Kind) -> list[str]:
    """Those that the settings decide. The rest are in the divisors, or change nothing."""
    if rope.kind in kind.divided:
        return ["theta", "interleaved"]
    return [name for name in names if name != "original_context" or rope.kind == "yarn"]
