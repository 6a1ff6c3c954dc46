"""Qwen4-MoE: Qwen4 with Qwen3.5-MoE's experts, and a large table of hashed n-grams."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from keras_llm.architecture import Architecture, Branch, NGrams
from keras_llm.families import qwen3_5, qwen3_5_moe, qwen4
from keras_llm.families.family import Family
from keras_llm.utils.fields import Config

DEFAULTS = qwen4.DEFAULTS | {
    "intermediate_size": None,  # no layer is dense
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "indexer_n_heads": 4,
    "ple_layer_ids": None,
    "ple_embed_dim": None,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
    "split_ngram_parts": 512,
    "number_of_conv_states": None,  # of transformers' cache
}
_MOST_ROWS = 2 * 10**9  # an index has 31 bits


def read(config: Config) -> Architecture:
    layers = sorted(config.indices("ple_layer_ids"))
    if layers and not 1 <= layers[0] <= layers[-1] <= len(config.layers):
        config.refuse("ple_layer_ids", f"numbers from 1 to {len(config.layers)}")
    each = zip(layers, _ngrams(config), strict=False)
    first = {layer - 1: Branch("ple", ngrams) for layer, ngrams in each}
    experts = qwen3_5_moe.experts(config, normalize=config.flag("norm_topk_prob"))
    return qwen4.decoder(config, experts, first)


def _ngrams(config: Config) -> Iterator[NGrams]:
    """For the first layer that has them, the second, and so on. No two heads share a prime."""
    longest = config.count("ngram_size", least=2, most=16)
    heads = (longest - 1) * config.count("heads_per_ngram", most=64)
    width = config.optional_count("ple_embed_dim") or config.count("hidden_size")
    if width % heads:
        config.refuse("ple_embed_dim", f"a multiple of the n-grams' {heads} heads")
    ends = config.get("eos_token_id")
    if not (ends := [ends] if isinstance(ends, int) else ends):
        config.refuse("eos_token_id", "a token id, at which the n-grams start afresh")
    base = config.count("ngram_vocab_size_base", least=2, most=min(10**8, _MOST_ROWS // heads))
    primes = (n for n in itertools.count(base) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    padding = config.count("make_ngram_vocab_size_divisible_by")
    for seed in itertools.count(config.count("seed", least=0, most=2**63), 10_007):
        own = tuple(itertools.islice(primes, heads))
        yield NGrams(
            multipliers=_multipliers(seed, longest, config.count("vocab_size")),
            primes=own,
            rows=-(-sum(own) // padding) * padding,
            head_dim=width // heads,
            boundary=ends[0],
            width=config.count("hidden_size"),
            streams=qwen4.streams(config).count,
            conv_width=config.count("ple_conv_kernel_size", least=2, most=64),
            norm=qwen3_5.norm(config),
            shards=config.count("split_ngram_parts", most=2**16),
        )


def _multipliers(seed: int, count: int, vocab_size: int) -> tuple[int, ...]:
    """Odd numbers from SplitMix64, so small that a product with any token fits 63 bits."""
    x = np.uint64(seed) + np.arange(2, count + 2, dtype="uint64") * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return tuple(2 * (n % ((2**63 - 1) // vocab_size // 2)) + 1 for n in x.tolist())


def _constants(architecture: Architecture) -> dict[str, np.ndarray]:
    return {
        f"layers.{index}.ple.ple_embedding.{name}": np.array(values, "int64")
        for index, block in enumerate(architecture.blocks)
        if isinstance(d := block.bodies[0], NGrams)
        for name, values in (
            ("layer_multipliers", d.multipliers),
            ("ngram_heads_vocab_sizes", d.primes),
            ("ngram_heads_offsets", d.offsets),
        )
    }


RENAMES = qwen4.RENAMES | {"ngram_embedding": "ple_embedding.ngram_embedding"}
TENSORS = replace(qwen4.TENSORS, renames=RENAMES, constants=_constants)
FAMILY = Family(
    "Qwen4", "qwen4_moe_text", "Qwen4MoeForCausalLM", DEFAULTS, read, TENSORS, wrapper="qwen4_moe"
)
