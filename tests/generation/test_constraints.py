"""A random model would write noise, so all that is valid here comes from the constraint."""

import json
import re
from typing import Literal

import jsonschema
import keras
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import chain_of_refs, speaking_model

import keras_llm
from helpers import HELLO, PROSE, SMOLLM2, published, shared_model, steps_taken, thorough
from keras_llm.families.tiny import CONFIGS

torch_only = pytest.mark.only_on("torch")
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "바다", None]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


class SamplePoint(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    kind: Literal["sea", "lake"]
    deep: bool


class Trip(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    places: list[SamplePoint] = pydantic.Field(max_length=2)


@pytest.fixture(scope="module")
def model():
    """With byte-level tokens, some of which split a character."""
    texts = [PROSE, json.dumps(SCHEMA, ensure_ascii=False) * 3]
    tokenizer = keras_llm.train_tokenizer(texts, vocab_size=330)
    keras.utils.set_random_seed(0)
    ends = {"vocab_size": 340, "eos_token_id": tokenizer.eos_token_id}
    model = keras_llm.Llama(**CONFIGS["llama"] | ends)
    model.tokenizer = tokenizer
    return model


@torch_only
@settings(max_examples=10)
@given(st.integers(0, 999), st.sampled_from([None, "ngram"]))
def test_a_reply_that_ends_satisfies_its_schema(model, seed, draft):
    options = {"temperature": 1, "top_k": 0, "seed": seed, "draft": draft}
    for each in model.complete(json.dumps(SCHEMA), n=4, json_schema=SCHEMA, **options):
        assert each.finish_reason == "stop"
        jsonschema.validate(json.loads(each.text), SCHEMA)


@torch_only
def test_a_pydantic_class(model):
    for text in model.generate(["a", "b", "c"], json_schema=Trip, temperature=1, seed=0):
        assert isinstance(Trip.model_validate_json(text), Trip)


@torch_only
@settings(max_examples=15)
@given(st.lists(st.text(max_size=5) | st.sampled_from(["a.*", " a ", '"\\']), min_size=1))
def test_choices_are_taken_literally(model, choices):
    assert set(model.generate(["a"] * 3, choices=choices, temperature=1, seed=0)) <= set(choices)


@torch_only
@pytest.mark.parametrize("text", ["<think>", "a </think> b", "<go>", "<done>", "[ARGS]<go>"])
def test_a_choice_may_spell_an_added_token(text):
    assert speaking_model().generate("a", choices=[text]) == text


@pytest.mark.parametrize("stops", [{}, {"stop_token_ids": []}])
def test_every_method_obeys_a_regex(stops):
    model, options = shared_model("llama"), {"regex": r" [A-F]{2}-\d{1,3}\.", **stops}
    (ids,) = model.generate_ids([[5]], **options)
    for text in (
        *model.generate(["a", "b"], temperature=2, **options),
        model.chat(HELLO, **options),
        "".join(model.stream(HELLO, **options)),
        model.complete("a", **options)[0].text,
        model.tokenizer.decode([5, *ids], skip_special_tokens=True)[1:],
    ):
        assert re.fullmatch(options["regex"], text)


@torch_only
def test_a_constraint_changes_nothing_that_satisfied_it():
    model = shared_model("llama")
    options = {"max_new_tokens": 9, "logit_bias": dict.fromkeys(range(3), -100)}
    assert model.generate("a", regex=".*", **options) == model.generate("a", **options)


@torch_only
def test_a_reply_that_is_cut_says_so_and_none_ends_early(model):
    (cut,) = model.complete("a", json_schema=SCHEMA, max_new_tokens=3)
    assert cut.finish_reason == "length" and '{"name": "'.startswith(cut.text[:10])
    end = model.tokenizer.encode("7", add_special_tokens=False)[0]
    (eager,) = model.complete("a", regex="77x", stop_token_ids=[end], min_new_tokens=9)
    assert (eager.text, eager.finish_reason) == ("77x", "stop")


@torch_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {"type": "string"}}}, "not"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"json_schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": {"const": {1, 2}}}, "not JSON"),
        ({"json_schema": "{}"}, "a dict or a Pydantic class"),
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"regex": "a(?=b)"}, "regex cannot be enforced"),
        ({"choices": []}, "one or more strings"),
        ({"choices": "ab"}, "one or more strings"),
        ({"regex": "a", "choices": ["a"]}, "one of regex and choices"),
        ({"regex": "a", "stop": "b"}, "stop string"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_any_token(model, options, message):
    with steps_taken() as steps, pytest.raises(ValueError, match=message):
        model.stream("a", **options)
    assert not steps


@pytest.mark.once
@pytest.mark.slow
def test_smollm2_answers_in_json():
    question = [{"role": "user", "content": "Describe Ada, who is 36 years old, in JSON."}]
    answer = json.loads(published(SMOLLM2).chat(question, json_schema=SCHEMA, temperature=0))
    assert (answer["name"], answer["age"]) == ("Ada", 36)


@pytest.mark.only_on("torch")
@pytest.mark.parametrize(
    "schema",
    [
        chain_of_refs(3000),
        chain_of_refs(3000, lambda to: {"allOf": [to]}),
        {"required": [f"p{i}" for i in range(30_000)], "additionalProperties": True},
        {"properties": {"a": {"type": "string", "pattern": "x" + "a?" * 50_000}}},
        thorough(
            {
                "properties": {
                    "a": {"allOf": [{"type": "string", "pattern": f"a{i}"} for i in range(30)]}
                }
            }
        ),
    ],
    ids=["references", "allOf of references", "keys", "a long pattern", "patterns"],
)
def test_a_schema_that_would_end_the_process_is_refused(schema):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": {}}} | schema}}]
    for options in ({"json_schema": schema}, {"tools": tools, "tool_choice": "required"}):
        with pytest.raises(ValueError, match=r"nested too deeply|over 4,096 groups"):
            speaking_model().chat(HELLO, **options)
    assert speaking_model().chat(HELLO, json_schema=chain_of_refs(50), max_new_tokens=1)
