"""llama.cpp as a contestant. Its programs have to be on the path, and built for this processor."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import clients, corpus, models
from keras_llm.checkpoints.source import Source

TYPES = {"float32": "F32", "bf16": "BF16", "q8": "Q8_0", "q4": "Q4_K_M", "q4_0": "Q4_0"}
POPULAR = ("Q4_K_M", "IQ4_XS", "Q3_K_M")  # which people download, made with an importance matrix
_SETTINGS = list(itertools.product(("on", "off"), (1, 0)))  # flash attention, and repacking
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def can_run(family: str) -> bool:
    return bool(shutil.which("llama-bench")) and family in ("Llama", "Qwen3")


def can_serve() -> bool:
    return bool(shutil.which("llama-server"))


def built_for(worker: Any) -> str:
    """A sentence for a table's caption."""
    return f" llama.cpp uses {worker.call('instruction_sets')}." if worker else ""


def _run(*command: Any) -> str:
    result = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def _unquantized(folder: Path, scratch: Path) -> Path:
    if not (file := scratch / f"{folder.name}.gguf").exists():
        _run(sys.executable, "-m", "benchmarks.llama_cpp", folder, file)
    return file


def imatrix(folder: Path, scratch: Path) -> Path:
    if not (file := scratch / f"{folder.name}.imatrix.gguf").exists():
        text = "-f", corpus.calibration(scratch), "--parse-special", "-c", 512
        model = "-m", _unquantized(folder, scratch), "-t", THREADS
        _run("llama-imatrix", *model, *text, "--no-ppl", "-o", file)
    return file


def quantized(folder: Path, type: str, scratch: Path, calibrated: bool = False) -> Path:
    """`calibrated` is with an importance matrix."""
    if not (file := scratch / f"{folder.name}{'.imatrix' * calibrated}.{type}.gguf").exists():
        options = ["--imatrix", imatrix(folder, scratch)] if calibrated else []
        _run("llama-quantize", *options, _unquantized(folder, scratch), file, type)
    return file


def with_tower(source: str, type: str, scratch: Path) -> list[Path]:
    """A multimodal model's two files. Only the matrices of the tower's blocks take the type."""
    text = quantized(Path(source), type, scratch)
    if not (tower := text.with_name(f"mmproj-{text.name}")).exists():
        original = _unquantized(Path(source), scratch)
        _run("llama-quantize", original.with_name(f"mmproj-{original.name}"), tower, type)
    return [text, tower]


def divergence(file: Path, reference: Path | str) -> float:
    options = ("--kl-divergence-base", reference, "--kl-divergence", "-c", 512, "-b", 512)
    said = _run("llama-perplexity", "-m", file, "-t", THREADS, *options)
    return float(re.findall(r"Mean\s+KLD:\s+(\S+)", said)[0])


class LlamaCpp:
    """It times the model alone, with no sampling, and with the quickest of its settings."""

    def load(self, folder: str, format: str, scratch: str, repeats: int) -> None:
        type, calibrated = TYPES.get(format, format), format in POPULAR
        self.file = quantized(Path(folder), type, Path(scratch), calibrated)
        self.settings: dict[object, list[tuple[str, int]]] = {}
        self.repeats, self.unreported = repeats, []

    def path(self) -> str:
        return str(self.file)

    def _program(self, name: str, *arguments: Any) -> str:
        return _run(f"llama-{name}", "-m", self.file, "-t", THREADS, *arguments)

    def instruction_sets(self) -> str:
        said = self._program("perplexity", "-c", 64, "--kl-divergence", "-lv", 4)
        return ", ".join(re.findall(r"(\w+) = 1\b", said.partition("CPU :")[2].splitlines()[0]))

    def generate(self, prompts: list[list[int]], new: int, sample: bool) -> Any:
        if sample:
            return None
        work = rows, length, new = len(prompts), sum(map(len, prompts)) // len(prompts), new
        if not self.unreported:
            tried = self.settings.get(work, _SETTINGS)
            times = {each: self._seconds(rows, length, new, *each) for each in tried}
            best = min(times, key=lambda each: statistics.median(times[each]))
            self.settings[work], self.unreported = [best], times[best]
        seconds = self.unreported.pop()
        return seconds, seconds / new

    def _seconds(
        self, rows: int, length: int, new: int, attention: str, repack: int
    ) -> list[float]:
        if rows > 1:
            sizes = ("-npp", length, "-ntg", new, "-npl", rows, "-c", rows * 256)
            sizes += ("--repack" if repack else "--no-repack",)
            said = self._program(
                "batched-bench", *sizes, "-fa", attention, "--output-format", "jsonl"
            )
            return [float(re.findall(r'"t_tg": ([\d.]+)', said)[0])]
        sizes = ("-p", length, "-n", 0) if new == 1 else ("-p", 0, "-n", new, "-d", length)
        sizes += ("--repack", repack)
        # A long context takes minutes to read, so all its rounds are run at once.
        rounds = self.repeats + 1 if length > 1024 else 1
        warm = ["--no-warmup"] * (new == 1)  # which would read the whole prompt twice
        said = self._program("bench", *sizes, *warm, "-fa", attention, "-r", rounds, "-o", "json")
        return [ns / 1e9 for ns in json.loads(re.findall(r'"samples_ns": (\[.*?\])', said)[0])]

    def long(self, length: int, new: int, attention: str) -> list[float]:
        """Tokens/s of a prefill, and of decoding after it."""
        sizes = "-npp", length, "-ntg", new, "-npl", 1, "-c", length + 192
        said = self._program("batched-bench", *sizes, "-fa", attention, "--output-format", "jsonl")
        return [float(re.findall(rf'"speed_{part}": ([\d.]+)', said)[0]) for part in ("pp", "tg")]

    def completion(self, context: int, *arguments: Any) -> list[Any]:
        command = ["llama-completion", "-m", self.file, "-t", THREADS, "-c", context]
        return [*command, "-no-cnv", "--no-display-prompt", *arguments]

    def server(self, slots: int, attention: str, tokens: int = 512) -> list[Any]:
        command = ["llama-server", "-m", self.file, "-t", THREADS, "-fa", attention, "-np", slots]
        return [*command, "-c", tokens * slots, "--threads-http", slots + 2]

    def many(self, prompts: list[list[int]], replies: list[int], slots: int) -> float:
        seconds = []
        for attention in ("on", "off"):
            with clients.serving(*self.server(slots, attention)) as address:
                seconds.append(clients.complete_all(address, prompts, replies, slots)[0])
        return min(seconds)

    def weight_bytes(self) -> int:
        import gguf

        return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(self.file).tensors)

    def peak_bytes(self) -> int:
        """Without mmap, with which both the file and its repacked copy would count."""
        command = [
            "llama-bench",
            "-m",
            self.file,
            "-p",
            32,
            "-n",
            8,
            "-r",
            1,
            "--load-mode",
            "none",
        ]
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen([*map(str, command)], **quiet) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return 1024 * usage.ru_maxrss

    def divergence(self, reference: str) -> float:
        return divergence(self.file, reference)


def _write_gguf(source: str, path: str) -> None:
    """In bfloat16. llama.cpp needs a vocabulary, so a model without one gets SmolLM2's."""
    import keras_llm

    model = keras_llm.from_pretrained(source, quantize="bf16")
    model.tokenizer = model.tokenizer or Source(models.PUBLISHED[models.SMOLLM2]).tokenizer()
    model.save_gguf(path)


if __name__ == "__main__":  # in a process of its own, whose memory is free again before any timing
    _write_gguf(*sys.argv[1:])
