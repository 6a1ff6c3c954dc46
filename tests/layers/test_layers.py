import importlib
import json

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_llm
from helpers import assert_close, shared_model
from keras_llm import layers, startup
from keras_llm.backends import Backend, backend
from keras_llm.families import FAMILIES
from keras_llm.layers.recurrent import delta_net

X = np.random.default_rng(0).normal(size=(2, 7, 16)).astype("float32")
MAKERS = {
    "RMSNorm": lambda: layers.RMSNorm(epsilon=1e-3, scale="one_plus_weight"),
    "LayerNorm": layers.LayerNorm,
    "RotaryEmbedding": lambda: layers.RotaryEmbedding(theta=50.0, interleaved=True, fraction=0.5),
    "GroupedQueryAttention": lambda: layers.GroupedQueryAttention(
        4, 2, 8, rope=layers.Rope(theta=9.0), qk_norm=layers.Norm(), window=3, soft_cap=2.0
    ),
    "LatentAttention": lambda: layers.LatentAttention(2, 6, 4, 4, 5),
    "GatedDeltaNet": lambda: layers.GatedDeltaNet(1, 2, 4, 4),
    "GatedConvolution": lambda: layers.GatedConvolution(16),
    "Mamba2": lambda: layers.Mamba2(4, 8, state_dim=4, num_groups=2),
    "MLP": lambda: layers.MLP(8, "gelu", bias=True),
    "GatedMLP": lambda: layers.GatedMLP(8),
    "MixtureOfExperts": lambda: layers.MixtureOfExperts(6, 2, 8, groups=(1, 2), shared_width=4),
    "DecoderBlock": lambda: layers.DecoderBlock(
        layers.GroupedQueryAttention(2, 1, 4), layers.GatedMLP(8), output_norms=True, dropout=0.1
    ),
}


def test_every_public_layer_is_registered_and_tested():
    others = {"Branch", "DialledLayer", "ForwardContext", "Norm", "Rope"}
    assert set(MAKERS) == set(layers.__all__) - others
    importlib.import_module("keras_llm.models")  # until then, stand-ins hold some names
    registered = keras.saving.get_custom_objects().items()
    ours = {k.partition(">")[2]: v for k, v in registered if k.startswith("keras_llm>")}
    plain = {k for k, v in ours.items() if not issubclass(v, keras.Model | keras.Initializer)}
    assert set(MAKERS) < plain == set(startup.LAYERS) - {"Backbone"}


def test_editors_know_every_family():
    own = (f.name for f in FAMILIES.values() if f.read.__module__.startswith("keras_llm."))
    assert set(own) <= set(keras_llm.__all__)


@pytest.mark.parametrize("name", MAKERS)
def test_a_layer_works_alone_is_causal_and_saves(name, tmp_path):
    inputs = keras.Input((None, 16))
    model = keras.Model(inputs, MAKERS[name]()(inputs))
    y = model.predict_on_batch(X)
    assert y.shape == X.shape and not np.allclose(y, X)
    assert_close(model.predict_on_batch(np.where(np.arange(7)[:, None] < 4, X, 9))[:, :4], y[:, :4])
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert json.dumps(loaded.layers[1].get_config()) == json.dumps(model.layers[1].get_config())
    assert_close(loaded.predict_on_batch(X), y, 0)


def test_rope_in_bfloat16_tells_far_positions_apart():
    x, positions = np.ones((1, 2, 16), "float32"), np.array([[8190, 8191]])
    y = ops.convert_to_numpy(
        ops.cast(layers.RotaryEmbedding(dtype="bfloat16")(x, positions), "float32")
    )
    angles = positions[0, :, None] * 10_000 ** (-np.arange(8) / 8)
    assert_close(
        y[0], np.hstack([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)]), 0.02
    )
    assert np.abs(y[0, 0] - y[0, 1]).max() > 0.5


def test_gemmas_embedding_scale_is_rounded_first():
    sizes = {"vocab_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}
    embedding = keras_llm.Gemma(**sizes, dtype="bfloat16").get_layer("embed_tokens")
    embedding.weights[0].assign(np.ones((8, 3072)))
    assert float(ops.cast(embedding(np.array([[1]])), "float32")[0, 0, 0]) == 55.5


@pytest.mark.only_on("torch")
def test_fused_and_plain_attention_agree(monkeypatch):
    layer = layers.GroupedQueryAttention(4, 2, 8, window=4)
    fused = ops.convert_to_numpy(layer(X))
    monkeypatch.setattr(backend, "fused_attention", lambda *_: None)
    assert_close(ops.convert_to_numpy(layer(X)), fused, 1e-5)


def test_dropout_acts_in_training_only():
    model, ids = shared_model("gpt2"), np.array([[5, 6, 7]])
    first, second, trained = (
        ops.convert_to_numpy(model(ids, training=mode)) for mode in (False, False, True)
    )
    assert np.array_equal(first, second) and not np.allclose(first, trained)


@settings(max_examples=8)
@given(
    groups=st.sampled_from([3, 19]).flatmap(
        lambda n: st.lists(st.integers(0, 4), min_size=n, max_size=n)
    )
)
def test_grouped_matmul_drops_no_row_however_uneven_the_groups(groups):
    random, groups = np.random.default_rng(0), np.sort(groups).astype("int32")
    rows, kernels = (random.normal(size=s).astype("float32") for s in ((len(groups), 4), (5, 3, 4)))
    tensors = [ops.convert_to_tensor(x) for x in (rows, kernels, groups)]
    for result in (backend.grouped_matmul(*tensors), Backend.grouped_matmul(backend, *tensors)):
        assert_close(
            ops.convert_to_numpy(result), np.einsum("ni,noi->no", rows, kernels[groups]), 1e-5
        )


@pytest.mark.parametrize("same_key", [False, True])
def test_chunks_follow_the_delta_rule(same_key):
    """A repeated key with little decay is the worst case for the triangular system."""
    random, length = np.random.default_rng(0), 75
    q, k, v = random.normal(size=(3, length, 4))
    k = k[[0] * length] if same_key else k
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    beta, log_decay = random.uniform(0.9, 1, (length, 1)), -random.uniform(0, 0.01, (length, 1))
    start = state = random.normal(size=(4, 4))
    expected = []
    for t in range(length):
        state = state * np.exp(log_decay[t])
        state = state + np.outer(k[t], beta[t] * (v[t] - k[t] @ state))
        expected.append(q[t] @ state)
    tensors = (
        ops.convert_to_tensor(x[None, None], "float32") for x in (start, q, k, v, beta, log_decay)
    )
    last, y = map(ops.convert_to_numpy, delta_net.delta_chunks(*tensors))
    assert_close(y[0, 0], expected)
    assert_close(last[0, 0], state)


def test_summary_lists_the_blocks():
    lines = []
    shared_model("qwen3").summary(print_fn=lines.append, line_length=120)
    for row in ("embed_tokens (TokenEmbedding)", "block_1 (DecoderBlock)", "lm_head (OutputHead)"):
        assert row in "".join(lines)
