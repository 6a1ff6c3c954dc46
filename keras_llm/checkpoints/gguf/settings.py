"""From dials to a file's settings, whose keys here lack the architecture's name."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from keras_llm import architecture as dials
from keras_llm.architecture import Architecture, Attention, Experts, Rope
from keras_llm.checkpoints.gguf import agreement
from keras_llm.checkpoints.gguf.kinds import WITH_MROPE, Kind
from keras_llm.checkpoints.gguf.particulars import SIGMOID, SOFTMAX
from keras_llm.families.rope import yarn_magnitude

Settings = dict[str, Any]
_REFUSAL = "This model cannot be written as GGUF: "
_EXAONE_DEPTH = 64  # by which alone llama.cpp knows the model with windows


def settings_of(a: Architecture, kind: Kind, shapes: Mapping[str, tuple[int, ...]]) -> Settings:
    """`shapes` are those of the file's tensors."""
    if not kind.period:  # llama.cpp gives it no window, which changes nothing within the window
        windows = (body.window for body in a.bodies if isinstance(body, Attention) and body.window)
        a = replace(a, context=min([a.context, *windows]))
    epsilon = "layer_norm_epsilon" if a.norm.kind == "layer" else "layer_norm_rms_epsilon"
    found = {
        "block_count": len(a.blocks),
        "context_length": a.context,
        "embedding_length": a.hidden_size,
        "vocab_size": a.vocab_size,
        f"attention.{epsilon}": float(a.norm.epsilon),
        "final_logit_softcapping": a.logit_soft_cap and float(a.logit_soft_cap),
    }
    mixer = a.bodies[0]
    found |= _of_latent(mixer) if isinstance(mixer, dials.Latent) else _of_attention(a, kind)
    found |= _of_states(a) | _of_mlps(a, kind)
    found |= _particular(a, kind, found)
    settings = {key: value for key, value in found.items() if value is not None}
    agreement.check(a, kind, settings, shapes)
    return settings


def _particular(a: Architecture, kind: Kind, usual: Settings) -> Settings:
    if kind.name == "gemma4":
        per_layer = a.per_layer_inputs
        return {
            "attention.shared_kv_layers": sum(b.borrows_from is not None for b in a.blocks),
            "final_logit_softcapping": float(a.logit_soft_cap or 0),  # else it is 30
            "embedding_length_per_layer_input": per_layer.width if per_layer else 0,
        }
    if kind.name.startswith(WITH_MROPE) and (rope := a.first(Attention).rope):
        axes = rope.axes(usual["rope.dimension_count"])
        return {"rope.dimension_sections": np.bincount(axes, minlength=4).tolist()}
    if kind.name.startswith("granite"):
        attention = a.first(Attention)
        return {
            "attention.scale": attention.scale and float(attention.scale),
            "embedding_scale": float(a.embedding_scale),
            "residual_scale": float(a.blocks[0].stages[0][0].scale),
            "logit_scale": 1 / a.logit_scale,
            "rope.scaling.finetuned": bool(attention.rope),
        }
    if kind.name == "mistral3" and (rope := a.first(Attention).rope) and rope.kind == "yarn":
        excess = yarn_magnitude(rope.factor, 1) / rope.amplitude - 1
        return {
            "attention.temperature_scale": float(a.first(Attention).query_growth),
            "rope.scaling.yarn_beta_fast": float(rope.fast_turns),
            "rope.scaling.yarn_beta_slow": float(rope.slow_turns),
            "rope.scaling.yarn_log_multiplier": excess and 10 * excess / math.log(rope.factor),
        }
    if kind.name.startswith("nemotron"):
        return {"attention.layer_norm_epsilon": float(a.norm.epsilon)}
    return {"use_parallel_residual": len(a.blocks[0].stages) == 1} if kind.name == "gptneox" else {}


def _period(is_usual: list[bool]) -> int:
    return [*is_usual, False].index(False) + 1


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def _of_attention(a: Architecture, kind: Kind) -> Settings:
    if not (layers := [body for body in a.bodies if isinstance(body, Attention)]):
        raise ValueError(f"{_REFUSAL}it has no layer of attention.")
    full = next((each for each in layers if not each.window), layers[0])
    local = next((each for each in layers if each.window), None)
    rope = full.rope or next((each.rope for each in layers if each.rope), None)
    heads = [getattr(block.bodies[0], "num_kv_heads", 0) for block in a.blocks]
    settings = {
        "attention.head_count": full.num_heads,
        "attention.head_count_kv": max(heads) if "qwen" in kind.name else _one_or_each(heads),
        "attn_logit_softcapping": full.soft_cap and float(full.soft_cap),
        **_of_head(full.head_dim, rope, ""),
        **_of_scaling(rope),
    }
    if not (local and kind.period):
        return settings
    if kind.name == "exaone4" and len(layers) != _EXAONE_DEPTH:
        raise ValueError(f"{_REFUSAL}llama.cpp has windows only for {_EXAONE_DEPTH} layers.")
    slides = [bool(each.window) for each in layers]
    pattern = slides if kind.name == "gemma4" else _period(slides)
    settings["attention.sliding_window"] = local.window
    if pattern != kind.period:
        settings["attention.sliding_window_pattern"] = pattern
    own = _of_head(local.head_dim, local.rope, "_swa")
    return settings | {k: v for k, v in own.items() if kind.name == "gemma4" or "freq" in k}


def _of_head(width: int, rope: Rope | None, suffix: str) -> Settings:
    return {
        f"attention.key_length{suffix}": width,
        f"attention.value_length{suffix}": width,
        f"rope.dimension_count{suffix}": rope and rope.channels(width),
        f"rope.freq_base{suffix}": rope and float(rope.theta),
    }


def _of_latent(latent: dials.Latent) -> Settings:
    """llama.cpp sees one head of keys and values: the latent."""
    width, rope = latent.content_dim + latent.rope_dim, latent.rope
    excess = math.sqrt((latent.scale or width**-0.5) * width**0.5) - 1
    return _of_scaling(rope) | {
        "attention.head_count": latent.num_heads,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": latent.query_rank or 0,
        "attention.kv_lora_rank": latent.kv_rank,
        "attention.key_length": latent.kv_rank + latent.rope_dim,
        "attention.value_length": latent.kv_rank,
        "attention.key_length_mla": width,
        "attention.value_length_mla": latent.value_dim,
        "rope.dimension_count": latent.rope_dim,
        "rope.freq_base": float(rope.theta),
        "rope.scaling.yarn_log_multiplier": excess / math.log(rope.factor)
        if excess > 1e-9
        else None,
        "attention.temperature_scale": float(latent.query_growth) or None,
        "attention.temperature_length": rope.original_context if latent.query_growth else None,
    }


def _of_scaling(rope: Rope | None) -> Settings:
    """Other kinds are a tensor of divisors."""
    if not rope or rope.kind not in ("linear", "yarn", "longrope"):
        return {}
    original = {"rope.scaling.original_context_length": rope.original_context}
    if rope.kind == "longrope":
        return original | {"rope.scaling.attn_factor": float(rope.amplitude)}
    settings = {"rope.scaling.type": rope.kind, "rope.scaling.factor": float(rope.factor)}
    return settings | original if rope.kind == "yarn" else settings


def _of_states(a: Architecture) -> Settings:
    kinds = (dials.DeltaNet, dials.StateSpace, dials.ShortConv)
    body, more = next((body for body in a.bodies if isinstance(body, kinds)), None), {}
    if isinstance(body, dials.DeltaNet):
        sizes = body.key_dim, body.num_key_heads, body.num_value_heads, body.value_dim
        is_linear = [isinstance(block.bodies[0], dials.DeltaNet) for block in a.blocks]
        more["full_attention_interval"] = period = _period(is_linear)
        if is_linear != [(index + 1) % period > 0 for index in range(len(a.blocks))]:
            raise ValueError(f"{_REFUSAL}its layers of attention are not evenly spaced.")
    elif isinstance(body, dials.StateSpace):
        sizes = body.state_dim, body.num_groups, body.num_heads, body.head_dim
    else:
        return {"shortconv.l_cache": body and body.conv_width}
    state, groups, heads, width = sizes
    return more | {
        "ssm.conv_kernel": body.conv_width,
        "ssm.state_size": state,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * width,
    }


def _of_mlps(a: Architecture, kind: Kind) -> Settings:
    mlps: list[Any] = [block.bodies[-1] for block in a.blocks]
    widths = [0 if m.mixes_tokens else getattr(m, "dense", m).width for m in mlps]
    each = [getattr(mlp, "experts", mlp) for mlp in mlps]
    sparse = [isinstance(mlp, Experts) for mlp in each]
    is_listed = kind.name.startswith(("gemma4", "nemotron"))
    settings: Settings = {"feed_forward_length": _one_or_each(widths) if is_listed else widths[0]}
    if not any(sparse):
        return settings
    experts = each[sparse.index(True)]
    settings |= {
        "expert_count": experts.num_experts,
        "expert_used_count": experts.top_k,
        "expert_feed_forward_length": experts.width,
        "expert_shared_feed_forward_length": experts.shared_width or None,
        "moe_latent_size": experts.latent,
    }
    if experts.scoring != "sigmoid" and not experts.groups:
        return settings
    gating = SIGMOID if experts.scoring == "sigmoid" else SOFTMAX
    settings |= {"expert_gating_func": gating, "leading_dense_block_count": sparse.index(True)}
    if kind.name == "lfm2moe":  # llama.cpp reads no more of it
        return settings
    return settings | {
        "expert_shared_count": max(experts.shared_width // experts.width, 1),
        "expert_group_used_count": experts.groups[0],
        "expert_group_count": experts.groups[1],
        "expert_weights_scale": float(experts.scale),
        "expert_weights_norm": experts.normalize,
    }
