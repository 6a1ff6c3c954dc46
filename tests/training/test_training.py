"""Whole runs: what they write, and what survives when they stop."""

import csv
import json
import math
import shutil
import signal

import keras
import numpy as np
import pytest

import keras_llm
from helpers import PROSE, copy_of, fresh_model, run, tensors_of
from keras_llm.families.tiny import CONFIGS
from keras_llm.training.output import state
from tiny import FIXTURES, judge

CONFIG = CONFIGS["qwen3"] | {"attention_dropout": 0.1, "residual_dropout": 0.1}
RUN = {"steps": 12, "batch_size": 2, "accumulation": 2, "context": 16, "learning_rate": 0.02}
RUN |= {"eval_every": 4, "tokenizer": str(FIXTURES / "tokenizer"), "verbose": False}
TUNING = {"batch_size": 1, "context": 16, "verbose": False}
KILLED = """
import json, os, signal, sys, keras_llm, keras
config, data, output, settings = json.loads(sys.argv[1])
def kill(batch, logs):
    if batch == 13:
        os.kill(os.getpid(), signal.SIGKILL)
callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=kill)]
keras_llm.pretrain(config, data, output, callbacks=callbacks, **settings)
"""


def log_of(folder, *columns):
    with (folder / "log.csv").open() as file:
        return [[row[name] for name in columns] for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    keras_llm.pretrain(CONFIG, [PROSE], folder, **RUN)
    return folder


def test_a_run_leaves_a_model_its_best_checkpoint_a_log_and_a_plot(unbroken):
    import torch

    assert (unbroken / "loss.png").read_bytes().startswith(b"\x89PNG")
    log = log_of(unbroken, "step", "loss", "val_loss", "val_perplexity")
    assert [row[0] for row in log] == [str(step) for step in range(1, 13)]
    assert float(log[-1][1]) < float(log[0][1]) - 0.5
    assert float(log[-1][3]) == pytest.approx(math.exp(float(log[-1][2])))

    tokens = [*keras_llm.Tokenizer.from_folder(unbroken).encode(PROSE), 2]
    held_out = torch.tensor([tokens[16 * ((len(tokens) - 1) // 16 - 1) :][:17]])
    losses = [
        judge(f)(held_out, labels=held_out).loss.item() for f in (unbroken, unbroken / "best")
    ]
    validated = [float(row[2]) for row in log if row[2]]
    assert losses == pytest.approx([validated[-1], min(validated)], abs=1e-4)


@pytest.mark.slow
@pytest.mark.further("jax")
def test_resuming_after_kill_9_gives_the_unbroken_runs_weights(unbroken, tmp_path):
    killed = run("-c", KILLED, json.dumps([CONFIG, [PROSE], str(tmp_path), RUN]))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(log_of(tmp_path, "step")) == 7
    steps = []
    counter = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: steps.append(batch)
    )
    keras_llm.pretrain(CONFIG, [PROSE], tmp_path, resume=True, callbacks=[counter], **RUN)
    assert len(steps) == 2 * (12 - 4)
    for name, tensor in tensors_of(unbroken).items():
        assert np.array_equal(tensors_of(tmp_path)[name], tensor), name
    columns = ("step", "loss", "learning_rate", "val_loss")
    assert log_of(tmp_path, *columns) == log_of(unbroken, *columns)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """Never rewrite this fixture: users have ones like it. It was stopped at step 2 of 4."""
    folder = shutil.copytree(FIXTURES / "saved/v1/run", tmp_path / "run")
    options = json.loads((folder / "options.json").read_text())
    model = keras_llm.finetune(fresh_model("qwen3"), output=folder, resume=True, **options)
    expected = fresh_model("qwen3")
    expected.load_adapter(FIXTURES / "saved/v1/adapter")  # of the same run, unbroken
    for actual, wanted in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-4)


@pytest.mark.once
def test_an_output_is_not_overwritten_unasked_nor_resumed_as_another_run(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "copy")
    with pytest.raises(FileExistsError, match="--resume or --overwrite"):
        keras_llm.pretrain(CONFIG, [PROSE], folder, **RUN)
    with pytest.raises(ValueError, match="its batch_size was 2, not 4"):
        keras_llm.pretrain(CONFIG, [PROSE], folder, resume=True, **RUN | {"batch_size": 4})
    with pytest.raises(ValueError, match="its data differs"):
        keras_llm.pretrain(CONFIG, [PROSE + "!"], folder, resume=True, **RUN)
    with pytest.raises(ValueError, match="Row 0"):
        keras_llm.pretrain(CONFIG, [{"txt": ""}], folder, overwrite=True, **RUN)
    for name in ("model.safetensors", "log.csv", "checkpoint/state.safetensors"):
        assert (folder / name).read_bytes() == (unbroken / name).read_bytes()
    with pytest.raises(FileExistsError, match="no run to resume"):
        keras_llm.pretrain(CONFIG, [PROSE], copy_of("llama", tmp_path / "m"), resume=True, **RUN)


@pytest.mark.only_on("torch")
def test_resuming_refuses_whatever_would_change_the_result(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "copy")
    with pytest.raises(ValueError, match=r"config differs in .*dropout"):
        keras_llm.pretrain(CONFIG, [PROSE], folder, resume=True, dropout=0.3, **RUN)
    with pytest.raises(ValueError, match="config differs in rms_norm_eps"):
        keras_llm.pretrain(CONFIG | {"rms_norm_eps": 0.1}, [PROSE], folder, resume=True, **RUN)
    keras_llm.finetune(unbroken, [PROSE], tmp_path / "tuned", **TUNING | {"steps": 1})
    other = keras_llm.from_pretrained(unbroken)
    other.weights[0].assign(other.weights[0] * 2)
    with pytest.raises(ValueError, match="starting model differs"):
        keras_llm.finetune(other, [PROSE], tmp_path / "tuned", resume=True, **TUNING | {"steps": 1})


@pytest.mark.further("jax")
def test_early_stopping_counts_validations(tmp_path):
    stopper = keras.callbacks.EarlyStopping(patience=2, min_delta=100, restore_best_weights=True)
    model, seen = fresh_model("llama"), []
    watcher = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(model.get_weights()[0].copy())
    )
    options = TUNING | {"steps": 50, "eval_every": 2, "callbacks": [stopper, watcher]}
    keras_llm.finetune(model, [PROSE], tmp_path, **options)
    assert len(log_of(tmp_path, "step")) == 3 * 2  # the first validation, and two no better
    assert np.array_equal(tensors_of(tmp_path)["model.embed_tokens.weight"], seen[1])
    assert not np.array_equal(seen[1], seen[-1])


def test_a_callback_can_stop_a_run(tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            self.model.stop_training, self.seen = batch == 2, model.get_weights()[0].copy()

    model, stop = fresh_model("llama"), Stop()
    keras_llm.finetune(model, [PROSE], tmp_path, **TUNING | {"steps": 9, "callbacks": [stop]})
    assert len(log_of(tmp_path, "step")) == 3
    assert np.array_equal(tensors_of(tmp_path)["model.embed_tokens.weight"], stop.seen)


@pytest.mark.once
@pytest.mark.parametrize(
    "callback",
    [
        keras.callbacks.ReduceLROnPlateau(),
        keras.callbacks.EarlyStopping("accuracy"),
        keras.callbacks.EarlyStopping("val_perplexity"),
        keras.callbacks.SwapEMAWeights(),
        keras.callbacks.ModelCheckpoint("m.keras"),
        keras.callbacks.ModelCheckpoint(
            "m.weights.h5", save_best_only=True, save_weights_only=True
        ),
    ],
)
def test_a_callback_that_would_do_nothing_is_refused(callback, tmp_path):
    with pytest.raises(ValueError, match=type(callback).__name__):
        keras_llm.pretrain(CONFIG, [PROSE], tmp_path, callbacks=[callback], **RUN)


@pytest.mark.only_on("torch")
def test_a_base_model_tuned_on_chats_stops_at_the_end_of_its_turn(tmp_path):
    import transformers

    model, asked = fresh_model("llama"), [{"role": "user", "content": "hi"}]
    model.tokenizer.chat_template = (  # its turns end in a token that is not the end token
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<unk>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    options = TUNING | {"steps": 60, "context": 32, "learning_rate": 0.02, "eval_every": 60}
    keras_llm.finetune(model, [{"prompt": "hi", "completion": "yo"}], tmp_path, **options)
    assert model.chat(asked) == keras_llm.from_pretrained(tmp_path).chat(asked) == "yo"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    reply = judge(tmp_path).generate(prompt.input_ids, max_new_tokens=9)[0]
    assert tokenizer.decode(reply) == "user:hi<unk>assistant:yo<unk>"


@pytest.mark.further("jax")
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    class Spoil(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if batch == 11:
                self.model.trainable_weights[-1].assign(np.full(16, np.nan))

    with pytest.raises(FloatingPointError, match=r"nan at step 7.*step 4 is kept"):
        keras_llm.pretrain(CONFIG, [PROSE], tmp_path, callbacks=[Spoil()], **RUN)
    assert state.read_progress(tmp_path / "checkpoint/state.safetensors").step == 4
    assert all(np.isfinite(t).all() for t in tensors_of(tmp_path / "checkpoint").values())
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"learning_rate": -1}, "learning_rate is -1"),
        ({"lora_rank": 0}, "lora_rank is 0"),
        ({"context": 5000}, "context is 5000"),
        ({"rounds": 1}, "'rounds' is not a setting"),
        ({"epochs": 1, "steps": 1}, "steps or epochs"),
        ({"quantize": "q4"}, "quantize needs a lora_rank"),
        ({"columns": {"question": "prompt"}}, "Our name comes first"),
        ({"dtype": "float16"}, "dtype is"),
    ],
)
def test_bad_settings(options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        keras_llm.finetune(FIXTURES / "saved/v1/folder", [PROSE], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
