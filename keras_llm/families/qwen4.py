"""Qwen4: Qwen3.5 with several residual streams, and an indexer that makes its attention sparse."""

from collections.abc import Mapping
from dataclasses import replace

from keras_llm.architecture import (
    Architecture,
    Block,
    Body,
    Branch,
    HyperConnections,
    IndexedAttention,
    Indexer,
)
from keras_llm.architecture.block import sequential_stages
from keras_llm.families import common, qwen3_5
from keras_llm.families.family import Family
from keras_llm.utils.fields import Config

DEFAULTS = qwen3_5.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "output_gate_type": None,
}


def indexer(config: Config) -> Indexer:
    config.choice("indexer_kv_heads", [1])
    budget, group = config.count("indexer_budget"), config.count("indexer_compress_ratio", most=256)
    if budget % group:
        config.refuse("indexer_budget", f"a multiple of indexer_compress_ratio ({group})")
    heads, head_dim = config.count("indexer_n_heads"), config.count("indexer_head_dim")
    return Indexer(heads, head_dim, group, budget // group, qwen3_5.norm(config))


def streams(config: Config) -> HyperConnections:
    count = config.count("hc_count", least=2, most=64)
    return HyperConnections(count, config.count("hc_lowrank"), qwen3_5.norm(config))


def decoder(config: Config, mlp: Body, first: Mapping[int, Branch]) -> Architecture:
    """`first` has a further branch with which some blocks begin."""
    full = IndexedAttention(**vars(qwen3_5.attention(config)), indexer=indexer(config))
    named = "output_gate_type" if config.get("output_gate_type") else "hidden_act"
    gate = config.choice(named, ["silu", "sigmoid"])
    mixers = qwen3_5.mixers(config, full, "indexed_attention", gate_activation=gate)
    blocks = []
    for index, mixer in enumerate(mixers):
        stages = sequential_stages(mixer, mlp, before=None)  # the hyper-connections have the norms
        blocks.append(Block(((first[index],), *stages) if index in first else stages))
    return common.decoder(config, blocks, norm=qwen3_5.norm(config), streams=streams(config))


def read(config: Config) -> Architecture:
    return decoder(config, common.mlp(config), {})


RENAMES = {**qwen3_5.TENSORS.renames, r"^norm\.": "hyper_connection_mixer."}
TENSORS = replace(qwen3_5.TENSORS, renames=RENAMES)
FAMILY = Family("Qwen4", "qwen4_text", "Qwen4ForCausalLM", DEFAULTS, read, TENSORS, wrapper="qwen4")
