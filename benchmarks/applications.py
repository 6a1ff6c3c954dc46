"""Generation as applications use it: many prompts, shared prefixes, drafts and constraints."""

from __future__ import annotations

import itertools
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import llama_cpp, models
from benchmarks.generation import WORKS, in_turn
from benchmarks.report import Table, beside, spread
from benchmarks.worker import Worker

SLOTS = 32
_CODE = '''def mean_by_key(items):
    """Give the mean of the values under each key."""
    totals, counts = {}, {}
    for key, value in items:
        if value is None:
            continue
        totals[key] = totals.get(key, 0.0) + value
        counts[key] = counts.get(key, 0) + 1
    if not totals:
        raise ValueError("There are no values to average.")
    return {key: totals[key] / counts[key] for key in totals}
'''
EDIT = f"Rename `totals` to `sums`, and reply with the whole function.\n\n```python\n{_CODE}```"
CHATS = [
    "Why is the sky blue?",
    "Give me some tips for a job interview.",
    "Write a short story about a lighthouse keeper.",
]
HARD = "Write a surreal poem, with words that nobody would expect."
_PERSON = {"name": "string", "age": "integer", "city": "string", "occupation": "string"}
_PERSON_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _PERSON.items()},
    "required": list(_PERSON),
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _PERSON_SCHEMA, "minItems": 4}


def many(options: Namespace, scratch: Path) -> Iterator[Table]:
    """A round takes minutes, so there is one, after another that compiles ours."""
    name, random = (options.models or ["smollm2-360m"])[0], np.random.default_rng(0)
    folder, backend = models.checkpoint(name, scratch / models.label(name)), options.backends[0]
    prompts = [random.integers(10, 4000, n).tolist() for n in random.integers(8, 129, 64)]
    replies = random.permutation(np.linspace(8, 256, 64)).astype(int).tolist()
    table = Table(
        "many",
        f"{name}: 64 prompts of 8 to 128 tokens, with replies of 8 to 256, and {SLOTS} at a time.",
        ["", "Seconds", "New tokens/s"],
    )

    def measure(title: str, worker: Worker, method: str = "many", rounds: int = 1) -> None:
        seconds = [worker.call(method, prompts, replies, SLOTS) for _ in range(rounds)]
        table.rows.append([title, f"{seconds[-1]:.0f}", f"{sum(replies) / seconds[-1]:.0f}"])
        print(title, seconds, file=sys.stderr, flush=True)

    for format in (format for format in ("float32", "q8") if format in options.formats):
        with Worker(backend, folder, "float32", None if format == "float32" else format) as ours:
            measure(f"{format}, {backend}", ours, rounds=2)
            if format == "q8":
                measure(f"{format}, {backend}, in fixed batches", ours, "many_in_fixed_batches")
        if format == "float32":
            with Worker("transformers", folder, "float32") as peer:
                measure("float32, transformers", peer)
        if format == "q8" and llama_cpp.can_serve():
            with Worker("llama.cpp", folder, format, scratch, 0) as peer:
                measure("q8, llama-server", peer)
    yield table


def adapters(options: Namespace, scratch: Path) -> Iterator[Table]:
    table = Table(
        "adapters",
        "Tokens/s of eight rows, each with an adapter of its own on every plain projection.",
        ["", "No adapters", "Rank 8", "Rank 16"],
    )
    names, formats = options.models or models.QUANTIZED, {"q8", "q4"} & {*options.formats}
    for name, format, backend in itertools.product(names, sorted(formats), options.backends):
        folder = models.checkpoint(name, scratch / models.label(name))
        with ExitStack() as stack:
            workers = {}
            for rank in (0, 8, 16):
                workers[str(rank)] = stack.enter_context(Worker(backend, folder, "float32", format))
                if rank:
                    workers[str(rank)].call("adapt", 8, rank, scratch / "adapter")
            rates = [*in_turn(workers, replace(WORKS["rows"], new=32), options.repeats).values()]
        table.rows.append([f"{name}, {format}, {backend}", *(beside(r, rates[0]) for r in rates)])
    yield table


def prefix(options: Namespace, scratch: Path) -> Iterator[Table]:
    name, random = (options.models or ["smollm2-360m"])[0], np.random.default_rng(0)
    folder, times = models.checkpoint(name, scratch / models.label(name)), {1: [], 16: []}
    with Worker(options.backends[0], folder, "float32", "bf16") as ours:
        for count in [*times] * (options.repeats + 1):
            shared = random.integers(10, 4000, 1000).tolist()
            prompts = [shared + random.integers(10, 4000, 16).tolist() for _ in range(count)]
            times[count].append(ours.call("many", prompts, [1] * count, SLOTS))
    one, all_ = (seconds[1:] for seconds in times.values())
    yield Table(
        "prefix",
        f"{name}, bf16: seconds to read prompts that share 1,000 tokens and add 16 of their own.",
        ["One prompt", "16 prompts"],
        [[spread(one), beside(all_, one)]],
    )


def drafts(options: Namespace, scratch: Path) -> Iterator[Table]:
    small, large = (models.checkpoint(n, scratch) for n in (models.SMOLLM2, "smollm2-1.7b"))
    works = {
        "Editing a function": ([EDIT], {"temperature": 0}),
        "Three open questions": (CHATS, {"temperature": 0}),
        "A poem at temperature 1.5": ([HARD], {"temperature": 1.5, "seed": 0}),
    }
    table = Table(
        "drafts",
        "smollm2-1.7b, bf16: tokens/s over replies of up to 96, and the ratio to no draft.",
        ["", "No draft", '`"ngram"`', "smollm2-135m, q8"],
    )
    with Worker(options.backends[0], large, "float32", "bf16") as ours:
        ours.call("load_draft", small, "q8")
        for title, (questions, given) in works.items():
            kinds = [given | {"draft": draft} for draft in (None, "ngram", "model")]
            plain, *others = _in_turn(ours, questions, kinds, options.repeats)
            table.rows.append([title, spread(plain), *(beside(each, plain) for each in others)])
    yield table


def constraint(options: Namespace, scratch: Path) -> Iterator[Table]:
    table = Table(
        "constraint",
        "Tokens/s in q8 over a reply of 96, and the ratio to free decoding.",
        ["", "Free", "With a JSON schema"],
    )
    question, free = "List ten people in JSON.", {"temperature": 0, "min_new_tokens": 96}
    for name in options.models or [models.SMOLLM2, "smollm2-360m"]:
        with Worker(options.backends[0], models.checkpoint(name, scratch), "float32", "q8") as ours:
            kinds = [{"temperature": 0, "stop_token_ids": []}, free | {"json_schema": SCHEMA}]
            plain, held = _in_turn(ours, [question], kinds, 3 * options.repeats)
        table.rows.append([name, spread(plain), beside(held, plain)])
    yield table


def _in_turn(ours: Worker, questions: list[str], kinds: list[dict], repeats: int) -> list[list]:
    def rate(options: dict) -> float:
        tokens, seconds = np.sum([ours.call("reply", q, 96, options) for q in questions], axis=0)
        return tokens / seconds

    for options in kinds:
        ours.call("reply", questions[0], 96, options)
    rounds = [[rate(options) for options in kinds] for _ in range(repeats)]
    print(rounds, file=sys.stderr, flush=True)
    return np.transpose(rounds).tolist()
