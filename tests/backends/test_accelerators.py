"""The routes of a GPU or TPU: their numbers on a CPU, and their programs for the real thing."""

import contextlib
import functools
import gc
import importlib.util
import re
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

from helpers import (
    H100,
    KINDS,
    T4,
    TPU,
    assert_close,
    engine_of,
    fresh_model,
    in_a_step,
    on_torch,
    pretending,
    random_ids,
    run,
    scheduler_of,
    shared_model,
    thorough,
)
from keras_llm import quantization, verify
from keras_llm.architecture.quantization import choose_quantization
from keras_llm.backends import backend
from keras_llm.families import read_config
from keras_llm.families.tiny import CONFIGS, wide
from keras_llm.generation.cache.paged import rows_of
from keras_llm.generation.engine import Engine
from keras_llm.generation.sampling import distribution
from keras_llm.layers.storage import dequantization
from keras_llm.layers.storage.quantized import QuantizedMatrix
from keras_llm.models import CausalLM
from keras_llm.models.building import zero_weights
from keras_llm.models.generation.generators import generator_for
from keras_llm.training.run import compiled_step
from keras_llm.training.settings import read_settings
from tiny import FIXTURES

BACKEND = keras.config.backend()
SETTINGS = read_settings(
    {"steps": 9, "batch_size": 2, "learning_rate": 0.1}, {"weight_decay": 0}, 32
)
BATCH = {
    **dict.fromkeys(("tokens", "targets"), random_ids(2, 32)),
    "positions": np.tile(np.arange(16, dtype="int32"), (2, 2)),
    **dict.fromkeys(("weights", "real"), np.ones((2, 32), "float32")),
    "seed": np.zeros(2, "int32"),
}


def blank_model(name, dtype, format=None):
    config = read_config(wide(name))
    if BACKEND == "torch":  # where Keras' dropout reads its seed from the device
        config = read_config(config.fields | dict.fromkeys(config.family.dropout_fields, 0.0))
    with zero_weights(format and choose_quantization(config.architecture, format)):
        return CausalLM.class_for(config)(**config.fields, dtype=dtype)


# Numbers.


@pytest.mark.parametrize("name", ["mixtral", on_torch("qwen3_5_moe"), on_torch("deepseek_v3")])
def test_a_gpus_routes_give_transformers_logits(name):
    recorded = verify.Reference.load(FIXTURES / "logits" / f"{name}.safetensors")
    tokens, expected = recorded.token_ids[0], recorded.outputs["logits"]
    with pretending(T4):
        engine = engine_of(fresh_model(name, dtype="float32"))
        cache, logits = engine.prefilled([tokens[:9]])
        assert_close(backend.to_numpy(logits)[0], expected[8])
        for at in range(9, 13):
            logits = engine.decode(cache, tokens[at : at + 1])
            assert_close(backend.to_numpy(logits)[0], expected[at])


@pytest.mark.parametrize(
    "eagerly", [False, pytest.param(True, marks=pytest.mark.only_on("tensorflow"))]
)
def test_a_gpus_routes_give_the_cpus_gradients(eagerly):
    def stepped():
        model, ids = fresh_model("qwen3_moe", dtype="float32"), random_ids(2, 20)
        model.compile(keras.optimizers.SGD(1.0), run_eagerly=eagerly)
        model.train_on_batch(ids[:, :-1], ids[:, 1:])
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    expected = stepped()
    with pretending(T4):
        assert_close(stepped(), expected)


@st.composite
def products(draw):
    format = draw(st.sampled_from([quantization.BF16, quantization.Q8, quantization.Q4]))
    stack, rows = draw(st.sampled_from([(), (3,)])), draw(st.sampled_from([1, 3, 9, 70]))
    outputs, inputs = draw(st.sampled_from([7, 64, 80])), draw(st.sampled_from([40, 128, 288]))
    random = np.random.default_rng(draw(st.integers(0, 99)))
    floats = random.normal(size=(*stack, outputs, inputs))
    x = random.normal(size=(rows, inputs)).astype("float32")
    expert_ids = np.sort(random.integers(3, size=rows, dtype="int32"))
    return format, floats, x, [expert_ids] * len(stack)


def check_product(format, floats, x, expert_ids):
    *stack, outputs, inputs = floats.shape
    matrix = QuantizedMatrix("matrix")
    matrix.allocate([quantization.Part(format, outputs)], inputs, tuple(stack))
    matrix.fill(lambda start, stop: floats.reshape(-1, inputs)[start:stop])
    weights = matrix.to_numpy()
    expected = np.einsum("ni,noi->no", x, weights[expert_ids[0]]) if expert_ids else x @ weights.T
    assert_close(in_a_step(matrix.multiply, x, *expert_ids, variables=matrix.weights), expected)


@settings(max_examples=40 if BACKEND == "torch" else 10)
@given(products())
def test_the_quantized_formulas(product):
    with pretending(T4), mock.patch.object(dequantization, "_SMALLEST_BAND", 512):
        check_product(*product)


@pytest.mark.only_on("torch")
def test_torchs_grouped_product():
    random, groups = np.random.default_rng(0), np.array([0, 0, 0, 2, 4, 4], "int32")
    rows, kernels = (random.integers(-2, 3, s).astype("float32") for s in ((6, 16), (6, 8, 16)))

    def product(rows, kernels, groups):
        return backend.grouped_matmul(*(ops.cast(x, "bfloat16") for x in (rows, kernels)), groups)

    with pretending(H100), mock.patch.object(backend, "multiply_tiles", None):
        actual = in_a_step(product, rows, kernels, groups)
    assert_close(actual, np.einsum("ni,noi->no", rows, kernels[groups]), 0)


# JAX's programs.

PORTABLE_CALLS = {"mhlo.topk", "ApproxTopK", "Sharding"}


def exported(device, function, *arguments):
    import jax

    # A T4 takes only routes that a TPU takes too.
    platforms = {H100: ["cuda"], T4: ["cuda", "tpu"], TPU: ["tpu"]}[device]
    text = jax.export.export(jax.jit(function), platforms=platforms)(*arguments).mlir_module()
    assert set(re.findall(r'custom_call @"?([^\s("]+)', text)) <= PORTABLE_CALLS
    assert not re.search("infeed|outfeed|stablehlo.(send|recv)|callback|xf64>", text)
    if device is not H100:
        assert "precision_type" not in text  # XLA refuses those algorithms there
    return text


@pytest.mark.only_on("jax")
@pytest.mark.parametrize(
    ("name", "device", "dtype"),
    [
        *((n, T4, "bfloat16") if n in KINDS[:3] else thorough(n, T4, "bfloat16") for n in CONFIGS),
        thorough("qwen3_moe", T4, "float16"),
        ("qwen3_moe", TPU, "bfloat16"),
        ("qwen3", H100, "bfloat16"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.filterwarnings("ignore:.*emulates")
def test_every_step_lowers_without_the_host(name, device, dtype):
    with pretending(device):
        for format in (None, "q4"):
            cache = (engine := engine_of(blank_model(name, dtype, format))).new_cache()
            rows = rows_of([cache, None], [32, 0], 8)
            exported(device, engine.decode_step, cache.state, rows.start, *rows)
            exported(device, engine._chunk, cache.state, random_ids(2, 32), *rows, None)
        objective = compiled_step(blank_model(name, f"mixed_{dtype}"), SETTINGS)
        groups = objective.trainable_variables, objective.non_trainable_variables
        groups += objective.optimizer.variables, objective.metrics_variables
        state = tuple([variable.value for variable in group] for group in groups)
        exported(device, objective.train_step, state, (BATCH,))


@pytest.mark.only_on("jax")
@pytest.mark.parametrize("device", [H100, TPU])
def test_sampling_lowers_without_the_host(device):
    logits, settings = np.zeros((2, 96), "float32"), np.zeros((2, 6), "float32")
    inputs = [], logits, settings, logits, logits > 0, logits
    with pretending(device):
        exported(device, functools.partial(distribution.choose, candidates=64), *inputs)
        exported(
            device, functools.partial(distribution.describe, count=8), [], logits, np.arange(2)
        )


@pytest.mark.only_on("jax", "torch")
def test_a_token_is_read_after_the_next_step_is_queued():
    events, decode, fetch = [], Engine.decode, backend.fetch

    def noted(tensor):
        wait = fetch(tensor)
        return lambda: events.append("wait") or wait()

    expected = shared_model("llama").generate_ids([[5]], max_new_tokens=4, stop_token_ids=[])
    with (
        pretending(T4),
        mock.patch.object(backend, "fetch", noted),
        mock.patch.object(Engine, "decode", lambda *a: events.append("step") or decode(*a)),
    ):
        model = fresh_model("llama", dtype="float32")
        assert model.generate_ids([[5]], max_new_tokens=4, stop_token_ids=[]) == expected
    assert events == ["wait", "step", "step", "wait", "step", "wait", "wait"]


# Torch's.


def tensors_in(*trees):
    return [x for x in keras.tree.flatten(trees) if keras.ops.is_tensor(x)]


class EmulatedGraph:
    """Does what a CUDA graph does: the same operations, on the same memory, only when replayed."""

    @contextlib.contextmanager
    def capture(self, *options):
        from torch.utils._python_dispatch import TorchDispatchMode

        def alias(x):
            return x.detach() if keras.ops.is_tensor(x) else x

        class Deferring(TorchDispatchMode):
            def __torch_dispatch__(_, function, types, args=(), kwargs=None):
                assert "_local_scalar_dense" not in str(function)
                writes = function._schema.is_mutable
                result = args[0] if writes else function(*args, **kwargs or {})
                call = keras.tree.map_structure(alias, (args, kwargs or {}, result))
                self.calls.append((function, *call))
                return result

        self.calls = []
        with Deferring():
            yield

    def pool(self):
        return None

    def replay(self):
        for function, args, kwargs, results in self.calls:
            new = function(*args, **kwargs)
            for place, value in zip(tensors_in(results), tensors_in(new), strict=True):
                if place.data_ptr() != value.data_ptr():
                    place.copy_(value)


@contextlib.contextmanager
def operations():
    """Each of Torch's operations in here, with its arguments and its result."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            found.append((function, args, kwargs or {}, function(*args, **kwargs or {})))
            return found[-1][-1]

    found = []
    with Noting():
        yield found


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("name", [n if n in KINDS else thorough(n) for n in CONFIGS])
def test_torchs_steps_read_no_value_and_copy_nothing_from_the_host(name):
    """A meta tensor has no values, so whatever would wait for one fails."""
    with keras.device("meta"):
        for format in (None, "q4"):
            engine = generator_for(blank_model(name, "bfloat16", format)).engine
            rows = rows_of([cache := engine.new_cache(), None], [32, 0], 8)
            rows, state = [*map(ops.convert_to_tensor, rows)], cache.state
            for step, inputs in (
                (engine.chunk_step, [ops.zeros((2, 32), "int32"), *rows, rows[0]]),
                (engine.decode_step, [rows[0], *rows]),
            ):
                for _ in range(2):
                    state, _ = step(state, *inputs)
                with operations() as replayed:
                    state, result = step(state, *inputs)
                assert all(x.is_meta for x in tensors_in(replayed))
            assert result.shape == (2, 96)
        objective = compiled_step(blank_model(name, "mixed_bfloat16"), SETTINGS)
        batch = keras.tree.map_structure(ops.convert_to_tensor, BATCH)
        # Keras would replace each meta tensor by an empty one, and so cut off its gradient.
        with mock.patch("torch.Tensor.is_meta", False, create=True), operations() as done:
            objective.train_step((batch,))
        for _, arguments, options, result in done:
            sent = any(x.is_cpu and x.ndim for x in tensors_in(arguments))
            assert not (sent and tensors_in(result)[0].is_meta) or options["non_blocking"]
        assert all(weight.value.grad is not None for weight in objective.trainable_weights)


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("tokens", [1, 64, 600])
@pytest.mark.parametrize("training", [False, True])
def test_no_copy_of_the_experts_is_large_or_kept(tokens, training):
    import torch

    rows, kernels = torch.ones(2 * tokens, 512, requires_grad=True), torch.ones(32, 512, 512)
    groups, kept = torch.arange(2 * tokens, dtype=torch.int32) * 16 // tokens, []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
    with pretending(T4), torch.set_grad_enabled(training), keeping, operations() as done:
        y = backend.grouped_matmul(rows, kernels, groups, tokens)
    assert (y == 512).all()

    def others(tensors):
        own = kernels.untyped_storage().data_ptr()
        return [x.numel() for x in tensors if x.untyped_storage().data_ptr() != own]

    assert max(others(tensors_in(done))) <= kernels.numel() / 6
    assert sum(others(kept)) <= 3 * rows.numel()


@contextlib.contextmanager
def graphs():
    """CUDA's on a GPU, and else emulated ones. Gives a mock that counts them."""
    import torch

    from keras_llm.backends.torch import backend as module
    from keras_llm.backends.torch.replay import graphs

    with contextlib.ExitStack() as stack:
        made = mock.Mock(wraps=graphs.capture_on_gpu)
        if not torch.cuda.is_available():
            emulated = {"CUDAGraph": EmulatedGraph, "graph": EmulatedGraph.capture}
            emulated |= {"set_stream": mock.Mock()}
            step = lambda *given: module.RecordedStep(*given, made)  # noqa: E731
            stack.enter_context(pretending(H100))
            stack.enter_context(mock.patch.object(backend, "compile", step))
            stack.enter_context(mock.patch.object(graphs, "_side_stream"))
            stack.enter_context(
                mock.patch.multiple("torch.cuda", current_stream=mock.Mock(), **emulated)
            )
        stack.enter_context(mock.patch.object(module, "capture_on_gpu", made))
        yield made


@pytest.mark.only_on("torch")
@pytest.mark.parametrize(
    ("function", "is_captured"),
    [
        (lambda x: x * (x > 0), True),
        (lambda x: x * x[x.abs() < 99].sum(), False),
        (lambda x: x * (x.abs() < 99).nonzero().sum(), False),
    ],
)
def test_a_step_that_waits_for_the_device_is_no_graph(function, is_captured):
    with graphs() as made:
        step = backend.compile(lambda state, x: (state, function(x)), [])
        for seed in range(6):
            x = np.random.default_rng(seed).normal(size=4).astype("float32")
            expected = backend.to_numpy(function(ops.convert_to_tensor(x)))
            assert_close(backend.to_numpy(step([], x)[1]), expected)
    assert made.called == is_captured


@pytest.mark.only_on("torch")
def test_a_step_runs_on_if_its_capture_fails():
    options = {"max_new_tokens": 12, "stop_token_ids": [], "seed": 0, "temperature": 1}
    expected = shared_model("llama").generate("ab", **options)
    failing = mock.patch("torch.cuda.graph", side_effect=RuntimeError("unsupported"))
    with graphs(), failing, pytest.warns(UserWarning, match=r"graph cannot be used \(unsupported"):
        assert fresh_model("llama", dtype="float32").generate("ab", **options) == expected


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5_moe"])
def test_graphs_give_the_same_text_to_interleaved_streams(name):
    options = {"max_new_tokens": 12, "stop_token_ids": [], "seed": 0, "repetition_penalty": 1.5}
    expected = [shared_model(name).generate(prompt, **options) for prompt in ("ab", "cde")]
    with graphs() as made:
        model = fresh_model(name, dtype="float32")
        streams, texts = [model.stream(prompt, **options) for prompt in ("ab", "cde")], ["", ""]
        for turn in range(24):
            texts[turn % 2] += next(streams[turn % 2], "")
        assert texts == expected and made.called
        made.reset_mock()  # it holds its arguments
        del streams
        scheduler_of(model)._reset()  # which drops the pools
        gc.collect()
        assert not any(each._graphs for each in engine_of(model).decode_step.graphs.values())


# Real compilers, which need no device.


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.only_on("jax")
@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="JAX has no CUDA plugin.")
def test_xla_compiles_for_a_t4_and_an_h100_and_stores_no_quantized_matrix():
    result = run("-m", "benchmarks.deviceless", cwd=Path(__file__).parents[2], XLA_FLAGS="")
    assert result.returncode == 0, result.stderr
    sizes = np.array(re.findall(r"\| ([\d.]+), \d+ \| ([\d.]+), \d+", result.stdout), float)
    # Beyond what floats need. In 16 bits, the block's matrices take from 33 to 201 MB.
    assert len(sizes) == 4 and (sizes[2:] - sizes[:2] < [33 / 4, 201 / 2]).all()
