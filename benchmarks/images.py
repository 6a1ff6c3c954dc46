"""From a photograph's file to the first token of the reply, on SmolVLM."""

from __future__ import annotations

import base64
import json
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import matplotlib
from PIL import Image

from benchmarks import clients, llama_cpp
from benchmarks.report import Table, spread
from benchmarks.worker import Worker

SMOLVLM, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this image."
Look = Callable[[Path], tuple[float, int]]  # the seconds, and the prompt's tokens


def first_token(options: Namespace, scratch: Path) -> Iterator[Table]:
    with ExitStack() as stack:
        looks: dict[str, Look] = {}
        for dtype in ("bfloat16", "float32"):
            (worker := stack.enter_context(Worker("transformers"))).call("whole", SMOLVLM, dtype)
            looks[f"transformers, {dtype}"] = partial(worker.call, "look", QUESTION)
        for kind in ("BF16", "F16", "Q8_0") if llama_cpp.can_serve() else ():
            servers = [stack.enter_context(_serving(kind, fa, scratch)) for fa in ("on", "off")]
            each = (partial(_ask, address) for address in servers)
            looks[f"llama.cpp, {kind}"] = min(each, key=lambda look: look(_photo(0, scratch)))
        peers = list(looks)
        for backend in options.backends:
            for format in ("bf16", "q8", None):
                worker = stack.enter_context(Worker(backend, SMOLVLM, "float32", format))
                name = f"ours, {backend}, {format or 'float32'}"
                looks[name] = partial(worker.call, "look", QUESTION)
        photos = (_photo(number + 1, scratch) for number in range(options.repeats + 1))
        _, *rounds = [{name: look(photo) for name, look in looks.items()} for photo in photos]
    seconds = {name: [each[name][0] for each in rounds] for name in looks}
    best = min(statistics.median(seconds[name]) for name in peers)
    yield Table(
        "images",
        "SmolVLM-256M, from a JPEG of 512 by 600 pixels, which is 17 tiles, to the first token.",
        ["", "Seconds", "Speed, beside the best peer", "Prompt tokens"],
        [
            [name, spread(own), f"{best / statistics.median(own):.2f}x", f"{rounds[0][name][1]:,}"]
            for name, own in seconds.items()
        ],
    )


def _photo(number: int, scratch: Path) -> Path:
    """Each is turned a little further, so that no cache has seen any of its tiles."""
    with Image.open(Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")) as photo:
        photo.rotate(number).save(file := scratch / f"photo {number}.jpg")
    return file


def _serving(kind: str, attention: str, scratch: Path) -> Any:
    text, tower = llama_cpp.with_tower(SMOLVLM, kind, scratch)
    options = "-t", llama_cpp.THREADS, "-fa", attention, "-np", 1, "-c", 2048, "--cache-ram", 0
    return clients.serving("llama-server", "-m", text, "--mmproj", tower, *options)


def _ask(address: str, photo: Path) -> tuple[float, int]:
    url = f"data:image/jpeg;base64,{base64.b64encode(photo.read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    body = json.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 1}).encode()
    request = Request(f"{address}/v1/chat/completions", body, {"Content-Type": "application/json"})
    started = time.perf_counter()
    with urlopen(request) as response:
        return time.perf_counter() - started, json.load(response)["usage"]["prompt_tokens"]
