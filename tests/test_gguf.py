"""GGUF files that we write, with llama.cpp as the judge."""

import contextlib
import json
import shutil
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import decoders, pre_tokenizers

import keras_llm
from benchmarks.clients import serving
from helpers import PROSE, SMOLLM2, assert_close, fresh_model, log_softmax, logits_of, published
from keras_llm.families.tiny import LLAMA3
from tiny import judged_logits, write_checkpoint

pytestmark = [pytest.mark.only_on("torch"), pytest.mark.filterwarnings("ignore:llama.cpp gives")]
SERVER = shutil.which("llama-server", path=Path(sys.prefix, "llama.cpp/bin"))
SERVER = SERVER or shutil.which("llama-server")
judged = pytest.mark.skipif(not SERVER, reason="Needs llama.cpp.")
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "num_hidden_layers": 2, "vocab_size": 320, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 4}
LINEAR |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 5}
GEMMA4 = {"global_head_dim": 64, "sliding_window": 5, "num_hidden_layers": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG = {"type": "longrope", "short_factor": [1.5] * 12, "long_factor": [3.0] * 12}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3},
    "mistral": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"rope_scaling": YARN, "max_position_embeddings": 256},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma": {},
    "gemma2": GEMMA | {"attn_logit_softcapping": 5.0},
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": GEMMA4
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 9.0},
    "gemma4_text with experts": GEMMA4
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2}
    | {"num_experts": 4, "moe_intermediate_size": 32, "attention_k_eq_v": True}
    | {"num_key_value_heads": 2, "num_global_key_value_heads": 1},
    "phi3": {"rope_scaling": LONG, "max_position_embeddings": 16384, "partial_rotary_factor": 0.75},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
}
IDS = np.random.default_rng(0).integers(3, 259, 12).tolist()
TEXTS = ["12345 and 3.14", "a  1   b \n\n\tc  ", "안녕하세요, 강물", "🐹🐹 ok", "He's THE miller'S"]


@contextlib.contextmanager
def llama_cpp(file):
    options = ("-c", 256, "-t", 1, "-np", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32")
    with serving(SERVER, "-m", file, *options, "--no-warmup") as address:

        def post(path, **body):
            headers = {"Content-Type": "application/json"}
            with urlopen(Request(f"{address}/{path}", json.dumps(body).encode(), headers)) as reply:
                return json.load(reply)

        yield post


def their_logprobs(post, ids):
    reply = post("completion", prompt=ids, n_predict=1, n_probs=320, grammar='root ::= "a"')
    found = {
        top["id"]: top["logprob"] for top in reply["completion_probabilities"][0]["top_logprobs"]
    }
    return [found[token] for token in range(320)]


def drawn(name, folder, **options):
    fields = {"model_type": name.split()[0], **SIZES, **MODELS[name]}
    write_checkpoint(folder, fields, std=0.1)
    model = keras_llm.from_pretrained(folder, **options)
    model.tokenizer = keras_llm.train_tokenizer([PROSE], vocab_size=300, verbose=False)
    return model


@judged
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_transformers_numbers(name, tmp_path, monkeypatch):
    gelu = torch.nn.functional.gelu

    def from_a_table(x, **options):
        """llama.cpp looks it up, from float16 to float16."""
        return gelu(x.half().float(), **options).half().float()

    monkeypatch.setattr(torch.nn.functional, "gelu", from_a_table)
    drawn(name, tmp_path).save_gguf(file := tmp_path / "나의 model.gguf")
    expected = log_softmax(judged_logits(tmp_path, np.array([IDS]))[0, -1])
    with llama_cpp(file) as post:
        # One value that falls to the table's next entry moves a Gemma by up to 2e-3.
        assert_close(their_logprobs(post, IDS), expected, 5e-3 if "gemma" in name else 1e-3)


def tensors_in(file):
    tensors = gguf.GGUFReader(file).tensors
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


@pytest.mark.parametrize(("format", "kind"), [("bf16", "BF16"), ("q8", "Q8_0"), ("q4", "Q4_0")])
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text"])
def test_a_packed_file_holds_the_packed_models_weights(name, format, kind, tmp_path):
    """Whether it is packed as it is written, or was before."""
    drawn(name, tmp_path).save_gguf(tmp_path / "now.gguf", quantize=format)
    (packed := drawn(name, tmp_path, quantize=format)).save_gguf(tmp_path / "before.gguf")
    packed.save_pretrained(tmp_path / "unpacked")
    keras_llm.from_pretrained(tmp_path / "unpacked").save_gguf(tmp_path / "floats.gguf")
    now, before, floats = (tensors_in(tmp_path / f"{n}.gguf") for n in ("now", "before", "floats"))
    assert now["blk.0.ffn_up.weight" if name == "llama" else "blk.0.ssm_out.weight"][0] == kind
    for tensor, (_, expected) in floats.items():
        assert now[tensor][0] == before[tensor][0]
        assert_close(np.stack([now[tensor][1], before[tensor][1]]), np.stack([expected] * 2), 0)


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


def trained(splits, alphabet=(), **options):
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    pipeline.pre_tokenizer, pipeline.decoder = splits, decoders.ByteLevel()
    given = {"special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, initial_alphabet=[*alphabet], **given)
    pipeline.train_from_iterator([PROSE, *TEXTS[:3] * 2], trainer)
    return pipeline


def in_bytes(*splits, **options):
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not options.pop("ruled", 0))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return trained(pre_tokenizers.Sequence([*splits, last]), alphabet, **options)


def by_pattern(digits, **options):
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return in_bytes(split, ruled=True, **options)


def in_pieces(scheme):
    splits = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    described = json.loads(trained(splits, unk_token="<unk>").to_str())
    vocab, described["model"]["byte_fallback"] = described["model"]["vocab"], True
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    pipeline = tokenizers.Tokenizer.from_str(json.dumps(described))
    pipeline.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return pipeline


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
    with llama_cpp(tmp_path / "m.gguf") as post:
        for text in (*TEXTS, PROSE, "The river</s>rose<s>"):
            assert post("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(
                text
            )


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
        (lambda: fresh_model("gpt2"), "GPT2 cannot be written"),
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
