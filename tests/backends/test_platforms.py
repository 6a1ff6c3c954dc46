"""What differs on Windows and on a Mac, and what happens where a kernel cannot be used."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import keras
import psutil
import pytest

import keras_llm
from helpers import checkpoint, run, thorough
from keras_llm.backends import backend
from keras_llm.backends.cpu import self_check
from keras_llm.backends.cpu.runtime import KERNELS
from keras_llm.backends.cpu.target import target
from keras_llm.families.tiny import WIDE
from keras_llm.utils import memory
from keras_llm.utils.outputs import claimed

PROMPT, OPTIONS = [[5, 6, 7]], {"max_new_tokens": 8, "stop_token_ids": []}
BROKEN = """
import sys, warnings, keras_llm
from keras_llm.backends.cpu import store
source, quantize, broken = sys.argv[1:]
def load(name, load=store.load):
    if name.startswith(broken):
        raise RuntimeError("no JIT here")
    return load(name)
store.load = load
model = keras_llm.from_pretrained(source, quantize=quantize)
print(model.generate_ids([[5, 6, 7]], max_new_tokens=8, stop_token_ids=[]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    keras.utils.set_random_seed(0)
    fields = WIDE | {"vocab_size": 2000, "num_hidden_layers": 1, "num_attention_heads": 2}
    path = tmp_path_factory.mktemp("wide")
    keras_llm.Llama(**fields, initializer_range=0.2).save_pretrained(path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "named"), [("", "The CPU kernels"), thorough("rows.gate", "rows.gate")]
)
def test_the_formula_stands_in_for_a_broken_kernel(folder, broken, named):
    result = run("-c", BROKEN, folder, "bf16", broken)
    said = f"{named} cannot be used (no JIT here)"
    assert result.stderr.count("cannot be used") == result.stderr.count(said) == 1, result.stderr
    with keras_llm.reference():
        expected = keras_llm.from_pretrained(folder, quantize="bf16").generate_ids(
            PROMPT, **OPTIONS
        )
    assert json.loads(result.stdout) == expected


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.thorough
def test_rounding_has_no_formula_and_says_so(folder):
    error = run("-c", BROKEN, folder, "q8", "rounding").stderr.splitlines()[-1]
    assert "rounds to q8 cannot be built here (no JIT here). Load a file" in error


@pytest.mark.once
@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in KERNELS if not name.startswith("rounding")])
def test_every_kernel_passes_its_self_check(name):
    lacked = {"bf16_amx": not target().has_amx, "bf16_dot": not target().has_bfloat16_dot}
    if lacked.get(name.rpartition(".")[2]):
        pytest.skip("this processor lacks the instruction")
    assert self_check.passes_self_check(name)


@pytest.mark.once
def test_a_wrong_result_fails_the_self_check(monkeypatch):
    right = self_check._run
    monkeypatch.setattr(self_check, "_run", lambda *given: right(*given) * 1.01)
    with pytest.warns(UserWarning, match=r"rows.gate cannot be used \(its result is wrong\)"):
        assert not self_check.passes_self_check.__wrapped__("rows.gate")


@pytest.mark.once
def test_a_processor_whose_features_llvm_cannot_list(monkeypatch):
    for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"):
        monkeypatch.delenv(name, raising=False)
    with mock.patch("llvmlite.binding.get_host_cpu_features", side_effect=RuntimeError):
        assert target.__wrapped__().features == ""


@pytest.mark.once
def test_windows_without_performance_counters():
    with mock.patch("psutil.swap_memory", side_effect=RuntimeError("PdhAddEnglishCounterW failed")):
        assert memory.total_memory() == psutil.virtual_memory().total


@pytest.mark.once
def test_an_input_is_known_under_another_case(tmp_path, monkeypatch):
    """As on a Mac, both names lead to the file, and `resolve` leaves each as it was typed."""
    (data := tmp_path / "data").mkdir()
    (data / "rows.txt").write_text("mine")
    if not (tmp_path / "Data").exists():
        (tmp_path / "Data").symlink_to(data)
    monkeypatch.setattr(Path, "resolve", Path.absolute)
    refused = pytest.raises(ValueError, match="is an input")
    with refused, claimed(tmp_path / "Data", [data]) as output, output.staged() as new:
        (new / "rows.txt").write_text("new")
    assert (data / "rows.txt").read_text() == "mine"


@pytest.mark.only_on("torch")
def test_on_a_macs_gpu_a_quantized_model_is_loaded_on_the_cpu(folder, monkeypatch):
    places, filled, fill = ["mps"], set(), backend.fill

    @contextlib.contextmanager
    def scope(place):
        places.append(place)
        yield
        places.pop()

    monkeypatch.setattr(keras, "device", scope)
    monkeypatch.setattr(backend, "device", lambda: places[-1])
    monkeypatch.setattr(backend, "fill", lambda *given: filled.add(places[-1]) or fill(*given))
    keras_llm.from_pretrained(folder, quantize="q8")
    assert filled == {"cpu"}
    keras_llm.from_pretrained(folder)
    assert filled == {"cpu", "mps"}


@pytest.mark.only_on("torch")
def test_a_macs_gpu_has_a_limit_of_memory():
    import torch

    place = mock.Mock(device=torch.device("mps"))
    figures = {"recommended_max_memory": lambda: 3000, "current_allocated_memory": lambda: 1000}
    with (
        mock.patch("keras.ops.empty", return_value=place),
        mock.patch.multiple(torch.mps, **figures),
    ):
        assert backend.describe_device().free_bytes == 2000
        with pytest.raises(ValueError, match="the Apple GPU has"):
            keras_llm.from_pretrained(checkpoint("qwen3"))
