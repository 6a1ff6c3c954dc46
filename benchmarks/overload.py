"""A server with too small a KV cache, under random requests, of which some leave early."""

from __future__ import annotations

import itertools
import json
import random
import re
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import keras_llm
from benchmarks import clients, models
from benchmarks.report import Table

CLIENTS, TEXTS, BUDGET_TOKENS = 20, 120, 1500


def _body(seed: int) -> dict[str, Any]:
    """Of a few system prompts, and then its own tokens."""
    draw, words = random.Random(seed), models.LICENSE.read_text().split()
    system, at = draw.choice([0, 30, 90, 250]), draw.randrange(len(words) - 500)
    own = words[at : at + draw.choice([3, 10, 30, 30, 80, 400])]
    body = {"prompt": " ".join(words[system : 2 * system] + own), "seed": seed, "stream": True}
    return body | {
        "max_tokens": draw.choice([4, 16, 48, 120]),
        "temperature": draw.choice([0, 0.8]),
    }


def _reply(address: str, body: dict[str, Any], pieces: int | None = None) -> str:
    asked = Request(f"{address}/v1/completions", json.dumps(body).encode())
    with urlopen(asked, timeout=600) as response:
        chunks = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
        return "".join(chunk["choices"][0]["text"] for chunk in itertools.islice(chunks, pieces))


def _gauges(address: str) -> dict[str, float]:
    with urlopen(f"{address}/metrics") as response:
        found = re.findall(r"^(?:keras_llm_|process_)(\w+) (\S+)$", response.read().decode(), re.M)
    return {name: float(value) for name, value in found}


def overload(options: Namespace, scratch: Path) -> Iterator[Table]:
    name = (options.models or [models.SMOLLM2])[0]
    folder, outcomes = models.checkpoint(name, scratch / models.label(name)), Counter[str]()
    budget = keras_llm.inspect(folder, context=BUDGET_TOKENS, dtype="float32").kv_cache_bytes
    command = [sys.executable, "-m", "keras_llm", "serve", folder, "--dtype", "float32"]
    command += [
        "--backend",
        options.backends[0],
        "--kv-cache-memory",
        budget,
        "--slots",
        8,
        "--queue",
        8,
    ]
    with clients.serving(*command) as address:
        alone = [_reply(address, _body(seed)) for seed in range(TEXTS)]
        ends = [time.monotonic() + options.minutes * 10 * sixth for sixth in range(1, 7)]

        def outcome(draw: random.Random) -> str:
            seed, pieces = draw.randrange(TEXTS), draw.choice([None, None, None, 0, 2])
            body = _body(seed) | {"max_tokens": 4000} if draw.random() < 0.05 else _body(seed)
            try:
                reply = _reply(address, body, pieces)
            except HTTPError as error:
                time.sleep(draw.random() * 10)
                return {429: "Queue full", 400: "Could never fit"}[error.code]
            expected = alone[seed] if pieces is None else alone[seed][: len(reply)]
            return "Unequal" if reply != expected else "Equal" if pieces is None else "Left early"

        def client(seed: int) -> list[str]:
            draw, found = random.Random(-seed), []
            while time.monotonic() < ends[-1]:
                found.append(outcome(draw))
            return found

        with ThreadPoolExecutor(CLIENTS) as pool:
            results, resident, used = pool.map(client, range(CLIENTS)), [], 0.0
            for end in ends:
                while time.monotonic() < end:
                    used = max(used, (gauges := _gauges(address))["kv_cache_used_bytes"])
                    time.sleep(1)
                resident.append(f"{gauges['resident_memory_bytes'] / 1e6:,.0f}")
            outcomes.update(itertools.chain(*results))
    kinds = ["Equal", "Unequal", "Left early", "Queue full", "Could never fit"]
    yield Table(
        "overload",
        f"{name}, float32: {options.minutes} minutes of {CLIENTS} clients, at 8 slots and a "
        f"budget of {budget / 1e6:,.0f} MB. Each reply is compared with its solo run.",
        [*kinds, "Preemptions", "Most KV cache, MB", "Resident MB after each sixth"],
        [
            [
                *(f"{outcomes[kind]:,}" for kind in kinds),
                f"{gauges['preemptions']:,.0f}",
                f"{used / 1e6:,.0f}",
                ", ".join(resident),
            ]
        ],
    )
