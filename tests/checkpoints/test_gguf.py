"""GGUF files that we write, with llama.cpp as the judge."""

import gguf
import numpy as np
import pytest
import torch
from tokenizers import pre_tokenizers

import keras_llm
from helpers import PROSE, SMOLLM2, assert_close, fresh_model, log_softmax, logits_of, published
from keras_llm.families.tiny import LLAMA3
from llama_cpp import (
    EXPERTS,
    MODELS,
    SIZES,
    TEXTS,
    by_pattern,
    drawn,
    in_bytes,
    in_pieces,
    judged,
    llama_cpp,
    tensors_in,
    their_logprobs,
)
from tiny import judged_logits

pytestmark = [
    pytest.mark.only_on("torch"),
    pytest.mark.filterwarnings("ignore:.*has no field"),
]
IDS = np.random.default_rng(0).integers(3, 259, 12).tolist()


@judged
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_transformers_numbers(name, tmp_path, monkeypatch):
    drawn(name, tmp_path).save_gguf(file := tmp_path / "나의 model.gguf")
    assert_close(logits_of(keras_llm.from_pretrained(file), [IDS]), judged_logits(tmp_path, [IDS]))
    gelu = torch.nn.functional.gelu

    def from_a_table(x, **_):
        """llama.cpp looks it up, from float16 to float16."""
        return gelu(x.half().float(), approximate="tanh").half().float()

    monkeypatch.setattr(torch.nn.functional, "gelu", from_a_table)
    expected = log_softmax(judged_logits(tmp_path, np.array([IDS]))[0, -1])
    with llama_cpp(file) as post:
        # One value that falls to the table's next entry moves a Gemma by up to 2e-3.
        assert_close(their_logprobs(post, IDS), expected, 5e-3 if "gemma" in name else 1e-3)


@pytest.mark.parametrize(
    ("format", "kind"), [("bf16", "BF16"), ("q8", "Q8_0"), ("q4_0", "Q4_0"), ("q4", "Q4_K")]
)
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text"])
def test_a_quantized_file_holds_the_quantized_models_weights(name, format, kind, tmp_path):
    """Whether it is quantized as it is written, or was before."""
    sizes = {"hidden_size": 256, "linear_value_head_dim": 64} if format == "q4" else {}
    drawn(name, tmp_path, sizes).save_gguf(tmp_path / "now.gguf", quantize=format)
    (quantized := drawn(name, tmp_path, sizes, quantize=format)).save_gguf(tmp_path / "before.gguf")
    quantized.save_pretrained(tmp_path / "dequantized")
    keras_llm.from_pretrained(tmp_path / "dequantized").save_gguf(tmp_path / "floats.gguf")
    now, before, floats = (tensors_in(tmp_path / f"{n}.gguf") for n in ("now", "before", "floats"))
    assert now["blk.0.ffn_up.weight" if name == "llama" else "blk.0.attn_qkv.weight"][0] == kind
    assert name == "llama" or before["blk.0.ssm_out.weight"][0] == kind.replace("Q4_K", "Q5_0")
    for tensor, (_, expected) in floats.items():
        assert now[tensor][0] == before[tensor][0]
        assert_close(np.stack([now[tensor][1], before[tensor][1]]), np.stack([expected] * 2), 0)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e12])
def test_a_damaged_weight_is_not_rounded_into_a_file(value, tmp_path):
    model = drawn("llama", tmp_path, {"hidden_size": 256})
    kernel = model._decoder.weight("layers.0.mlp.gate_up_proj.kernel")
    kernel.assign(np.pad(np.float32([[value]]), [(0, size - 1) for size in kernel.shape]))
    with pytest.raises(ValueError, match="too large for q4_k"):
        model.save_gguf(tmp_path / "m.gguf", quantize="q4")
    assert not (tmp_path / "m.gguf").exists()


@judged
def test_an_adapter_is_merged(tmp_path):
    (model := drawn("qwen3", tmp_path)).enable_lora(2, seed=0)
    before = logits_of(model, [IDS])[0, -1]
    for weight in model.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(0, 0.1, weight.shape))
    model.save_gguf(tmp_path / "m.gguf")
    after = logits_of(model, [IDS])[0, -1]
    assert np.abs(after - before).max() > 0.1
    with llama_cpp(tmp_path / "m.gguf") as post:
        assert_close(their_logprobs(post, IDS), log_softmax(after), 1e-3)


@judged
@pytest.mark.parametrize(
    ("rule", "make"),
    [
        ("gpt-2", in_bytes),
        ("smollm", lambda: in_bytes(pre_tokenizers.Digits(individual_digits=True))),
        ("qwen2", lambda: by_pattern(r"\p{N}")),
        ("llama-bpe", lambda: by_pattern(r"\p{N}{1,3}", ignore_merges=True)),
        ("default", lambda: in_pieces("always")),
        ("default", lambda: in_pieces("never")),
    ],
)
def test_llama_cpp_gives_our_token_ids(rule, make, tmp_path):
    tokenizer = keras_llm.Tokenizer(make(), {"bos_token": "<s>", "eos_token": "</s>"}, None)
    keras_llm.Llama(**SIZES | {"vocab_size": 800}, tokenizer=tokenizer).save_gguf(
        tmp_path / "m.gguf"
    )
    assert gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.pre"].contents() == rule
    read = keras_llm.from_pretrained(tmp_path / "m.gguf").tokenizer
    with llama_cpp(tmp_path / "m.gguf") as post:
        for text in (*TEXTS, PROSE, "The river</s>rose<s>"):
            ids = post("tokenize", content=text, add_special=True)["tokens"]
            assert tokenizer.encode(text) == ids == read.encode(text)


@judged
@pytest.mark.slow
def test_smollm2_chats_alike(tmp_path):
    model, messages = published(SMOLLM2), [{"role": "user", "content": "Name one ocean."}]
    model.save_gguf(tmp_path / "m.gguf")
    with llama_cpp(tmp_path / "m.gguf") as post:
        for text in TEXTS:
            assert post("tokenize", content=text)["tokens"] == model.tokenizer.encode(text)
        reply = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=8)
    assert reply["choices"][0]["message"]["content"] == model.chat(messages, max_new_tokens=8)
    (tmp_path / "m.gguf").unlink()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fresh_model("gemma3n"), "Gemma3n cannot be written"),
        (lambda: keras_llm.Llama(**SIZES, hidden_act="relu"), "activation is relu"),
        (lambda: keras_llm.Gemma2(**SIZES), r"scale is 0\.0625"),
        (lambda: keras_llm.Qwen3MoE(**SIZES, **EXPERTS), "normalize is False"),
        (lambda: keras_llm.Qwen3(**SIZES, attention_bias=True), "qkv_bias is True"),
        (
            lambda: keras_llm.Llama(**SIZES, rope_scaling={"type": "dynamic", "factor": 2}),
            "dynamic",
        ),
        (lambda: keras_llm.Qwen3(**SIZES, rope_scaling=LLAMA3), "llama3"),
        (lambda: fresh_model("llama", quantize="q4"), "second time"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        make().save_gguf(tmp_path / "m.gguf", quantize="q8")
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_with_an_unknown_rule_is_refused(tmp_path):
    tokenizer = keras_llm.Tokenizer(by_pattern(r"\p{N}{2}"), {}, None)
    with pytest.raises(ValueError, match="no name for the way"):
        keras_llm.Llama(**SIZES | {"vocab_size": 800}, tokenizer=tokenizer).save_gguf(
            tmp_path / "m.gguf"
        )
