"""`Classifier`, against transformers' `...ForSequenceClassification` and PEFT."""

import json
import re
import shutil
from importlib import import_module

import keras
import numpy as np
import pytest

import keras_llm
from helpers import HELLO, assert_close, checkpoint, edit_json, fresh_model, on_torch, random_ids
from keras_llm import Classifier
from keras_llm.families.tiny import CONFIGS
from keras_llm.models.heads import feeding
from tiny import FIXTURES

TEXTS = ["aaa aa", "zz", "a aaaa aaa aa a aa", "zzz zz z", "aa", "z zzzz zz zzz z zzz"]
LABELS = ["a", "z"] * 3
WITHOUT_A_HEAD = "gemma4|gemma3n|qwen.*[45]_moe|granite|hyperclovax|glm4_moe|lfm2|nemotron|llama4"
IN_TRANSFORMERS = [name for name in CONFIGS if not re.match(WITHOUT_A_HEAD, name)]


def theirs_from(folder, **options):
    import transformers

    options |= {"attn_implementation": "eager", "experts_implementation": "eager"}
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(folder, dtype="float32", **options).eval()
    # A mapped weight is aligned as its file has it, and Torch's products round by alignment.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    return model


def judged(model, rows):
    """Each row alone."""
    import torch

    with torch.no_grad():
        return np.concatenate([model(input_ids=torch.tensor([row])).logits for row in rows])


def with_tokenizer(name, folder):
    shutil.copytree(checkpoint(name), folder)
    fresh_model(name).tokenizer.save(folder)
    return folder


@pytest.mark.parametrize("name", [n if n == "gpt2" else on_torch(n) for n in IN_TRANSFORMERS])
def test_transformers_folders_go_both_ways(name, tmp_path):
    import torch

    torch.manual_seed(0)
    theirs = theirs_from(checkpoint(name), id2label={0: "no", 1: "so so", 2: "yes"}, pad_token_id=4)
    theirs.score.weight.data.normal_(std=0.5)
    theirs.save_pretrained(tmp_path / "theirs")
    rows = [
        [*random_ids(n, seed=n).tolist(), 7, *[4] * pads] for n, pads in ((9, 0), (1, 0), (4, 2))
    ]
    model, expected = Classifier.from_pretrained(tmp_path / "theirs"), judged(theirs, rows)
    assert (
        model.labels == ("no", "so so", "yes") and model.count_params() == theirs.num_parameters()
    )
    assert_close(model.predict(rows, verbose=0), expected)
    model.save_pretrained(tmp_path / "ours")
    again = theirs_from(tmp_path / "ours")
    assert_close(judged(again, rows), expected, 1e-6)
    assert (again.config.architectures, again.config.id2label) == (
        [type(theirs).__name__],
        theirs.config.id2label,
    )
    with pytest.raises(ValueError, match=r"keras_llm\.Classifier"):
        keras_llm.from_pretrained(tmp_path / "ours")


@pytest.mark.only_on("jax", "torch")
@pytest.mark.further
def test_lora_learns_texts_and_every_file_gives_the_same_logits(tmp_path):
    import peft

    base = with_tokenizer("qwen3", tmp_path / "base")
    keras.utils.set_random_seed(0)
    model = Classifier.from_pretrained(base, labels=["a", "z"], lora_rank=2)
    assert {weight.path.split("/")[0] for weight in model.trainable_weights} == {"lora", "score"}
    model.compile(
        keras.optimizers.Adam(0.03),
        keras.losses.SparseCategoricalCrossentropy(True),
        metrics=["accuracy"],
    )
    history = model.fit(TEXTS, LABELS, 3, epochs=8, validation_data=(TEXTS, LABELS), verbose=0)
    assert history.history["val_accuracy"][-1] == 1
    logits, rows = model.predict(TEXTS, verbose=0), list(map(model.tokenizer.encode, TEXTS))

    model.save_pretrained(tmp_path / "merged")
    assert_close(logits, judged(theirs_from(tmp_path / "merged"), rows))
    model.save_adapter(tmp_path / "adapter")
    assert_close(
        logits,
        judged(peft.PeftModel.from_pretrained(theirs_from(base), tmp_path / "adapter"), rows),
    )
    model.save(tmp_path / "m.keras")
    for source in ("adapter", "m.keras"):
        loaded = Classifier.from_pretrained(tmp_path / source)
        assert loaded.labels == ("a", "z")
        assert_close(loaded.predict_on_batch(TEXTS), logits)
    assert int(keras.saving.load_model(tmp_path / "m.keras").optimizer.iterations) == 16


@pytest.mark.parametrize(
    "kind",
    ["tf.data", *map(on_torch, ["list", "generator", "numpy", "ids", "DataLoader", "PyDataset"])],
)
def test_every_kind_of_data_gives_the_same_loss(kind):
    model = Classifier(fresh_model("llama").backbone, 2)
    model.backbone.trainable, y = False, np.arange(6) % 2
    x = {"numpy": np.array(TEXTS), "ids": list(map(model.tokenizer.encode, TEXTS))}.get(kind, TEXTS)
    batches = [(TEXTS[i : i + 2], y[i : i + 2]) for i in (0, 4, 2)]

    def data():
        if kind == "tf.data":
            slices = import_module("tensorflow").data.Dataset.from_tensor_slices((TEXTS, y))
            return [slices.filter(lambda *_: True).batch(2)]  # of an unknown length
        if kind == "DataLoader":
            return [import_module("torch").utils.data.DataLoader([*zip(TEXTS, y, strict=True)], 2)]
        methods = {"__len__": lambda _: 3, "__getitem__": lambda _, index: batches[index]}
        streams = {
            "PyDataset": type("Batches", (keras.utils.PyDataset,), methods)(),
            "generator": (b for b in batches),
        }
        return [streams[kind]] if kind in streams else [x, y]

    logits = model.predict_on_batch(TEXTS)
    expected = np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(6), y])
    assert model.evaluate(*data(), verbose=0)[0] == pytest.approx(expected, abs=1e-5)
    epochs = 1 if kind == "generator" else 2
    assert len(model.fit(*data(), epochs=epochs, verbose=0).history["loss"]) == epochs
    if (kind, keras.config.backend(), keras.version()[:4]) == ("generator", "tensorflow", "3.13"):
        pytest.skip("This Keras takes a step too many on a generator, with any model.")
    assert int(model.optimizer.iterations) == (1 if len(data()) == 2 else 3) * epochs


@pytest.mark.only_on("torch")
@pytest.mark.parametrize(
    ("count", "problem", "y"),
    [(1, None, [0.5, -2.0]), (3, "multi_label_classification", [[1.0, 0, 1], [0, 0, 1]])],
)
def test_rewards_and_several_labels_have_transformers_loss(count, problem, y, tmp_path):
    import torch

    model = Classifier.from_pretrained(
        with_tokenizer("llama", tmp_path / "base"), count, problem_type=problem
    )
    model.save_pretrained(tmp_path / "out")
    chats = [[*HELLO, {"role": "assistant", "content": text}] for text in ("ab", "cd")]
    ids = [model.tokenizer.apply_chat_template(chat, False, tokenize=True) for chat in chats]
    expected = theirs_from(tmp_path / "out")(torch.tensor(ids), labels=torch.tensor(y)).loss.item()
    assert model.evaluate(chats, y, verbose=0, return_dict=True)["loss"] == pytest.approx(
        expected, abs=1e-4
    )
    assert json.loads((tmp_path / "out/config.json").read_text())["pad_token_id"] == 2


@pytest.mark.only_on("torch")
def test_long_texts_a_split_and_bad_input():
    model = Classifier(fresh_model("llama").backbone, labels=["a", "z"], max_length=4)
    with pytest.warns(UserWarning, match="cut to 4 tokens"):
        assert_close(*model.predict(["aaaaaa", "aa"], verbose=0))
        assert "val_loss" in model.fit(TEXTS, LABELS, validation_split=0.5, verbose=0).history
    for x, y, message in [
        (["a"], [2], "2 is no label"),
        (["a"], ["b"], "names a, z"),
        (["a", "b"], [0], "2 examples, but 1 labels"),
        (["a", None], [0, 1], "Example 1"),
        ([[96]], [0], "outside the vocabulary"),
        ([], [], "empty"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            model.fit(x, y, verbose=0)
    with pytest.raises(ValueError, match="Give num_labels"):
        Classifier.from_pretrained(FIXTURES / "saved/v1/llama.keras")


@pytest.mark.only_on("torch")
def test_a_text_is_cut_only_on_request_and_one_long_text_pads_no_other(tmp_path):
    edit_json(with_tokenizer("llama", tmp_path / "m") / "config.json", max_position_embeddings=1200)
    model, texts = Classifier.from_pretrained(tmp_path / "m", num_labels=2), [*TEXTS, "9" * 1100]
    rows = [model.tokenizer.encode(text) for text in texts]
    model.save_pretrained(tmp_path / "saved")
    assert_close(model.predict(texts, verbose=0), judged(theirs_from(tmp_path / "saved"), rows))
    assert [len(batch) for batch in feeding.by_length(rows, 32)] == [1, 6]
    with pytest.raises(ValueError, match="longer than the context of 1,200"):
        model.predict(["9" * 1300])


@pytest.mark.only_on("torch")
def test_a_chat_is_cut_on_the_side_that_the_tokenizer_names(tmp_path):
    edit_json(
        with_tokenizer("llama", tmp_path / "m") / "tokenizer_config.json", truncation_side="left"
    )
    model = Classifier.from_pretrained(tmp_path / "m", num_labels=2, max_length=6)
    ids = model.tokenizer.apply_chat_template(HELLO, tokenize=True, add_generation_prompt=False)
    with pytest.warns(UserWarning, match="cut"):
        assert_close(model.predict([HELLO], verbose=0), model.predict([ids[-6:]], verbose=0))
