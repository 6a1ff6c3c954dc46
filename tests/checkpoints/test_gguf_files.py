"""Which file a name stands for, what its tokenizer does, and what is said of a bad one."""

import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import converted
import keras_llm
from keras_llm.checkpoints import tags
from keras_llm.checkpoints.gguf.vocabulary import splitting
from keras_llm.checkpoints.opening import open_checkpoint, open_source
from llama_cpp import SIZES, TEXTS, in_bytes, in_pieces, judged, llama_cpp, rewrite

pytestmark = pytest.mark.only_on("torch")
LLAMA = converted.FOLDER / "llama.gguf"
NAMES = (
    "m-Q4_K_M.gguf m-UD-Q4_K_XL.gguf m.IQ4_NL.gguf m-BF16.gguf m-f16.gguf mmproj-f16.gguf a.md "
    "Q8_0/m-Q8_0-00002-of-00002.gguf Q8_0/m-Q8_0-00001-of-00002.gguf a-Q6_K.gguf b-Q6_K.gguf"
).split()


@pytest.mark.parametrize(
    ("tag", "index"),
    [
        ("q4_k_m", 0),
        ("UD-Q4_K_XL", 1),
        ("Q4_K_XL", 1),
        ("IQ4_NL", 2),
        ("F16", 4),
        ("Q8_0", 8),
        ("b-Q6_K.gguf", 10),
    ],
)
def test_a_tag_chooses_one_file(tag, index):
    assert tags.tagged("a/b", NAMES, tag) == NAMES[index]


def test_a_hidden_file_or_an_importance_matrix_is_no_model():
    models = ["imatrix-Q4_K_M.gguf", "m-imatrix-IQ4_XS.gguf", "m.gguf"]
    assert tags.models_among([*models, "._m.gguf", "imatrix.gguf", "m.imatrix.gguf"]) == models


def test_a_tag_that_fits_none_or_several():
    with pytest.raises(FileNotFoundError, match=r"no file in Q4_K\. It has Q8_0, Q6_K, BF16"):
        tags.tagged("a/b", NAMES, "Q4_K")
    with pytest.raises(ValueError, match=r"several.*a/b:a-Q6_K\.gguf"):
        tags.tagged("a/b", NAMES, "Q6_K")


def written(pipeline, file):
    pipeline.add_special_tokens(["<|im_end|>", "<|end|>"])
    pipeline.add_tokens(["<think>"])
    templates = {"default": "{{ messages }}", "tool_use": "{{ messages }}{{ tools }}"}
    tokenizer = keras_llm.Tokenizer(pipeline, {"bos_token": "<s>", "eos_token": "</s>"}, templates)
    model = keras_llm.Llama(**SIZES | {"vocab_size": 800}, tokenizer=tokenizer)
    model.generation_config = {"do_sample": True, "temperature": 0.6, "top_k": 20}
    model.save_gguf(file)
    return file


@pytest.fixture(scope="module")
def of_bytes(tmp_path_factory):
    """Its merges run across words, so that every way to split a text gives other ids."""
    pipeline = in_bytes(ruled=True)
    pipeline.pre_tokenizer = in_bytes().pre_tokenizer
    return written(pipeline, tmp_path_factory.mktemp("bytes") / "m.gguf")


def check_ids(file):
    tokenizer = open_source(file).tokenizer()
    with llama_cpp(file) as post:
        for text in (*TEXTS, " a", "ABCdef/g\n\n", "漢字かな2024", "a<think> b<|im_end|> c</s>"):
            ids = post("tokenize", content=text, add_special=True)["tokens"]
            assert tokenizer.encode(text) == ids
            plain = text.partition("<")[0]
            assert tokenizer.decode(tokenizer.encode(plain), skip_special_tokens=True) == plain


@judged
@pytest.mark.parametrize("name", [rule.names.split()[0] for rule in splitting.RULES])
def test_each_rule_gives_llama_cpps_ids(name, of_bytes, tmp_path):
    changes = {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None}
    check_ids(rewrite(of_bytes, tmp_path / "m.gguf", changes))


@judged
@pytest.mark.parametrize("scheme", ["always", "never"])
def test_pieces_give_llama_cpps_ids(scheme, tmp_path):
    check_ids(written(in_pieces(scheme), tmp_path / "m.gguf"))


def test_templates_ends_and_sampling_come_from_the_file(of_bytes):
    model = keras_llm.from_pretrained(of_bytes)
    messages = [{"role": "user", "content": "a"}]
    assert model.tokenizer.apply_chat_template(messages, tools=[]).endswith("[]")
    assert model.generation_config == {"do_sample": True, "temperature": 0.6, "top_k": 20}
    ends = open_source(of_bytes).config().get("eos_token_id")
    assert model.tokenizer.decode(ends) == "</s><|im_end|><|end|>"


def without(name):
    return lambda found: {key: value for key, value in found.items() if key != name}


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"general.architecture": "rwkv7"}, dict, "'rwkv7' is not supported. These are: gpt2"),
        ({"general.architecture": "clip"}, dict, "vision or audio"),
        ({"general.type": "adapter"}, dict, "an adapter"),
        ({"llama.attention.causal": False}, dict, "llama.attention.causal is false"),
        ({"llama.block_count": 2**31 - 1}, dict, "llama.block_count is 2147483647"),
        ({"llama.block_count": 1}, dict, "holds blk.1.attn_k.bias, for which Llama has no place"),
        ({"llama.embedding_length": None}, dict, "llama.embedding_length is missing"),
        ({"llama.feed_forward_length": 2**24}, dict, "settings call for 1,6.* parameters"),
        ({"llama.feed_forward_length": 25}, dict, r"ffn_gate.weight.*\[24, 16\].*\[25, 16\]"),
        ({}, without("blk.1.ffn_norm.weight"), "missing the tensor blk.1.ffn_norm.weight"),
        ({"tokenizer.ggml.model": "t5", "tokenizer.ggml.tokens": ["a"]}, dict, 'model is "t5"'),
        (
            {
                "tokenizer.ggml.model": "gpt2",
                "tokenizer.ggml.tokens": ["a"],
                "tokenizer.ggml.pre": "kimi-k2",
            },
            dict,
            "'kimi-k2'",
        ),
    ],
)
def test_what_we_would_not_run_rightly_is_refused_by_name(changes, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=f"m.gguf.*{message}|{message}"):
        keras_llm.from_pretrained(rewrite(LLAMA, tmp_path / "m.gguf", changes, tensors))


def test_an_unknown_setting_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"llama\.attention\.novelty is not known"):
        open_source(rewrite(LLAMA, tmp_path / "m.gguf", {"llama.attention.novelty": 1})).config()


def header(tensors, count, *rest):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, count) + b"".join(rest)


KEY, HUGE = struct.pack("<Q", 1) + b"k", 2**60
BAD = {
    "empty": (b"", "not a GGUF file"),
    "a page": (b"<!DOCTYPE html>", "not a GGUF file"),
    "a pointer": (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    "big-endian": (b"GGUF" + struct.pack(">I", 3), "big-endian"),
    "cut in the header": (LLAMA.read_bytes()[:500], "truncated.*header runs past"),
    "cut in the tensors": (LLAMA.read_bytes()[:-100], "truncated.*tensors need"),
    "tensors": (header(HUGE, 0), "claims 1,152.* tensors"),
    "settings": (header(0, HUGE), "claims 1,152.* settings"),
    "a string": (header(0, 1, struct.pack("<Q", HUGE)), "header runs past"),
    "a list": (header(0, 1, KEY, struct.pack("<IIQ", 9, 8, HUGE)), "entries in a list"),
    "lists in lists": (header(0, 1, KEY, struct.pack("<IIQ", 9, 9, 1) * 9), "the type 9"),
    "axes": (header(1, 0, KEY, struct.pack("<I", 2**31)), "axes"),
    "a shape": (header(1, 0, KEY, struct.pack("<IQQIQ", 2, HUGE, HUGE, 0, 0)), "tensors need"),
    "a type": (header(1, 0, KEY, struct.pack("<IQIQ", 1, 32, 999, 0)), "type 999"),
}


@pytest.mark.parametrize(("content", "message"), BAD.values(), ids=BAD)
def test_a_damaged_file_gets_a_message_and_takes_no_memory(content, message, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(content)
    load = keras_llm.from_pretrained
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(file)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(name=st.sampled_from(list(converted.MODELS)), seed=st.integers(0, 2**32))
def test_a_header_with_any_bytes_changed_is_read_or_refused(name, seed, tmp_path_factory):
    content, random = (
        bytearray((converted.FOLDER / f"{name}.gguf").read_bytes()),
        np.random.default_rng(seed),
    )
    for place in random.integers(1500, size=random.integers(1, 3)):
        content[place] = random.choice([0, 1, 2, 6, 8, 127, 255])
    (file := tmp_path_factory.getbasetemp() / "changed.gguf").write_bytes(content)
    try:
        source = open_source(file)
        assert open_checkpoint(source, source.config()).dtypes()
    except ValueError as error:
        assert "changed.gguf" in str(error)
