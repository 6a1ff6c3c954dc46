"""What a report says of the machine. It holds no path or host name, so it can be shared."""

import os
import platform
import re
from importlib import metadata
from typing import Any

import keras
import psutil

import keras_llm
from keras_llm.backends import backend
from keras_llm.backends.cpu.target import target

_PACKAGES = re.compile(
    r"keras|jax(lib|-cuda.*-plugin)?|libtpu|torch|triton|tensorflow(-cpu)?|nvidia-cudnn.*|numba"
    r"|numpy|ml-dtypes|safetensors|tokenizers|huggingface-hub|transformers"
)
_FEATURES = "avx2 fma f16c avx512f avx512vnni avxvnni avx512bf16 neon dotprod".split()


def describe_machine() -> dict[str, Any]:
    installed = {
        str(package.name).lower().replace("_", "-"): package.version
        for package in reversed([*metadata.distributions()])  # the first on the path is imported
    }
    versions = {"keras_llm": keras_llm.__version__, "python": platform.python_version()}
    versions |= {name: installed[name] for name in sorted(filter(_PACKAGES.fullmatch, installed))}
    return {
        "backend": keras.config.backend(),
        "device": vars(backend.describe_device()),
        "devices": backend.list_devices(),
        "cpu": {
            "name": target().name,
            "cores": os.cpu_count(),
            "features": [name for name in _FEATURES if f"+{name}" in target().features.split(",")],
            "memory_bytes": psutil.virtual_memory().total,
        },
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }
