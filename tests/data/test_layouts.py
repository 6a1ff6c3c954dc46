"""The layouts and containers in which people have their data."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_llm.data.records import read_records

pytestmark = pytest.mark.once


def turns(*texts, first="user"):
    roles = ["system"] * (first == "system") + ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def sharegpt(**said):
    return [{"from": who, "value": text} for who, text in said.items()]


CALL = {"name": "add", "arguments": {"a": 1}}
ROWS = [{"q": "1, 2; 3", "a": '네 "yes"\nand\tmore'}, {"q": "007", "a": "NA"}]
NAMES = {"prompt": "q", "completion": "a"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Add", "input": "1 2", "output": "3"}, turns("Add\n1 2", "3")),
        ({"instruction": "Hi", "input": "", "output": "Yo", "text": "###"}, turns("Hi", "Yo")),
        (
            {"system": "S", "history": [["a", "b"]], "instruction": "c", "output": "d"},
            turns("S", "a", "b", "c", "d", first="system"),
        ),
        (
            {"conversations": sharegpt(system="S", human="a", gpt="b")},
            turns("S", "a", "b", first="system"),
        ),
        (
            {"conversations": sharegpt(human="a", function_call=json.dumps(CALL), observation="2")},
            [
                *turns("a"),
                {
                    "role": "assistant",
                    "content": "",
                    "tool_calls": [{"type": "function", "function": CALL}],
                },
                {"role": "tool", "content": "2"},
            ],
        ),
        (
            {"instruction": "a", "input": float("nan"), "output": 4, "history": "[]"},
            turns("a", "4"),
        ),
        ({"prompt": turns("a"), "completion": turns("a", "b")[1:]}, turns("a", "b")),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}, turns("a")),
    ],
)
def test_each_layout_is_a_conversation(row, expected):
    assert [record.messages for record in read_records([row])] == [expected]


def test_an_unknown_layout_lists_its_columns_and_they_can_be_mapped():
    with pytest.raises(ValueError, match=r"It has q \(str\), a \(str\).*--columns"):
        list(read_records(ROWS))
    with pytest.raises(ValueError, match=r"has no column answer. It has q"):
        list(read_records(ROWS, columns=NAMES | {"completion": "answer"}))
    (record,) = read_records([ROWS[1] | {"text": "other"}], columns=NAMES)
    assert record.messages == turns("007", "NA")


@pytest.mark.parametrize(
    ("kind", "row", "columns", "expected"),
    [
        ("texts", {"input": "a", "output": "b"}, {"instruction": "input"}, turns("a", "b")),
        (
            "texts",
            {"s": "S", "q": "a", "a": "b"},
            NAMES | {"system": "s"},
            turns("S", "a", "b", first="system"),
        ),
        (
            "pairs",
            {"prompt": "a", "+": "b", "-": "c"},
            {"chosen": "+", "rejected": "-"},
            turns("a"),
        ),
    ],
)
def test_mapped_columns_join_the_others(kind, row, columns, expected):
    (record,) = read_records([row], kind, columns)
    assert (record.messages, record.unread) == (expected, ())


def table(rows, separator=",", start=""):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    return (start + text.getvalue() + "\r\n").encode()


def parquet(rows):
    import pyarrow.parquet

    written = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), written)
    return written.getvalue()


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", table),
        ("내 표.CSV", lambda rows: table(rows, ";", "\ufeff\r\n")),
        ("a.csv", lambda rows: table(rows, ";", "sep=;\r\n")),
        ("a.tsv", lambda rows: table(rows, "\t")),
        ("a.csv.gz", lambda rows: gzip.compress(table(rows))),
        ("a.jsonl.gz", lambda rows: gzip.compress("\n".join(map(json.dumps, rows)).encode())),
        ("a.parquet", parquet),
    ],
)
def test_every_container_gives_the_same_rows(name, write, tmp_path):
    (tmp_path / name).write_bytes(write(ROWS))
    for data in (tmp_path / name, tmp_path):
        found = [record.messages for record in read_records(data, columns=NAMES)]
        assert found == [turns(row["q"], row["a"]) for row in ROWS]


def test_any_text_survives_a_table(tmp_path):
    letters = st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")

    @given(st.text(letters), st.sampled_from(",;\t|"))
    def survives(text, separator):
        (file := tmp_path / "a.csv").write_bytes(table([{"id": "1", "text": text}], separator))
        assert [record.text for record in read_records(file)] == [text]

    survives()


@pytest.mark.parametrize("as_json", [False, True])
def test_messages_come_out_of_parquet_as_they_went_in(as_json, tmp_path):
    import datasets

    calls = ({"function": {"name": "f", "arguments": given}} for given in ({"a": 1}, {"b": "c"}))
    chats = [[*turns("a"), {"role": "assistant", "tool_calls": [call]}] for call in calls]
    if as_json and not hasattr(datasets, "Json"):
        pytest.skip("This datasets has no such column.")
    features = datasets.Features(messages=datasets.List(datasets.Json())) if as_json else None
    if as_json:
        datasets.Dataset.from_dict({"messages": chats}, features).to_parquet(tmp_path / "a.parquet")
    else:
        (tmp_path / "a.parquet").write_bytes(parquet([{"messages": chat} for chat in chats]))
    assert [record.messages for record in read_records(tmp_path)] == chats


def test_a_hub_dataset_is_loaded_by_its_config_and_split(monkeypatch):
    import datasets

    asked = []

    def load(*names, split):
        asked.append((*names, split))
        return datasets.Dataset.from_list([{"text": "a"}])

    monkeypatch.setattr(datasets, "load_dataset", load)
    for name in ("owner/set", "owner/set:test", "owner/set:ko:train[:9]"):
        assert [record.text for record in read_records(name)] == ["a"]
    assert asked == [
        ("owner/set", "train"),
        ("owner/set", "test"),
        ("owner/set", "ko", "train[:9]"),
    ]


def test_the_prompt_of_a_pair_may_be_what_both_replies_begin_with():
    (record,) = read_records([{"chosen": turns("a", "b"), "rejected": turns("a", "c")}], "pairs")
    assert record.messages == turns("a")
    assert [reply[0]["content"] for reply in record.replies] == ["b", "c"]
    with pytest.raises(ValueError, match="need a prompt"):
        list(read_records([{"chosen": turns("a", "b"), "rejected": turns("x", "c")}], "pairs"))
    with pytest.raises(ValueError, match=r"no prompt among question.*--columns"):
        list(read_records([{"question": "a", "chosen": "The b", "rejected": "The c"}], "pairs"))


@pytest.mark.parametrize("cell", ['[{"from": "Seoul", "ok": true}]', '[{"role": "cook"}]'])
def test_json_in_a_cell_is_text_unless_it_is_messages(cell, tmp_path):
    with (file := tmp_path / "a.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["text"], [cell]])
    assert [record.text for record in read_records(file)] == [cell]


def test_one_column_of_a_tsv_keeps_its_commas(tmp_path):
    (file := tmp_path / "a.tsv").write_text("text\nHello, world\n")
    assert [record.text for record in read_records(file)] == ["Hello, world"]


def test_files_with_a_bom_may_be_joined(tmp_path):
    (file := tmp_path / "a.jsonl").write_bytes(2 * '{"text": "a"}\n'.encode("utf-8-sig"))
    assert [record.text for record in read_records(file)] == ["a", "a"]
