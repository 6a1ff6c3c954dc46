"""Training data, from files to rows of tokens."""

import json
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_llm
from helpers import PROSE
from keras_llm.data.corpus import Corpus, RowFormat
from keras_llm.text.codec import Codec
from keras_llm.training.batches import Split
from keras_llm.training.settings import read_settings

pytestmark = pytest.mark.once

CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "안녕 🙂"},
    {"role": "assistant", "content": "네, 안녕하세요"},
]
ROWS = [{"messages": CHAT}, {"prompt": "one", "completion": "two"}, {"text": "plain\n\ntext"}]


@pytest.fixture
def tokenizer():
    return keras_llm.train_tokenizer([PROSE, {"messages": CHAT}], vocab_size=330)


@pytest.fixture
def corpus(tokenizer, tmp_path):
    def make(data, length=200, packed=False, replies_only=True):
        return Corpus(
            data, tokenizer, RowFormat(length, 330, packed, replies_only), tmp_path / "tokens"
        )

    return make


def learned(tokenizer, example):
    (row,) = example
    return tokenizer.decode(row[row >= 0])


def test_a_trained_tokenizer_spells_anything_as_transformers_does(tmp_path):
    import transformers

    ours = keras_llm.train_tokenizer([PROSE], tmp_path, vocab_size=300)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (len(theirs), theirs.pad_token_id, theirs.eos_token) == (300, 0, "<|im_end|>")
    text = ours.apply_chat_template(CHAT[3:4])
    assert text == "<|im_start|>user\n안녕 🙂<|im_end|>\n<|im_start|>assistant\n"
    assert (
        ours.encode(text)
        == theirs.apply_chat_template(CHAT[3:4], add_generation_prompt=True).input_ids
    )
    with pytest.raises(FileExistsError, match="--overwrite"):
        keras_llm.train_tokenizer([PROSE], tmp_path)

    @given(st.text())
    def round_trip(text):
        assert ours.decode(ours.encode(text)) == text

    round_trip()


def test_only_replies_and_their_end_are_learned(corpus, tokenizer):
    assert [learned(tokenizer, row) for row in map(corpus(ROWS).__getitem__, range(3))] == [
        "a<|im_end|>네, 안녕하세요<|im_end|>",
        "two<|im_end|>",
        "plain\n\ntext<|im_end|>",
    ]
    everything = corpus(ROWS, replies_only=False)[0]
    assert learned(tokenizer, everything) == tokenizer.apply_chat_template(CHAT, False)
    assert learned(tokenizer, corpus([{"prompt": CHAT[:4], "completion": CHAT[4:]}])[0]).startswith(
        "네"
    )
    tokenizer.chat_template = None
    assert (
        learned(tokenizer, corpus([{"prompt": "one", "completion": " two"}])[0]) == " two<|im_end|>"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # the last reply gets a block that earlier ones lose, as in Qwen3
            "{% for m in messages %}<|im_start|>{{ m.role }}\n"
            "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
            "{{ m.content }}<|im_end|>\n{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
            "a<|im_end|><think></think>네, 안녕하세요<|im_end|>",
        ),
        (  # the system message moves to the last question, as in Mistral
            "{% for m in messages[1:] if messages[0].role == 'system' %}"
            "{% if m.role == 'user' %}[{% if loop.revindex <= 2 %}{{ messages[0].content }}"
            "{% endif %}{{ m.content }}]\n\n{% else %}{{ m.content }}<|im_end|>{% endif %}"
            "{% else %}{{ messages[-1].content }}<|im_end|>{% endfor %}",
            "a<|im_end|>네, 안녕하세요<|im_end|>",
        ),
    ],
)
def test_templates_that_rewrite_earlier_turns(corpus, tokenizer, template, expected):
    tokenizer.chat_template = template
    assert learned(tokenizer, corpus(ROWS[:1])[0]) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("lines.json", "\n".join(map(json.dumps, ROWS))),
        ("a.txt", PROSE * 40),
    ],
)
def test_bom_crlf_and_blank_lines_change_nothing(corpus, name, content, tmp_path):
    clean, messy = tmp_path / name, tmp_path / f"내 자료 {name}"
    clean.write_text(content, encoding="utf-8")
    messy.write_bytes(f"\ufeff\n{content}\n".replace("\n", "\r\n \r\n").encode())
    expected = corpus(clean if name == "a.txt" else iter(ROWS)).digest
    assert corpus(str(clean)).digest == expected
    assert corpus([messy]).digest == expected


def test_packed_rows_hold_the_text_once_without_padding(corpus, tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text(PROSE * 100)
    packed = corpus(tmp_path / "a.txt", length=16, packed=True)
    tokens = np.fromfile(tmp_path / "tokens/tokens.bin", "int32")
    assert tokenizer.decode(tokens) == PROSE * 100 + "<|im_end|>"
    targets = np.concatenate([packed[row][0][1:] for row in range(len(packed))])
    assert np.array_equal(targets, tokens[1 : 1 + 16 * len(packed)])
    assert len(tokens) - len(targets) <= 16


def test_files_are_tokenized_once(corpus, tokenizer, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(PROSE)
    digest = corpus(tmp_path / "a.txt").digest
    with monkeypatch.context() as patch:
        patch.setattr(Codec, "encode", None)
        assert corpus(tmp_path / "a.txt").digest == digest
    (tmp_path / "a.txt").write_text(PROSE + "more")
    assert corpus(tmp_path / "a.txt").digest != digest


def test_a_run_that_goes_on_keeps_its_date(corpus, tokenizer, tmp_path):
    tokenizer.chat_template = "{{ strftime_now('%S.%f') }}" + tokenizer.chat_template
    first = corpus(ROWS)
    again = Corpus(ROWS, tokenizer, first.layout, tmp_path / "tokens", expected=first.digest)
    assert again.digest == first.digest != corpus(ROWS).digest


def test_memory_does_not_grow_with_the_corpus(corpus, tmp_path):
    peaks = []
    for copies in (200, 2000):
        (tmp_path / "a.txt").write_text(PROSE * copies)
        tracemalloc.start()
        corpus(tmp_path / "a.txt", packed=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_pairs_replies_start_at_the_same_token(corpus, tokenizer, tmp_path):
    """As in TRL. The space and the t are one token with what follows in "the", and not in "tz"."""
    pair = {"chosen": "By morning tz", "rejected": "By morning the"}
    layout = RowFormat(99, 330, False, True, kind="pairs")
    rows = Corpus([pair], tokenizer, layout, tmp_path / "pairs")[0]
    assert [learned(tokenizer, [row]) for row in rows] == [" tz<|im_end|>", " the<|im_end|>"]


def test_empty_replies_are_counted(corpus):
    with pytest.warns(UserWarning, match="1 of 2 examples have an empty reply"):
        corpus([ROWS[1], {"prompt": "a", "completion": ""}])


def test_cut_and_targetless_examples_are_counted(corpus):
    rows = [ROWS[1], {"prompt": "a", "completion": PROSE}, {"prompt": PROSE, "completion": "a"}]
    with pytest.warns(UserWarning, match="examples") as told:
        assert len(corpus([*rows, {"messages": CHAT[:2]}], length=40)) == 2
    assert [str(w.message)[:23] for w in told] == [
        "2 of 4 examples are cut",
        "2 of 4 examples have no",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', 'line 2 needs "text"'),
        ("a.jsonl", b'{"prompt": "a"}', "line 1 needs"),
        ("a.jsonl", b'{"text": 3}', "It has text (int)"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1 holds half"),
        ("a.jsonl", b'{"messages": [{"role": "bot", "content": "a"}]}', "tool. It has 'bot'"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": 1}]}', "needs a string"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "no target"),
        ("a.json", b'[\n{"text":\n"a"},\n\n7]', "a.json, line 5 needs"),
        ("a.json", b'[\n{"text": "a"},\n]', "a.json, line 3 is not valid JSON"),
        ("a.txt", "one\n둘".encode("cp949"), "a.txt, line 2 is not UTF-8"),
        ("a.txt", "one".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt", b"\n\n", "empty"),
        ("a.csv", b"a,b\n1,2", "It has a (str), b (str)"),
        ("a.csv", b"text,b\n1,2\n3,4,5", "a.csv, line 3 has 3 cells"),
        ("a.csv", b'text\n"one', "line 2 is not valid CSV"),
        ("a.csv", b"text,text\n1,2", "two columns named text"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet file"),
        ("a.jsonl.gz", b"\x1f\x8b\x08\0cut short", "a.jsonl.gz"),
    ],
)
def test_bad_data_is_named_and_nothing_is_written(corpus, name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(message)):
        corpus(tmp_path / name)
    assert not (tmp_path / "tokens").exists()


@given(rows=st.integers(1, 700), fraction=st.floats(0, 0.5), seed=st.integers(0, 99))
def test_an_epoch_and_the_validation_rows_hold_every_row_once(rows, fraction, seed):
    defaults = {"steps": 1, "batch_size": 1, "learning_rate": 1, "weight_decay": 0}
    split = Split(rows, read_settings({"validation_fraction": fraction, "seed": seed}, defaults, 8))
    epoch = [split.training_row(split.size + draw) for draw in range(split.size)]
    assert sorted([*epoch, *split.validation]) == list(range(rows))
