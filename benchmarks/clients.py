"""A server with OpenAI's interface in a process of its own, and clients of it."""

from __future__ import annotations

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any
from urllib.request import Request, urlopen


@contextmanager
def serving(*command: Any) -> Iterator[str]:
    """Gives the address, once the server is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet: Any = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    server = subprocess.Popen([*map(str, command), "--port", str(port)], **quiet)
    address = f"http://127.0.0.1:{port}"
    try:
        while not _is_ready(address):
            if server.poll() is not None:
                raise RuntimeError(f"{server.args} failed.")
            time.sleep(0.02)
        yield address
    finally:
        server.kill()
        server.wait()


def _is_ready(address: str) -> bool:
    with suppress(OSError), urlopen(f"{address}/health"):
        return True
    return False


def complete_all(
    address: str, prompts: list[list[int]], replies: list[int], clients: int
) -> tuple[float, list[float]]:
    """The seconds for all, and those to the first token of each."""

    def complete(prompt: list[int], new: int) -> float:
        body = {"prompt": prompt, "max_tokens": new, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        started = time.perf_counter()
        with urlopen(Request(f"{address}/v1/completions", data, headers)) as response:
            chunks = [(time.perf_counter(), line) for line in response if line[:7] == b"data: {"]
        assert json.loads(chunks[-1][1][6:])["usage"]["completion_tokens"] == new
        return chunks[0][0] - started

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        delays = list(pool.map(complete, prompts, replies))
    return time.perf_counter() - started, delays
