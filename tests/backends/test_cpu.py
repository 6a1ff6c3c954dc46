"""What surrounds the kernels: other processors, the disk cache, threads, forks and Ctrl-C."""

import ctypes
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest

import keras_llm
from helpers import in_a_step, random_ids, run, thorough
from keras_llm.backends.cpu import store
from keras_llm.backends.cpu.target import target
from keras_llm.families.tiny import WIDE

on_linux = pytest.mark.skipif(platform.system() != "Linux", reason="needs fork and /proc")
OPTIONS = {"max_new_tokens": 20, "stop_token_ids": []}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    keras.utils.set_random_seed(0)
    path = tmp_path_factory.mktemp("wide")
    fields = WIDE | {"vocab_size": 2000, "num_hidden_layers": 2, "num_attention_heads": 2}
    keras_llm.Llama(**fields, initializer_range=0.2).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def model(folder):
    return keras_llm.from_pretrained(folder, quantize="q4")


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("processor", ["generic", "haswell"])
@pytest.mark.thorough
def test_the_kernels_for_another_processor(processor):
    if processor == "haswell" and target().lanes < 16:
        pytest.skip("needs AVX-512, since the other tests have AVX2's kernels or cannot run them")
    file = Path(__file__).with_name("test_kernels.py")
    chosen = {"NUMBA_CPU_NAME": processor, "KERAS_BACKEND": "torch"}
    result = run("-m", "pytest", "-q", "-p", "no:cacheprovider", file, **chosen)
    assert result.returncode == 0, result.stdout[-3000:]


COMPILE = """
import re
from keras_llm.backends.cpu import compiler, runtime, target
runtime.runtime()
# Others have the same instructions, or these processors lack them.
alike = r"q4_1|q5_[01]|q4_k|iq2_s|iq4_nl|bf16_(dot|amx)|[zb][0-9]_(64|128)|b[456]|z8"
kernels = [name for name in runtime.KERNELS if not re.match(alike, name.split(".")[-1])]
print(target.target().lanes, all(map(compiler.compile_kernel, kernels)))
"""


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("chosen", "lanes"),
    [
        thorough({"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": ""}, 16),
        ({"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": "+avx512vnni"}, 16),
        thorough({"NUMBA_ENABLE_AVX": "0"}, 4),
    ],
)
@pytest.mark.thorough
def test_the_kernels_compile_for_instructions_that_this_processor_may_lack(chosen, lanes):
    result = run("-c", COMPILE, **chosen)
    assert result.stdout == f"{lanes} True\n", result.stderr


LOAD = """
import sys
from keras_llm.backends.cpu import calls
import numpy as np
x, weight, y = np.full(64, 3, "float32"), np.full(64, 2, "float32"), np.zeros(64, "float32")
calls.rms_norm((1, 64), 0, 0.0).runner(3)(*(array.ctypes.data for array in (x, weight, y)))
print(y.min(), y.max(), "numba" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.once
def test_only_the_first_run_compiles_and_says_so(tmp_path):
    first, second = (run("-c", LOAD, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert (first.stdout, first.stderr.count("Compiling")) == ("2.0 2.0 True\n", 1)
    assert (second.stdout, second.stderr.count("Compiling")) == ("2.0 2.0 False\n", 0)


@pytest.mark.once
@pytest.mark.parametrize("fault", ["empty", "cut", "bit", "another", "folder", "no place"])
def test_a_damaged_cache_costs_only_time(fault, tmp_path, monkeypatch):
    from keras_llm.backends.cpu import compiler

    compiled, cache = [], tmp_path / "cache"
    monkeypatch.setattr(store, "_folder", lambda: cache)
    monkeypatch.setattr(compiler, "compile_kernel", lambda n: compiled.append(n) or n.encode() * 9)
    assert [store._object_code(name) for name in "aba"] == [b"a" * 9, b"b" * 9, b"a" * 9]
    whole = (cache / "a").read_bytes()
    damaged = {"empty": b"", "cut": whole[:-1], "bit": whole[:-1] + b"c"}
    (cache / "a").write_bytes(damaged.get(fault, (cache / "b").read_bytes()))
    if fault == "folder":
        (cache / "a").unlink()
        (cache / "a").mkdir()
    if fault == "no place":  # root may write to a read-only folder, but not below a file
        cache = cache / "a" / "below"
    assert store._object_code("a") == store._object_code("a") == b"a" * 9
    assert compiled == [*"aba", *"a" * (fault in ("folder", "no place"))]


@pytest.mark.further("jax")
def test_threads_share_a_quantized_model(model):
    prompts = [[row] for row in random_ids(8, 5).tolist()]
    alone = [model.generate_ids(prompt, **OPTIONS) for prompt in prompts]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda p: model.generate_ids(p, **OPTIONS), prompts)) == alone


@on_linux
def test_the_workers_sleep_when_the_model_is_idle(model):
    model.generate_ids(random_ids(1, 5), **OPTIONS)
    workers = [psutil.Process(t.native_id) for t in threading.enumerate() if t.name == "keras_llm"]
    if not workers:
        pytest.skip("one core needs no workers")
    for _ in range(600):
        if all(worker.status() == psutil.STATUS_SLEEPING for worker in workers):
            break
        time.sleep(0.1)

    def activity():
        return [(worker.status(), worker.num_ctx_switches()) for worker in workers]

    asleep = activity()
    time.sleep(0.2)
    assert activity() == asleep and {status for status, _ in asleep} == {psutil.STATUS_SLEEPING}


INTERRUPTED = """
import os, signal, sys, threading, keras_llm
model = keras_llm.from_pretrained(sys.argv[1], quantize="q4")
generate = lambda count: model.generate_ids([[5, 6]], max_new_tokens=count, stop_token_ids=[])
expected = generate(20)
signal.signal(signal.SIGINT, signal.default_int_handler)
for delay in (0.01, 0.02, 0.05):
    try:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        for _ in range(500):
            generate(200)
    except KeyboardInterrupt:
        print(generate(20) == expected, flush=True)
if os.environ["KERAS_BACKEND"] == "torch":  # XLA itself does not survive a fork
    if not os.fork():
        signal.alarm(120)
        os._exit(generate(20) != expected)
    sys.exit(os.wait()[1] != 0)
"""


@on_linux
@pytest.mark.slow
@pytest.mark.further("jax")
def test_a_model_works_after_ctrl_c_and_in_a_forked_process(folder):
    result = run("-c", INTERRUPTED, folder)
    assert (result.returncode, result.stdout) == (0, "True\n" * 3), result.stderr


@pytest.mark.only_on("torch")
def test_a_recording_refuses_native_code_that_it_cannot_see():
    def copied(x):
        copy = keras.ops.zeros(x.shape)
        ctypes.memmove(copy.data_ptr(), x.data_ptr(), x.nbytes)
        return copy

    with pytest.raises(RuntimeError, match="data_ptr"):
        in_a_step(copied, np.ones(4, "float32"))
