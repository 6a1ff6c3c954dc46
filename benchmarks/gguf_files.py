"""The GGUF files that people download most: in our backends, llama.cpp and OpenVINO GenAI."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from benchmarks import llama_cpp, models
from benchmarks.generation import WORKS, in_turn
from benchmarks.report import Table, beside
from benchmarks.worker import Worker

_PEER, _OPENVINO = "llama.cpp", "OpenVINO"


def speed(options: Namespace, scratch: Path) -> Iterator[Table]:
    if not llama_cpp.can_run("Llama"):
        return
    works = [WORKS[key] for key in options.works if key in ("decode", "prefill")]
    for name in options.models or models.QUANTIZED:
        folder = models.checkpoint(name, scratch / models.label(name))
        table = Table(f"gguf-{models.label(name)}", "", ["", *(work.title for work in works)])
        for type in llama_cpp.POPULAR:
            with ExitStack() as stack:
                peer = stack.enter_context(Worker(_PEER, folder, type, scratch, options.repeats))
                file, built_for = peer.call("path"), llama_cpp.built_for(peer)
                ours = {b: Worker(b, file, "float32") for b in options.backends}
                others = {_OPENVINO: Worker(_OPENVINO, file)} if find_spec("openvino_genai") else {}
                workers = {k: stack.enter_context(w) for k, w in (ours | others).items()}
                speeds = [in_turn(workers | {_PEER: peer}, w, options.repeats) for w in works]
            for who in (*workers, _PEER):
                cells = (beside(s[who], s[_PEER]) if who in s else "Cannot open it" for s in speeds)
                table.rows.append([f"{type}, {who}", *cells])
        table.caption = f"{name}: tokens/s, and the ratio to llama.cpp.{built_for}"
        yield table
