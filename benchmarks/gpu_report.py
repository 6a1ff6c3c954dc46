"""All that is to be learned of a GPU, in ten minutes, with no network, in one Markdown file.

Without a GPU it rehearses on the CPU, with a tiny model.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.worker import Worker
from keras_llm.utils.backend_choice import is_installed
from keras_llm.utils.outputs import staged_file

ROOT = Path(__file__).parents[1]
# Between them they have attention, a window, experts, latent attention and both recurrences.
FAMILIES = ("qwen3", "qwen3_5_moe", "gemma3", "deepseek_v3", "nemotron_h")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_TINY = {"model_type": "qwen3", "vocab_size": 4096, "hidden_size": 64, "intermediate_size": 64}
_TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
Parts = dict[str, list[str]]  # Python's arguments, by the title of their section


def section(title: str, arguments: list[str], deadline: float) -> tuple[str, bool]:
    """What it prints, and whether it passed. Only a failure shows its standard error."""
    started, environment = time.monotonic(), os.environ | _OFFLINE
    environment["KERAS_BACKEND"] = "torch" if "torch" in title else "jax"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    process = psutil.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **pipes)
    try:
        output, errors = process.communicate(timeout=max(deadline - started, 1))
        verdict = "FAILED" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        (output, errors), verdict = process.communicate(), "RAN OUT OF TIME"
    if verdict == "passed" and ("FAILED" in output or "| failed" in output):
        verdict = "FAILED in part"
    text = output + (errors[-4000:] if verdict != "passed" else "")
    text = text.replace(str(ROOT), ".").replace(str(Path.home()), "~").strip()
    heading = f"{title}: {verdict}, in {time.monotonic() - started:.0f} s"
    print(heading, file=sys.stderr, flush=True)
    return f"## {heading}\n\n```\n{text}\n```\n", verdict == "passed"


def stages(backends: list[str], models: list[str], rehearses: bool) -> list[tuple[Parts, float]]:
    """Each one's parts run together, and by its end this share of the time may have passed."""
    command = ["-m", "keras_llm"]
    checks = {}
    for backend in backends:
        doctor = [*command, "doctor", *(f"--family={name}" for name in FAMILIES)]
        checks[f"The CPU's results, on {backend}"] = doctor
        if is_installed("transformers") and is_installed("torch"):
            verify = [*command, "verify", "tests/fixtures/checkpoints/qwen3_5_moe"]
            checks[f"transformers' logits, on {backend}"] = verify

    def timed(part: str, model: str) -> list[str]:
        once = ["--repeats=1"] * rehearses
        return ["-m", "benchmarks", part, "--backends", *backends, "--models", model, *once]

    decoding, training = timed("gpu", models[0]), timed("gpu-training", models[1])
    return [(checks, 0.2), ({"Generating": decoding}, 0.85), ({"Training": training}, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=10)
    options, started = parser.parse_args(), time.monotonic()
    devices = {}
    for backend in filter(is_installed, ("jax", "torch")):
        with Worker(backend) as probe:
            devices[backend] = probe.call("device")
    with_gpu = {name: device for name, device in devices.items() if device["kind"] != "cpu"}
    lines = [f"- {name} sees {device['name']}." for name, device in devices.items()]
    with tempfile.TemporaryDirectory() as scratch:
        if with_gpu:
            free = min(device["free_bytes"] or 0 for device in with_gpu.values())
            models = ["qwen3-8b" if free > 20 * 2**30 else "qwen3-1.7b", "qwen3-0.6b"]
        else:
            lines.append("- This is a rehearsal on a CPU, so its speeds mean nothing.")
            (config := Path(scratch, "tiny.json")).write_text(json.dumps(_TINY))
            models = [str(config)] * 2
        results = [("\n".join(["# GPU report", "", *lines, ""]), True)]
        for parts, share in stages([*(with_gpu or devices)], models, not with_gpu):
            deadlines = [started + 60 * options.minutes * share] * len(parts)
            with ThreadPoolExecutor(len(parts)) as pool:
                results += pool.map(section, parts, parts.values(), deadlines)
            with staged_file(options.output) as new:  # after each, in case the next one hangs
                new.write_text("\n".join(text for text, _ in results), encoding="utf-8")
    print(f"Wrote {options.output}")
    sys.exit(not all(passed for _, passed in results))


if __name__ == "__main__":
    main()
