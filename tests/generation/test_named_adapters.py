"""Many adapters on one base, against PEFT."""

import json

import numpy as np
import peft
import pytest
import torch

import keras_llm
from helpers import (
    HELLO,
    assert_close,
    checkpoint,
    every_kind,
    fresh_model,
    ids,
    in_a_step,
    kernels_called,
    log_softmax,
    logits_of,
    scheduled,
    steps_taken,
)
from keras_llm.layers.storage.lora_stacks import add_low_rank
from tiny import judge

NEW = {"max_new_tokens": 4, "stop_token_ids": []}
pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie)")


def drawn_adapter(name, folder, rank, seed, targets=None):
    """Gives PEFT's model with it."""
    (model := fresh_model(name)).enable_lora(rank, targets=targets)
    random = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, 0.15 / rank**0.5, weight.shape))
    model.save_adapter(folder)
    return peft.PeftModel.from_pretrained(judge(checkpoint(name)), folder)


def assert_judged(model, prompts, names, judges):
    made = scheduled(model, prompts, adapter=names, **NEW)
    for prompt, name, (new, logprobs) in zip(prompts, names, made, strict=True):
        logits = judges[name](input_ids=torch.tensor([prompt + new])).logits[0].detach()
        assert_close(logprobs, log_softmax(logits[len(prompt) - 1 : -1]))


@every_kind("llama")
def test_each_row_of_a_batch_has_its_own(name, tmp_path):
    model, judges = fresh_model(name), {None: judge(checkpoint(name))}
    before, weights = logits_of(model, [ids(5)]), len(model.weights)
    some = ["v_proj", "down_proj"] if name == "llama" else None
    for seed, (own, rank, targets) in enumerate([("a", 2, some), ("b", 9, None)]):
        judges[own] = drawn_adapter(name, tmp_path / own, rank, seed, targets)
        model.load_adapter(tmp_path / own, name=own)
    prompts, names = [ids(40), ids(40), ids(3), ids(40)], ["b", None, "a", "a"]
    with steps_taken() as steps:
        assert_judged(model, prompts, names, judges)
    assert [1] * 4 in steps
    assert len(model.weights) == weights
    assert_close(logits_of(model, [ids(5)]), before, 0)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("나의 adapters")
    return folder, {n: drawn_adapter("llama", folder / n, 4, seed) for seed, n in enumerate("ab")}


def with_two(two, **options):
    model = fresh_model("llama", **options)
    for name in "ab":
        model.load_adapter(two[0] / name, name=name)
    return model


@pytest.mark.further
def test_with_drafts_hooks_scores_and_in_the_reference(two):
    model, prompts, names = with_two(two), [ids(6) * 3, ids(7, 1)], ["b", "a"]
    with keras_llm.reference():
        assert_judged(model, prompts, names, two[1])
    with model.hooks({"layers.0.mlp.hidden": lambda x, context: x}):
        assert_judged(model, prompts, names, two[1])
    made = model.generate_ids(prompts, adapter=names, max_new_tokens=20)
    for draft in ("ngram", model):
        assert model.generate_ids(prompts, adapter=names, max_new_tokens=20, draft=draft) == made
    logprobs = log_softmax(two[1]["b"](input_ids=torch.tensor([prompts[1]])).logits[0].detach())
    assert_close(model.score([prompts[1]], [[5]], adapter="b"), [logprobs[-1, 5]])


@pytest.mark.further("jax")
def test_on_quantized_weights(two):
    named, attached = with_two(two, quantize="q8"), fresh_model("llama", quantize="q8")
    attached.load_adapter(two[0] / "b")
    with keras_llm.reference():  # the kernels round their inputs
        theirs = scheduled(attached, [ids(9)], **NEW)[0][1]
        assert_close(scheduled(named, [ids(9)], adapter="b", **NEW)[0][1], theirs)
    assert named.generate_ids([ids(9)], adapter="b", **NEW) == attached.generate_ids(
        [ids(9)], **NEW
    )


@pytest.mark.further
def test_no_prefix_is_shared_across_adapters(two, tmp_path):
    def read(model, adapter):
        with steps_taken() as steps:
            model.chat([{"role": "user", "content": "a" * 150}], adapter=adapter, max_new_tokens=1)
        return sum(map(sum, steps))

    model = with_two(two, prompt_cache=tmp_path)
    whole = read(model, "a")
    assert [read(model, name) for name in (None, "b")] == [whole] * 2 and read(model, "a") == 1
    model.load_adapter(two[0] / "b", name="a")
    assert read(model, "a") == whole
    assert read(with_two(two, prompt_cache=tmp_path), "b") < 40


@pytest.mark.further
def test_an_adapter_brings_its_template_and_its_stop_tokens(two, tmp_path):
    drawn_adapter("llama", tmp_path, 4, 0)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    model = with_two(two)
    prompt = model.tokenizer.encode("Q: hi there", add_special_tokens=False)
    (new,) = model.generate_ids([prompt], adapter="a", **NEW)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": new[1]}))
    model.load_adapter(tmp_path, name="own")
    assert model.complete(HELLO, adapter="own")[0].token_ids == new[: new.index(new[1]) + 1]
    assert model.chat(HELLO, **NEW) == fresh_model("llama").chat(HELLO, **NEW)


@pytest.mark.further
def test_refusals(two, tmp_path):
    model = with_two(two)
    model.delete_adapter("a")
    with pytest.raises(ValueError, match="adapter is 'a', but those with a name are: b"):
        model.generate("a", adapter="a")
    with pytest.raises(ValueError, match="2 prompts, and adapter lists 1"):
        model.generate(["a", "b"], adapter=["b"])
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True)
    peft.get_peft_model(judge(checkpoint("llama")), config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Only plain LoRA"):
        model.load_adapter(tmp_path, name="dora")


@pytest.mark.parametrize("parts", [(48,), (64, 16, 16), (16, 32, 16, 48)], ids=str)
@pytest.mark.parametrize("length", [1, 3, 40])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_kernel(parts, length, dtype):
    random, chosen = np.random.default_rng(0), np.int32([[8, 16], [0, 0], [0, 8]])
    shapes = (3, length, sum(parts)), (3, length, 80), (24, len(parts), 80), (24, sum(parts))
    y, x, a, b = (random.normal(0, 0.3, shape).astype("float32") for shape in shapes)
    a, b = a.astype(dtype), b.astype(dtype)
    with kernels_called() as called:
        found = in_a_step(lambda *arrays: add_low_rank(*arrays, parts, 16), y, x, a, b, chosen)
    for row, (start, rank) in enumerate(chosen):
        for part, columns in enumerate(np.split(np.arange(sum(parts)), np.cumsum(parts)[:-1])):
            own = slice(start, start + rank)
            y[row][:, columns] += x[row] @ a[own, part].T @ b[own][:, columns]
    assert_close(found, y)
    assert (f"low_rank.add.{dtype}" in called) == (length < 9)
