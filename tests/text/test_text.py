import json
import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from helpers import HELLO, edit_json
from keras_llm import Tokenizer
from keras_llm.text.streaming import TextStream
from tiny import FIXTURES

pytestmark = pytest.mark.once
TEXTS = [
    "def f(x):\n\treturn  x + 12345\n\n\n  7",
    " leading and trailing  ",
    "대한민국의 수도는 서울 🙂 cafe\u0301 I'LL",
    "<|im_start|>user\nhi<|im_end|> there</s> again<|padding|><mask>",
    "",
]


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """vocab.json and merges.txt, with added tokens in tokenizer_config.json as Qwen has them."""
    folder, trainer = tmp_path_factory.mktemp("bpe"), tokenizers.ByteLevelBPETokenizer()
    trainer.train_from_iterator(TEXTS * 2, vocab_size=300, show_progress=False)
    trainer.save_model(str(folder))
    size = trainer.get_vocab_size()
    names = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    added = {
        size + i: {"content": n, "special": True, "normalized": False} for i, n in enumerate(names)
    }
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """A tokenizer.json laid out as Llama 2's."""
    folder, d = tmp_path_factory.mktemp("llama"), tokenizers.decoders
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "▁a"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    pipeline.add_special_tokens(pieces[:3])
    n = tokenizers.normalizers
    pipeline.normalizer = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")])
    pipeline.decoder = d.Sequence(
        [d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)]
    )
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    pipeline.enable_truncation(4)
    pipeline.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def assert_ids_equal_transformers(folder):
    import transformers

    ours, theirs = Tokenizer.from_folder(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ours.save(folder / "saved")
    again = Tokenizer.from_folder(folder / "saved")
    theirs_again = transformers.AutoTokenizer.from_pretrained(folder / "saved")
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert ours.encode(text) == again.encode(text) == theirs_again(text).input_ids == ids
        assert ours.decode(ids, True) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    "kind", ["Qwen2Tokenizer", "Qwen3_5Tokenizer", "GPT2Tokenizer", "GPTNeoXTokenizer"]
)
def test_vocab_and_merges(byte_level, kind, tmp_path):
    shutil.copytree(byte_level, tmp_path, dirs_exist_ok=True)
    if kind == "Qwen3_5Tokenizer":  # transformers reads this class from tokenizer.json only
        Tokenizer.from_folder(tmp_path)._codec.pipeline.save(str(tmp_path / "tokenizer.json"))
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("Qwen2Tokenizer", kind))
    assert_ids_equal_transformers(tmp_path)


def declare(folder, model_type, kind):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=kind)


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        *((name, "LlamaTokenizer") for name in ("llama", "mistral", "phi3")),
        *((name, "GemmaTokenizer") for name in ("gemma3n", "gemma4_unified")),
        *((name, None) for name in ("gemma3n_text", "gemma4_unified_text")),
    ],
)
def test_sentencepiece_style(byte_fallback, model_type, kind, tmp_path):
    shutil.copytree(byte_fallback, tmp_path, dirs_exist_ok=True)
    declare(tmp_path, model_type, kind)
    assert_ids_equal_transformers(tmp_path)


MODEL_TYPES = {
    "GPT2Tokenizer": "phi3 olmo2 olmo3 granite granitemoehybrid exaone4 hyperclovax",
    "GPTNeoXTokenizer": "gpt_neox",
    "Qwen2Tokenizer": "qwen2_moe qwen3_next",
    "PreTrainedTokenizer": "glm4 glm4_moe glm4_moe_lite llama4",
    "PreTrainedTokenizerFast": "gpt_oss lfm2 lfm2_moe nemotron_h llama4_text mistral4",
    None: "gpt_neox qwen3_next exaone4 qwen4 qwen4_moe_text",
}


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [(name, kind) for kind, names in MODEL_TYPES.items() for name in names.split()],
)
def test_the_file_or_the_class_decides_by_model_type(byte_level, model_type, kind, tmp_path):
    import transformers

    if Version(transformers.__version__) < Version("5.17"):  # 5.15 keeps a GPT-NeoX file's BOS
        pytest.skip("This transformers differs.")
    Tokenizer.from_folder(byte_level).save(tmp_path)
    pipeline = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    pipeline.normalizer = tokenizers.normalizers.Lowercase()  # as no class has it
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", pipeline.token_to_id("<|im_start|>"))]
    )
    pipeline.save(str(tmp_path / "tokenizer.json"))
    declare(tmp_path, model_type, kind)
    assert_ids_equal_transformers(tmp_path)


def test_merges_with_a_bom_crlf_and_blank_lines(byte_level, tmp_path):
    shutil.copytree(byte_level, tmp_path, dirs_exist_ok=True)
    merges = tmp_path / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n\r\n"))
    text = "".join(TEXTS)
    assert Tokenizer.from_folder(tmp_path).encode(text) == Tokenizer.from_folder(byte_level).encode(
        text
    )


def test_exactly_one_bos(byte_fallback):
    tokenizer = Tokenizer.from_folder(byte_fallback)
    assert tokenizer.encode("a").count(1) == tokenizer.encode("<s>a").count(1) == 1


@pytest.fixture(scope="module", params=["byte_level", "byte_fallback"])
def tokenizer(request):
    return Tokenizer.from_folder(request.getfixturevalue(request.param))


PHRASES = st.text("a 서울🙂\n", max_size=12)


@given(
    prompt=PHRASES,
    text=PHRASES,
    stops=st.lists(st.text("a 서", min_size=1, max_size=3), max_size=2),
)
def test_pieces_join_to_the_whole_text_up_to_a_stop(tokenizer, prompt, text, stops):
    before = tokenizer.encode("x" + prompt)
    new = tokenizer.encode(text, add_special_tokens=False)
    whole = tokenizer.decode(before + new, True)[len(tokenizer.decode(before, True)) :]
    stream, pieces = TextStream(tokenizer, stops, before), []
    for token in new:
        if not stream.stopped:
            pieces.append(stream.push(token))
    joined = "".join(pieces) + stream.finish()
    assert whole.startswith(joined) and not any(stop in joined for stop in stops)
    assert whole.startswith(joined + stream.stopped) if stream.stopped else joined == whole
    assert (stream.stopped in stops) == any(stop in whole for stop in stops)


def rendered(template, messages=HELLO, **variables):
    tokenizer = Tokenizer.from_folder(FIXTURES / "tokenizer")
    tokenizer.chat_template = template
    return tokenizer.apply_chat_template(messages, **variables)


def test_templates_render_as_in_transformers():
    import transformers

    template = (
        "{{ bos_token }}\n  {% for m in messages %}\n{% if loop.index > 1 %}{% break %}{% endif %}"
        "{% generation %}{{ m | tojson }}{% endgeneration %}\n{% endfor %}\n"
        "{{ strftime_now('%Y') }}{{ tools is none }}{{ '-' * 3 }}{{ extra }}"
    )
    messages = [{"role": "user", "content": "<서울> {{ 1 + 1 }}"}] * 2
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(FIXTURES / "tokenizer")
    expected = theirs.apply_chat_template(messages, chat_template=template, tokenize=False, extra=5)
    assert rendered(template, messages, extra=5) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__ }}",
        "{{ raise_exception.__globals__ }}",
        "{{ messages.append(1) }}",
        "{% include 'tokenizer.json' %}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ raise_exception('roles must alternate') }}",
        "{% if %}",
    ],
)
def test_a_template_cannot_reach_python(template):
    with pytest.raises(ValueError, match="chat template"):
        rendered(template)


def test_the_template_file_wins(tmp_path):
    shutil.copytree(FIXTURES / "tokenizer", tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("from the file")
    assert Tokenizer.from_folder(tmp_path).apply_chat_template(HELLO) == "from the file"


def test_tokens_that_only_the_settings_declare(tmp_path):
    shutil.copytree(FIXTURES / "tokenizer", tmp_path, dirs_exist_ok=True)
    declared = {"96": {"content": "<|im_start|>", "special": True, "normalized": False}}
    settings = {"added_tokens_decoder": declared, "additional_special_tokens": ["<|im_end|>"]}
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    assert_ids_equal_transformers(tmp_path)


def test_named_templates_are_chosen_and_saved_as_in_transformers(tmp_path):
    import transformers

    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(FIXTURES / "tokenizer")
    theirs.chat_template = {"default": "plain", "tool_use": "{{ tools[0].name }}", "rag": "found"}
    theirs.save_pretrained(tmp_path / "theirs")
    (ours := Tokenizer.from_folder(tmp_path / "theirs")).save(tmp_path / "ours")
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")
    for options in ({}, {"tools": [{"name": "tide"}]}, {"chat_template": "rag"}):
        expected = theirs.apply_chat_template(HELLO, tokenize=False, **options)
        assert ours.apply_chat_template(HELLO, **options) == expected
        assert again.apply_chat_template(HELLO, tokenize=False, **options) == expected


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ m.content | trim }}"])
def test_a_final_message_is_continued_as_in_transformers(content):
    import transformers

    template = f"{{% for m in messages %}}{{{{ m.role }}}}: {content}</s>{{% endfor %}}"
    messages = [*HELLO, {"role": "assistant", "content": "hi "}]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(FIXTURES / "tokenizer")
    options = {"continue_final_message": True, "tokenize": False}
    expected = theirs.apply_chat_template(messages, chat_template=template, **options)
    assert rendered(template, messages, **options) == expected


def test_a_stop_string_may_be_a_special_token_and_markers_may_be_shown(byte_level):
    def streamed(**options):
        stream = TextStream(tokenizer, **options)
        ids = tokenizer.encode("a<|im_start|>b<|im_end|>c")
        return "".join(stream.push(token) for token in ids if not stream.stopped) + stream.finish()

    tokenizer = Tokenizer.from_folder(byte_level)
    assert streamed() == "abc"
    assert streamed(stop=["<|im_end|>"]) == "ab"
    assert streamed(shown=tokenizer.encode("<|im_start|>")) == "a<|im_start|>bc"


@pytest.mark.parametrize(
    "settings",
    [
        {"extra_special_tokens": {"a_token": "there"}, "additional_special_tokens": ["<|im_end|>"]},
        {"added_tokens_decoder": {"2": {"content": "</s>", "special": True, "rstrip": True}}},
        {"eos_token": {"__type": "AddedToken", "content": "<|im_end|>", "rstrip": True}},
        {"additional_special_tokens": ["<|im_end|>"]},
    ],
)
def test_tokens_declared_in_several_places(settings, tmp_path):
    shutil.copytree(FIXTURES / "tokenizer", tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    (tmp_path / "special_tokens_map.json").write_text('{"additional_special_tokens": ["again"]}')
    assert_ids_equal_transformers(tmp_path)


def test_split_special_tokens_applies_to_plain_text_and_not_to_the_template(byte_level, tmp_path):
    shutil.copytree(byte_level, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", split_special_tokens=True)
    assert_ids_equal_transformers(tmp_path)
    options = {"chat_template": "{{ '<|im_end|>' if messages }}", "tokenize": True}
    ids = Tokenizer.from_folder(tmp_path).apply_chat_template(HELLO, **options)
    assert ids == Tokenizer.from_folder(byte_level).encode("<|im_end|>")


def test_a_variable_or_a_tool_that_would_be_lost_is_named():
    tokenizer = Tokenizer.from_folder(FIXTURES / "tokenizer")
    with pytest.warns(UserWarning, match="enable_thinkng"):
        tokenizer.apply_chat_template(HELLO, enable_thinkng=False)
    with pytest.raises(TypeError, match="JSON schemas"):
        tokenizer.apply_chat_template(HELLO, tools=[print])
    with pytest.raises(ValueError, match=r"'tool_use'.*'default'"):
        tokenizer.apply_chat_template(HELLO, chat_template="tool_use")


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ bos_token + m.content }}",
        "{% if m.content is string %}{{ m.content }}{% endif %}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ],
)
def test_parts_of_text_render_as_their_string_does(content):
    template = f"{{% for m in messages %}}{content};{{% endfor %}}"
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    for given_as in ("Hi", parts):
        text = rendered(template, [{"role": "user", "content": given_as}])
        assert text.removeprefix("<s>") == "Hi;"


def test_a_masked_label_is_no_token():
    with pytest.raises(ValueError, match="-100 is no token id"):
        Tokenizer.from_folder(FIXTURES / "tokenizer").decode([5, -100])
