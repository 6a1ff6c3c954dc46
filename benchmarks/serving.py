"""`keras-llm serve` beside llama-server, and under a long run of mixed requests."""

from __future__ import annotations

import http.client
import json
import random
import re
import statistics
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np

from benchmarks import clients, llama_cpp, models
from benchmarks.report import Table, beside, spread

SLOTS, PROMPT, REPLY = 16, 100, 64
SOAK = 2000


def _ours(folder: Path, backend: str) -> list[Any]:
    return [
        sys.executable,
        "-m",
        "keras_llm",
        "serve",
        folder,
        "--quantize",
        "q8",
        "--backend",
        backend,
    ]


def speed(options: Namespace, scratch: Path) -> Iterator[Table]:
    name, draws = (options.models or ["smollm2-360m"])[0], np.random.default_rng(0)
    folder = models.checkpoint(name, scratch / models.label(name))
    commands = {"ours": _ours(folder, options.backends[0])}
    if llama_cpp.can_serve():
        (peer := llama_cpp.LlamaCpp()).load(str(folder), "q8", str(scratch), 0)
        commands |= {attention: peer.server(SLOTS, attention) for attention in ("on", "off")}
    table = Table(
        "serving",
        f"{name}, q8, on {options.backends[0]}: each client streams two replies of {REPLY} tokens "
        f"to prompts of about {PROMPT}. Ratios are to llama-server with {SLOTS} slots.",
        ["Clients", "Tokens/s", "llama-server", "Mean seconds to the first token", "llama-server"],
    )
    with ExitStack() as stack:
        addresses = {k: stack.enter_context(clients.serving(*v)) for k, v in commands.items()}
        for count in (1, 4, 16):
            rates, delays = ({who: list[float]() for who in addresses} for _ in range(2))
            for _ in range(options.repeats):
                lengths = draws.integers(PROMPT // 2, PROMPT * 3 // 2, 2 * count)
                prompts = [draws.integers(10, 4000, length).tolist() for length in lengths]
                for who, address in addresses.items():
                    took, firsts = clients.complete_all(
                        address, prompts, [REPLY] * 2 * count, count
                    )
                    rates[who].append(2 * count * REPLY / took)
                    delays[who].append(statistics.mean(firsts))
            cells = []
            for found, best in ((rates, max), (delays, min)):
                ours, *others = found.values()
                theirs = best(others, key=statistics.median, default=ours)
                cells += [beside(ours, theirs), spread(theirs) if others else ""]
            table.rows.append([str(count), *cells])
    yield table


def soak(options: Namespace, scratch: Path) -> Iterator[Table]:
    name, outcomes = (options.models or [models.SMOLLM2])[0], Counter[str]()
    folder, memory = models.checkpoint(name, scratch / models.label(name)), []
    with (
        clients.serving(*_ours(folder, options.backends[0])) as address,
        ThreadPoolExecutor(12) as pool,
    ):
        for start in range(0, SOAK, SOAK // 4):
            seeds = range(start, start + SOAK // 4)
            outcomes.update(pool.map(lambda seed: _one_request(address, seed), seeds))
            with urlopen(f"{address}/metrics") as response:
                gauges = dict(re.findall(r"^(\w+) (\S+)$", response.read().decode(), re.M))
            memory.append(f"{float(gauges['process_resident_memory_bytes']) / 1e6:,.0f}")
    yield Table(
        "soak",
        f"{name}, q8: {SOAK:,} requests from 12 clients, and resident MB after each quarter.",
        [*outcomes, "MB"],
        [[*map(str, outcomes.values()), ", ".join(memory)]],
    )


def _one_request(address: str, seed: int) -> str:
    draw = random.Random(seed)
    text, new = f"Count from {seed}." + " Go on." * draw.choice([0, 0, 2, 9]), draw.randint(1, 8)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": new, "ignore_eos": True}
    tools = [{"type": "function", "function": {"name": "count"}}]
    kinds: list[tuple[str, str, Any]] = [
        *[("Answered", "chat/completions", chat | {"stream": draw.random() < 0.5})] * 4,
        ("Answered", "chat/completions", chat | {"n": 2, "temperature": 1, "logprobs": True}),
        ("Answered", "chat/completions", chat | {"response_format": {"type": "json_object"}}),
        ("Answered", "chat/completions", chat | {"tools": tools, "tool_choice": "required"}),
        ("Answered", "completions", {"prompt": text, "max_tokens": 1, "echo": True, "logprobs": 1}),
        ("Answered", "embeddings", {"input": [seed, 5, 6]}),
        *[("Left early", "chat/completions", chat | {"stream": True, "max_tokens": 4000})] * 2,
        ("Refused", "chat/completions", chat | draw.choice([{"n": 0}, {"audio": 1}, {"stop": ""}])),
        ("Refused", "completions", {"prompt": "a " * 9000}),
    ]
    outcome, path, body = draw.choice(kinds)
    with closing(http.client.HTTPConnection(address.split("/")[2], timeout=120)) as connection:
        connection.request("POST", f"/v1/{path}", json.dumps(body))
        response = connection.getresponse()
        assert response.status == (400 if outcome == "Refused" else 200), response.read()
        if outcome == "Left early":
            response.read(draw.choice([0, 1]))
        elif body.get("stream"):
            assert response.read().endswith(b'"length"}]}\n\ndata: [DONE]\n\n')
        else:
            assert json.load(response).keys() & {"usage", "error"}
    return outcome
