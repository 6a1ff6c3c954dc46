"""Prefixes on disk: a new model stands for a new process."""

import errno
import os
from unittest import mock

import keras
import numpy as np
import pytest

from helpers import (
    assert_greedy,
    checkpoint,
    engine_of,
    every_kind,
    fresh_model,
    ids,
    on_torch,
    run,
    scheduler_of,
    steps_taken,
)
from keras_llm.generation.cache.disk import StoredPrefix

pytestmark = pytest.mark.further
PROMPT = ids(200)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "프롬프트 cache"


def computed(model, prompt=PROMPT):
    """How many of the prompt's tokens it computes, on the way to the right ones."""
    with steps_taken() as steps:
        rows = model.generate_ids([prompt], max_new_tokens=3, stop_token_ids=[])
    assert_greedy(model, [prompt], rows)
    return sum(map(sum, steps)) - 2


@pytest.mark.further("jax", "tensorflow")
@pytest.mark.parametrize(
    ("name", "left"), [("llama", 8), on_torch("gemma4", 8), on_torch("qwen3_5", 40)]
)
def test_a_later_model_goes_on_from_the_files(name, left, folder):
    assert computed(fresh_model(name, prompt_cache=folder)) == 200
    assert computed(later := fresh_model(name, prompt_cache=folder)) == left
    assert computed(later, PROMPT[:170] + ids(20, 1)) == 30
    assert computed(later, [4, *PROMPT[1:]]) == 200
    modes = {path.stat().st_mode & 0o77 for path in (folder, *folder.iterdir())}
    assert os.name == "nt" or modes == {0}


@pytest.mark.slow
def test_another_process_finds_them(folder):
    computed(fresh_model("gemma3", prompt_cache=folder))
    before = set(folder.iterdir())
    script = (
        "import keras_llm as k, sys; m = k.from_pretrained(sys.argv[1], prompt_cache=sys.argv[2])"
    )
    result = run(
        "-c",
        f"{script}; m.generate_ids([{PROMPT}], max_new_tokens=3)",
        checkpoint("gemma3"),
        folder,
    )
    assert result.returncode == 0 and set(folder.iterdir()) == before


def change_a_weight(model):
    model.weights[-2].assign(np.roll(model.weights[-2].numpy(), 1))


def change_a_setting(model):
    model.get_layer("block_0").input_layernorm.epsilon = 0.5


def change_the_dtype(model):
    model.kv_cache_dtype = "float16"


@pytest.mark.parametrize("change", [change_a_weight, change_a_setting, change_the_dtype])
def test_nothing_serves_a_changed_model(change, folder):
    computed(model := fresh_model("llama", prompt_cache=folder))
    change(model)
    assert computed(model) == 200


def test_hooks_and_soft_prompts_neither_read_nor_write(folder):
    computed(model := fresh_model("llama", prompt_cache=folder))
    before = set(folder.iterdir())
    with model.hooks({"layers.0.output": lambda x, context: -x}):
        assert computed(model) == 200
    with steps_taken() as steps:
        model.generate_ids([PROMPT], inputs_embeds=np.ones((1, 200, 16)), max_new_tokens=1)
    assert sum(map(sum, steps)) == 200 and set(folder.iterdir()) == before


def test_weights_that_change_within_a_reply_spoil_no_file(folder):
    model = fresh_model("llama", prompt_cache=folder)
    next(stream := model.stream("a" * 40, max_new_tokens=80, stop_token_ids=[]))
    before = set(folder.iterdir())
    change_a_weight(model)
    assert list(stream) and set(folder.iterdir()) == before


@pytest.mark.further("tensorflow")
def test_nor_do_weights_that_change_back(folder):
    model = fresh_model("llama", prompt_cache=folder)
    next(stream := model.stream("a" * 40, max_new_tokens=80, stop_token_ids=[]))
    before, weights = set(folder.iterdir()), model.get_weights()
    change_a_weight(model)
    next(stream)
    model.set_weights(weights)
    assert list(stream) and set(folder.iterdir()) == before


@pytest.mark.further("tensorflow")
@pytest.mark.parametrize("kind", [np.float32, keras.ops.convert_to_tensor])
def test_a_setting_counts_whatever_its_type(kind, folder):
    model = fresh_model("llama", prompt_cache=folder)
    for value in (0.5, 2.0):
        model.get_layer("block_0").mlp.scale = kind(value)
        assert computed(model) == 200


@every_kind("llama")
@pytest.mark.parametrize("quantize", [None, "q4"])
def test_equal_models_have_one_key(name, quantize, folder):
    models = [fresh_model(name, quantize=quantize, prompt_cache=folder) for _ in range(2)]
    assert len({scheduler_of(model).prompt_cache.model_key() for model in models}) == 1


def test_a_windows_unfinished_block_is_not_saved_after_a_load(folder):
    chat = [{"role": "user", "content": "a" * 200}]
    expected = fresh_model("mistral", prompt_cache=folder).complete(chat, max_new_tokens=1)[0]
    model = fresh_model("mistral", prompt_cache=folder)
    engine, files = engine_of(model), scheduler_of(model).prompt_cache
    text = model.tokenizer.encode(model.tokenizer.apply_chat_template(chat))
    engine.logits_after(cache := engine.new_cache(), text[:40])
    list(StoredPrefix(files, text, ((), None)).load(cache, 160))
    assert [list(table) for table in cache.tables.values()] == [[4]]
    logits = keras.ops.convert_to_numpy(engine.logits_after(cache, text))
    assert [logits.argmax()] == expected.token_ids


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.parametrize(
    "damage",
    [lambda b, other: b[:-9], lambda b, other: b[:50] + b"?" * 9 + b[59:], lambda b, other: other],
    ids=["cut", "overwritten", "swapped"],
)
def test_a_damaged_file_costs_only_time(name, damage, folder):
    computed(fresh_model(name, prompt_cache=folder))
    files = sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
    files[2].write_bytes(damage(files[2].read_bytes(), files[1].read_bytes()))
    assert computed(fresh_model(name, prompt_cache=folder)) == (136 if name == "llama" else 200)
    assert computed(fresh_model(name, prompt_cache=folder)) <= 40


def test_the_folder_keeps_its_size_and_other_files(folder):
    options = {"prompt_cache": folder, "prompt_cache_size": "36KiB"}  # four blocks
    model = fresh_model("llama", **options)
    (folder / "notes.kv").write_text("mine")
    for prompt in (ids(100, 1), PROMPT):
        computed(model, prompt)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 36 * 1024
    assert computed(fresh_model("llama", **options)) == 200 - 4 * 32
    assert (folder / "notes.kv").read_text() == "mine"


def test_a_full_disk_costs_only_time(folder):
    model = fresh_model("llama", prompt_cache=folder)
    with mock.patch("os.open", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert computed(model) == 200
    assert not list(folder.iterdir())
