"""Whole commands beside llama.cpp's: how soon they answer, and their peak memory."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import clients, llama_cpp, models
from benchmarks.kv_cache import model_and_peer
from benchmarks.report import Table, spread
from benchmarks.worker import Worker
from keras_llm.checkpoints.source import Source

OURS = sys.executable, "-m", "keras_llm"
CONTEXT, REPLY = 2048, 16


def _started(command: list[Any], backend: str, **streams: Any) -> subprocess.Popen[bytes]:
    environment = os.environ | {"KERAS_BACKEND": backend}
    return subprocess.Popen(
        [*map(str, command)], env=environment, stderr=subprocess.DEVNULL, **streams
    )


def first_token(options: Namespace, scratch: Path) -> Iterator[Table]:
    (name, folder, peer), backend = model_and_peer(options, scratch), options.backends[0]
    prompt, ours = "The capital of France is", [folder, "--quantize", "q4", "--backend", backend]

    def to_output(*command: Any) -> float:
        started = time.perf_counter()
        with _started([*command], backend, stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.read(1)
            seconds = time.perf_counter() - started
            process.kill()
        return seconds

    def to_ready(*command: Any) -> float:
        started = time.perf_counter()
        with clients.serving(*command):
            return time.perf_counter() - started

    ways: dict[str, list[Any]] = {
        "Importing Keras": [to_output, sys.executable, "-uc", "import keras; print()"],
        "`generate`": [to_output, *OURS, "generate", *ours, prompt],
        "`serve`": [to_ready, *OURS, "serve", *ours],
    }
    if llama_cpp.can_serve():
        ways["llama-completion"] = [
            to_output,
            *peer.completion(256, "-p", prompt, "--no-warmup", "--no-repack"),
        ]
        ways["llama-server"] = [to_ready, *peer.server(1, "on"), "--no-repack"]
    rounds = [[way(*rest) for way, *rest in ways.values()] for _ in range(options.repeats + 1)]
    yield Table(
        "first-token",
        f"{name}, q4, on {backend}: seconds to a command's first token or a server's being ready, "
        "from the second run on.",
        [*ways],
        [[*map(spread, np.transpose(rounds[1:]))]],
    )


def peak(options: Namespace, scratch: Path) -> Iterator[Table]:
    backend, table = (
        options.backends[0],
        Table("peak", "", ["", "Ours", "llama.cpp", "Backend alone", "Above both"]),
    )

    def megabytes(*command: Any) -> float:
        with (scratch / "prompt").open() as typed:
            process = _started([*command], backend, stdin=typed, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return 1024 * usage.ru_maxrss / 1e6

    with Worker(backend) as worker:
        alone = worker.call("footprint") / 1e6
    for format in ("q4", "q8"):
        name, folder, peer = model_and_peer(options, scratch, format)
        tokenizer, text = (
            Source(folder).tokenizer(),
            " ".join(models.LICENSE.read_text().split() * 2),
        )
        assert tokenizer
        (scratch / "prompt").write_text(
            tokenizer.decode(tokenizer.encode(text)[: CONTEXT - 4 * REPLY])
        )
        chat = *OURS, "chat", folder, "--quantize", format, "--max-new-tokens", REPLY
        ours, theirs = [megabytes(*chat) for _ in range(2)][1], 0.0
        if llama_cpp.can_serve():  # mapped, its repacked weights would count twice
            own = "-f", scratch / "prompt", "-n", REPLY, "--load-mode", "none", "-fa", "on"
            theirs = megabytes(*peer.completion(CONTEXT, *own))
        sizes = ours, theirs, alone, ours - theirs - alone
        table.rows.append([format, *(f"{size:,.0f}" for size in sizes)])
    table.caption = (
        f"{name}, on {backend}: peak resident MB of a chat of {CONTEXT:,} tokens, on a second run."
    )
    yield table
