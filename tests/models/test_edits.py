"""What you edit is what runs. transformers, given the same edit, is the judge."""

import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from keras import ops

import keras_llm
from helpers import (
    assert_close,
    assert_greedy,
    checkpoint,
    every_kind,
    fresh_model,
    kernels_called,
    log_softmax,
    logits_of,
    on_torch,
    run,
    shared_model,
    steps_taken,
)
from keras_llm import layers
from keras_llm.layers import attention, kernel, mlp, norm, rotary
from keras_llm.layers.storage import products
from keras_llm.layers.storage.lora_stacks import add_low_rank
from keras_llm.layers.vision.attention import span_attention
from keras_llm.training.step import Step
from stepping import sgd_step
from tiny import FIXTURES, judge

IDS, NEW = [5, 9, 33, 7, 14], {"max_new_tokens": 3, "stop_token_ids": []}
VECTOR = np.random.default_rng(0).normal(size=16).astype("float32")
torch_only = pytest.mark.only_on("torch")


def judged(theirs):
    with torch.no_grad():
        return theirs(torch.tensor([IDS])).logits.numpy()


def assert_all_agree(model, expected):
    """A call, `score`, `generate` and a step of training."""
    assert_close(logits_of(model, [IDS]), expected)
    logprobs = log_softmax(expected[0])[range(4), IDS[1:]]
    assert_close(model.score([IDS[:1]], [IDS[1:]]), [logprobs.sum()])
    assert model.generate_ids([IDS], max_new_tokens=1) == [[expected[0, -1].argmax()]]
    batch = {"tokens": np.array([IDS[:-1]]), "targets": np.array([IDS[1:]])}
    batch |= {"real": np.ones((1, 4), "float32"), "weights": np.ones((1, 4), "float32")}
    (step := Step(model, 0.0, False)).compile(jit_compile=False)
    assert_close(step.test_on_batch(batch, return_dict=True)["loss"], -logprobs.sum())


def test_a_patch_acts_from_when_it_is_made_until_it_is_taken_off():
    model, theirs = fresh_model("llama"), judge(checkpoint("llama"))
    plain, block, strength = judged(theirs), model.get_layer("block_0"), keras.Variable(0.0)
    assert_all_agree(model, plain)
    call = block.call
    block.call = lambda *a, **k: call(*a, **k) + strength * ops.convert_to_tensor(VECTOR)
    assert_all_agree(model, plain)
    strength.assign(1.0)
    theirs.model.layers[0].register_forward_hook(lambda *a: a[2] + torch.tensor(VECTOR))
    assert_all_agree(model, judged(theirs))
    block.call = call
    with steps_taken() as compiled:
        assert_all_agree(model, plain)
    assert compiled


def test_what_keras_sets_on_a_model_is_no_edit():
    model = fresh_model("llama")
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(np.array([IDS]), np.array([IDS]), verbose=0)
    assert not model.current_edits().eager and not model.run_eagerly


@pytest.mark.further("jax")
@pytest.mark.parametrize("edit", ["class", on_torch("function"), on_torch("dials")])
def test_an_edit_of_our_own_code_or_settings_acts(edit, monkeypatch):
    model, theirs = fresh_model("llama"), judge(checkpoint("llama"))
    assert_all_agree(model, judged(theirs))
    for block in theirs.model.layers:
        block.mlp.act_fn = torch.nn.ReLU()
    gated = mlp.gated
    if edit == "function":
        monkeypatch.setattr(mlp, "gated", lambda x, *_: gated(x, "relu"))
    elif edit == "class":
        monkeypatch.setattr(
            layers.GatedMLP, "call", lambda s, x: s.down_proj(gated(s.gate_up_proj(x), "relu"))
        )
    else:
        for block in model._decoder.layers:
            block.mlp.dials = type(block.mlp.dials)(
                **vars(block.mlp.dials) | {"activation": "relu"}
            )
    assert_all_agree(model, judged(theirs))


@torch_only
def test_a_hook_sees_what_it_sees_in_transformers():
    model, theirs, shapes = fresh_model("llama"), judge(checkpoint("llama")), []

    def steer(module, inputs, output):
        shapes.append(tuple(output.shape))
        return torch.cat([output[:, :-1], output[:, -1:] + 8 * torch.tensor(VECTOR)], dim=1)

    for block in (theirs.model.layers[0], model.get_layer("block_0")):
        block.register_forward_hook(steer)
    options = {"max_new_tokens": 3, "min_new_tokens": 3}
    expected = theirs.generate(torch.tensor([IDS]), do_sample=False, **options)[0, 5:].tolist()
    assert model.generate_ids([IDS], **options) == [expected]
    assert shapes[3:] == shapes[:3] == [(1, 5, 16), (1, 1, 16), (1, 1, 16)]


@pytest.mark.further("jax")
def test_a_subclass_of_the_model_is_obeyed_and_takes_a_mask():
    class Contrary(keras_llm.Llama):
        def call(self, *args, **kwargs):
            return -super().call(*args, **kwargs)

    model, expected = Contrary.from_pretrained(checkpoint("llama")), judge(checkpoint("llama"))
    assert_all_agree(model, -judged(expected))
    masked = model(np.array([[0, *IDS]]), padding_mask=np.array([[0, 1, 1, 1, 1, 1]]))
    assert_close(ops.convert_to_numpy(masked)[:, 1:], -judged(expected))


@torch_only
def test_a_patch_that_ignores_the_cache_is_given_the_whole_sequence():
    layer = (model := fresh_model("llama")).get_layer("block_0").self_attn
    call = layer.call
    layer.call = lambda x, **_: 3 * call(x)
    assert_greedy(model, [IDS], model.generate_ids([IDS], **NEW))


@every_kind()
def test_the_reference_gives_the_same_tokens_with_no_kernel_and_no_padding(name):
    expected = shared_model(name).generate_ids([IDS, IDS[:2]], **NEW)
    with keras_llm.reference(), kernels_called() as called, steps_taken() as compiled:
        assert shared_model(name).generate_ids([IDS, IDS[:2]], **NEW) == expected
    assert not called and not compiled


@pytest.mark.parametrize("name", ["llama", on_torch("mixtral")])
@pytest.mark.further("tensorflow")
def test_training_in_the_reference_makes_the_same_update_from_real_values(name):
    rows, models = [np.array(IDS, "int32"), np.array(IDS[:3], "int32")], []
    for is_eager in (False, True):
        models.append(model := fresh_model(name))
        seen = []

        def trace(frame, event, _, seen=seen):
            if frame.f_code is attention.attend.__wrapped__.__code__:
                seen.append(frame.f_locals["query"].shape[2])

        if is_eager:
            with keras_llm.reference():
                sys.settrace(trace)
                sgd_step(model, rows, balancing=0.1)
                sys.settrace(None)
        else:
            sgd_step(model, rows, balancing=0.1)
    assert {2, 4} <= set(seen)
    for compiled, eager in zip(*(model.get_weights() for model in models), strict=True):
        assert_close(eager, compiled)


@pytest.mark.once
def test_each_kernel_knows_the_source_that_it_stands_in_for():
    """After changing one of these, make its kernel agree, and then update `kernel.TESTED`."""
    functions = (
        add_low_rank,
        attention.attend,
        attention.causal_attention,
        attention.dot_products,
        mlp.gated,
        products.grouped_matmul,
        products.project,
        norm.rms_norm,
        rotary.rotate,
        span_attention,
    )
    found = [kernel.checksum(f.__wrapped__) for f in functions]
    assert found == list(kernel.TESTED.values())


@torch_only
@pytest.mark.slow
def test_an_edit_of_the_source_runs_in_its_kernels_place(tmp_path):
    copy = shutil.copytree(Path(keras_llm.__file__).parent, tmp_path / "keras_llm")
    source = (file := copy / "layers/attention.py").read_text(encoding="utf-8")
    file.write_text(source.replace('"float32") * scale', '"float32") * 0'), encoding="utf-8")
    script = "import keras_llm as k, sys; m = k.from_pretrained(sys.argv[1]); "
    script += "print(m.score([[5]], [[9, 33]])[0])"
    theirs = judge(checkpoint("llama"))
    for block in theirs.model.layers:
        block.self_attn.scaling = 0
    result = run("-c", script, checkpoint("llama"), cwd=tmp_path)
    assert_close(float(result.stdout), log_softmax(judged(theirs)[0])[[0, 1], [9, 33]].sum())


@keras.saving.register_keras_serializable("tests")
class Halved(layers.GatedMLP):
    def call(self, x):
        return 0.5 * super().call(x)


@keras.saving.register_keras_serializable("tests")
class RunningMean(keras.layers.Layer):
    """It mixes tokens, and knows of no cache."""

    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "ones", name="gain")

    def call(self, x):
        return ops.cumsum(x, axis=1) * self.gain


class ByLength(layers.GroupedQueryAttention):
    """It is right with a cache that grows, and wrong with one that has empty places."""

    def attend_to(self, query, past, context, training):
        keys, values, positions = past
        is_padded = keys.shape[2] > 8
        return super().attend_to(
            query, (keys, values * (1 + is_padded), positions), context, training
        )


@torch_only
def test_a_layer_that_would_see_padding_is_not_padded():
    model = fresh_model("llama")
    model.replace_layer(
        "layers.0.self_attn", ByLength(**vars(model._decoder.layers[0].self_attn.dials))
    )
    assert_all_agree(model, judged(judge(checkpoint("llama"))))


@torch_only
def test_a_patched_helper_is_not_hidden_by_a_kernel(monkeypatch):
    monkeypatch.setattr(norm, "mean", lambda x, groups: ops.ones(()))
    assert_close(ops.convert_to_numpy(layers.RMSNorm(epsilon=1e-12)(VECTOR[None])), VECTOR[None])


def halved(model, path="layers.0.mlp"):
    model.replace_layer(path, Halved(**vars(model.get_layer("block_0").mlp.dials)))
    return model


def test_a_replaced_layer_keeps_the_weights_compiles_and_is_saved(tmp_path):
    model, theirs = fresh_model("llama"), judge(checkpoint("llama"))
    count, old = len(model.weights), model.get_layer("block_0").mlp
    theirs.model.layers[0].mlp.register_forward_hook(lambda *a: 0.5 * a[2])
    with steps_taken() as compiled:
        assert_all_agree(halved(model, "block_0/mlp"), judged(theirs))
    assert compiled and len(model.weights) == count
    model.save(tmp_path / "m.keras")
    assert_close(logits_of(keras.saving.load_model(tmp_path / "m.keras"), [IDS]), judged(theirs))
    for save in (model.save_pretrained, model.save_gguf, lambda f: keras_llm.export_onnx(model, f)):
        with pytest.raises(ValueError, match=r"layers\.0\.mlp\. Save a \.keras"):
            save(tmp_path / "m.gguf")
    model.replace_layer("layers.0.mlp", old)
    model.save_pretrained(tmp_path / "as it was")


@pytest.mark.further("jax")
def test_a_keras_file_of_format_5_opens():
    """Never rewrite this file: users have ones like it."""
    theirs = judge(checkpoint("llama"))
    theirs.model.layers[0].mlp.register_forward_hook(lambda *a: 0.5 * a[2])
    model = keras_llm.from_pretrained(FIXTURES / "saved/v5/llama-halved.keras")
    assert_close(logits_of(model, [IDS]), judged(theirs))


@torch_only
@pytest.mark.parametrize(
    ("path", "make"),
    [
        ("layers.0.mlp", RunningMean),
        ("layers.1.self_attn", RunningMean),
        ("layers.1", keras.layers.Identity),
        ("layers.0.self_attn.q_norm", lambda: layers.LayerNorm()),
        ("layers.0.mlp.down_proj", lambda: keras.layers.Dense(16)),
        ("layers.0.self_attn", lambda: layers.GroupedQueryAttention(4, 1, 8, window=2)),
        ("norm", lambda: layers.LayerNorm()),
    ],
)
@pytest.mark.parametrize("quantize", [None, "q8"])
def test_any_layer_can_be_replaced(path, make, quantize, tmp_path):
    model = fresh_model("qwen3", quantize=quantize)
    model.replace_layer(path, make())
    expected = logits_of(model, [IDS])
    assert np.abs(expected - logits_of(fresh_model("qwen3", quantize=quantize), [IDS])).max() > 0
    if not quantize:
        assert_greedy(model, [IDS], model.generate_ids([IDS], **NEW))
    model.save(tmp_path / "m.keras")
    assert_close(logits_of(keras_llm.from_pretrained(tmp_path / "m.keras"), [IDS]), expected)


@torch_only
def test_a_replaced_layer_stays_quantized_trains_and_is_written_by_a_run(tmp_path):
    model = halved(fresh_model("llama", quantize="q8"))
    assert model.get_layer("block_0").mlp.down_proj.quantized()
    rows = [{"prompt": "ab", "completion": "cd"}]
    keras_llm.finetune(model, rows, tmp_path, lora_rank=2, steps=2, verbose=False)
    assert_close(
        logits_of(keras_llm.from_pretrained(tmp_path / "model.keras"), [IDS]),
        logits_of(model, [IDS]),
    )
    with pytest.raises(ValueError, match=r"'mlp' is no layer.*layers\.0\.mlp"):
        model.replace_layer("mlp", Halved(8))
