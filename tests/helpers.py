import contextlib
import functools
import json
import math
import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import keras_llm
from keras_llm.backends.devices import Device
from keras_llm.families.tiny import CONFIGS
from tiny import FIXTURES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "hi there"}]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
    "{% if enable_thinking is false %} no{% endif %}"
)
BLOCK = """
import sys
from importlib.machinery import PathFinder
class Blind(PathFinder):
    def find_spec(name, *rest):
        return None if name in {!r} else PathFinder.find_spec(name, *rest)
sys.meta_path[sys.meta_path.index(PathFinder)] = Blind
"""
PROSE = (
    "The river rose in the night and the miller moved his sacks to the loft.\n"
    "By morning the water stood at the second step, brown and slow.\n"
    "His daughter counted the sacks twice, and found the same number both times.\n"
    "They ate bread by the window, and watched a gate float past the door.\n"
    "When the river fell, the wheel turned again, and so did the year.\n"
)

H100, T4 = Device("gpu", "H100", 9), Device("gpu", "T4", 7, computes_bfloat16=False)
TPU = Device("tpu", "TPU v5e")

# Between them they have every kind of layer, which is enough for a backend that compiles.
KINDS = ("deepseek_v3", "qwen3_5_moe", "gpt_oss", "nemotron_h", "gemma3n")
MORE_KINDS = (*KINDS, "gpt2", "gemma4", "lfm2", "qwen4_moe")
# TensorFlow compiles slowest, and shares all but its `Backend` with JAX.
KINDS = KINDS[:3] if os.environ.get("KERAS_BACKEND") == "tensorflow" else KINDS


def on_torch(*values, **options):
    """A further case, which the other backends compile only in `make thorough`."""
    return pytest.param(*values, marks=pytest.mark.further, **options)


def thorough(*values):
    """A case that only `make thorough` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def families(*compiled):
    """Every backend takes `compiled`, and Torch all the other families too."""
    return pytest.mark.parametrize("name", [n if n in compiled else on_torch(n) for n in CONFIGS])


every_family = families(*KINDS)


def every_kind(*compiled):
    """For what depends on the layers alone. Every backend takes `compiled`, and Torch the rest."""
    cases = {name: on_torch if name in (*MORE_KINDS, "llama") else thorough for name in CONFIGS}
    return pytest.mark.parametrize("name", [n if n in compiled else cases[n](n) for n in CONFIGS])


def parameters_of(model):
    """An indexer's count, as in transformers, though no gradient reaches them."""
    return sum(math.prod(v.shape) for v in model.weights if v.trainable or "/indexer/" in v.path)


def checkpoint(name):
    return FIXTURES / "checkpoints" / name


@functools.cache
def shared_model(name):
    """One model for all tests that leave it unchanged, so that its steps compile once."""
    return fresh_model(name)


@functools.lru_cache(maxsize=1)
def published(source):
    try:
        return keras_llm.from_pretrained(source)
    except (PermissionError, ConnectionError) as refusal:
        if "CI" in os.environ and not source.startswith(("Qwen/", "google/")):  # those may refuse
            raise
        pytest.skip(str(refusal))


def fresh_model(name, **options):
    model = keras_llm.from_pretrained(checkpoint(name), **options)
    model.tokenizer = keras_llm.Tokenizer.from_folder(FIXTURES / "tokenizer")
    return model


@functools.cache
def shared_vision(name):
    return fresh_vision(name)


def fresh_vision(name, **options):
    return keras_llm.from_pretrained(FIXTURES / "vision" / name, **options)


def copy_of(name, folder, **config_changes):
    shutil.copytree(checkpoint(name), folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **config_changes)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tensors_of(folder):
    import ml_dtypes  # noqa: F401  gives NumPy its bfloat16

    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = {k: v for k, v in (tensors_of(folder) | changes).items() if v is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def draw_experts_in_mxfp4(folder):
    """Replaces gpt-oss' experts by random blocks and scales, and gives those."""
    random, drawn = np.random.default_rng(0), {}
    for name, floats in sorted(tensors_of(folder).items()):
        if floats.ndim == 3:
            shape = (len(floats), floats.shape[2], floats.shape[1] // 32)
            blocks = random.integers(256, size=(*shape, 16), dtype="uint8")
            drawn[name] = blocks, (scales := random.integers(120, 124, size=shape, dtype="uint8"))
            edit_tensors(folder, {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales})
    return drawn


def random_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(3, 96, shape, dtype="int32")


def logits_of(model, token_ids):
    """Of a quantized model too they are exact: no kernel rounds the inputs."""
    from keras_llm.backends.kernel_calls import in_plain_call
    from keras_llm.utils.context_variables import setting

    with setting(in_plain_call, False):
        return np.asarray(model.predict_on_batch(np.asarray(token_ids, "int32")), "float32")


def engine_of(model):
    from keras_llm.models.generation.generators import generator_for

    return generator_for(model).engine


def scheduler_of(model):
    from keras_llm.models.generation.generators import generator_for

    return generator_for(model).scheduler


def ids(length, seed=0):
    return random_ids(length, seed=seed).tolist()


@functools.cache
def _revision():
    from keras_llm.generation.requests import Revision

    return Revision()


def request_of(model, prompt, draft=None, **options):
    """For a scheduler. It makes 12 tokens, unless told otherwise."""
    from keras_llm.generation.requests import Request, RequestParams
    from keras_llm.models.generation.methods import caller_of

    options = {"max_new_tokens": 12, "stop_token_ids": []} | options
    drafter = draft and caller_of(model)._drafter(caller_of(draft))()
    params = RequestParams(prompt, model._decoder.generation_options(options, 1), drafter=drafter)
    return Request(params, "a call", _revision(), 10**4)


def stepped_logits(model, ids, prompt):
    """As generation makes them: at the prompt's end, and after each later token."""
    from keras_llm.backends import backend

    caches, first = (engine := engine_of(model)).prefilled(ids[:, :prompt].tolist())
    logits = [backend.to_numpy(first)]
    for tokens in ids[:, prompt:].T:
        logits.append(backend.to_numpy(engine.decode(caches, tokens.copy())))
    return np.stack(logits, axis=1)


def scheduled(model, prompts, **options):
    """Each row's new tokens, and the log-probabilities [new, vocab] they were chosen from."""
    size = model._decoder.architecture.vocab_size
    from keras_llm.models.generation.methods import caller_of

    call = caller_of(model).ids(prompts, options).repeated(1, logprobs=size)
    rows = {index: row for index, row, _ in call.events()}
    return [
        (
            rows[i].new_ids,
            np.array([[event.top[t] for t in range(size)] for event in rows[i].events]),
        )
        for i in range(len(rows))
    ]


@contextlib.contextmanager
def steps_taken(model=None):
    """For each step in here, of any model or of one, how many tokens each row read."""
    from keras_llm.generation.engine import Engine

    def lengths(caches):
        return np.array([cache.length if cache else 0 for cache in caches])

    def noting(method):
        def noted(self, caches, *arguments, **fields):
            before, result = lengths(caches), method(self, caches, *arguments, **fields)
            if model is None or self.decoder is model._decoder:
                steps.append((lengths(caches) - before).tolist())
            return result

        return noted

    steps, methods = [], {name: noting(getattr(Engine, name)) for name in ("extend", "decode")}
    with mock.patch.multiple(Engine, **methods):
        yield steps


def log_softmax(logits):
    logits = np.asarray(logits, "float64")
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def in_a_step(function, *arrays, variables=()):
    """What `function` gives in a compiled step, where the fast routes are open."""
    from keras import ops

    from keras_llm.backends import backend

    step = backend.compile(lambda state, *x: (state, ops.cast(function(*x), "float32")), variables)
    for _ in range(2):  # Torch records the second call, and has to replay it on other values
        step([], *map(np.zeros_like, arrays))
    return backend.to_numpy(step([], *arrays)[1])


@contextlib.contextmanager
def kernels_called():
    """The names of the native kernels that the steps compiled in here call."""
    from keras_llm.backends import backend

    names, call_kernels = set(), backend.call_kernels

    def noted(call, *operands):
        names.update(stage.kernel for stage in call.stages)
        return call_kernels(call, *operands)

    with mock.patch.object(backend, "call_kernels", noted):
        yield names


def pretending(device):
    """Take the routes of `device`, and run them on the CPU."""
    from benchmarks import pretend

    return pretend.pretending(device)


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def assert_greedy(model, prompts, continuations):
    """Each new token is the likeliest by the uncached model, given everything before it."""
    rows = [[*prompt, *new] for prompt, new in zip(prompts, continuations, strict=True)]
    width = max(map(len, rows))
    best = logits_of(model, [row + [0] * (width - len(row)) for row in rows]).argmax(-1)
    for prompt, new, predicted in zip(prompts, continuations, best, strict=True):
        assert new == predicted[len(prompt) - 1 :][: len(new)].tolist()


def run(*arguments, stdin=None, cwd=None, **environment):
    """Run Python in a new process."""
    if "KERAS_BACKEND" in environment:  # TensorFlow dies of a flag that only JAX has
        environment.setdefault("XLA_FLAGS", os.environ["XLA_FLAGS"].split()[0])
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        cwd=cwd,
        env=os.environ | environment,
        timeout=600,
    )


def write_tokenizer(folder):
    """96 tokens: three special ones, a word start, and single characters. It adds BOS."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 125))]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [], unk_token="<unk>")
    pipeline = tokenizers.Tokenizer(model)
    pipeline.add_special_tokens(pieces[:3])
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    pipeline.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    folder.mkdir(exist_ok=True)
    pipeline.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
