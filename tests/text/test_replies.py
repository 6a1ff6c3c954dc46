"""Reasoning and tool calls, in each model's format."""

import json
import re
from contextlib import nullcontext
from unittest import mock

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import (
    ARGUMENTS,
    PARAMETERS,
    REPLIES,
    TOOLS,
    chain_of_refs,
    reply_of,
    saying,
    speaking_model,
    template_of,
)

from helpers import HELLO, steps_taken
from keras_llm.models.generation.methods import reply_call
from keras_llm.serving.served import Served
from keras_llm.text.chat import call_streams
from keras_llm.text.chat.replies import ReplyReader
from keras_llm.text.chat.reply_formats import format_of
from keras_llm.text.tokenizer import codec_of

pytestmark = pytest.mark.only_on("torch")
every_format = pytest.mark.parametrize("name", REPLIES)
CALL = {"name": "weather", "arguments": ARGUMENTS}

# The nested argument, and spellings that the parser reads but the grammar does not write.
UNUSUAL = [
    (r'(, "more": |,more:|, more=)\{.*?\]\}|, "id": "\w+"', ""),
    (r"<parameter=more>\n.*\n.*\n|<arg_key>more.*?\n?.*?</arg_value>\n?", ""),
    (r"(?<=TOOL_CALLS\]) ", ""),
    (r"'A .*?'", '"A"'),
    ("'", '"'),
    (r"( to=\S+)(<.channel.>commentary) ", r"\2\1 <|constrain|>"),
]


def parsed(name, pieces, is_cut=False, tools=None, **options):
    tools = {"weather": PARAMETERS} if tools is None else tools
    reader = ReplyReader(format_of(template_of(name)), tools, **options)
    parts = [*(part for piece in pieces for part in reader.push(piece)), *reader.finish(is_cut)]
    texts = ["".join(v for k, v in parts if k == kind) for kind in ("reasoning", "content")]
    return *texts, [value["function"] for kind, value in parts if kind == "call"]


def expected(name, calls):
    return *(text * (text in REPLIES[name][0]) for text in ("Hm, rain.", "Let me see.")), [
        CALL
    ] * calls


@every_format
@settings(max_examples=8)
@given(st.lists(st.integers(0, 600)))
def test_a_reply_is_the_same_however_it_arrives(name, cuts):
    calls = 1 if REPLIES[name][2] is None else 2
    text, cuts = reply_of(name, calls), sorted(cuts)
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parsed(name, pieces) == parsed(name, text) == expected(name, calls)


def streamed(name, pieces, is_cut=False):
    """Each call's id, name, pieces of arguments and whether it closed; and the whole calls."""
    reader, calls = ReplyReader(format_of(template_of(name)), {"weather": PARAMETERS}), []
    parts = [*(part for piece in pieces for part in reader.push(piece)), *reader.finish(is_cut)]
    for kind, text, id in (value for kind, value in parts if kind == "delta"):
        calls += [[id, text, [], False]] if kind == "open" else []
        calls[-1][2] += [text] if kind == "arguments" else []
        calls[-1][3] = kind == "close"
    return calls, [value for kind, value in parts if kind == "call"]


@every_format
@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(['\\"', "\\\\", "\\n", "\\u00e9", "\\ud83d\\udc39", *"a ,{}]<|/\n"]))
)
def test_arguments_stream_as_they_are_written(name, more):
    """Whatever a string holds, and a character at a time."""
    long = "long city " * 3 + "".join(more).replace("\n", "\n" * (name != "lfm2"))
    text = reply_of(name, 1 if REPLIES[name][2] is None else 2).replace("서울", f"{long}서울")
    calls, whole = streamed(name, text)
    assert [call["function"] for call in whole] == parsed(name, [text])[2] != []
    for (id, tool, pieces, is_closed), call in zip(calls, whole, strict=True):
        assert (id, tool, is_closed) == (call["id"], "weather", True)
        assert "".join(pieces) == json.dumps(call["function"]["arguments"], ensure_ascii=False)
    assert len(calls[0][2]) > 20


@every_format
def test_a_streamed_call_that_is_cut_short_is_not_json(name):
    text = reply_of(name)
    ((*_, pieces, is_closed),), whole = streamed(name, text[: text.index("code")], is_cut=True)
    assert "서울" in "".join(pieces) and not (is_closed or whole)
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(pieces))


def test_a_call_within_an_argument_is_no_call_and_a_key_twice_starts_anew():
    inner = "<function=weather>\n</function>"
    calls, whole = streamed("qwen3_5", reply_of("qwen3_5").replace("서울", inner))
    assert len(calls) == 1 and whole[0]["function"]["arguments"]["city"].endswith(inner)
    twice = '<tool_call>{"name": "weather", "arguments": {"city": "first", "city": "second"}}'
    (broken, again), (whole,) = streamed("qwen", twice)
    assert not broken[3] and again[0] == whole["id"] and "".join(again[2]) == '{"city": "second"}'


def test_a_long_call_is_read_a_few_times_and_not_for_each_token():
    text = reply_of("qwen").replace("서울", "word " * 8000)
    with mock.patch.object(
        call_streams, "_closed_brackets", wraps=call_streams._closed_brackets
    ) as read:
        streamed("qwen", [text[at : at + 4] for at in range(0, len(text), 4)])
    assert sum(len(call.args[0]) for call in read.mock_calls) < 100 * len(text)


@every_format
def test_a_call_that_is_cut_short_is_neither_text_nor_a_call(name):
    ids = speaking_model().tokenizer.encode(text := reply_of(name))
    start = len(speaking_model().tokenizer.encode(text[: text.index("weather")]))
    for length in range(start, len(ids)):
        *texts, calls = parsed(name, [speaking_model().tokenizer.decode(ids[:length])], True)
        assert tuple(texts) == expected(name, 0)[:2] and calls in ([], [CALL])


@every_format
@settings(max_examples=15)
@given(st.text(' \n{}[]<>|a"한'))
def test_any_other_text_is_left_as_it_is(name, text):
    assert parsed(name, text) == parsed(name, [text]) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", "It writes <think> and </think>."),
        ("qwen", '<tool_call>{"name": "weather", "arguments": {oops}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "weather", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen", "<tool_call>" + "[" * 5000),
        ("gemma4", "<|tool_call>call:weather{city:Rome}<tool_call|>"),
        ("llama", '{"name": "Ada", "age": 36}'),
        ("qwen", '<tool_call>{"name": "weather", "arguments": {"a": 1e999}}</tool_call>'),
        ("llama", '{"name": "weather", "kind": "noun"}'),
        ("llama", '{"example": {"name": "weather", "parameters": {}}}'),
        ("llama", 'Write {"name": "weather", "parameters": {}}.'),
    ],
)
def test_what_only_looks_like_a_call_stays_text(name, text):
    assert parsed(name, [text]) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", "A call opens with <tool_call> and then has"),
        ("llama", '{"name": "Ada", "age": 3'),
        ("llama", '{"city": "Rome", "weather": "we'),
    ],
)
def test_a_cut_drops_nothing_that_could_not_have_become_a_call(name, text):
    assert parsed(name, text, is_cut=True) == ("", text, [])
    assert parsed("qwen", REPLIES["qwen"][1] + " So far", is_cut=True) == ("", "So far", [CALL])


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#/definitions/Code"}, {"allOf": [{"type": "string"}]}, {"const": "7"}],
)
def test_a_string_between_tags_is_known_wherever_its_schema_says_so(schema):
    tools = {"f": {"properties": {"code": schema}, "definitions": {"Code": {"type": "string"}}}}
    text = "<tool_call>f<arg_key>code</arg_key><arg_value>7</arg_value></tool_call>"
    assert parsed("glm", text, tools=tools)[2] == [{"name": "f", "arguments": {"code": "7"}}]


STRING, NULL = {"type": "string"}, {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [STRING, NULL]}, '"spring tide"', '"spring tide"'),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"type": ["string", "null"]}, "[1]", "[1]"),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": "string", "pattern": ".*"}, '"a"', '"a"'),
        ({"enum": ["None", None]}, "None", "None"),
        ({"$ref": "#/$defs/d0"}, "7", "7"),
        ({"type": "str"}, "7", "7"),
        ({"type": "array"}, "['ebb', (1, None),]", ["ebb", [1, None]]),
        ({"type": "array"}, '"[1]"', [1]),
        ({"type": "array"}, "[{1}]", "[{1}]"),
        ({"properties": {}}, "{'a': True}", {"a": True}),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "007", 7),
        ({"type": "number"}, '"2"', 2),
        ({"type": "number"}, "1e999", "1e999"),
    ],
)
@pytest.mark.parametrize("name", ["qwen3_5", "glm"])
def test_a_tagged_argument_is_read_by_its_schema(name, schema, text, value):
    links = chain_of_refs(9, lambda to: {"anyOf": [to, to]})["$defs"] | {"d9": STRING}
    format, tools = (
        format_of(template_of(name)),
        {"f": {"properties": {"x": schema}, "$defs": links}},
    )
    pair = f"{format.notation.before_key}x{format.notation.before_value}{text}"
    call = format.usual.replace("NAME", "f").replace(
        "ARGUMENTS", pair + format.notation.after_value
    )
    (found,) = parsed(name, [call], tools=tools)[2]
    assert json.dumps(found["arguments"]) == json.dumps({"x": value})


@pytest.mark.parametrize("name", ["qwen3_5", "glm", "gemma4"])
@pytest.mark.parametrize("string", [STRING | {"minLength": 5}, {"enum": ["nothing"]}])
def test_a_grammar_writes_an_optional_string_as_the_model_would(name, string):
    parameters = {"properties": {"x": {"anyOf": [string, NULL]}}, "required": ["x"]}
    given = {"tools": [{"function": {"name": "f", "parameters": parameters}}]}
    format = format_of(template_of(name))
    notation, (opening, closing) = format.notation, format.notation.brackets
    for text, is_allowed in (
        (f"{notation.quote}nothing{notation.quote}", 1),
        ("null", 1),
        ("3", 0),
    ):
        pair = f"{opening}{notation.before_key}x{notation.before_value}{text}{notation.after_value}"
        call = format.usual.replace("NAME", "f").replace("ARGUMENTS", pair + closing)
        assert allows(name, call, tool_choice="required", **given) == is_allowed, call


@pytest.mark.parametrize("name", [name for name in REPLIES if name != "llama"])
def test_a_call_counts_in_reasoning_that_is_never_closed(name):
    format = format_of(template_of(name))
    call = format.around[0] + REPLIES[name][1] + format.around[1]
    call = "<|start|>assistant" * (name == "gpt_oss") + call
    for is_cut in (False, True):
        assert parsed(name, f"Hm.\n{call}", is_cut, is_thinking=True) == ("Hm.", "", [CALL])
    mused = f"Say {call} or not."
    assert parsed(name, mused, True, is_thinking=True) == (mused, "", [])
    closed = f"{mused}{format.thought.closing}No."
    assert parsed(name, closed, is_thinking=True) == (mused, "No.", [])


@pytest.mark.parametrize(
    ("said", "stop", "text", "content", "calls"),
    [
        ("<think>a.b</think>c.d", ".", "<think>a.b</think>c", "c", 0),
        ("<think>a</think>\n\nb\n\nc", "\n\n", "<think>a</think>\n\nb", "b", 0),
        ("<think>a</think>b", "</think>", "<think>a", "", 0),
        ("a\nb", "\nc", "a\nb", "a\nb", 0),
        (f"a{REPLIES['qwen'][1]}", "city", f"a{REPLIES['qwen'][1]}", "a", 1),
        (f"{REPLIES['qwen'][1]}So:{REPLIES['qwen'][1]}", "So:", REPLIES["qwen"][1], "", 1),
    ],
)
def test_a_stop_string_concerns_the_content(said, stop, text, content, calls):
    with saying(said):
        (reply,) = speaking_model().complete(HELLO, tools=TOOLS, stop=stop)
        assert "".join(speaking_model().stream(HELLO, tools=TOOLS, stop=stop)) == text
    assert (reply.text, reply.content, len(reply.tool_calls)) == (text, content, calls)


def test_variants():
    call = {"name": "weather", "arguments": {"city": "</tool_call>"}}
    text = f"<tool_call>no</tool_call> <tool_call>{json.dumps(call)} Done."
    assert parsed("qwen", text) == ("", "<tool_call>no</tool_call>Done.", [call])
    assert parsed("qwen", reply_of("qwen", 2), most_calls=1) == expected("qwen", 1)
    assert parsed("qwen", REPLIES["qwen"][1], tools={}) == ("", REPLIES["qwen"][1], [])
    assert parsed("qwen", "Hm.\n</think>\n\nYes", is_thinking=True) == ("Hm.", "Yes", [])
    assert parsed("qwen", "<think>Hm. </th", is_cut=True) == ("Hm. </th", "", [])
    assert parsed("llama", f"<|python_tag|>{reply_of('llama')}") == expected("llama", 1)
    thought = REPLIES["gpt_oss"][0]
    assert parsed("gpt_oss", f"{thought}<|channel|>final<|message|>No.") == ("Hm, rain.", "No.", [])
    call = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{}"
    text = f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{call}"
    assert parsed("gpt_oss", text) == ("", "Wait.", [{"name": "weather", "arguments": {}}])


@every_format
def test_a_completion_has_the_parts(name):
    with saying(reply_of(name)):
        (reply,) = speaking_model().complete(HELLO, tools=TOOLS, chat_template=template_of(name))
    calls = [call["function"] for call in reply.tool_calls]
    assert (reply.reasoning or "", reply.content, calls) == expected(name, 1)
    assert (reply.text, reply.finish_reason) == (reply_of(name), "tool_calls")


def sampled(name, opening="", **options):
    options = {"temperature": 3, "top_k": 0, "seed": 0, "tools": TOOLS, "n": 4, **options}
    return speaking_model().complete(HELLO, chat_template=template_of(name, opening), **options)


@every_format
def test_a_required_call_is_made_and_satisfies_its_schema(name):
    named = {"type": "function", "function": {"name": "weather"}}
    options = {"max_new_tokens": 500, "logit_bias": {256: 9}}
    codec, closing = (
        codec_of(speaking_model().tokenizer),
        format_of(template_of(name)).thought.closing,
    )
    options["logit_bias"][codec.pipeline.token_to_id(closing)] = 9
    one = sampled(name, tool_choice=named, parallel_tool_calls=False, **options)
    for reply in one:
        (call,) = reply.tool_calls
        assert (reply.content, call["function"]["name"]) == ("", "weather")
        jsonschema.validate(call["function"]["arguments"], PARAMETERS)
    assert all(reply.tool_calls for reply in sampled(name, tool_choice="required", **options))


@every_format
@pytest.mark.parametrize("strict", [False, True])
def test_a_grammar_allows_what_the_model_would_write(name, strict):
    """And with a strict tool, it is free to say something, or to call nothing."""
    types = {"city": "string", "days": "integer", "code": "string"}
    parameters = {"properties": {key: {"type": kind} for key, kind in types.items()}}
    tools = [{"function": {"name": "weather", "parameters": parameters, "strict": strict}}]
    given = {"tools": tools, "tool_choice": "auto" if strict else "required"}
    call = reply_call(speaking_model(), HELLO, given | {"chat_template": template_of(name)})
    text = reply_of(name, 1 if REPLIES[name][2] is None else 2)
    for old, new in UNUSUAL:
        text = re.sub(old, new, text)
    if not strict:
        text = re.sub(r"Let me see.\n*", "", text)
    answer = "<|channel|>final<|message|>" * (name == "gpt_oss") + "No <b>."
    for each, is_allowed in ((text, True), (text.replace("3", "x"), False), (answer, strict)):
        ids, grammar = speaking_model().tokenizer.encode(each), call.prompts[0].grammar.copy()
        is_whole = grammar.valid_part([], ids) == ids and grammar.allowed(ids, [256], True)[256]
        assert is_whole == is_allowed, each


def allows(name, text, answer=None, **given):
    model = speaking_model()
    call = Served(model, "").caller.chats(
        [HELLO], given | {"chat_template": template_of(name)}, answer
    )
    ids, grammar = model.tokenizer.encode(text), call.prompts[0].grammar.copy()
    steps = enumerate([*ids, 256])
    return all(grammar.allowed(ids[:at], [256], True)[token] for at, token in steps)


@pytest.mark.parametrize("key", ["name", "city"])
def test_bare_json_may_be_a_call_or_the_answer(key):
    answer = {"properties": {key: {"type": "string"}}, "required": [key], "type": "object"}
    given = {"answer": answer | {"additionalProperties": False}, "tools": TOOLS}
    call = '{"name": "weather", "parameters": {"city": "A", "days": 3, "at": [true]}}'
    for text in (call, f'{{"{key}": "west"}}', f'{{"{key}": "weather"}}'):
        assert allows("llama", text, tool_choice="auto", **given), text
    assert not allows("llama", call.replace("3", "0"), tool_choice="auto", **given)


@pytest.mark.parametrize("key", ["$ref", "anyOf", "allOf"])
def test_parameters_may_be_composed(key):
    point = {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
    parameters = {"$defs": {"P": point}, key: "#/$defs/P" if key == "$ref" else [point]}
    given = {"tools": [{"function": {"name": "f", "parameters": parameters}}]}
    call = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
    assert allows("qwen", call, tool_choice="required", **given)
    assert not allows("qwen", call.replace("1", "null"), tool_choice="required", **given)


@pytest.mark.parametrize("name", ["qwen", "glm"])
def test_a_strict_tool_does_not_refuse_the_schema_of_another(name):
    properties = {"city": {"type": "string", "format": "town"}, "days": {"not": {"const": 0}}}
    properties |= {"code": {"type": "string"}, "more": {}}
    loose = {"name": "weather", "parameters": {"properties": properties}}
    tools = [{"function": loose}, {"function": {"name": "time", "strict": True}}]
    assert allows(name, REPLIES[name][1], tools=tools, tool_choice="auto")
    with pytest.raises(ValueError, match="The tool weather"):
        allows(name, "", tools=[{"function": loose | {"strict": True}}], tool_choice="auto")


def test_a_message_may_be_continued_inside_its_reasoning():
    begun = [*HELLO, {"role": "assistant", "content": "<think>\nHm,"}]
    with saying(" rain.\n</think>\n\nYes"):
        (reply,) = speaking_model().complete(begun, continue_final_message=True)
    assert (reply.reasoning, reply.content) == ("rain.", "Yes")
    with pytest.raises(ValueError, match="continue_final_message cannot"):
        speaking_model().chat(begun, continue_final_message=True, tools=TOOLS, tool_choice=TOOLS[0])


def test_reasoning_leaves_room_for_the_call():
    options = {"tool_choice": TOOLS[1], "max_new_tokens": 120, "parallel_tool_calls": False}
    never = {speaking_model().tokenizer.encode("</think>")[0]: -99}
    for reply in sampled("qwen", "<think>\n", logit_bias=never, **options):
        assert reply.reasoning and reply.tool_calls[0]["function"] == {
            "name": "time",
            "arguments": {},
        }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "any"}, 'tool_choice is "any"'),
        ({"tool_choice": "required", "tools": []}, 'tool_choice is "required"'),
        ({"tool_choice": {"function": {"name": "other"}}}, 'name is "other"'),
        ({"tool_choice": "required", "regex": "a"}, "another constraint"),
        (
            {
                "tool_choice": "required",
                "tools": [{"function": {"name": "f", "parameters": {"not": {}}}}],
            },
            "not",
        ),
    ],
)
@pytest.mark.parametrize("name", ["qwen", "glm"])
def test_a_choice_that_cannot_be_enforced_is_refused(name, options, message):
    with steps_taken() as steps, pytest.raises(ValueError, match=message):
        sampled(name, **options)
    assert not steps


def prompt_of(template, messages, **options):
    call = reply_call(speaking_model(), messages, {"chat_template": template, **options})
    return speaking_model().tokenizer.decode(call.prompts[0].ids.tolist())


@pytest.mark.parametrize("arguments", [{"a": 1}, '{"a": 1}'])
def test_a_call_goes_back_in_the_form_that_the_template_wants(arguments):
    call = {"type": "function", "function": {"name": "time", "arguments": arguments}}
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "9"},
    ]
    options, usual = {"tools": TOOLS, "tool_choice": "auto"}, template_of("qwen")
    for template in (usual, usual.replace(" | tojson", ""), usual.replace(" | tojson", " + ''")):
        assert 'assistant:time{"a": 1}<done>' in prompt_of(template, messages, **options)

    unaware = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    prompt = prompt_of(unaware, messages, **options)
    assert json.dumps(TOOLS[0]["function"]) in prompt and prompt.endswith(
        'hi there;assistant:<tool_call>\n{"name": "time", "arguments": {"a": 1}}\n</tool_call>;'
        "user:<tool_response>\n9\n</tool_response>;"
    )
    assert prompt_of(unaware, [*messages, messages[-1], *HELLO], **options).endswith(
        "</tool_call>;user:" + "<tool_response>\n9\n</tool_response>\n" * 2 + "hi there;"
    )
    assert "weather" not in prompt_of(usual, HELLO, tools=TOOLS, tool_choice="none")
    with pytest.raises(TypeError, match='tool_choice="auto"'):
        prompt_of(unaware, HELLO, tools=TOOLS)


def test_the_chat_command_shows_reasoning_apart(capsys):
    from keras_llm.cli import app

    with (
        saying("<think>Hm.</think>\n\nYes."),
        mock.patch("keras_llm.cli.text.steered_model", return_value=nullcontext(speaking_model())),
        mock.patch("keras_llm.cli.conversation._user_lines", return_value=["hi"]),
    ):
        app(["chat", "a model"], standalone_mode=False)
    assert capsys.readouterr() == ("Yes.\n", "Hm.\n\n")


@pytest.mark.parametrize(
    "arguments", ["a=(1, (2, 3)), b=()", r"""a="it\'s", b='x'""", "a=[(1, 2)], b={'c': (True, 0)}"]
)
def test_a_call_in_python_is_read_as_python_reads_it(arguments):
    text = f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"
    as_json = json.loads(json.dumps(eval(f"dict({arguments})")))
    assert parsed("lfm2", text, tools={"f": {}}) == ("", "", [{"name": "f", "arguments": as_json}])


@pytest.mark.parametrize("nothing", ["null", '""', "{}"])
def test_a_call_without_arguments(nothing):
    text = f'<tool_call>\n{{"name": "f", "arguments": {nothing}}}\n</tool_call>'
    assert parsed("qwen", text, tools={"f": {}}) == ("", "", [{"name": "f", "arguments": {}}])
