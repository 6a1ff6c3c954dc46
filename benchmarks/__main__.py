"""Measure keras_llm beside its peers, and write the figures into the README and the manual."""

from __future__ import annotations

import argparse
import compileall
import tempfile
from pathlib import Path

import keras_llm
from benchmarks import (
    applications,
    commands,
    fidelity,
    generation,
    gguf_files,
    gpu,
    headline,
    images,
    interpretability,
    kv_cache,
    meshes,
    overload,
    quantized,
    report,
    resources,
    serving,
    training,
)
from benchmarks.models import PUBLISHED
from benchmarks.worker import BACKENDS

PARTS = {
    "headline": headline.headline,
    "quantized": quantized.speed,
    "gguf": gguf_files.speed,
    "fidelity": fidelity.fidelity,
    "divergence": quantized.divergence,
    "speed": generation.speed,
    "experts": generation.experts,
    "hybrid": generation.hybrid,
    "images": images.first_token,
    "many": applications.many,
    "adapters": applications.adapters,
    "prefix": applications.prefix,
    "drafts": applications.drafts,
    "constraint": applications.constraint,
    "patching": interpretability.patching,
    "steering": interpretability.steering,
    "serving": serving.speed,
    "soak": serving.soak,
    "long": kv_cache.long,
    "shared": kv_cache.shared,
    "cache-divergence": kv_cache.divergence,
    "overload": overload.overload,
    "first-token": commands.first_token,
    "peak": commands.peak,
    "start": resources.start,
    "memory": resources.memory,
    "chat": resources.chat,
    "quantize": resources.quantize,
    "training": training.speed,
    "tuning": training.tuning,
    "qlora": training.qlora,
}

ON_REQUEST = {"gpu": gpu.targets, "gpu-training": gpu.training, "meshes": meshes.memory}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "parts", nargs="*", help=f"the default is all of {', '.join(PARTS)}. Or {', '.join(ON_REQUEST)}"
)
parser.add_argument(
    "--models",
    nargs="+",
    help=f"presets or config files; all but {', '.join(PUBLISHED)} get random weights",
)
parser.add_argument("--works", nargs="+", choices=generation.WORKS, default=list(generation.WORKS))
parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
parser.add_argument("--formats", nargs="+", choices=quantized.FORMATS, default=quantized.FORMATS)
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--minutes", type=int, default=60, help="of overload")
parser.add_argument("--keras-hub", metavar="PYTHON", help="a Python that can import keras_hub")
parser.add_argument(
    "--interpreters", metavar="PYTHON", help="one with transformer_lens and nnsight"
)
parser.add_argument("--scratch", type=Path, help="a folder that keeps what is slow to make")
parser.add_argument("--write", action="store_true", help="put the results in their pages")
options = parser.parse_args()
if unknown := set(options.parts) - {*PARTS, *ON_REQUEST}:
    parser.error(f"{unknown.pop()} is not a part")

# As pip does for the peers. Else each process might compile our source while it is timed.
compileall.compile_dir(Path(keras_llm.__file__).parent, quiet=2)
for part in options.parts or PARTS:
    with tempfile.TemporaryDirectory() as temporary:
        (scratch := (options.scratch or Path(temporary)).resolve()).mkdir(exist_ok=True)
        for table in (PARTS | ON_REQUEST)[part](options, scratch):
            print(f"\n{table.markdown()}", flush=True)
            if options.write:
                report.write(table)
