"""The KV cache beside llama.cpp's: long contexts, a shared prompt, and what each dtype loses."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import keras_llm
from benchmarks import clients, llama_cpp, models
from benchmarks.quantized import write_reference
from benchmarks.report import Table, beside, spread
from benchmarks.worker import Worker
from keras_llm.generation.cache.settings import DTYPES

LONG, NEW = 8000, 32
REQUESTS, SYSTEM_PROMPT, SLOT_TOKENS, MOST_SLOTS = 32, 512, 800, 8


def model_and_peer(
    options: Namespace, scratch: Path, format: str = "q4"
) -> tuple[str, Path, llama_cpp.LlamaCpp]:
    name = (options.models or models.QUANTIZED)[-1]
    folder, peer = models.checkpoint(name, scratch / models.label(name)), llama_cpp.LlamaCpp()
    if llama_cpp.can_serve():
        peer.load(str(folder), format, str(scratch), 0)
    return name, folder, peer


def long(options: Namespace, scratch: Path) -> Iterator[Table]:
    name, folder, peer = model_and_peer(options, scratch)
    prompt, rates = np.random.default_rng(0).integers(10, 4000, LONG).tolist(), {}
    # Its q8_0 cache is left out: with that, the prefill had not ended after a quarter of an hour.
    attentions = ["on", "off"] * llama_cpp.can_serve()
    for index, dtype in enumerate(("float16", "float32", "q8")):  # they take turns
        with Worker(options.backends[0], folder, "float32", "q4", dtype) as worker:
            worker.call("generate", [prompt[1:330]], 2, False)
            rounds = [worker.call("generate", [prompt], NEW, False) for _ in range(options.repeats)]
        rates[f"Ours, {dtype}"] = [LONG / rounds[0][0]], [1 / each for _, each in rounds]
        for attention in attentions[index : index + 1]:
            prefill, decode = peer.long(LONG, NEW, attention)
            rates[f"llama.cpp, f16, flash attention {attention}"] = [prefill], [decode]
    theirs = [both for who, both in rates.items() if who.startswith("llama")]
    best = [max(column) for column in zip(*theirs, strict=True)]
    yield Table(
        "long",
        f"{name}, q4, on {options.backends[0]}, by the KV cache's dtype: tokens/s, and the ratio "
        "to llama.cpp's best. A prefill is one round.",
        ["", f"Prefill of {LONG:,}", f"Decode at {LONG:,}"],
        [
            [who, *(map(beside, both, best) if best else map(spread, both))]
            for who, both in sorted(rates.items())
        ],
    )


def shared(options: Namespace, scratch: Path) -> Iterator[Table]:
    name, folder, peer = model_and_peer(options, scratch)
    draws = np.random.default_rng(0)
    system, (owns, replies) = (
        draws.integers(10, 4000, SYSTEM_PROMPT),
        draws.integers(16, 129, (2, REQUESTS)),
    )
    prompts = [[*system.tolist(), *draws.integers(10, 4000, own).tolist()] for own in owns]
    tokens = MOST_SLOTS * SLOT_TOKENS
    budget = keras_llm.inspect(folder, context=tokens, dtype="q4").kv_cache_bytes
    ours = [sys.executable, "-m", "keras_llm", "serve", folder, "--quantize", "q4"]
    ours += ["--backend", options.backends[0], "--slots", REQUESTS, "--kv-cache-memory", budget]
    commands = {f"Ours, {REQUESTS} slots": ours}
    # Each of its slots computes the system prompt once, so fewer can be quicker.
    for slots in (2, 4, MOST_SLOTS) * llama_cpp.can_serve():
        command = [*peer.server(slots, "on", SLOT_TOKENS), "--threads-http", REQUESTS + 2]
        commands[f"llama-server, {slots} slots"] = command
    with clients.serving(*ours):  # which compiles
        pass
    rates = {}
    for who, command in commands.items():
        with clients.serving(*command) as address:
            seconds, _ = clients.complete_all(address, prompts, replies.tolist(), REQUESTS)
        rates[who] = [replies.sum() / seconds]
    best = max([*rates.values()][1:], default=next(iter(rates.values())))
    yield Table(
        "shared",
        f"{name}, q4: {REQUESTS} requests at once, to a new server. They share {SYSTEM_PROMPT} "
        f"tokens, and have 16 to 128 of their own and of reply. "
        f"No KV cache passes {budget / 1e6:,.0f} MB.",
        ["", "New tokens/s"],
        [[who, beside(rate, best)] for who, rate in rates.items()],
    )


def divergence(options: Namespace, scratch: Path) -> Iterator[Table]:
    table = Table(
        "cache-divergence",
        "Mean KL divergence from transformers' float32, with exact weights.",
        ["KV cache", *DTYPES],
    )
    for name in options.models or models.QUANTIZED:
        folder, cells = models.checkpoint(name, scratch / models.label(name)), []
        reference = write_reference(folder, scratch)
        for dtype in DTYPES:
            with Worker(options.backends[0], folder, "float32", "bf16", dtype) as worker:
                cells.append(f"{abs(worker.call('cached_divergence', reference)):.6f}")
        table.rows.append([name, *cells])
    yield table
