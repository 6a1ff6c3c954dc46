"""One contestant in a process of its own, so that each has its own threads and memory.

The parent sends a method's name and arguments as a line of JSON, and reads one line back.
Contestants stay loaded and take turns, so a slow minute of the machine falls on all of them.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

BACKENDS = ("jax", "torch", "tensorflow")


class Contestant:
    def peak_bytes(self) -> int:
        # getrusage would report the parent's peak, if that is higher.
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def perplexity(logits_of: Callable[[np.ndarray], Any], ids: list[int], length: int = 512) -> float:
    losses = []
    for row in np.reshape(ids[: len(ids) // length * length], (-1, 1, length)).astype("int32"):
        logits = np.asarray(logits_of(row), "float64")[0, :-1]
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(length - 1), row[0, 1:]])
    return float(np.exp(np.mean(losses)))


class Worker:
    def __init__(
        self,
        kind: str,
        *arguments: Any,
        python: str = sys.executable,
        environment: dict[str, str] | None = None,
    ) -> None:
        backend = kind if kind in BACKENDS else "jax"
        quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        self.kind = kind
        self.process = subprocess.Popen(
            [python, "-W", "ignore", "-m", "benchmarks.worker", kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[1],
            env=quiet | sharing | os.environ | {"KERAS_BACKEND": backend, **(environment or {})},
        )
        if arguments:
            self.call("load", *arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps([method, arguments], default=str), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"The {self.kind} process failed in {method}.")
        return json.loads(line)

    def kill(self) -> None:
        self.process.kill()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()


def serve(kind: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    if kind in BACKENDS:
        import_module("keras_llm")  # before Keras, as in the README: that import is then quicker
        from benchmarks.ours import Ours

        contestant = Ours()
    elif kind in ("TransformerLens", "nnsight"):
        from benchmarks.interpreters import INTERPRETERS

        contestant = INTERPRETERS[kind]()
    else:
        from benchmarks.peers import PEERS

        contestant = PEERS[kind]()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(contestant, method)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
