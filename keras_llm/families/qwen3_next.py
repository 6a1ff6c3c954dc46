"""Qwen3-Next: Qwen3.5-MoE, with DeltaNet's projections stored key head by key head."""

from dataclasses import replace

import numpy as np

from keras_llm.architecture import Architecture, DeltaNet
from keras_llm.families import qwen2_moe, qwen3_5, qwen3_5_moe
from keras_llm.families.family import Family, interleaving
from keras_llm.utils.fields import Config

DEFAULTS = qwen3_5_moe.DEFAULTS | {
    "vocab_size": 151_936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
}


def read(config: Config) -> Architecture:
    config.choice("use_sliding_window", [False, None])
    return qwen3_5.hybrid(config, qwen2_moe.mlps(config))


def _orders(architecture: Architecture) -> dict[str, np.ndarray]:
    if not any(isinstance(body, DeltaNet) for body in architecture.bodies):
        return {}
    d = architecture.first(DeltaNet)
    keys, values = d.num_key_heads * d.key_dim, d.num_value_heads * d.value_dim
    return {
        "in_proj_qkvz": interleaving([keys, keys, values, values], d.num_key_heads),
        "in_proj_ba": interleaving([d.num_value_heads] * 2, d.num_key_heads),
    }


JOINED = {r"in_proj_(qkv|z)\.": "in_proj_qkvz.", r"in_proj_[ba]\.": "in_proj_ba."}
TENSORS = replace(qwen3_5.TENSORS, renames={**qwen3_5.TENSORS.renames, **JOINED}, orders=_orders)
FAMILY = Family("Qwen3Next", "qwen3_next", "Qwen3NextForCausalLM", DEFAULTS, read, TENSORS)
