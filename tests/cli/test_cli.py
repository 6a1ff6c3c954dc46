import json
import shlex

import keras
import numpy as np
import pytest

import keras_llm
from helpers import (
    HELLO,
    PROSE,
    checkpoint,
    copy_of,
    edit_tensors,
    every_family,
    run,
    shared_model,
    tensors_of,
)
from keras_llm.generation.calls import Call
from llama_cpp import SIZES
from tiny import FIXTURES

ROOT = FIXTURES.parents[1]
BRIEF = ("--max-new-tokens", 8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    shared_model("llama").save_pretrained(path)
    return path


def test_generate(command, folder):
    flags = ("--temperature", 0.9, "--top-k", 9, "--seed", 3, "--stop-token-ids", "")
    code, out, err = command("generate", folder, "ab", *BRIEF, *flags)
    options = {"temperature": 0.9, "top_k": 9, "seed": 3, "stop_token_ids": []}
    assert (code, out) == (
        0,
        shared_model("llama").generate("ab", max_new_tokens=8, **options) + "\n",
    )
    assert keras.config.backend() in err


@pytest.mark.only_on("torch")
def test_constraints_penalties_and_drafts(command, folder, tmp_path):
    def said(*flags):
        code, out, err = command("generate", folder, "ab", *flags)
        assert code == 0, err
        return out.removesuffix("\n")

    schema = '{"enum": [[1, 2]]}'
    (file := tmp_path / "나의 schema.json").write_text(schema + "\r\n", encoding="utf-8-sig")
    assert said("--json-schema", schema) == said("--json-schema", file) == "[1, 2]"
    assert said("--choices", "x,y", "--choices", "z") in ("x,y", "z")
    assert said("--regex", "[0-9]{4}").isdigit()
    assert said(*BRIEF, "--draft", "ngram") == said(*BRIEF, "--draft", folder) == said(*BRIEF)
    options = {"frequency_penalty": 0.5, "logit_bias": {2: 9, 7: 4}, "min_new_tokens": 5}
    flags = "--frequency-penalty 0.5 --logit-bias 2=9 --logit-bias 7=4 --min-new-tokens 5"
    assert said(*flags.split()) == shared_model("llama").generate("ab", **options)


@pytest.mark.once
@pytest.mark.parametrize(
    ("file", "dtype", "flags", "used"),
    [
        ("folder", "bfloat16", (), "bf16"),
        ("m.keras", "bfloat16", (), "bf16"),
        ("folder", "float16", (), "float32"),
        ("folder", "bfloat16", ("--dtype", "float32"), "float32"),
        ("folder", "float16", ("--quantize", "q4"), "q4"),
    ],
)
def test_generate_packs_where_that_loses_nothing(
    command, folder, file, dtype, flags, used, tmp_path
):
    assert (
        command("convert", folder, tmp_path / file, *["--dtype", dtype] * (dtype != "bfloat16"))[0]
        == 0
    )
    code, _, err = command("generate", tmp_path / file, "ab", "--max-new-tokens", 1, *flags)
    assert code == 0 and f"parameters in {used}," in err


@pytest.mark.once
def test_chat_remembers_and_ctrl_c_stops_only_the_reply(command, folder, monkeypatch):
    prompts, pieces = [], Call.pieces

    def interrupted_once(call):
        prompts.append(call.prompts[0].ids.tolist())
        for *rest, piece in pieces(call):
            yield *rest, piece
            if piece.parts and len(prompts) == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(Call, "pieces", interrupted_once)
    flags = ("--template-variable", "enable_thinking=false")
    code, out, err = command("chat", folder, *BRIEF, *flags, stdin="one\n\ntwo\n/new\nhi there\n")
    first, _, third = out.splitlines()
    assert code == 0 and "[stopped]" in err
    turns = [("user", "one"), ("assistant", first), ("user", "two")]
    messages = [{"role": role, "content": content} for role, content in turns]
    write = shared_model("llama").tokenizer.apply_chat_template
    assert prompts[1] == write(messages, tokenize=True, enable_thinking=False)
    assert third == shared_model("llama").chat(HELLO, max_new_tokens=8, enable_thinking=False)


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "/no/such/folder", "a"), "does not exist"),
        (("generate", "/no/such/folder", "a", "--top-p", 7), "top_p is 7"),
        (("generate", checkpoint("llama"), "a"), "no tokenizer"),
        (("chat", checkpoint("llama"), "--template-variable", "x"), "NAME=VALUE"),
        (("convert", checkpoint("llama"), checkpoint("qwen3")), "--overwrite"),
        (("convert", checkpoint("llama"), "m.onnx"), "not a format"),
        (("convert", checkpoint("llama"), "m.keras", "--quantize", "q8"), "NAME.gguf"),
        (("verify", checkpoint("llama"), "--reference", __file__), "not a file of reference"),
        (
            ("verify", checkpoint("llama"), "--reference", FIXTURES / "logits/gemma4.safetensors"),
            "another model",
        ),
    ],
)
def test_a_mistake_is_one_message(command, arguments, message):
    code, out, err = command(*arguments)
    assert (code, out) == (1, "")
    assert message in err.splitlines()[-1] and err.count("error:") == 1


@pytest.mark.only_on("torch")
def test_a_dry_run_shows_what_is_learned_and_writes_nothing(command, folder, tmp_path):
    (data := tmp_path / "a.csv").write_text("q;a\nhi;yo\nwho;me\n")
    flags = ("--data", data, "--columns", "prompt=q,completion=a", "--epochs", 12, "--dry-run")
    code, out, err = command("finetune", folder, *flags, "--output", tmp_path / "out")
    assert code == 0, err
    assert "user: hi</s>assistant:⟦yo</s>⟧" in out.replace("⟦ ", "⟦")
    for part in ("2 examples", "3 steps of 8", "median", "Memory in float32: about"):
        assert part in out
    assert not (tmp_path / "out").exists()


@pytest.mark.only_on("torch")
def test_a_dry_run_takes_an_adapter_in_the_home_folder(command, folder, tmp_path, monkeypatch):
    (model := keras_llm.from_pretrained(folder)).enable_lora(2)
    model.save_adapter(tmp_path / "adapter")
    (data := tmp_path / "a.csv").write_text("prompt,completion\nhi,yo\n")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    flags = "--data", data, "--output", tmp_path / "out", "--dry-run"
    code, out, err = command("finetune", "~/adapter", *flags)
    assert code == 0 and "1 example" in out, err


@pytest.mark.once
def test_a_preview_needs_no_keras():
    result = run("-c", "import sys, keras_llm.export.preview; print('keras' in sys.modules)")
    assert result.stdout.split() == ["False"], result.stderr


@pytest.mark.once
@pytest.mark.parametrize("name", ["m.GGUF", "m.Keras", "m.safetensors", "m.h5"])
def test_convert_makes_no_folder_with_a_files_name(command, folder, tmp_path, name):
    code, _, err = command("convert", folder, tmp_path / name)
    assert code == 1 and "not a format to convert to" in err


@pytest.mark.only_on("torch")
def test_dpo_with_a_validation_file_and_patience_then_evaluate(command, folder, tmp_path):
    (data := tmp_path / "a.csv").write_text("prompt,chosen,rejected\nhi,yo,no\n")
    (held := tmp_path / "b.csv").write_text("prompt,chosen,rejected\nhi,no,yo\n")
    flags = ("--validation", held, "--patience", 2, "--eval-every", 1, "--learning-rate", 1e-3)
    flags += ("--lora-rank", 2, "--lora-targets", "q_proj,v_proj", "--warmup-steps", 0)
    code, out, err = command("dpo", folder, "--data", data, "--output", tmp_path / "out", *flags)
    assert (code, "validation accuracy 0%" in out) == (0, True), err
    assert len((tmp_path / "out/log.csv").read_text().splitlines()) == 1 + 3

    flags = ("--data", data, "--columns", "text=prompt", "--json")
    code, out, err = command("evaluate", tmp_path / "out", "--against", folder, *flags)
    assert code == 0, err
    assert json.loads(out)["kl_divergence"] > 0
    assert json.loads(out)["tokens"] == 3


def test_convert_both_ways(command, folder, tmp_path):
    assert command("convert", folder, tmp_path / "m.keras")[0] == 0
    assert command("convert", tmp_path / "m.keras", tmp_path / "back")[0] == 0
    for file in folder.iterdir():
        assert (tmp_path / "back" / file.name).read_bytes() == file.read_bytes(), file.name
    assert command("convert", tmp_path / "m.keras", tmp_path / "wide", "--dtype", "float32")[0] == 0
    for name, tensor in tensors_of(tmp_path / "wide").items():
        assert tensor.dtype == "float32" and np.array_equal(tensor, tensors_of(folder)[name])


@pytest.mark.only_on("torch")  # eager calls are quickest on Torch
@every_family
def test_verify_passes_every_family_block_by_block(command, name):
    recorded = FIXTURES / "logits" / f"{name}.safetensors"
    code, out, _ = command("verify", checkpoint(name), "--reference", recorded)
    assert code == 0 and "block 1" in out and "Agrees" in out


def test_verify_finds_a_planted_weight(command, tmp_path):
    name = "model.layers.1.self_attn.o_proj.weight"
    edit_tensors(
        copy_of("llama", tmp_path), {name: tensors_of(tmp_path)[name].astype("float32") * 1.01}
    )
    code, out, _ = command("verify", tmp_path, "--reference", FIXTURES / "logits/llama.safetensors")
    assert code == 1 and "first at block 1" in out


@pytest.mark.once
def test_verify_finds_a_planted_bug_live(command, monkeypatch):
    assert command("verify", checkpoint("qwen2"))[0] == 0
    from keras_llm.layers import attention

    mask = attention.causal_mask  # only block 1 has a window
    monkeypatch.setattr(
        attention,
        "causal_mask",
        lambda q, k, window, *rest: mask(q, k, window and window + 1, *rest),
    )
    code, out, _ = command("verify", checkpoint("qwen2"))
    assert code == 1 and "first at block 1" in out


@pytest.mark.once
@pytest.mark.slow
@pytest.mark.thorough
def test_the_converter_scripts(command, folder, tmp_path):
    for script, *arguments in (
        ("hf_to_keras", folder, tmp_path / "m.keras"),
        ("keras_to_hf", tmp_path / "m.keras", tmp_path / "back"),
        ("record_reference_logits", folder, tmp_path / "logits.safetensors"),
    ):
        result = run(ROOT / "converters" / f"{script}.py", *arguments)
        assert result.returncode == 0, result.stderr
    assert (
        command("verify", tmp_path / "back", "--reference", tmp_path / "logits.safetensors")[0] == 0
    )


@pytest.mark.slow
@pytest.mark.only_on("torch")
def test_from_a_text_file_to_a_chat_model(tmp_path):
    (tmp_path / "글 모음.txt").write_text(PROSE * 4, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "chats.jsonl").write_text('{"prompt": "hi", "completion": "The river."}\n')
    commands = [
        "train-tokenizer --data '글 모음.txt' --output tokens --vocab-size 300",
        "pretrain hamster-1m --data '글 모음.txt' --tokenizer tokens --output base --steps 2",
        "finetune base --data chats.jsonl --output chat --steps 30 --learning-rate 3e-3",
    ]
    for command in commands:
        result = run("-m", "keras_llm", *shlex.split(command), cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    model = keras_llm.from_pretrained(tmp_path / "chat")
    assert model.chat([{"role": "user", "content": "hi"}]) == "The river."


@pytest.mark.only_on("torch")
def test_redirected_text_is_utf8_whatever_the_code_page(tmp_path):
    tokenizer = keras_llm.train_tokenizer(["a"], vocab_size=259)
    keras_llm.Llama(**SIZES | {"vocab_size": 259}, tokenizer=tokenizer).save_pretrained(tmp_path)
    program = (
        "import sys; sys.stdout.reconfigure(encoding='cp1252'); import keras_llm.cli as c; c.main()"
    )
    done = run("-c", program, "generate", tmp_path, "a", "--regex", "안녕")
    assert "안녕" in done.stdout, done.stderr
