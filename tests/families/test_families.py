"""What holds for every family, against logits recorded from transformers. It is not imported."""

import math

import keras
import numpy as np
import pytest

import keras_llm
from helpers import (
    assert_close,
    assert_greedy,
    checkpoint,
    engine_of,
    every_family,
    fresh_model,
    logits_of,
    on_torch,
    parameters_of,
    random_ids,
    shared_model,
    tensors_of,
)
from keras_llm import verify
from keras_llm.architecture.parameters import weights
from keras_llm.families import FAMILIES
from keras_llm.families.tiny import CONFIGS
from tiny import FIXTURES


def reference(name):
    return verify.Reference.load(FIXTURES / "logits" / f"{name}.safetensors")


def test_every_family_has_a_tiny_checkpoint():
    covered = {FAMILIES[config["model_type"]].read for config in CONFIGS.values()}
    assert covered == {family.read for family in FAMILIES.values()}


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_equal_transformers(name):
    recorded = reference(name)
    assert_close(logits_of(shared_model(name), recorded.token_ids)[0], recorded.outputs["logits"])


@every_family
def test_cached_logits_of_unequal_rows_equal_transformers(name):
    """Prompts shorter than, as long as and longer than the window of 4, then single steps."""
    recorded = reference(name)
    tokens, expected = recorded.token_ids[0], recorded.outputs["logits"]
    lengths = np.array([1, 3, 4, 5, 9])
    engine = engine_of(shared_model(name))
    cache, logits = engine.prefilled([tokens[:n] for n in lengths])
    for _ in range(12):
        assert_close(keras.ops.convert_to_numpy(logits), expected[lengths - 1])
        logits = engine.decode(cache, tokens[lengths])
        lengths = lengths + 1

    # A second chunk meets a cache that is in use, and windows that have wrapped around.
    more = np.array([18, 2, 7, 1, 19])
    hidden = engine.extend(
        cache, [tokens[n : n + m] for n, m in zip(lengths, more, strict=True)], 32
    )
    logits = engine.logits_at(hidden, 32 * np.arange(len(lengths)) + more - 1)
    assert_close(keras.ops.convert_to_numpy(logits), expected[lengths + more - 1])


@every_family
def test_table_describes_the_built_model(name):
    model = shared_model(name)
    table = list(weights(model._decoder.architecture))
    variables = [model._decoder.weight(weight.path) for weight in table]
    assert [tuple(v.shape) for v in variables] == [weight.shape for weight in table]
    assert sorted(map(id, variables)) == sorted(map(id, model.weights))
    assert len({variable.path for variable in variables}) == len(variables)
    stored = [tensor for tensor in tensors_of(checkpoint(name)).values() if tensor.dtype != "int64"]
    assert sum(math.prod(v.shape) for v in variables) == sum(tensor.size for tensor in stored)
    assert model.count_params() == parameters_of(model)


@every_family
def test_import_then_export_gives_the_same_bits(name, tmp_path):
    shared_model(name).save_pretrained(tmp_path, max_shard_size=4e-6)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    exported, original = tensors_of(tmp_path), tensors_of(checkpoint(name))
    assert exported.keys() == original.keys()
    for key, tensor in original.items():
        assert (exported[key].dtype, exported[key].shape) == (tensor.dtype, tensor.shape), key
        assert exported[key].tobytes() == tensor.tobytes(), key
    assert keras_llm.from_pretrained(tmp_path).count_params() == shared_model(name).count_params()


@pytest.mark.parametrize(
    "name", ["gpt2", *map(on_torch, ["gemma4", "mistral", "qwen3_5", "nemotron_h", "llama4"])]
)
def test_generation_across_chunks_and_cache_growth_equals_uncached(name):
    model = shared_model(name)
    prompts = [random_ids(250).tolist(), [5]] if name == "gpt2" else [random_ids(500).tolist(), [5]]
    new = model.generate_ids(prompts, max_new_tokens=20, stop_token_ids=[])
    assert [len(row) for row in new] == [20, 20]
    assert_greedy(model, prompts, new)


@pytest.mark.parametrize(
    "name", ["gpt2", *map(on_torch, ["deepseek_v3", "qwen3_5_moe", "gemma4", "nemotron_h"])]
)
def test_fit_lowers_the_loss_and_reaches_every_trainable_weight(name):
    model = fresh_model(name)
    before = [np.array(variable) for variable in model.trainable_weights]
    ids = random_ids(4, 37)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-2), loss)
    history = model.fit(
        ids[:, :-1], ids[:, 1:], sample_weight=np.ones((4, 36)), epochs=8, verbose=0
    )
    assert history.history["loss"][-1] < history.history["loss"][0] - 0.2
    for old, variable in zip(before, model.trainable_weights, strict=True):
        assert np.isfinite(np.array(variable)).all()
        assert not np.array_equal(old, np.array(variable)), variable.path


@pytest.mark.further
@pytest.mark.parametrize(
    ("name", "elements"),
    [
        ("llama", [2 * 2 * 512 * 8] * 2),
        ("gemma2", [2 * 2 * 32 * 8, 2 * 2 * 512 * 8]),
        ("deepseek_v3", [512 * (10 + 8)] * 2),
        ("qwen3_5", [3 * 48 + 4 * 8 * 4, 2 * 2 * 512 * 16]),
        ("lfm2", [2 * 16, 2 * 2 * 512 * 8]),
        ("nemotron_h", [3 * (24 + 2 * 2 * 5) + 24 * 5, 0, 2 * 2 * 512 * 8, 0]),
        ("llama4", [2 * 2 * 32 * 8, 2 * 2 * 512 * 8]),
        ("gemma4", [2 * 2 * 32 * 8, 2 * 2 * 512 * 16, 0, 0]),
    ],
)
def test_a_cache_holds_only_its_window_latent_or_state(name, elements):
    cache = engine_of(shared_model(name)).new_cache()
    cache.reserve(511)
    cache.length, held = 511, [0] * len(cache.state)
    cache.reserve(512)
    for pool, table in cache.tables.items():
        for layer, array in pool.kind.arrays:
            held[layer] += len(table) * math.prod(cache.state[layer][array].shape[1:])
    assert held == elements
