import contextlib
import gc
import io
import os
import shutil
import sys
import tempfile
import warnings
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Tiny models spend their time compiling, so XLA is told not to optimise the machine code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
_has_older_emitters = os.environ["KERAS_BACKEND"] == "jax" and version("jax").startswith("0.10.")
if _has_older_emitters and "THOROUGH" not in os.environ:
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"  # a third quicker again
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # tests start processes
# A run starts cold, and leaves the user's own compiled programs alone.
_programs = tempfile.TemporaryDirectory()
os.environ["JAX_COMPILATION_CACHE_DIR"] = _programs.name
os.environ["KERAS_LLM_WEIGHT_CACHE"] = "0"
# Kernels are stored under a hash of their source, so runs and backends can share them.
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "kernels")

# Shared models and their traces make a large heap, which Python would search again and again.
gc.set_threshold(50_000, 20, 20)
_resident = 0

pytest.register_assert_rewrite("helpers", "kernel_cases")

from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="one case of each test that is not slow")


def pytest_collection_modifyitems(config, items):
    here, quick, seen = os.environ["KERAS_BACKEND"], config.getoption("quick"), set()
    sampled = "THOROUGH" not in os.environ

    def rules_out(mark):
        match mark.name:
            case "only_on":
                return here not in mark.args
            case "once":
                return here != "jax" and not quick
            case "further":
                return sampled and here not in ("torch", *mark.args)
            case "thorough":
                return sampled
            case "slow":
                return quick

    kept, left = [], []
    for item in items:
        if "qwen4" in item.nodeid and not find_spec("transformers.models.qwen4"):
            item.add_marker(pytest.mark.skip("This transformers has no Qwen4 to judge by."))
        if any(map(rules_out, item.iter_markers())) or (quick and item.function in seen):
            left.append(item)
        else:
            kept.append(item)
            seen.add(item.function)
    config.hook.pytest_deselected(items=left)
    items[:] = kept
    gc.freeze()  # the libraries are imported by now


@pytest.fixture(scope="session", autouse=True)
def exact_products():
    """A GPU or TPU would multiply float32 in fewer bits, which no tolerance here allows for."""
    from keras_llm.backends import backend

    with contextlib.nullcontext() if backend.device() == "cpu" else backend.exact_products():
        yield


def pytest_runtest_logfinish():
    """A dropped model is large but has few objects, so it would wait long to be collected."""
    global _resident
    if (now := psutil.Process().memory_info().rss) > _resident + 2**28:
        gc.collect()
        _resident = psutil.Process().memory_info().rss
    _resident = min(_resident, now)


@pytest.fixture(scope="module", autouse=True)
def bounded_memory():
    """Compiled programs would add up to 7 GB."""
    yield
    if psutil.Process().memory_info().rss > 3 * 2**30:
        from helpers import published, shared_model, shared_vision
        from keras_llm.backends import heap

        shared_model.cache_clear()
        shared_vision.cache_clear()
        published.cache_clear()
        if "jax" in sys.modules:
            sys.modules["jax"].clear_caches()
        gc.collect()
        heap.trim()


@pytest.fixture(scope="module")
def traced_here():
    """On Torch, saves an export from starting a process to trace in."""
    from keras_llm.export import graph, tracing

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "trace_in_torch", tracing.trace)
        yield


@pytest.fixture
def command(capsys, monkeypatch):
    from keras_llm import cli

    def call(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["keras-llm", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    return call
